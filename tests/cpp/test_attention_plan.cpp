// What every plan must satisfy, however the planner is tuned.
#include <algorithm>

#include "check.h"
#include "core/softmax_state.h"
#include "core/work.h"
#include "plan/attention_plan.h"

using namespace flashinfer_lite;

struct Sizes {
  int q_len, kv_len, kv_heads, group;
};

AttentionVariant any_variant() {
  const DType q = one_of({DType::kFloat16, DType::kBFloat16});
  const DType kv = one_of({q, q, DType::kE4M3, DType::kE5M2});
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
                          .logits_soft_cap = variant.modifiers ? 30.0 : 0.0});
}

PlanWishes any_wishes() {
  if (between(0, 1)) return {};
  return {.kernel = one_of({KernelChoice::kAny, KernelChoice::kWarp, KernelChoice::kHopper}),
          .splits = one_of({0, 1, between(2, 20), between(2, 200)}),
          .merge = one_of({SplitMerge::kNone, SplitMerge::kCluster, SplitMerge::kKernel})};
}

void check_resources(const AttentionProblem& problem, const AttentionPlan& plan, const Gpu& gpu) {
  const AttentionParams& params = problem.params;
  const SplitMerge merge = params.schedule.merge;
  const int splits = params.schedule.splits.value();
  CHECK(splits >= 1 && (splits == 1) == (merge == SplitMerge::kNone));
  check_launch(plan.attend, gpu);
  if (merge == SplitMerge::kCluster) CHECK(plan.attend.cluster == splits);
  CHECK(plan.merge_splits.is_empty() == (merge != SplitMerge::kKernel));
  if (merge != SplitMerge::kKernel) return;
  check_launch(plan.merge_splits, gpu);
  const int64_t rows = int64_t{params.q_len} * params.query_heads, width = problem.variant.v_dim();
  CHECK(plan.partial_states == rows * splits);
  CHECK(plan.scratch_bytes >= plan.partial_states * (width + 2) * int64_t{sizeof(float)});
  const int64_t threads = int64_t{plan.merge_splits.grid[0]} * plan.merge_splits.block[0];
  CHECK((threads >> params.schedule.merge_lanes_log2) * kMergeWidth >= rows * width);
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
       gpu.capability, gpu.sm_count, gpu.shared_memory, wishes.splits, int(wishes.merge));
  AttentionProblem problem = problem_of(variant, sizes, causal, window);
  const AttentionPlan plan = plan_attention(problem, gpu, wishes);
  check_resources(problem, plan, gpu);
  // Or a prebuilt cache would miss.
  const std::vector<VariantKey> listed = attention_variants(variant, gpu);
  for (const Launch& launch : {plan.attend, plan.merge_splits}) {
    CHECK(launch.is_empty() || std::ranges::count(listed, launch.variant) == 1);
  }
  return problem.params;
}

int main() {
  for (int trial = 0; trial < 6000; ++trial) {
    const Sizes sizes{any_magnitude(8), any_magnitude(14) - 1, between(1, 6), any_magnitude(4)};
    const AttentionParams params = check_plan(sizes, any_variant(), any_gpu(), any_wishes());
    // The length on the device may be less than the one planned for.
    check_coverage(params, one_of({sizes.kv_len, between(0, sizes.kv_len)}), one_of({8, 64, 128}));
  }
  for (int trial = 0; trial < 300000; ++trial) {
    const Sizes sizes{any_magnitude(17), any_magnitude(30), any_magnitude(7), any_magnitude(6)};
    // Forced splits of so many rows would need more scratch memory than any GPU has.
    const bool is_huge = sizes.q_len * sizes.kv_heads * sizes.group > 1 << 20;
    check_plan(sizes, any_variant(), any_gpu(), is_huge ? PlanWishes{} : any_wishes());
  }
  AttentionProblem no_queries = problem_of(any_variant(), {0, 5, 2, 2}, true, -1);
  const AttentionPlan plan = plan_attention(no_queries, any_gpu());
  CHECK(plan.attend.is_empty() && plan.merge_splits.is_empty());
}
