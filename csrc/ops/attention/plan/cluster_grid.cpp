#include "ops/attention/plan/cluster_grid.h"

#include "ops/attention/plan/plan.h"
#include "ops/attention/plan/tuning.h"
#include "ops/attention/sm80/tiling.h"

namespace flashinfer_lite {

static_assert(kLargestCluster == 1 << (kSplitClasses - 1));

std::optional<ClusterGrid> cluster_grid(const Workload& workload, const Kernel& kernel,
                                        const Gpu& gpu) {
  const Sm80Tiling tiling = sm80_tiling(kernel.variant);
  const std::optional<UnsplitWork> work = workload.grid_work(kernel, tiling.rows());
  if (!work || workload.requests > kWarpSize || work->blocks > kMostClusterGridBlocks ||
      tiling.shared_bytes(true) > gpu.shared_memory) {
    return {};
  }
  const int slices = value_slices(kernel.variant), tiles = work->blocks / slices;
  // Clusters fall unevenly on the GPCs, and the larger they are the more that costs. So they are
  // just large enough for one long request, and smaller still if it is likely to have company.
  const int request_blocks =
      ceil_div(max_of(workload.most_rows(), 1), tiling.rows()) * workload.kv_heads * slices;
  const int long_request_sms = gpu.sm_count * kSaturatingShare / min_of(workload.requests, 2);
  const int useful =
      std::min({ceil_div(long_request_sms, request_blocks),
                ceil_div(work->longest_keys, kFewestClusterSplitKeys), gpu.largest_cluster(),
                tiles * slices > kMostTilesInLargeClusters ? kSmallCluster : kLargestCluster});
  if (useful < 2) return {};
  const int cluster = int(std::bit_ceil(unsigned(useful)));
  const float largest_share = kLargestFairParts * slices / gpu.sm_count;
  const int blocks = most_cluster_grid_blocks(tiles, cluster, largest_share);
  // Blocks of unequal length would fill a second wave badly, and large clusters leave gaps.
  const bool has_room = tiling.resident_blocks(gpu.shared_memory, true) > 1
                            ? work->blocks <= gpu.sm_count
                            : !fills_most_sms(blocks * slices, gpu);
  if (!has_room || blocks > kMostClusterGridBlocks) return {};
  return {{tiles, cluster, blocks, largest_share}};
}

void Planner::cluster_grid(BatchParams& params) const {
  const AttentionVariant variant = choice.kernel.variant;
  const Sm80Tiling tiling = sm80_tiling(variant);
  const ClusterGrid grid = *flashinfer_lite::cluster_grid(workload, choice.kernel, gpu);
  const int busy_blocks = clamp_to(gpu.sm_count, grid.tiles, grid.blocks);
  params.schedule = {.grid = {FastDivisor(grid.cluster), FastDivisor(params.kv_heads)},
                     .tile_rows = choice.tile_rows,
                     .prefetch_keys = kPrefetchBytes / key_bytes(variant) / busy_blocks,
                     .largest_share = grid.largest_share,
                     .merge = SplitMerge::kCluster,
                     .fewer_stages = fills_most_sms(busy_blocks, gpu)};
  plan.attend = {.library = choice.kernel.library(),
                 .kernel = kAttendFixedGrid,
                 .grid = {grid.blocks, value_slices(variant)},
                 .block = {tiling.threads(), 1},
                 .shared_bytes = tiling.shared_bytes(true),
                 .cluster = grid.cluster};
}

}  // namespace flashinfer_lite
