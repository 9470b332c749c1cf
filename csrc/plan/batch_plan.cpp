#include "plan/batch_plan.h"

#include <numeric>

#include "core/convert_params.h"
#include "core/hopper_tiling.h"
#include "core/warp_tiling.h"
#include "plan/attention_plan.h"

namespace flashinfer_lite {
namespace {

// A batch whose requests all have so few rows needs no list.
constexpr int kMostShareRows = 32;

// On average, for blocks to work in pairs: those halve the traffic from L2, but pad rows further.
constexpr int kFewestPairRows = 512;

// The Hopper kernel needs K and V converted for RoPE or fp8, into scratch memory with room for
// every key that the metadata could name. Past this, and past one key for each query, the warp
// kernel serves.
constexpr int kMostConvertedBytes = 512 << 20;

// What the blocks of a kernel that takes shares are like. The second line is in keys.
struct ShareTaker {
  int tile_rows, slices, blocks_per_sm;
  int granule, overhead, shortest, longest_whole;
};

bool is_mla(AttentionVariant variant) { return variant.tail_dim() > 0; }

AttentionVariant with_family(AttentionVariant variant, Family family) {
  variant.family = family;
  return variant;
}

VariantKey steps_key(AttentionVariant variant) {
  return key_of(AttentionVariant{.family = Family::kBatchSteps, .v_octets = variant.v_octets});
}

// The copy engine writes its swizzle in groups of 8 rows.
int box_keys(const BatchParams& params, int tile_keys) {
  const KvPages& pages = params.batch.pages;
  const int box = pages.table ? std::gcd(pages.size.value(), tile_keys & -tile_keys) : tile_keys;
  return box % kGroupSize == 0 && params.kv_capacity > 0 ? box : 0;
}

KernelChoices list_kernels(const BatchProblem& problem, int rows, const Gpu& gpu,
                           KernelChoice wish) {
  const AttentionVariant variant = problem.variant;
  const BatchParams& params = problem.params;
  const KernelChoices on_warps = warp_kernels(variant, max_of(rows, kMostShareRows), gpu);
  if (wish == KernelChoice::kWarp || !hopper_can_serve(variant, gpu) || params.kv_capacity == 0 ||
      params.batch.size == 0) {
    return on_warps;
  }
  KernelChoices kernels = hopper_kernels(variant);
  if (!kernels.converts()) return kernels;
  // K and V share their pages, so either both leave a table behind or neither does.
  if (params.batch.pages.table && !kernels.conversion.k) return on_warps;
  kernels.conversion.v |= bool(params.batch.pages.table);
  const bool earns_conversion =
      wish == KernelChoice::kHopper ||
      rows_of(params, {params.q_len}) > int64_t{kHopperRows} * params.batch.size;
  const int64_t bytes_a_key = int64_t{params.kv_heads} * 2 * (variant.qk_dim() + variant.v_dim());
  const int64_t most_keys = max_of<int64_t>(kMostConvertedBytes / bytes_a_key, params.q_len);
  return earns_conversion && nameable_keys(params.batch) <= most_keys ? kernels : on_warps;
}

int resident_blocks(const WarpTiling& tiling, const Gpu& gpu) {
  return 2 * (tiling.shared_bytes(false) + 1024) <= gpu.shared_memory ? tiling.blocks_per_sm() : 1;
}

void plan_list(BatchProblem& problem, const KernelChoices& kernels, int rows, bool wants_pairs,
               const Gpu& gpu, BatchPlan& plan) {
  BatchParams& params = problem.params;
  const AttentionVariant kernel = kernels.attend;
  const int64_t all_rows = rows_of(params, {params.q_len});
  const auto most_items = [&](int tile_rows) {
    return (all_rows / tile_rows + min_of(params.batch.size, params.q_len)) * params.kv_heads;
  };
  const bool may_split = params.kv_capacity >= 2 * kFewestSplitKeys;
  Schedule& schedule = plan.list_schedule;
  Launch& launch = plan.attend_list;
  int workers = gpu.sm_count;
  if (kernel.family == Family::kHopper) {
    const HopperTiling tiling = hopper_tiling(kernel);
    const bool is_small = most_items(kConsumerRows) <= workers && !may_split;
    schedule.tile_rows = rows <= kConsumerRows || is_small ? kConsumerRows : kHopperRows;
    const bool are_long = all_rows >= int64_t{kFewestPairRows} * params.batch.size &&
                          rows >= kFewestPairRows && (params.group.value() > 1 || !params.causal);
    const int cluster = (are_long || wants_pairs) && workers % 2 == 0 ? 2 : 1;
    if (cluster > 1) schedule.tile_rows = cluster * kHopperRows;
    workers /= cluster;
    const int own_keys = tiling.tile_keys / cluster;
    schedule.box_keys = kernels.converts() ? own_keys : box_keys(params, own_keys);
    launch = {
        .block = {kHopperThreads, 1}, .shared_bytes = tiling.shared_bytes(), .cluster = cluster};
  } else {
    const WarpTiling tiling = warp_tiling(kernel);
    schedule.tile_rows = tiling.rows();
    launch = {.grid = {0, value_slices(kernel)},
              .block = {tiling.threads(), 1},
              .shared_bytes = tiling.shared_bytes(false)};
    workers = ceil_div(workers * resident_blocks(tiling, gpu), launch.grid[1]);
  }
  if (!may_split) workers = int(clamp_to<int64_t>(most_items(schedule.tile_rows), 1, workers));
  launch.variant = key_of(kernel);
  launch.grid[0] = workers * launch.cluster;
  params.batch.list_merges = may_split ? kListWaves * workers : 0;
  plan.list = {.variant = steps_key(kernel),
               .kernel = kListWork,
               .grid = {1, 1},
               .block = {kBatchStepThreads, 1}};
  plan.key_bytes = key_bytes(kernel);
  plan.l2_bytes = gpu.l2_bytes;
  plan.list_at = plan.scratch.reserve(sizeof(WorkList) + sizeof(ListEntry) * params.batch.size);
}

// Returns the number of blocks.
int plan_shares(BatchProblem& problem, const ShareTaker& taker, int rows, const Gpu& gpu,
                BatchPlan& plan) {
  BatchParams& params = problem.params;
  ShareRule& rule = params.batch.share;
  const int most_lanes = max_of(gpu.sm_count / taker.slices / params.kv_heads, 1);
  const int row_lanes = clamp_to(ceil_div(rows, taker.tile_rows), 1, most_lanes);
  const int lanes = row_lanes * params.kv_heads, pass_rows = row_lanes * taker.tile_rows;
  rule.row_lanes = FastDivisor(row_lanes);
  rule.lanes = FastDivisor(lanes);
  rule.pass_rows = FastDivisor(pass_rows);

  const int64_t passes = params.batch.size + rows_of(params, {params.q_len}) / pass_rows;
  const auto in_granules = [&](int keys) { return ((keys - 1) >> rule.granule_log2) + 1; };
  const auto most_cost = [&] {
    return passes * (in_granules(taker.overhead) + in_granules(params.kv_capacity));
  };
  rule.granule_log2 = bit_width(taker.granule - 1);
  while (most_cost() >= kMaxExtent) ++rule.granule_log2;
  rule.overhead = in_granules(taker.overhead);
  rule.longest_whole = in_granules(taker.longest_whole);
  rule.shortest_log2 = bit_width(in_granules(taker.shortest) - 1);

  // A second block on an SM covers the first one's trips between requests, if there are many.
  const int64_t fewest_passes =
      max_of(params.batch.size, rows_of(params, {params.q_len}) / pass_rows);
  const bool are_many = fewest_passes * lanes * taker.slices > 4 * gpu.sm_count;
  const int blocks = gpu.sm_count * (are_many ? taker.blocks_per_sm : 1) / taker.slices;
  rule.shares = int(clamp_to<int64_t>(
      min_of<int64_t>(blocks / lanes, most_cost() >> rule.shortest_log2), 1, kMostShares));
  // A share then has two starts at most, and counting them would only make its keys uneven.
  if (2 * fewest_passes <= rule.shares) rule.overhead = 0;
  params.batch.share_merges = rule.shares * lanes;
  plan.share_schedule = {.tile_rows = taker.tile_rows,
                         .prefetch_keys = kPrefetchBytes / key_bytes(problem.variant) /
                                          (rule.shares * params.kv_heads),
                         .short_rings = fills_most_sms(rule.shares * lanes * taker.slices, gpu)};
  return rule.shares * lanes;
}

void plan_warp_shares(BatchProblem& problem, AttentionVariant kernel, int rows, const Gpu& gpu,
                      BatchPlan& plan) {
  const WarpTiling tiling = warp_tiling(kernel);
  const int trip_keys = tiling.teams * tiling.tile_keys, slices = value_slices(kernel);
  const int blocks = plan_shares(problem,
                                 {tiling.rows(), slices, resident_blocks(tiling, gpu),
                                  tiling.tile_keys, 3 * trip_keys, trip_keys, 3 * trip_keys},
                                 rows, gpu, plan);
  const bool takes_own_sm = gpu.has_pdl() && blocks * slices <= gpu.sm_count;
  plan.attend_shares = {
      .variant = key_of(kernel),
      .grid = {blocks, slices},
      .block = {tiling.threads(), 1},
      .shared_bytes = max_of(tiling.shared_bytes(false), takes_own_sm ? over_half_an_sm(gpu) : 0)};
}

// Finding and merging shares takes about 3 us. That buys nothing if there is a single request, or
// if no request can hold up a block for long.
bool suits_fixed_grid(const BatchProblem& problem, const Gpu& gpu, const PlanWishes& wishes) {
  constexpr int kMostBlockBytes = 512 << 10;
  const BatchParams& params = problem.params;
  const Request longest{params.batch.request_tokens, params.kv_capacity};
  const int64_t bytes = int64_t{request_keys(params, longest).size()} * key_bytes(problem.variant);
  const int64_t splits = max_of<int64_t>(
      gpu.sm_count / max_of<int64_t>(int64_t{params.batch.size} * params.kv_heads, 1), 1);
  return !params.batch.q_indptr &&
         (params.batch.size == 1 || bytes <= splits * kMostBlockBytes || wishes.splits > 0);
}

void plan_fixed_grid(BatchParams& params, AttentionVariant kernel, const Gpu& gpu,
                     const PlanWishes& wishes, BatchPlan& plan) {
  plan.attend_shares = plan_warp(params, params.batch.size, kernel, gpu, wishes);
  plan.attend_shares.kernel = kAttendFixedGrid;
  plan.share_schedule = params.schedule;
  params.batch.request_items = FastDivisor(params.schedule.items);
  plan.finish = plan_merge_kernel(params, key_of(kernel), plan.scratch);
}

void plan_hopper_mla(BatchProblem& problem, const Gpu& gpu, BatchPlan& plan) {
  BatchParams& params = problem.params;
  const int tokens =
      problem.knows_q_len ? problem.expected_q_len : params.q_len / max_of(params.batch.size, 1);
  params.batch.share.most_rows = kMaxExtent;
  // Many rows make both a start and a cut dearer: their queries and states are larger than a tile.
  const int rows = rows_of(params, {max_of(tokens, 1)}), many = rows >= kConsumerRows;
  const ShareTaker taker{.tile_rows = kConsumerRows,
                         .slices = 1,
                         .blocks_per_sm = 1,
                         .granule = kMlaTileKeys,
                         .overhead = (2 + many) * kMlaTileKeys,
                         .shortest = (1 + many) * kMlaTileKeys,
                         .longest_whole = (4 + 6 * many) * kMlaTileKeys};
  const int blocks = plan_shares(problem, taker, rows, gpu, plan);
  plan.share_schedule.prefetch_keys =
      2 * params.batch.size <= params.batch.share.shares ? kMlaTileKeys : 0;
  plan.share_schedule.box_keys = box_keys(params, kMlaTileKeys);
  plan.attend_shares = {.variant = key_of(with_family(problem.variant, Family::kHopperMla)),
                        .grid = {blocks, 1},
                        .block = {kMlaThreads, 1},
                        .shared_bytes = kHopperSharedMemory};
}

// A small batch finishes soonest in tiles of few rows, although each rereads its keys from L2.
// These bounds count every request as long as the longest could be, so they are wider where lengths
// may differ.
bool is_small(const BatchProblem& problem, const Gpu& gpu) {
  const BatchParams& params = problem.params;
  const int64_t tiles =
      (rows_of(params, {params.q_len}) / kFewRows + int64_t{params.batch.size}) * params.kv_heads;
  const int keys = request_keys(params, {params.q_len, params.kv_capacity}).size();
  const bool may_be_uneven = params.batch.q_indptr && params.batch.size > 1;
  const int64_t most_bytes = gpu.l2_bytes * (may_be_uneven ? 2LL : 1LL);
  return tiles <= 2 * gpu.sm_count && tiles * keys * key_bytes(problem.variant) <= most_bytes;
}

void plan_kernels(BatchProblem& problem, const Gpu& gpu, const PlanWishes& wishes,
                  BatchPlan& plan) {
  const KernelChoice wish = wishes.kernel;
  BatchParams& params = problem.params;
  Batch& batch = params.batch;
  const AttentionVariant variant = problem.variant;
  if (is_mla(variant) && runs_wgmma(gpu) && wish != KernelChoice::kWarp) {
    return plan_hopper_mla(problem, gpu, plan);
  }
  const int group = params.group.value(), rows = problem.expected_q_len * group;
  KernelChoices kernels = list_kernels(problem, rows, gpu, wish);
  const bool on_hopper = kernels.attend.family == Family::kHopper;
  const bool may_share = !is_mla(variant) && !(on_hopper && wish == KernelChoice::kHopper);
  const bool are_short = rows <= kMostShareRows;
  if (may_share && (are_short || (wish == KernelChoice::kAny && is_small(problem, gpu)))) {
    kernels = warp_kernels(variant, min_of(rows, kFewRows), gpu);
    batch.share.most_rows = kMaxExtent;
    suits_fixed_grid(problem, gpu, wishes)
        ? plan_fixed_grid(params, kernels.attend, gpu, wishes, plan)
        : plan_warp_shares(problem, kernels.attend, are_short ? rows : kFewRows, gpu, plan);
  } else {
    plan_list(problem, kernels, rows, wishes.merge == SplitMerge::kCluster, gpu, plan);
    // The warp kernel takes no fp8 queries, and those for the Hopper kernel stay fp8.
    if (may_share && batch.q_indptr && group <= kFewRows && !(on_hopper && is_fp8(variant.q))) {
      const AttentionVariant few_rows = warp_kernels(variant, group, gpu).attend;
      batch.share.most_rows = warp_tiling(few_rows).rows();
      batch.overlaps_list = true;
      plan_warp_shares(problem, few_rows, group, gpu, plan);
    }
  }
  if (kernels.converts() && batch.size > 0) {
    plan.convert =
        plan_conversion(variant, params, nameable_keys(batch), batch.size, kernels, plan.scratch);
    plan.converts_for_shares = !on_hopper || plan.list.is_empty();
  }
}

void plan_finish(BatchProblem& problem, const Gpu& gpu, BatchPlan& plan) {
  Batch& batch = problem.params.batch;
  const int v_dim = problem.variant.v_dim(), merges = batch.share_merges + batch.list_merges;
  batch.first_list_state = 2 * batch.share_merges * plan.share_schedule.tile_rows;
  batch.states = batch.first_list_state + batch.list_merges * plan.list_schedule.tile_rows;
  plan.scratch.reserve_states(batch.states, v_dim);
  plan.merges_at = plan.scratch.reserve(merges * sizeof(MergeTask));

  // A tile is merged by a block for each split, or by several if it is wide and has few splits.
  // More than four would not all be resident at once.
  const int rows =
      min_of(plan.share_schedule.tile_rows, rows_of(problem.params, {problem.expected_q_len}));
  const int splits = clamp_to(batch.share.shares / max_of(batch.size, 1), 2, 8);
  const int slices = clamp_to(rows * v_dim / kMergeWidth / kBatchStepThreads / splits, 1, 4);
  const int idle_row_blocks = min_of(ceil_div(gpu.sm_count, 4), problem.params.q_len);
  plan.finish = {.variant = steps_key(problem.variant),
                 .kernel = kFinishBatch,
                 .grid = {merges + ceil_div(idle_row_blocks, slices), slices},
                 .block = {kBatchStepThreads, 1}};
}

}  // namespace

BatchPlan plan_attention(BatchProblem& problem, const Gpu& gpu, const PlanWishes& wishes) {
  BatchParams& params = problem.params;
  BatchPlan plan;
  if (params.q_len == 0) return plan;
  problem.variant.batched = true;
  plan_kernels(problem, gpu, wishes, plan);

  if (plan.attend_shares.kernel != kAttendFixedGrid) plan_finish(problem, gpu, plan);
  return plan;
}

std::vector<VariantKey> batch_variants(AttentionVariant variant, const Gpu& gpu) {
  variant.batched = true;
  std::vector<KernelChoices> choices;
  if (is_mla(variant) && runs_wgmma(gpu)) {
    choices.push_back({with_family(variant, Family::kHopperMla)});
  } else {
    for (int rows : {8, 16, 64, 128}) {
      if (!is_mla(variant) || rows > kMostShareRows)
        choices.push_back(warp_kernels(variant, rows, gpu));
    }
    if (hopper_can_serve(variant, gpu)) choices.push_back(hopper_kernels(variant));
  }
  std::vector<VariantKey> keys = keys_of(variant, choices);
  keys.push_back(steps_key(variant));
  return keys;
}

}  // namespace flashinfer_lite
