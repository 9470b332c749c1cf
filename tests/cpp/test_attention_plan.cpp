// What every plan must satisfy, however the planner is tuned.
#include <algorithm>

#include "ops/attention/common/softmax_state.h"
#include "ops/attention/prepass.h"
#include "ops/attention/sm80/tiling.h"
#include "ops/attention/sm90/tiling.h"
#include "plans.h"

using namespace flashinfer_lite;

struct Sizes {
  int q_len, kv_len, kv_heads, group;
};

AttentionProblem problem_of(AttentionVariant variant, Sizes sizes, bool causal, int window,
                            int right = -1) {
  const FakeTensor q({sizes.q_len, sizes.kv_heads * sizes.group, variant.qk_dim()});
  const FakeTensor k({sizes.kv_len, sizes.kv_heads, variant.qk_dim()});
  const FakeTensor v({sizes.kv_len, sizes.kv_heads, variant.v_dim()});
  return check_prefill(
      {.single = {.q = q.view("q", variant.q, 256),
                  .k = k.view("k", variant.kv, 256),
                  .v = v.view("v", variant.kv, 256),
                  .options = {.pos_encoding_mode = variant.rope ? "ROPE_LLAMA" : "NONE",
                              .window_left = window,
                              .window_right = right,
                              .logits_soft_cap = variant.modifiers ? 30.0 : 0.0}},
       .causal = causal,
       .o_dtype = DType::kFloat16});
}

void check_resources(const AttentionProblem& problem, const AttentionPlan& plan, const Gpu& gpu) {
  const AttentionParams& params = problem.params;
  const Schedule& schedule = params.schedule;
  const int splits = schedule.grid.splits.value();
  CHECK(splits >= 1 && (splits == 1) == (schedule.merge == SplitMerge::kNone));
  check_launch(plan.attend, gpu);
  if (is_from(plan.attend, kHopperSource)) {
    CHECK(gpu.capability == 90 && params.kv_capacity > 0 && !kernel_of(plan.attend).rope);
    CHECK(plan.attend.shared_bytes >= hopper_tiling(kernel_of(plan.attend)).shared_bytes());
    // A cluster is a pair that shares its loads. Every block is resident and has a first item.
    CHECK(schedule.merge != SplitMerge::kCluster && plan.attend.cluster <= 2);
    const bool is_half_block = schedule.tile_rows == kConsumerRows && plan.attend.cluster == 1;
    CHECK(is_half_block || schedule.tile_rows == plan.attend.cluster * kHopperRows);
    CHECK(plan.attend.grid[0] <= gpu.sm_count);
    CHECK(plan.attend.grid[0] / plan.attend.cluster <= schedule.items);
  } else {
    CHECK(schedule.tile_rows == sm80_tiling(kernel_of(plan.attend)).rows());
    CHECK(plan.attend.grid[0] == schedule.items);
    CHECK(plan.attend.cluster == (schedule.merge == SplitMerge::kCluster ? splits : 1));
  }
  CHECK(plan.combine.is_empty() == (schedule.merge != SplitMerge::kKernel));
  if (plan.combine.is_empty()) return;
  check_launch(plan.combine, gpu);
  CHECK((1 << schedule.merge_lanes_log2) <= kWarpSize);
  const int64_t rows = int64_t{params.q_len} * params.query_heads;
  const int64_t threads = int64_t{plan.combine.grid[0]} * plan.combine.block[0];
  CHECK((threads >> schedule.merge_lanes_log2) * kMergeWidth >= rows * problem.variant.v_dim());
}

// Exactly the tensors that the attention kernel cannot read as they are get converted, in full.
std::vector<ScratchPart> check_prepass(const AttentionProblem& problem, const AttentionPlan& plan,
                                       const Gpu& gpu) {
  const AttentionParams& params = problem.params;
  const AttentionVariant given = problem.variant, kernel = kernel_of(plan.attend);
  const bool rotates = given.rope && !kernel.rope, on_hopper = is_from(plan.attend, kHopperSource);
  const bool needed[] = {rotates || kernel.q != given.q, rotates || kernel.kv != given.kv,
                         on_hopper && is_fp8(given.kv)};
  std::vector<ScratchPart> parts;
  for (int i = 0, first_block = 0; i < 3; first_block = plan.prepass_block_ends[i++]) {
    const int64_t tokens = i == 0 ? params.q_len : params.kv_capacity;
    const int heads = i == 0 ? params.query_heads : params.kv_heads;
    const int dim = i == 2 ? given.v_dim() : given.qk_dim();
    const int64_t threads = int64_t{plan.prepass_block_ends[i] - first_block} * kPrepassThreads;
    CHECK((threads > 0) == needed[i]);
    if (!needed[i]) continue;
    CHECK(threads * 2 * prepass_width(dim) >= tokens * ceil_div(heads, kPrepassHeads) * dim);
    parts.push_back({plan.scratch.copies[i], tokens * heads * dim * 2});
  }
  CHECK(plan.prepass.grid[0] == plan.prepass_block_ends[2]);
  if (plan.prepass.is_empty()) return parts;
  check_launch(plan.prepass, gpu);
  CHECK(kernel_of(plan.prepass).rope == rotates);
  return parts;
}

