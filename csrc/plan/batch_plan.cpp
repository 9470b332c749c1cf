#include "plan/batch_plan.h"

#include <numeric>

#include "core/hopper_tiling.h"
#include "core/warp_tiling.h"

namespace flashinfer_lite {
namespace {

// A batch whose requests all have so few rows needs no list.
constexpr int kMostShareRows = 32;

// What the blocks of a kernel that takes shares are like. The last two are in keys.
struct ShareTaker {
  int tile_rows, slices, blocks_per_sm;
  int granule, overhead, shortest;
};

bool is_mla(AttentionVariant variant) { return variant.tail_dim() > 0; }

bool hopper_serves_mla(const Gpu& gpu) {
  return gpu.capability == 90 && gpu.shared_memory >= kHopperSharedMemory;
}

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
  const int box = pages.table ? std::gcd(pages.size.value(), tile_keys) : tile_keys;
  return box % kGroupSize == 0 && params.kv_capacity > 0 ? box : 0;
}

// The convert kernel knows no lengths, so it would waste its time on a cache with room to spare.
bool are_all_slots_used(const BatchParams& params) {
  const Batch& batch = params.batch;
  const bool is_ragged = batch.kv_ends.data == batch.kv_begins.data + batch.kv_begins.stride;
  return !batch.pages.table && !batch.kv_lens && (is_ragged || !batch.kv_ends) &&
         int64_t{batch.pages.count} * batch.pages.size.value() < kMaxExtent;
}

KernelChoices list_kernels(const BatchProblem& problem, int rows, const Gpu& gpu,
                           KernelChoice wish) {
  const AttentionVariant variant = problem.variant;
  const BatchParams& params = problem.params;
  const bool earns_conversion =
      wish == KernelChoice::kHopper ||
      rows_of(params, {params.q_len}) > int64_t{kHopperRows} * params.batch.size;
  const bool reads_keys =
      !variant.rope && (!is_fp8(variant.kv) || (are_all_slots_used(params) && earns_conversion));
  if (wish != KernelChoice::kWarp && hopper_can_serve(variant, gpu) && reads_keys &&
      params.kv_capacity > 0) {
    return hopper_kernels(variant);
  }
  return warp_kernels(variant, max_of(rows, kMostShareRows), gpu);
}

int resident_blocks(const WarpTiling& tiling, const Gpu& gpu) {
  return 2 * (tiling.shared_bytes(false) + 1024) <= gpu.shared_memory ? tiling.blocks_per_sm() : 1;
}

void plan_list(BatchProblem& problem, AttentionVariant kernel, int rows, const Gpu& gpu,
               BatchPlan& plan) {
  BatchParams& params = problem.params;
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
    schedule.box_keys = box_keys(params, tiling.tile_keys);
    launch = {.block = {kHopperThreads, 1}, .shared_bytes = tiling.shared_bytes()};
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
  launch.grid[0] = workers;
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
  rule.shortest = in_granules(taker.shortest);

  // A second block on an SM covers the first one's trips between requests. With few requests, its
  // place is better left to the next kernel, to prefetch.
  const bool are_many = int64_t{params.batch.size} * lanes * taker.slices > gpu.sm_count;
  const int blocks = gpu.sm_count * (are_many ? taker.blocks_per_sm : 1) / taker.slices;
  rule.shares = int(clamp_to<int64_t>(min_of<int64_t>(blocks / lanes, most_cost() / rule.shortest),
                                      1, kMostShares));
  params.batch.share_merges = rule.shares * lanes;
  plan.share_schedule = {.tile_rows = taker.tile_rows,
                         .prefetch_keys = kPrefetchBytes / key_bytes(problem.variant) /
                                          (rule.shares * params.kv_heads),
                         .short_rings = rule.shares * lanes * taker.slices > gpu.sm_count * 3 / 4};
  return rule.shares * lanes;
}

void plan_warp_shares(BatchProblem& problem, AttentionVariant kernel, int rows, const Gpu& gpu,
                      BatchPlan& plan) {
  const WarpTiling tiling = warp_tiling(kernel);
  const int trip_keys = tiling.teams * tiling.tile_keys, slices = value_slices(kernel);
  const int blocks = plan_shares(
      problem,
      {tiling.rows(), slices, resident_blocks(tiling, gpu), tiling.tile_keys, trip_keys, trip_keys},
      rows, gpu, plan);
  const bool takes_own_sm = gpu.has_pdl() && blocks * slices <= gpu.sm_count;
  plan.attend_shares = {
      .variant = key_of(kernel),
      .grid = {blocks, slices},
      .block = {tiling.threads(), 1},
      .shared_bytes = max_of(tiling.shared_bytes(false), takes_own_sm ? over_half_an_sm(gpu) : 0)};
}

void plan_hopper_mla(BatchProblem& problem, const Gpu& gpu, BatchPlan& plan) {
  BatchParams& params = problem.params;
  const int tokens =
      problem.knows_q_len ? problem.expected_q_len : params.q_len / max_of(params.batch.size, 1);
  params.batch.share.most_rows = kMaxExtent;
  const int blocks =
      plan_shares(problem, {kConsumerRows, 1, 1, kMlaTileKeys, kMlaTileKeys, kMlaTileKeys},
                  rows_of(params, {max_of(tokens, 1)}), gpu, plan);
  plan.share_schedule.box_keys = box_keys(params, kMlaTileKeys);
  plan.attend_shares = {.variant = key_of(with_family(problem.variant, Family::kHopperMla)),
                        .grid = {blocks, 1},
                        .block = {kMlaThreads, 1},
                        .shared_bytes = kHopperSharedMemory};
}

void plan_kernels(BatchProblem& problem, const Gpu& gpu, KernelChoice wish, BatchPlan& plan) {
  BatchParams& params = problem.params;
  Batch& batch = params.batch;
  const AttentionVariant variant = problem.variant;
  if (is_mla(variant) && hopper_serves_mla(gpu) && wish != KernelChoice::kWarp) {
    return plan_hopper_mla(problem, gpu, plan);
  }
  const int group = params.group.value(), rows = problem.expected_q_len * group;
  KernelChoices kernels = list_kernels(problem, rows, gpu, wish);
  const bool on_hopper = kernels.attend.family == Family::kHopper;
  const bool may_share = !is_mla(variant) && !(on_hopper && wish == KernelChoice::kHopper);
  if (may_share && rows <= kMostShareRows) {
    kernels = warp_kernels(variant, min_of(rows, 2 * kGroupSize), gpu);
    batch.share.most_rows = kMaxExtent;
    plan_warp_shares(problem, kernels.attend, rows, gpu, plan);
  } else {
    plan_list(problem, kernels.attend, rows, gpu, plan);
    // The warp kernel could not read what is converted for the Hopper kernel.
    if (may_share && batch.q_indptr && group <= 2 * kGroupSize &&
        !(on_hopper && kernels.converts())) {
      const AttentionVariant few_rows = warp_kernels(variant, group, gpu).attend;
      batch.share.most_rows = warp_tiling(few_rows).rows();
      batch.overlaps_list = true;
      plan_warp_shares(problem, few_rows, group, gpu, plan);
    }
  }
  if (kernels.converts()) {
    const int64_t slots = int64_t{batch.pages.count} * batch.pages.size.value();
    plan.convert = plan_conversion(variant, params, slots, kernels, plan.scratch);
  }
}

}  // namespace

