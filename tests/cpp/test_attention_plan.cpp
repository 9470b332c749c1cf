// What every plan must satisfy, however the planner is tuned.
#include <algorithm>

#include "check.h"
#include "core/convert_params.h"
#include "core/hopper_tiling.h"
#include "core/softmax_state.h"
#include "core/warp_tiling.h"
#include "plan/attention_plan.h"

using namespace flashinfer_lite;

struct Sizes {
  int q_len, kv_len, kv_heads, group;
};

AttentionVariant any_variant() {
  const DType q = one_of({DType::kFloat16, DType::kBFloat16, DType::kE4M3, DType::kE5M2});
  const DType kv = is_fp8(q) ? q : one_of({q, q, DType::kE4M3, DType::kE5M2});
  const int step = kVectorBytes / bytes_of(kv);
  const int qk_dim = one_of({128, 192, 256, 512, step * between(1, 256 / step)});
  const int v_dim = qk_dim == 192 ? one_of({128, 192}) : qk_dim;
  return attention_variant(q, kv, qk_dim, v_dim, between(0, 1), between(0, 1));
}

AttentionProblem problem_of(AttentionVariant variant, Sizes sizes, bool causal, int window) {
  const FakeTensor q({sizes.q_len, sizes.kv_heads * sizes.group, variant.qk_dim()});
  const FakeTensor k({sizes.kv_len, sizes.kv_heads, variant.qk_dim()});
  const FakeTensor v({sizes.kv_len, sizes.kv_heads, variant.v_dim()});
  return check_attention({.q = q.view("q", variant.q, 256),
                          .k = k.view("k", variant.kv, 256),
                          .v = v.view("v", variant.kv, 256),
                          .pos_encoding_mode = variant.rope ? "ROPE_LLAMA" : "NONE",
                          .causal = causal,
                          .window_left = window,
                          .logits_soft_cap = variant.modifiers ? 30.0 : 0.0,
                          .o_dtype = DType::kFloat16});
}

PlanWishes any_wishes() {
  if (between(0, 1)) return {};
  return {.kernel = one_of({KernelChoice::kAny, KernelChoice::kWarp, KernelChoice::kHopper}),
          .splits = one_of({0, 1, between(2, 20), between(2, 200)}),
          .merge = one_of({SplitMerge::kNone, SplitMerge::kCluster, SplitMerge::kKernel})};
}

AttentionVariant kernel_of(const AttentionPlan& plan) {
  return variant_of<AttentionVariant>(plan.attend.variant);
}

void check_resources(const AttentionProblem& problem, const AttentionPlan& plan, const Gpu& gpu) {
  const AttentionParams& params = problem.params;
  const Schedule& schedule = params.schedule;
  const int splits = schedule.splits.value();
  CHECK(splits >= 1 && (splits == 1) == (schedule.merge == SplitMerge::kNone));
  check_launch(plan.attend, gpu);
  if (kernel_of(plan).family == Family::kHopper) {
    CHECK(gpu.capability == 90 && params.kv_capacity > 0 && !kernel_of(plan).rope);
    CHECK(plan.attend.shared_bytes >= hopper_tiling(kernel_of(plan)).shared_bytes());
    // A cluster is a pair that shares its loads. Every block is resident and has a first item.
    CHECK(schedule.merge != SplitMerge::kCluster && plan.attend.cluster <= 2);
    const bool is_half_block = schedule.tile_rows == kConsumerRows && plan.attend.cluster == 1;
    CHECK(is_half_block || schedule.tile_rows == plan.attend.cluster * kHopperRows);
    CHECK(plan.attend.grid[0] <= gpu.sm_count);
    CHECK(plan.attend.grid[0] / plan.attend.cluster <= schedule.items);
  } else {
    CHECK(schedule.tile_rows == warp_tiling(kernel_of(plan)).rows());
    CHECK(plan.attend.grid[0] == schedule.items);
    CHECK(plan.attend.cluster == (schedule.merge == SplitMerge::kCluster ? splits : 1));
  }
  CHECK(plan.merge_splits.is_empty() == (schedule.merge != SplitMerge::kKernel));
  if (plan.merge_splits.is_empty()) return;
  check_launch(plan.merge_splits, gpu);
  CHECK((1 << schedule.merge_lanes_log2) <= kWarpSize);
  const int64_t rows = int64_t{params.q_len} * params.query_heads;
  const int64_t threads = int64_t{plan.merge_splits.grid[0]} * plan.merge_splits.block[0];
  CHECK((threads >> schedule.merge_lanes_log2) * kMergeWidth >= rows * problem.variant.v_dim());
}

struct ScratchPart {
  int64_t at, bytes;
};

