// A grid whose items follow from shapes: how far to split the keys, and where the splits meet.
#include "ops/attention/plan/plan.h"
#include "ops/attention/plan/tuning.h"
#include "ops/attention/sm80/tiling.h"
#include "ops/attention/sm90/tiling.h"

namespace flashinfer_lite {
namespace {

static_assert(kMostSplits == kWarpSize * kMergeBatch);

struct Splitting {
  int splits = 1;
  SplitMerge merge = SplitMerge::kKernel;
};

// With few rows, the time is DRAM's latency and bandwidth, so the keys are spread over the SMs.
Splitting split_for_bandwidth(const UnsplitWork& work, const Sm80Tiling& tiling,
                              int largest_cluster, const Gpu& gpu) {
  const int keys = work.longest_keys;
  const int steps = ceil_div(max_of(keys, 1), tiling.kv_warps * tiling.tile_keys);
  const auto splits_over = [&](int sms) {
    return clamp_to(sms / work.blocks, 1, min_of(steps, kMostSplits));
  };
  int splits = splits_over(gpu.sm_count);
  // Under PDL, the combine kernel's blocks crowd onto whichever SMs are idle, so leaving a few idle
  // is worst. Leaving half idle lets the next call start there. That needs about half of the SMs to
  // be really busy, which is not certain if some blocks may have no keys.
  const int half = splits_over(gpu.sm_count / 2);
  const int64_t bytes = int64_t{keys} * work.key_bytes * work.blocks;
  if (gpu.has_pdl() && work.shortest_keys > 0 && splits * work.blocks < gpu.sm_count &&
      9 * half * work.blocks >= 4 * gpu.sm_count &&
      bytes <= (tiling.kv_bytes == 2 ? kHalfGpuBytes : kHalfGpuFp8Bytes)) {
    splits = half;
  }
  if (largest_cluster == 1) return {splits};

  // Clusters of two fit on any two SMs. Larger ones leave gaps in each GPC, and past three quarters
  // of the SMs they would double up on some.
  const int room = max_of(gpu.sm_count * 3 / 4 / work.blocks, min_of(splits, 2));
  const int cluster = int(min_of(std::bit_floor(unsigned(room)),
                                 std::bit_ceil(unsigned(min_of(steps, largest_cluster)))));
  const bool is_short =
      keys <= kOneLaunchKeys || int64_t{keys} * work.key_bytes <= cluster * kClusterBlockBytes;
  return is_short || cluster >= splits ? Splitting{cluster, SplitMerge::kCluster}
                                       : Splitting{splits};
}

Splitting overridden(Splitting chosen, const PlanOverrides& overrides, int largest_cluster,
                     int blocks) {
  if (overrides.splits > 0) chosen.splits = min_of(overrides.splits, kMaxExtent / blocks);
  if (overrides.merge != SplitMerge::kNone && largest_cluster > 1) chosen.merge = overrides.merge;
  if (chosen.merge == SplitMerge::kCluster) {
    const int cluster = int(std::bit_floor(unsigned(min_of(chosen.splits, largest_cluster))));
    if (overrides.merge == SplitMerge::kCluster) chosen.splits = cluster;
    if (chosen.splits != cluster) chosen.merge = SplitMerge::kKernel;
  }
  return chosen.splits > 1 ? chosen : Splitting{1, SplitMerge::kNone};
}

// `workers` is the number of persistent blocks, or 0 if there is a block for each item.
Schedule make_schedule(const AttentionParams& params, const UnsplitWork& work, int tile_rows,
                       Splitting splitting, int workers, const Gpu& gpu) {
  const auto [splits, merge] = splitting;
  // Rounds and sections both run back and forth. If a section were about one round long, the same
  // workers would get every long item.
  const int fewest_items = work.shortest_keys < work.longest_keys ? workers * 3 / 2 : 0;
  const int prefetch_bytes = merge == SplitMerge::kCluster ? kPrefetchBytes / 2 : kPrefetchBytes;
  return {
      .grid = item_grid(params.kv_heads, work, splits, fewest_items, gpu.l2_bytes),
      .tile_rows = tile_rows,
      .items = work.row_tiles * params.kv_heads * splits,
      .prefetch_keys = prefetch_bytes / work.key_bytes / (work.blocks * splits),
      .merge = merge,
      .merge_lanes_log2 =
          uint8_t(std::bit_width(unsigned(ceil_div(min_of(splits, kMostSplits), kMergeBatch) - 1))),
  };
}

Launch plan_hopper(const Planner& planner, const UnsplitWork& work, AttentionParams& params) {
  const auto& [workload, choice, gpu, overrides, plan] = planner;
  const HopperTiling tiling = hopper_tiling(choice.kernel.variant);
  const int cluster = ceil_div(choice.tile_rows, kHopperRows), workers = gpu.sm_count / cluster;
  // Tiles of 64 rows wait on DRAM, which half of the SMs already saturate.
  const int useful_workers = choice.tile_rows == kConsumerRows ? ceil_div(workers, 2) : workers;
  const int splits = splits_for_arithmetic(work, useful_workers, cluster, kMostSplitWaves);
  params.schedule = make_schedule(params, work, choice.tile_rows,
                                  overridden({splits}, overrides, 1, work.blocks), workers, gpu);
  params.schedule.box_keys = tiling.tile_keys / cluster;
  return {.library = choice.kernel.library(),
          .grid = {min_of(params.schedule.items, workers) * cluster, 1},
          .block = {tiling.threads(), 1},
          .shared_bytes = tiling.shared_bytes(),
          .cluster = cluster};
}

Launch plan_warp(const Planner& planner, const UnsplitWork& work, AttentionParams& params) {
  const auto& [workload, choice, gpu, overrides, plan] = planner;
  const Sm80Tiling tiling = sm80_tiling(choice.kernel.variant);
  const bool has_few_rows = tiling.kv_warps > 1;
  const bool may_cluster =
      has_few_rows && gpu.has_clusters() && tiling.shared_bytes(true) <= gpu.shared_memory;
  const int largest_cluster = may_cluster ? gpu.largest_cluster() : 1;
  const Splitting splitting = overridden(
      has_few_rows ? split_for_bandwidth(work, tiling, largest_cluster, gpu)
                   : Splitting{splits_for_arithmetic(work, 2 * gpu.sm_count, 1, kMostSplitWaves)},
      overrides, largest_cluster, work.blocks);
  params.schedule = make_schedule(params, work, choice.tile_rows, splitting, 0, gpu);

  const bool in_cluster = splitting.merge == SplitMerge::kCluster;
  const int blocks = work.blocks * splitting.splits, slices = value_slices(choice.kernel.variant);
  params.schedule.fewer_stages = fills_most_sms(blocks, gpu);
  const bool takes_own_sm = has_few_rows && gpu.has_pdl() &&
                            splitting.merge == SplitMerge::kKernel && blocks <= gpu.sm_count;
  return {.library = choice.kernel.library(),
          .kernel = kAttendFixedGrid,
          .grid = {blocks / slices, slices},
          .block = {tiling.threads(), 1},
          .shared_bytes =
              max_of(tiling.shared_bytes(in_cluster), takes_own_sm ? over_half_an_sm(gpu) : 0),
          .cluster = in_cluster ? splitting.splits : 1};
}

}  // namespace

void Planner::fixed_grid(AttentionParams& params) const {
  const UnsplitWork work = *workload.grid_work(choice.kernel, choice.tile_rows);
  plan.attend =
      choice.kernel.is_warp() ? plan_warp(*this, work, params) : plan_hopper(*this, work, params);
  if (params.schedule.merge != SplitMerge::kKernel) return;
  const int v_dim = workload.variant.v_dim();
  const int64_t rows = int64_t{params.q_len} * params.query_heads;
  const int64_t threads = rows * v_dim / kMergeWidth << params.schedule.merge_lanes_log2;
  plan.scratch.reserve_states(rows * params.schedule.grid.splits.value(), v_dim);
  plan.combine = {.library = plan.attend.library,
                  .kernel = kCombineSplits,
                  .grid = {int(ceil_div<int64_t>(threads, kMergeThreads)), 1},
                  .block = {kMergeThreads, 1}};
}

}  // namespace flashinfer_lite
