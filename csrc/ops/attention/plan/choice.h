// The one choice of kernel and schedule, for a single request and a batch alike: the candidate with
// the least estimated time. It depends on shapes alone.
#pragma once

#include <optional>

#include "ops/attention/batch_checks.h"
#include "ops/attention/plan/kernels.h"
#include "ops/attention/schedule/item_grid.h"

namespace flashinfer_lite {

// How blocks find their work. A single request always has a fixed grid.
enum class ScheduleKind {
  kFixedGrid,    // Its items follow from shapes: schedule/item_grid.h.
  kClusterGrid,  // Splits follow from true lengths, and meet in clusters: schedule/cluster_grid.h.
  kStreamK,      // Equal ranges of all requests' keys: schedule/stream_k.h.
  kWorkList,     // Persistent blocks draw items, the longest first: schedule/work_list.h.
};

struct Choice {
  Kernel kernel;
  ScheduleKind schedule;
  int tile_rows;
  // Beside a work list, a second kernel takes the requests with few rows by stream-K.
  bool separates_decodes = false;

  bool is_grid() const {
    return schedule == ScheduleKind::kFixedGrid || schedule == ScheduleKind::kClusterGrid;
  }
};

enum class KernelChoice { kAny, kWarp, kHopper };
enum class ScheduleChoice { kAny, kGrid, kStreamK };

// How tests reach every path on one GPU. The planner follows these as far as a problem allows.
struct PlanOverrides {
  KernelChoice kernel = KernelChoice::kAny;
  int splits = 0;
  SplitMerge merge = SplitMerge::kNone;
  bool pairs = false;  // Of blocks of the Hopper kernel.
  ScheduleChoice schedule = ScheduleChoice::kAny;

  bool operator==(const PlanOverrides&) const = default;
};

// All that the choice may depend on: what the host knows of a call's requests, whose true lengths
// only the device has.
struct Workload {
  explicit Workload(const AttentionProblem& problem);
  explicit Workload(const BatchProblem& problem);

  AttentionVariant variant;
  int tokens, kv_capacity, kv_heads, group, window_left, window_right;
  int requests = 1;
  int most_tokens, most_keys;  // Of one request. A wrong `max_q_len` makes them wrong too.
  bool knows_most_tokens = true, has_q_indptr = false, has_kv_indptr = false;
  int page_size = 0;     // 0 without a page table.
  int64_t prepass_keys;  // How many the prepass needs room for.
  bool doubts_hint = false, is_invariant = false;
  bool has_bias = false;        // A soft cap or ALiBi.
  bool may_list_tiles = false;  // It has a custom mask that tile lists can describe.
  bool is_shared_level = false, has_shared_level = false;

  bool operator==(const Workload&) const = default;

  bool is_batch() const { return variant.batched; }
  int most_rows() const { return most_tokens * group; }
  // Whether the work list may split the keys of a tile.
  bool may_split() const;
  // The tiles of rows of a fixed grid, if one can serve.
  std::optional<UnsplitWork> grid_work(const Kernel& kernel, int tile_rows) const;
  // The keys of a TMA box within a tile of keys, or 0 if the pages are too short for TMA.
  int box_keys(int tile_keys) const;

 private:
  Workload(AttentionVariant variant, const AttentionParams& params);
};

// Only a batch's kernels are invariant, and only its work list can follow a mask's uneven tiles.
bool runs_as_batch(const AttentionProblem& problem, const Gpu& gpu);

Choice choose(const Workload& workload, const Gpu& gpu, const PlanOverrides& overrides);

}  // namespace flashinfer_lite
