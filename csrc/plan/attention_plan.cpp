#include "plan/attention_plan.h"

#include <algorithm>

#include "core/warp_tiling.h"
#include "core/work.h"

namespace flashinfer_lite {
namespace {

constexpr int kMostSplits = kWarpSize * kMergeBatch;  // What the merge kernel loads in one trip.

AttentionVariant warp_variant(AttentionVariant variant, int rows, const Gpu& gpu) {
  // Only the plain kernel has registers for 32 rows a warp.
  const bool may_take_128 = variant.v_dim() <= 128 && !variant.rope && !variant.modifiers;
  variant.family = rows <= 8                     ? Family::kWarpRows8
                   : rows <= 16                  ? Family::kWarpRows16
                   : rows <= 64 || !may_take_128 ? Family::kWarpRows64
                                                 : Family::kWarpRows128;
  variant.compact = warp_tiling(variant).shared_bytes(false) > gpu.shared_memory;
  return variant;
}

// The most keys that a tile of rows can see.
int longest_range(const AttentionParams& params, int tile_rows) {
  const Request request{params.q_len, params.kv_capacity};
  if (!params.causal) return visible_keys(params, request, 0).size();
  const int last = params.q_len - 1;
  const int first = max_of(last - tile_rows / params.group.value() - 1, 0);
  return params.kv_capacity - visible_keys(params, request, first).begin;
}

int heads_that_stay_in_l2(int kv_heads, int64_t bytes_per_head, const Gpu& gpu) {
  int heads = kv_heads;
  while (heads > 1 && (heads * bytes_per_head > gpu.l2_bytes * 2LL / 3 || kv_heads % heads != 0)) {
    --heads;
  }
  return heads;
}

struct Splitting {
  int splits;
  SplitMerge merge;
};

// Few rows: time is memory latency and bandwidth, so spread the keys over all SMs.
Splitting split_for_bandwidth(int blocks, int keys, int key_bytes, const WarpTiling& tiling,
                              bool may_cluster, const Gpu& gpu) {
  const int keys_per_trip = tiling.teams * tiling.tile_keys;
  const int useful = ceil_div(max_of(keys, 1), keys_per_trip);
  const int splits = clamp_to(gpu.sm_count / blocks, 1, min_of(useful, kMostSplits));
  const int cluster = int(min_of(std::bit_floor(unsigned(max_of(gpu.sm_count / blocks, 1))),
                                 std::bit_ceil(unsigned(min_of(useful, kLargestCluster)))));
  if (may_cluster && (keys <= 2048 || 10 * cluster >= 9 * splits)) {
    return {cluster, SplitMerge::kCluster};
  }
  return {splits, SplitMerge::kKernel};
}

// Many rows: time is arithmetic, and a split must save more of it than the merge costs.
Splitting split_for_arithmetic(int blocks, int keys, const Gpu& gpu) {
  constexpr int kFewestKeys = 256;
  return {clamp_to(min_of(2 * gpu.sm_count / blocks, keys / kFewestKeys), 1, kMostSplits),
          SplitMerge::kKernel};
}

Splitting follow_wishes(Splitting choice, const PlanWishes& wishes, bool may_cluster, int blocks) {
  if (wishes.splits > 0) choice.splits = min_of(wishes.splits, kMaxExtent / blocks);
  if (wishes.merge != SplitMerge::kNone && may_cluster) choice.merge = wishes.merge;
  if (choice.merge == SplitMerge::kCluster) {
    const int cluster = int(std::bit_floor(unsigned(min_of(choice.splits, kLargestCluster))));
    if (wishes.merge == SplitMerge::kCluster) choice.splits = cluster;
    if (choice.splits != cluster) choice.merge = SplitMerge::kKernel;
  }
  return choice.splits > 1 ? choice : Splitting{1, SplitMerge::kNone};
}

void plan_merge_kernel(const AttentionProblem& problem, AttentionPlan& plan) {
  const AttentionParams& params = problem.params;
  const int64_t rows = int64_t{params.q_len} * params.query_heads;
  const int64_t threads = rows * problem.variant.v_dim() / kMergeWidth
                          << params.schedule.merge_lanes_log2;
  plan.partial_states = rows * params.schedule.splits.value();
  plan.scratch_bytes = plan.partial_states * (problem.variant.v_dim() + 2) * sizeof(float);
  plan.merge_splits = {.variant = plan.attend.variant,
                       .kernel = kMergeSplits,
                       .grid = {int(ceil_div<int64_t>(threads, kMergeThreads)), 1},
                       .block = {kMergeThreads, 1}};
}

}  // namespace

AttentionPlan plan_attention(AttentionProblem& problem, const Gpu& gpu, const PlanWishes& wishes) {
  AttentionParams& params = problem.params;
  const int rows = params.q_len * params.group.value();
  if (rows == 0) return {};
  problem.variant = warp_variant(problem.variant, rows, gpu);
  problem.variant.compact |= wishes.tune[0] << 1;
  const AttentionVariant variant = problem.variant;
  const WarpTiling tiling = warp_tiling(variant);

  const int row_tiles = ceil_div(rows, tiling.rows());
  const int value_slices = ceil_div(variant.v_dim(), tiling.value_columns);
  const int blocks = row_tiles * params.kv_heads * value_slices;
  const int keys = longest_range(params, tiling.rows());
  const int key_bytes = (variant.qk_dim() + variant.v_dim()) * tiling.kv_bytes;
  const bool few_rows = tiling.teams > 1;
  const bool may_cluster =
      few_rows && gpu.has_clusters() && tiling.shared_bytes(true) <= gpu.shared_memory;
  const auto [splits, merge] = follow_wishes(
      few_rows ? split_for_bandwidth(blocks, keys, key_bytes, tiling, may_cluster, gpu)
               : split_for_arithmetic(blocks, keys, gpu),
      wishes, may_cluster, blocks);

  const int64_t bytes_per_head = row_tiles > 1 ? int64_t{keys} * key_bytes : 0;
  const int prefetch_bytes = wishes.tune[1] ? wishes.tune[1] * 1024 : 8 << 20;
  params.schedule = {
      .splits = FastDivisor(splits),
      .section_heads = FastDivisor(heads_that_stay_in_l2(params.kv_heads, bytes_per_head, gpu)),
      .row_tiles = FastDivisor(row_tiles),
      .tile_rows = tiling.rows(),
      .items = row_tiles * params.kv_heads * splits,
      .prefetch_keys = prefetch_bytes / key_bytes / blocks / splits,
      .merge = merge,
      .merge_lanes_log2 =
          uint8_t(std::bit_width(unsigned(ceil_div(min_of(splits, kMostSplits), kMergeBatch) - 1))),
      .tune = {wishes.tune[2], wishes.tune[3], wishes.tune[4]},
  };

  AttentionPlan plan;
  plan.attend = {.variant = key_of(variant),
                 .kernel = kAttend,
                 .grid = {params.schedule.items, value_slices},
                 .block = {tiling.threads(), 1},
                 .shared_bytes = tiling.shared_bytes(merge == SplitMerge::kCluster),
                 .cluster = merge == SplitMerge::kCluster ? splits : 1};
  if (merge == SplitMerge::kKernel) plan_merge_kernel(problem, plan);
  return plan;
}

std::vector<VariantKey> attention_variants(AttentionVariant variant, const Gpu& gpu) {
  std::vector<VariantKey> keys;
  for (int rows : {8, 16, 64, 128}) {
    const VariantKey key = key_of(warp_variant(variant, rows, gpu));
    if (std::ranges::find(keys, key) == keys.end()) keys.push_back(key);
  }
  return keys;
}

}  // namespace flashinfer_lite
