#include "ops/attention/plan/plan.h"

#include "ops/attention/common/softmax_state.h"
#include "ops/attention/mask/tile_lists.h"
#include "ops/attention/prepass.h"
#include "ops/attention/schedule/work_list.h"
#include "ops/attention/sm90/tiling.h"

namespace flashinfer_lite {

void Planner::prepass() const {
  constexpr int kMostBatchBlocks = 8192;  // For each tensor.
  const Kernel& kernel = choice.kernel;
  if (!kernel.has_prepass() || workload.requests == 0) return;
  const int64_t keys = workload.prepass_keys;
  const struct {
    bool is_copied;
    int64_t tokens, heads, dim;
  } tensors[] = {{kernel.copies_q, workload.tokens, workload.kv_heads * workload.group,
                  kernel.variant.qk_dim()},
                 {kernel.copies_k, keys, workload.kv_heads, kernel.variant.qk_dim()},
                 {kernel.copies_v, keys, workload.kv_heads, kernel.variant.v_dim()}};
  int64_t blocks = 0;
  for (int i = 0; i < 3; ++i) {
    if (const auto [is_copied, tokens, heads, dim] = tensors[i]; is_copied) {
      const int64_t head_sets = tokens * ceil_div<int64_t>(heads, kPrepassHeads);
      if (head_sets > INT32_MAX) {
        fail("k has ", tokens, " keys of ", heads, " heads; expected under 2^33 in all");
      }
      const int64_t needed =
          ceil_div<int64_t>(head_sets * (dim / 2 / prepass_width(dim)), kPrepassThreads);
      // A batch's blocks loop, since its tokens may be far fewer than there is room for.
      blocks += workload.is_batch() ? round_up<int64_t>(min_of<int64_t>(needed, kMostBatchBlocks),
                                                        workload.requests)
                                    : needed;
      plan.scratch.copies[i] = plan.scratch.reserve(tokens * heads * dim * 2);
    }
    plan.prepass_block_ends[i] = int(blocks);
  }
  plan.prepass = {.library = kernel.prepass_library(workload.variant),
                  .grid = {int(blocks), 1},
                  .block = {kPrepassThreads, 1}};
}

void Planner::mask_tiles(BatchParams& params) const {
  MaskTiles& mask = params.batch.mask_tiles;
  mask.tile_keys = hopper_tiling(choice.kernel.variant).tile_keys;
  const int64_t bits = packed_bits(params);
  const int most_keys = int(min_of<int64_t>(params.kv_capacity, bits));
  mask.list_pitch = 1 + max_of(ceil_div(most_keys, mask.tile_keys), 1) + kListLookahead;
  const int lists = first_list(params, params.batch.size, params.q_len);
  const int64_t entries = int64_t{lists} * mask.list_pitch;
  if (entries > INT32_MAX) {
    fail("a mask for ", params.q_len, " tokens and up to ", most_keys, " keys has ", entries,
         " tiles; expected under 2^31");
  }
  // A row's last tile is read whole, from any alignment.
  plan.scratch.mask_bits = plan.scratch.reserve(
      (ceil_div<int64_t>(bits + kMostMaskTileKeys, kWordBits) + 1) * sizeof(uint32_t));
  plan.scratch.mask_lists = plan.scratch.reserve(entries * sizeof(uint32_t));
  plan.mask_tiles = {
      .library = {&kMaskTilesSource}, .grid = {lists, 1}, .block = {kMaskThreads, 1}};
}

// Only the device knows which tiles were split, so there is a block for each that could be.
void Planner::combine_batch(BatchParams& params) const {
  Batch& batch = params.batch;
  const int v_dim = workload.variant.v_dim(), tasks = batch.stream_k_tasks + batch.list_tasks;
  // A Hopper block that lists the work for itself can also do the rest of this kernel's job.
  if (tasks == 0 && batch.work_list.is_made_by_each_block) return;
  const int stream_k_rows =
      (choice.schedule == ScheduleKind::kStreamK ? params.schedule : plan.decode_schedule)
          .tile_rows;
  batch.first_list_state = 2 * batch.stream_k_tasks * stream_k_rows;
  batch.states = batch.first_list_state + batch.list_tasks * choice.tile_rows;
  batch.has_combine_kernel = true;
  plan.scratch.reserve_states(batch.states, v_dim);
  plan.scratch.combine_tasks = plan.scratch.reserve(tasks * sizeof(CombineTask));

  // A wide tile gets several blocks for each task. More than four would not all be resident at
  // once.
  const int vectors = min_of(stream_k_rows, workload.most_rows()) * v_dim / kMergeWidth;
  const int64_t level_vectors = int64_t{params.q_len} * params.query_heads * v_dim / kMergeWidth;
  const int64_t task_vectors = batch.is_shared_level ? level_vectors / tasks : vectors / 2;
  const int slices = int(clamp_to<int64_t>(task_vectors / kCombineThreads, 1, 4));
  const int idle_row_blocks = min_of(ceil_div(gpu.sm_count, 4), params.q_len);
  plan.combine = {.library = combine_library(workload.variant),
                  .kernel = batch.is_shared_level,
                  .grid = {tasks + ceil_div(idle_row_blocks, slices), slices},
                  .block = {kCombineThreads, 1}};
}

AttentionPlan plan_attention(AttentionProblem& problem, const Gpu& gpu,
                             const PlanOverrides& overrides) {
  AttentionPlan plan;
  if (problem.params.q_len == 0) return plan;
  const Workload workload(problem);
  const Planner planner{workload, choose(workload, gpu, overrides), gpu, overrides, plan};
  planner.prepass();
  planner.fixed_grid(problem.params);
  return plan;
}

AttentionPlan plan_attention(BatchProblem& problem, const Gpu& gpu,
                             const PlanOverrides& overrides) {
  BatchParams& params = problem.params;
  AttentionPlan plan;
  if (params.q_len == 0) return plan;
  const Workload workload(problem);
  const Planner planner{workload, choose(workload, gpu, overrides), gpu, overrides, plan};
  planner.prepass();
  if (planner.choice.schedule == ScheduleKind::kFixedGrid) {
    planner.fixed_grid(params);
    params.batch.request_items = FastDivisor(params.schedule.items);
    return plan;
  }
  if (planner.choice.schedule == ScheduleKind::kClusterGrid) {
    planner.cluster_grid(params);
    return plan;
  }
  planner.choice.schedule == ScheduleKind::kStreamK ? planner.stream_k(params)
                                                    : planner.work_list(params);
  if (planner.choice.kernel.variant.skips_tiles) planner.mask_tiles(params);
  planner.combine_batch(params);
  return plan;
}

}  // namespace flashinfer_lite
