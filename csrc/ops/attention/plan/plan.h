// From the choice of kernel and schedule to launches and scratch memory. Nothing here reads device
// memory or uses the heap.
#pragma once

#include <utility>

#include "ops/attention/plan/choice.h"

namespace flashinfer_lite {

// Offsets into the one scratch allocation of a call.
struct ScratchLayout {
  int64_t bytes = 0;
  int64_t copies[3] = {};  // The prepass's Q, K and V.
  int64_t partial_values = 0, partial_stats = 0, work_list = 0, combine_tasks = 0;
  int64_t mask_bits = 0, mask_lists = 0;
  std::optional<int64_t> item_counter;  // Unless every item has a block from the start.

  int64_t reserve(int64_t more) {
    constexpr int64_t kAlignment = 256;
    return std::exchange(bytes, bytes + round_up(more, kAlignment));
  }

  void reserve_states(int64_t states, int v_dim) {
    partial_values = reserve(states * v_dim * sizeof(float));
    partial_stats = reserve(states * 2 * sizeof(float));
  }
};

// Launched in this order. Most calls have only `attend`, or that and `combine`.
struct AttentionPlan {
  Launch mask_tiles, prepass, list, attend, attend_decodes, combine;
  int prepass_block_ends[3] = {};  // Its blocks take Q, then K, then V.
  Schedule decode_schedule;        // `attend` has the one in the problem's parameters.
  ScratchLayout scratch;
};

// These also fill in the schedule's part of the problem's parameters.
AttentionPlan plan_attention(AttentionProblem& problem, const Gpu& gpu,
                             const PlanOverrides& overrides = {});
AttentionPlan plan_attention(BatchProblem& problem, const Gpu& gpu,
                             const PlanOverrides& overrides = {});

// The planner's steps, one for each schedule. Each fills in `plan.attend` and what goes with it.
struct Planner {
  const Workload& workload;
  const Choice choice;
  const Gpu& gpu;
  const PlanOverrides& overrides;
  AttentionPlan& plan;

  void fixed_grid(AttentionParams& params) const;
  void cluster_grid(BatchParams& params) const;
  void stream_k(BatchParams& params) const;
  void work_list(BatchParams& params) const;
  void prepass() const;
  void mask_tiles(BatchParams& params) const;
  void combine_batch(BatchParams& params) const;
};

// Behind a kernel that is still draining, blocks would pair up on the SMs that free up first and
// leave others idle. Asking for this much shared memory gives each its own.
inline int over_half_an_sm(const Gpu& gpu) { return gpu.shared_memory / 2 + 1024; }

inline bool fills_most_sms(int blocks, const Gpu& gpu) { return blocks > gpu.sm_count * 3 / 4; }

}  // namespace flashinfer_lite