// Exactly the tensors that the attention kernel cannot read as they are get converted, in full.
std::vector<ScratchPart> check_conversion(const AttentionProblem& problem,
                                          const AttentionPlan& plan, const Gpu& gpu) {
  const AttentionParams& params = problem.params;
  const AttentionVariant given = problem.variant, kernel = kernel_of(plan);
  const bool rotates = given.rope && !kernel.rope, on_hopper = kernel.family == Family::kHopper;
  const bool needed[] = {rotates || kernel.q != given.q, rotates || kernel.kv != given.kv,
                         on_hopper && is_fp8(given.kv)};
  std::vector<ScratchPart> parts;
  for (int i = 0, first_block = 0; i < 3; first_block = plan.convert_block_ends[i++]) {
    const int64_t tokens = i == 0 ? params.q_len : params.kv_capacity;
    const int heads = i == 0 ? params.query_heads : params.kv_heads;
    const int dim = i == 2 ? given.v_dim() : given.qk_dim();
    const int64_t threads = int64_t{plan.convert_block_ends[i] - first_block} * kConvertThreads;
    CHECK((threads > 0) == needed[i]);
    if (!needed[i]) continue;
    CHECK(threads * 2 * convert_width(dim) >= tokens * ceil_div(heads, kConvertHeads) * dim);
    parts.push_back({plan.converted_at[i], tokens * heads * dim * 2});
  }
  CHECK(plan.convert.grid[0] == plan.convert_block_ends[2]);
  if (plan.convert.is_empty()) return parts;
  check_launch(plan.convert, gpu);
  CHECK(variant_of<AttentionVariant>(plan.convert.variant).rope == rotates);
  return parts;
}

// It holds a 16-bit copy of each input at most, and states whose number the GPU's size bounds.
void check_scratch(const AttentionProblem& problem, const AttentionPlan& plan, const Gpu& gpu,
                   bool has_forced_splits) {
  std::vector<ScratchPart> parts = check_conversion(problem, plan, gpu);
  if (!plan.merge_splits.is_empty()) {
    const AttentionParams& params = problem.params;
    const int64_t states =
        int64_t{params.q_len} * params.query_heads * params.schedule.splits.value();
    CHECK(has_forced_splits || states <= 1024 * gpu.sm_count);
    parts.push_back({plan.partial_values_at, states * problem.variant.v_dim() * 4});
    parts.push_back({plan.partial_stats_at, states * 2 * 4});
  }
  std::ranges::sort(parts, {}, &ScratchPart::at);
  constexpr int kLargestGap = 1024;
  int64_t end = 0;
  for (const auto [at, bytes] : parts) {
    CHECK(at >= end && at < end + kLargestGap && at % kVectorBytes == 0);
    end = at + bytes;
  }
  CHECK(plan.scratch_bytes >= end && plan.scratch_bytes < end + kLargestGap);
}

// Sections of heads run one after another. Under a causal mask a row tile's place is its length,
// which never jumps and is shortest at the end.
void check_order(const AttentionParams& params) {
  const Schedule& schedule = params.schedule;
  const int section_heads = schedule.section_heads.value();
  for (int item = 1; item < schedule.items; ++item) {
    const RowTile before = row_tile(params, item - 1), tile = row_tile(params, item);
    CHECK(tile.kv_head / section_heads >= before.kv_head / section_heads);
    CHECK(std::abs(tile.first_row - before.first_row) <= schedule.tile_rows);
    if (tile.split > 0) CHECK(tile.kv_head == before.kv_head && tile.first_row == before.first_row);
  }
  CHECK(row_tile(params, schedule.items - 1).first_row == 0);
}

// The Hopper kernel reads whole tiles, which must stay within what is valid or was converted.
void check_key_tiles(const AttentionParams& params, Request request, KeyRange keys, int tile_keys) {
  const auto [first_key, count] = key_tiles(params, request, keys, tile_keys);
  const int end = first_key + count * tile_keys;
  CHECK(count >= 1 && (count - 1) * tile_keys < max_of(keys.size(), 1));
  CHECK(keys.size() == 0 || (first_key <= keys.begin && end >= keys.end));
  CHECK(!params.kv_len || end <= request.kv_len);
  CHECK(first_key >= visible_keys(params, request, 0).begin - kConvertMargin);
}

// Over all items, each row meets each of its splits once, and in them each of its keys once.
void check_coverage(const AttentionParams& params, int kv_len, int granule) {
  const Request request{params.q_len, kv_len};
  const int splits = params.schedule.splits.value();
  std::vector<std::vector<KeyRange>> met(params.q_len * params.query_heads);
  for (int item = 0; item < params.schedule.items; ++item) {
    const RowTile tile = row_tile(params, item);
    CHECK(tile.kv_head >= 0 && tile.kv_head < params.kv_heads);
    CHECK(tile.rows >= 1 && tile.rows <= params.schedule.tile_rows);
    const auto [any, every] = tile_keys(params, request, tile, granule);
    CHECK((any & KeyRange{0, kv_len}).size() == any.size());
    check_key_tiles(params, request, any, granule);
    for (int row = 0; row < params.schedule.tile_rows; ++row) {
      const auto [token, head] = tile.query(params, row);
      CHECK(token >= 0 && token < params.q_len && head / params.group.value() == tile.kv_head);
      const KeyRange seen = visible_keys(params, request, token) & any;
      CHECK((every & seen).size() == every.size());
      if (row >= tile.rows) continue;
      auto& parts = met[token * params.query_heads + head];
      CHECK(int(parts.size()) == tile.split);
      parts.push_back(seen);
    }
  }
  for (size_t row = 0; row < met.size(); ++row) {
    CHECK(int(met[row].size()) == splits);
    const KeyRange visible = visible_keys(params, request, int(row) / params.query_heads);
    int next = visible.begin;
    for (KeyRange part : met[row]) {
      CHECK(part.size() == 0 || part.begin == next);
      next += part.size();
    }
    CHECK(next == visible.begin + visible.size());
  }
}

