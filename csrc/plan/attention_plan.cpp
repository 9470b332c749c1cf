#include "plan/attention_plan.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/convert_params.h"
#include "core/hopper_tiling.h"
#include "plan/splits.h"

namespace flashinfer_lite {
namespace {

// What memory delivers between the end of one kernel's loads and the start of the next one's.
constexpr int kPrefetchBytes = 4 << 20;

// The most rows for which the warp kernel gives each warp keys of its own.
constexpr int kFewRows = 16;

// Which of Q, K and V go through the convert kernel first.
struct Conversion {
  bool q, k, v;
};

struct KernelChoices {
  AttentionVariant attend;
  Conversion conversion;
};

UnsplitWork unsplit_work(const AttentionParams& params, AttentionVariant variant, int tile_rows,
                         int slices) {
  const Request request{params.q_len, params.kv_capacity};
  const int tile_tokens = min_of(ceil_div(tile_rows, params.group.value()), params.q_len);
  const auto keys_from = [&](int token) {
    return KeyRange{visible_keys(params, request, token).begin,
                    visible_keys(params, request, token + tile_tokens - 1).end}
        .size();
  };
  const int first = keys_from(0), last = keys_from(params.q_len - tile_tokens);
  return {ceil_div(params.q_len * params.group.value(), tile_rows) * params.kv_heads * slices,
          max_of(first, last), min_of(first, last),
          (variant.qk_dim() + variant.v_dim()) * bytes_of(variant.kv)};
}

bool hopper_can_serve(AttentionVariant variant, const Gpu& gpu) {
  return gpu.capability == 90 && gpu.shared_memory >= kHopperSharedMemory &&
         variant.qk_dim() <= 256;
}

// It has no RoPE and no widening. Both are done once beforehand, not again for each tile of rows.
KernelChoices hopper_kernels(AttentionVariant variant) {
  const bool keeps_fp8 = is_fp8(variant.q) && !variant.rope;
  const Conversion conversion{variant.rope, variant.rope || (is_fp8(variant.kv) && !keeps_fp8),
                              is_fp8(variant.kv)};
  variant.family = Family::kHopper;
  variant.q = variant.kv = keeps_fp8 ? variant.q : converted_type(variant);
  variant.rope = false;
  return {variant, conversion};
}

KernelChoices warp_kernels(AttentionVariant variant, int rows, const Gpu& gpu) {
  const Conversion conversion{is_fp8(variant.q), false, false};
  variant.q = converted_type(variant);
  // Only the plain kernel has registers for 32 rows a warp.
  const bool may_take_128 = variant.v_dim() <= 128 && !variant.rope && !variant.modifiers;
  variant.family = rows <= 8                     ? Family::kWarpRows8
                   : rows <= 16                  ? Family::kWarpRows16
                   : rows <= 64 || !may_take_128 ? Family::kWarpRows64
                                                 : Family::kWarpRows128;
  variant.compact = warp_tiling(variant).shared_bytes(false) > gpu.shared_memory;
  return {variant, conversion};
}

KernelChoices choose_kernels(const AttentionProblem& problem, const Gpu& gpu, KernelChoice wish) {
  const auto& [variant, params] = problem;
  const int rows = params.q_len * params.group.value();
  // The copy engine cannot describe an empty tensor.
  const bool may_use_hopper = hopper_can_serve(variant, gpu) && params.kv_capacity > 0;
  if (!params.pages.is_dense()) {
    if (!may_use_hopper || variant.rope || is_fp8(variant.kv)) {
      fail(
          "k and v are paged or ragged; expected a Hopper GPU, 16-bit keys, a head dim up to 256 "
          "and no RoPE");
    }
    return hopper_kernels(variant);
  }
  if (wish == KernelChoice::kHopper && may_use_hopper) return hopper_kernels(variant);
  if (wish != KernelChoice::kAny || rows <= kFewRows) return warp_kernels(variant, rows, gpu);

  // A small problem finishes soonest in tiles of few rows, although each rereads its keys from L2.
  const UnsplitWork work = unsplit_work(params, variant, kFewRows, 1);
  const int64_t block_bytes = int64_t{work.longest_keys} * work.key_bytes;
  if (work.blocks <= 2 * gpu.sm_count && work.blocks * block_bytes <= gpu.l2_bytes * 2LL / 3) {
    return warp_kernels(variant, kFewRows, gpu);
  }
  // A conversion moves the keys three times, which takes this many rows to earn back.
  const bool converts_keys = variant.rope || is_fp8(variant.kv);
  const bool prefers_hopper = may_use_hopper && (!converts_keys || rows > 128);
  return prefers_hopper ? hopper_kernels(variant) : warp_kernels(variant, rows, gpu);
}

AttentionVariant convert_variant(AttentionVariant given, AttentionVariant attend) {
  return {Family::kConvert, given.q,        given.kv,
          given.qk_octets,  given.v_octets, given.rope && !attend.rope};
}

int64_t reserve_scratch(AttentionPlan& plan, int64_t bytes) {
  constexpr int64_t kAlignment = 256;
  return std::exchange(plan.scratch_bytes, plan.scratch_bytes + round_up(bytes, kAlignment));
}

void plan_conversion(const AttentionProblem& problem, const KernelChoices& kernels,
                     AttentionPlan& plan) {
  const AttentionParams& params = problem.params;
  const AttentionVariant given = problem.variant;
  const struct {
    bool is_converted;
    int64_t tokens, heads, dim;
  } tensors[] = {{kernels.conversion.q, params.q_len, params.query_heads, given.qk_dim()},
                 {kernels.conversion.k, params.kv_capacity, params.kv_heads, given.qk_dim()},
                 {kernels.conversion.v, params.kv_capacity, params.kv_heads, given.v_dim()}};
  int64_t blocks = 0;
  for (int i = 0; i < 3; ++i) {
    if (const auto [is_converted, tokens, heads, dim] = tensors[i]; is_converted) {
      const int64_t head_sets = tokens * ceil_div<int64_t>(heads, kConvertHeads);
      if (head_sets > INT32_MAX)
        fail("k has ", tokens, " keys of ", heads, " heads; expected under 2^33 in all");
      blocks += ceil_div<int64_t>(head_sets * (dim / 2 / convert_width(dim)), kConvertThreads);
      plan.converted_at[i] = reserve_scratch(plan, tokens * heads * dim * 2);
    }
    plan.convert_block_ends[i] = int(blocks);
  }
  plan.convert = {.variant = key_of(convert_variant(given, kernels.attend)),
                  .grid = {int(blocks), 1},
                  .block = {kConvertThreads, 1}};
}

Splitting follow_wishes(Splitting choice, const PlanWishes& wishes, int largest_cluster,
                        int blocks) {
  if (wishes.splits > 0) choice.splits = min_of(wishes.splits, kMaxExtent / blocks);
  if (wishes.merge != SplitMerge::kNone && largest_cluster > 1) choice.merge = wishes.merge;
  if (choice.merge == SplitMerge::kCluster) {
    const int cluster = int(std::bit_floor(unsigned(min_of(choice.splits, largest_cluster))));
    if (wishes.merge == SplitMerge::kCluster) choice.splits = cluster;
    if (choice.splits != cluster) choice.merge = SplitMerge::kKernel;
  }
  return choice.splits > 1 ? choice : Splitting{1, SplitMerge::kNone};
}

// The most KV heads whose keys stay in L2 together, but no fewer than `fewest`.
int heads_of_section(int kv_heads, int64_t head_bytes, int fewest, const Gpu& gpu) {
  const int64_t l2_share = gpu.l2_bytes / 2;  // Each of its two partitions may hold a copy.
  int heads = kv_heads;
  for (int fewer = kv_heads / 2; fewer >= fewest && heads * head_bytes > l2_share; --fewer) {
    if (kv_heads % fewer == 0) heads = fewer;
  }
  return heads;
}

// `workers` is the number that take the items in fixed rounds, or 0 if the GPU hands them out.
Schedule make_schedule(const AttentionParams& params, const UnsplitWork& work, int tile_rows,
                       Splitting splitting, int workers, const Gpu& gpu) {
  const auto [splits, merge] = splitting;
  const int row_tiles = ceil_div(params.q_len * params.group.value(), tile_rows);
  const int64_t reused_bytes = row_tiles > 1 ? int64_t{work.longest_keys} * work.key_bytes : 0;
  // Rounds and sections both run back and forth. If a section were about one round long, the same
  // workers would get every long item.
  const int fewest_items = work.shortest_keys < work.longest_keys ? workers * 3 / 2 : 0;
  const int section_heads = heads_of_section(
      params.kv_heads, reused_bytes, max_of(ceil_div(fewest_items, row_tiles * splits), 1), gpu);
  const int prefetch_bytes = merge == SplitMerge::kCluster ? kPrefetchBytes / 2 : kPrefetchBytes;
  return {
      .splits = FastDivisor(splits),
      .section_heads = FastDivisor(section_heads),
      .row_tiles = FastDivisor(row_tiles),
      .last_section = params.kv_heads / section_heads - 1,
      .tile_rows = tile_rows,
      .items = row_tiles * params.kv_heads * splits,
      .prefetch_keys = prefetch_bytes / work.key_bytes / (work.blocks * splits),
      .merge = merge,
      .merge_lanes_log2 =
          uint8_t(std::bit_width(unsigned(ceil_div(min_of(splits, kMostSplits), kMergeBatch) - 1))),
  };
}

Launch plan_warp(AttentionParams& params, AttentionVariant variant, const Gpu& gpu,
                 const PlanWishes& wishes) {
  const WarpTiling tiling = warp_tiling(variant);
  const int slices = ceil_div(variant.v_dim(), tiling.value_columns);
  const UnsplitWork work = unsplit_work(params, variant, tiling.rows(), slices);
  const bool few_rows = tiling.teams > 1;
  const bool may_cluster =
      few_rows && gpu.has_clusters() && tiling.shared_bytes(true) <= gpu.shared_memory;
  const Splitting splitting =
      follow_wishes(few_rows ? split_for_bandwidth(work, tiling, may_cluster, gpu)
                             : split_for_arithmetic(work, 2 * gpu.sm_count, 1),
                    wishes, may_cluster ? gpu.largest_cluster() : 1, work.blocks);
  params.schedule = make_schedule(params, work, tiling.rows(), splitting, 0, gpu);

  const bool in_cluster = splitting.merge == SplitMerge::kCluster;
  const int blocks = work.blocks * splitting.splits;
  params.schedule.short_rings = blocks > gpu.sm_count * 3 / 4;
  // Behind a kernel that is still draining, blocks would pair up on the SMs that free up first and
  // leave others idle. Asking for over half of an SM's shared memory gives each its own.
  const bool takes_own_sm =
      few_rows && gpu.has_pdl() && splitting.merge == SplitMerge::kKernel && blocks <= gpu.sm_count;
  return {.variant = key_of(variant),
          .kernel = kAttend,
          .grid = {params.schedule.items, slices},
          .block = {tiling.threads(), 1},
          .shared_bytes = max_of(tiling.shared_bytes(in_cluster),
                                 takes_own_sm ? gpu.shared_memory / 2 + 1024 : 0),
          .cluster = in_cluster ? splitting.splits : 1};
}

// Half a block's rows, one block's, or those of a pair of blocks that share their loads.
int hopper_tile_rows(const AttentionParams& params, AttentionVariant variant, const Gpu& gpu,
                     const PlanWishes& wishes) {
  constexpr int kPairRows = 2 * kHopperRows;
  if (wishes.merge == SplitMerge::kCluster && gpu.sm_count > 1) return kPairRows;
  const int rows = params.q_len * params.group.value();
  const UnsplitWork halves = unsplit_work(params, variant, kConsumerRows, 1);
  const bool is_small =
      halves.blocks <= gpu.sm_count && halves.longest_keys <= 2 * kFewestSplitKeys;
  if (rows <= kConsumerRows || is_small) return kConsumerRows;
  // A pair halves the traffic from L2, which is worth about 2%. It pads the rows further, and once
  // it spans more tokens than a tile has keys, both blocks compute on the edge tiles of either.
  const bool widens_edges =
      kPairRows > int64_t{hopper_tiling(variant).tile_keys} * params.group.value();
  const auto work_of = [&](int tile_rows) {
    const UnsplitWork work = unsplit_work(params, variant, tile_rows, 1);
    return float(work.blocks) * tile_rows *
           (widens_edges ? float(work.longest_keys) + work.shortest_keys : 1);
  };
  return gpu.sm_count % 2 == 0 && work_of(kPairRows) <= 1.02f * work_of(kHopperRows) ? kPairRows
                                                                                     : kHopperRows;
}

Launch plan_hopper(AttentionParams& params, AttentionVariant variant, const Gpu& gpu,
                   const PlanWishes& wishes) {
  const int tile_rows = hopper_tile_rows(params, variant, gpu, wishes);
  const int cluster = ceil_div(tile_rows, kHopperRows), workers = gpu.sm_count / cluster;
  const UnsplitWork work = unsplit_work(params, variant, tile_rows, 1);
  // So few rows wait on memory, which half the SMs already saturate.
  const int useful_workers = tile_rows == kConsumerRows ? ceil_div(workers, 2) : workers;
  const Splitting splitting =
      follow_wishes(split_for_arithmetic(work, useful_workers, cluster), wishes, 1, work.blocks);
  params.schedule = make_schedule(params, work, tile_rows, splitting, workers, gpu);
  // Short boxes, since the one in which a request ends goes key by key.
  constexpr int kLongestPagedBox = 16;
  const int share = hopper_tiling(variant).tile_keys / cluster;
  const int page_box =
      std::gcd(params.pages.table ? params.pages.size.value() : 0, kLongestPagedBox);
  params.schedule.box_keys = params.pages.is_dense() ? share : std::gcd(share, page_box);
  return {.variant = key_of(variant),
          .kernel = kAttend,
          .grid = {min_of(params.schedule.items, workers) * cluster, 1},
          .block = {kHopperThreads, 1},
          .shared_bytes = hopper_tiling(variant).shared_bytes(),
          .cluster = cluster};
}

void plan_merge_kernel(const AttentionProblem& problem, AttentionPlan& plan) {
  const AttentionParams& params = problem.params;
  const int64_t rows = int64_t{params.q_len} * params.query_heads;
  const int64_t states = rows * params.schedule.splits.value();
  const int64_t threads = rows * problem.variant.v_dim() / kMergeWidth
                          << params.schedule.merge_lanes_log2;
  plan.partial_values_at = reserve_scratch(plan, states * problem.variant.v_dim() * sizeof(float));
  plan.partial_stats_at = reserve_scratch(plan, states * 2 * sizeof(float));
  plan.merge_splits = {.variant = plan.attend.variant,
                       .kernel = kMergeSplits,
                       .grid = {int(ceil_div<int64_t>(threads, kMergeThreads)), 1},
                       .block = {kMergeThreads, 1}};
}

bool converts(const KernelChoices& kernels) {
  return kernels.conversion.q || kernels.conversion.k || kernels.conversion.v;
}

}  // namespace

AttentionPlan plan_attention(AttentionProblem& problem, const Gpu& gpu, const PlanWishes& wishes) {
  AttentionParams& params = problem.params;
  AttentionPlan plan;
  if (params.q_len == 0) return plan;
  const KernelChoices kernels = choose_kernels(problem, gpu, wishes.kernel);
  if (converts(kernels)) plan_conversion(problem, kernels, plan);
  plan.attend = kernels.attend.family == Family::kHopper
                    ? plan_hopper(params, kernels.attend, gpu, wishes)
                    : plan_warp(params, kernels.attend, gpu, wishes);
  if (params.schedule.merge == SplitMerge::kKernel) plan_merge_kernel(problem, plan);
  return plan;
}

std::vector<VariantKey> attention_variants(AttentionVariant variant, const Gpu& gpu) {
  std::vector<VariantKey> keys;
  const auto add = [&](const KernelChoices& kernels) {
    keys.push_back(key_of(kernels.attend));
    if (converts(kernels)) keys.push_back(key_of(convert_variant(variant, kernels.attend)));
  };
  for (int rows : {8, 16, 64, 128}) add(warp_kernels(variant, rows, gpu));
  if (hopper_can_serve(variant, gpu)) add(hopper_kernels(variant));
  std::ranges::sort(keys);
  keys.erase(std::ranges::unique(keys).begin(), keys.end());
  return keys;
}

}  // namespace flashinfer_lite