// It holds a 16-bit copy of each input at most, and states whose number the GPU's size bounds.
void check_scratch(const AttentionProblem& problem, const AttentionPlan& plan, const Gpu& gpu,
                   bool has_forced_splits) {
  std::vector<ScratchPart> parts = check_prepass(problem, plan, gpu);
  if (!plan.combine.is_empty()) {
    const AttentionParams& params = problem.params;
    const int64_t states =
        int64_t{params.q_len} * params.query_heads * params.schedule.grid.splits.value();
    CHECK(has_forced_splits || states <= 1024 * gpu.sm_count);
    parts.push_back({plan.scratch.partial_values, states * problem.variant.v_dim() * 4});
    parts.push_back({plan.scratch.partial_stats, states * 2 * 4});
  }
  check_parts(parts, plan.scratch);
}

// Sections of heads run one after another. Under a causal mask a row tile's place is its length,
// which never jumps and is shortest at the end.
void check_order(const AttentionParams& params) {
  const Schedule& schedule = params.schedule;
  const int section_heads = schedule.grid.section_heads.value();
  for (int item = 1; item < schedule.items; ++item) {
    const QTile before = q_tile(params, item - 1), tile = q_tile(params, item);
    CHECK(tile.kv_head / section_heads >= before.kv_head / section_heads);
    CHECK(std::abs(tile.first_row - before.first_row) <= schedule.tile_rows);
    if (tile.split > 0) CHECK(tile.kv_head == before.kv_head && tile.first_row == before.first_row);
  }
  CHECK(q_tile(params, schedule.items - 1).first_row == 0);
}

// The Hopper kernel reads whole tiles, which must stay within what is valid or was converted.
void check_key_tiles(const AttentionParams& params, const Work& work, int tile_keys) {
  const Request request = work.request;
  const KeyRange keys = work.keys.any;
  const auto [first_key, count] = key_tiles(params, work, tile_keys);
  const int end = first_key + count * tile_keys;
  CHECK(count >= 1 && (count - 1) * tile_keys < max_of(keys.size(), 1));
  CHECK(keys.size() == 0 || (first_key <= keys.begin && end >= keys.end));
  CHECK(!params.kv_len || end <= request.kv_len);
  // The loader of V can put zeros before the window, but slowly, so only a first tile may need it.
  CHECK(count == 1 || first_key + tile_keys > request_keys(params, request).begin);
}

void check_coverage(const AttentionParams& params, int kv_len, int granule) {
  const Request request{params.q_len, kv_len};
  Coverage coverage(params);
  for (int item = 0; item < params.schedule.items; ++item) {
    const Work work =
        split_work(params, request, q_tile(params, item), params.schedule.grid.splits, granule);
    coverage.add(work, params.schedule.tile_rows);
    check_key_tiles(params, work, granule);
  }
  coverage.check(request);
}

AttentionParams check_plan(Sizes sizes, AttentionVariant variant, Gpu gpu,
                           PlanOverrides overrides) {
  const bool causal = between(0, 1);
  const int window = one_of({-1, -1, 0, between(0, sizes.kv_len)});
  const int right = one_of({-1, -1, between(0, sizes.q_len), INT32_MAX});
  CASE(sizes.q_len, sizes.kv_len, sizes.kv_heads, sizes.group, causal, window, right,
       variant.qk_dim(), variant.v_dim(), int(variant.q), int(variant.kv), variant.rope,
       variant.modifiers, gpu.capability, gpu.sm_count, gpu.shared_memory, int(overrides.kernel),
       overrides.splits, int(overrides.merge));
  AttentionProblem problem = problem_of(variant, sizes, causal, window, right);
  const AttentionPlan plan = plan_attention(problem, gpu, overrides);
  check_resources(problem, plan, gpu);
  check_scratch(problem, plan, gpu, overrides.splits > 0);
  // Or a prebuilt cache would miss.
  const std::vector<Library> listed = attention_libraries(variant, gpu);
  for (const Launch& launch : {plan.prepass, plan.attend, plan.combine}) {
    CHECK(launch.is_empty() || std::ranges::count(listed, launch.library) > 0);
  }
  return problem.params;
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
      const QTile tile = q_tile(params, item_of(worker, workers, round));
      keys += split_work(params, {tokens, tokens}, tile, params.schedule.grid.splits, 128)
                  .keys.any.size();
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
    AttentionParams params = check_plan(sizes, any_variant(), gpu, any_overrides());
    check_order(params);
    check_coverage(params, sizes.kv_len, one_of({8, 64, 80, 128, 160, 192}));
    // The length on the device may be less than the one planned for.
    const int length = one_of({sizes.kv_len, between(0, sizes.kv_len)});
    params.kv_len = {reinterpret_cast<const char*>(&length)};
    check_coverage(params, length, one_of({8, 64, 80, 128, 160, 192}));
  }
  for (int trial = 0; trial < 300000; ++trial) {
    Sizes sizes{any_magnitude(17), any_magnitude(30), any_magnitude(7), any_magnitude(6)};
    sizes.kv_len = min_of(sizes.kv_len, INT32_MAX / ceil_div(sizes.kv_heads, kPrepassHeads));
    // Forced splits of so many rows would need more scratch memory than any GPU has.
    const bool is_huge = sizes.q_len * sizes.kv_heads * sizes.group > 1 << 20;
    check_plan(sizes, any_variant(), often_hopper(), is_huge ? PlanOverrides{} : any_overrides());
  }
  AttentionProblem no_queries = problem_of(any_variant(), {0, 5, 2, 2}, true, -1);
  const AttentionPlan plan = plan_attention(no_queries, any_gpu());
  CHECK(plan.prepass.is_empty() && plan.attend.is_empty() && plan.combine.is_empty());
}