AttentionParams check_plan(Sizes sizes, AttentionVariant variant, Gpu gpu, PlanWishes wishes) {
  const bool causal = between(0, 1);
  const int window = one_of({-1, -1, 0, between(0, sizes.kv_len)});
  CASE(sizes.q_len, sizes.kv_len, sizes.kv_heads, sizes.group, causal, window, variant.qk_dim(),
       variant.v_dim(), int(variant.q), int(variant.kv), variant.rope, variant.modifiers,
       gpu.capability, gpu.sm_count, gpu.shared_memory, int(wishes.kernel), wishes.splits,
       int(wishes.merge));
  AttentionProblem problem = problem_of(variant, sizes, causal, window);
  const AttentionPlan plan = plan_attention(problem, gpu, wishes);
  check_resources(problem, plan, gpu);
  check_scratch(problem, plan, gpu, wishes.splits > 0);
  // Or a prebuilt cache would miss.
  const std::vector<VariantKey> listed = attention_variants(variant, gpu);
  for (const Launch& launch : {plan.convert, plan.attend, plan.merge_splits}) {
    CHECK(launch.is_empty() || std::ranges::count(listed, launch.variant) == 1);
  }
  return problem.params;
}

// Half of them can run the Hopper kernel.
Gpu often_hopper() {
  Gpu gpu = any_gpu();
  return between(0, 1) ? gpu : Gpu{.sm_count = gpu.sm_count, .l2_bytes = gpu.l2_bytes};
}

// Under a causal mask, no persistent worker gets much more than its share and one longest item.
void check_balance() {
  const int tokens = between(2000, 20000), dim = one_of({64, 128, 256});
  const Sizes sizes{tokens, tokens, one_of({8, 16, 32, 40}), one_of({1, 1, 2, 4})};
  CASE(tokens, dim, sizes.kv_heads, sizes.group);
  const auto variant = attention_variant(DType::kFloat16, DType::kFloat16, dim, dim, false, false);
  AttentionProblem problem = problem_of(variant, sizes, true, -1);
  const Launch launch = plan_attention(problem, Gpu{}).attend;
  const AttentionParams& params = problem.params;
  const int workers = launch.grid[0] / launch.cluster;
  int64_t total = 0, most = 0;
  for (int worker = 0; worker < workers; ++worker) {
    int64_t keys = 0;
    for (int round = 0; item_of(worker, workers, round) < params.schedule.items; ++round) {
      const RowTile tile = row_tile(params, item_of(worker, workers, round));
      keys += tile_keys(params, {tokens, tokens}, tile, 128).any.size();
    }
    total += keys;
    most = max_of(most, keys);
  }
  CHECK(most <= 1.1 * total / workers + tokens);
}

int main() {
  for (int trial = 0; trial < 500; ++trial) check_balance();
  for (int trial = 0; trial < 6000; ++trial) {
    const Sizes sizes{any_magnitude(8), any_magnitude(14) - 1, between(1, 6), any_magnitude(4)};
    Gpu gpu = often_hopper();
    gpu.l2_bytes >>= between(0, 10);  // So that these small problems have several sections.
    AttentionParams params = check_plan(sizes, any_variant(), gpu, any_wishes());
    check_order(params);
    check_coverage(params, sizes.kv_len, one_of({8, 64, 80, 128, 160, 192}));
    // The length on the device may be less than the one planned for.
    const int length = one_of({sizes.kv_len, between(0, sizes.kv_len)});
    params.kv_len = {&length};
    check_coverage(params, length, one_of({8, 64, 80, 128, 160, 192}));
  }
  for (int trial = 0; trial < 300000; ++trial) {
    Sizes sizes{any_magnitude(17), any_magnitude(30), any_magnitude(7), any_magnitude(6)};
    sizes.kv_len = min_of(sizes.kv_len, INT32_MAX / ceil_div(sizes.kv_heads, kConvertHeads));
    // Forced splits of so many rows would need more scratch memory than any GPU has.
    const bool is_huge = sizes.q_len * sizes.kv_heads * sizes.group > 1 << 20;
    check_plan(sizes, any_variant(), often_hopper(), is_huge ? PlanWishes{} : any_wishes());
  }
  AttentionProblem no_queries = problem_of(any_variant(), {0, 5, 2, 2}, true, -1);
  const AttentionPlan plan = plan_attention(no_queries, any_gpu());
  CHECK(plan.convert.is_empty() && plan.attend.is_empty() && plan.merge_splits.is_empty());
}