BatchPlan plan_attention(BatchProblem& problem, const Gpu& gpu, const PlanWishes& wishes) {
  BatchParams& params = problem.params;
  Batch& batch = params.batch;
  BatchPlan plan;
  if (params.q_len == 0) return plan;
  problem.variant.batched = true;
  plan_kernels(problem, gpu, wishes.kernel, plan);

  const int v_dim = problem.variant.v_dim(), merges = batch.share_merges + batch.list_merges;
  batch.first_list_state = 2 * batch.share_merges * plan.share_schedule.tile_rows;
  plan.scratch.reserve_states(
      batch.first_list_state + int64_t{batch.list_merges} * plan.list_schedule.tile_rows, v_dim);
  plan.merges_at = plan.scratch.reserve(merges * sizeof(Work));
  // Enough blocks that a thread merges few vectors, where only shares wait for it.
  constexpr int kMostFinishSlices = 8;
  const int rows = min_of(plan.share_schedule.tile_rows, rows_of(params, {problem.expected_q_len}));
  const int slices = plan.list.is_empty() ? rows * v_dim / kMergeWidth / kBatchStepThreads : 1;
  plan.finish = {.variant = steps_key(problem.variant),
                 .kernel = kFinishBatch,
                 .grid = {max_of(merges, min_of(gpu.sm_count, params.q_len)),
                          clamp_to(slices, 1, kMostFinishSlices)},
                 .block = {kBatchStepThreads, 1}};
  return plan;
}

std::vector<VariantKey> batch_variants(AttentionVariant variant, const Gpu& gpu) {
  variant.batched = true;
  std::vector<KernelChoices> choices;
  if (is_mla(variant) && hopper_serves_mla(gpu)) {
    choices.push_back({with_family(variant, Family::kHopperMla)});
  } else {
    for (int rows : {8, 16, 64, 128}) {
      if (!is_mla(variant) || rows > kMostShareRows)
        choices.push_back(warp_kernels(variant, rows, gpu));
    }
    if (hopper_can_serve(variant, gpu) && !variant.rope) choices.push_back(hopper_kernels(variant));
  }
  std::vector<VariantKey> keys = keys_of(variant, choices);
  keys.push_back(steps_key(variant));
  return keys;
}

}  // namespace flashinfer_lite
