#include "ops/attention/launch.h"

#include "ops/attention/plan/plan.h"
#include "ops/attention/prepass.h"
#include "ops/attention/shared_prefix/level.h"
#include "ops/attention/sm90/tiling.h"

namespace flashinfer_lite {
namespace {

// A single request's K and V are one page.
KvPages pages_of(const AttentionParams& params) {
  return {.size = FastDivisor(max_of(params.kv_capacity, 1))};
}
const KvPages& pages_of(const BatchParams& params) { return params.batch.pages; }

// Returns parameters that name the prepass's copies, each laid out as [head][token][column].
template <class Params>
Params launch_prepass(const AttentionPlan& plan, const Params& given, char* scratch,
                      GpuStream& stream) {
  constexpr bool kBatched = std::is_same_v<Params, BatchParams>;
  const auto variant = variant_of<AttentionVariant>(plan.prepass.library.variant);
  const auto [q_end, k_end, v_end] = plan.prepass_block_ends;
  const bool copies_q = q_end > 0, copies_k = k_end > q_end, copies_v = v_end > k_end;
  PrepassParams<Params> prepass{.source = given, .block_ends = {q_end, k_end, v_end}};
  int64_t keys = given.kv_capacity;
  if constexpr (kBatched) {
    prepass.pages = copies_k || copies_v ? gathered_pages(given.batch) : given.batch.pages;
    // The Hopper kernel's copies are of no use to a kernel that takes the decodes beside it.
    prepass.fewest_rows =
        plan.attend.library.source == &kWarpSource ? 1 : given.batch.stream_k.most_rows + 1;
    keys = int64_t{prepass.pages.count} * prepass.pages.size.value();
  }
  const auto rows = [&](int tensor, int64_t tokens, int dim) {
    return HeadRows{scratch + plan.scratch.copies[tensor], 2 * dim, 2 * dim * tokens};
  };
  prepass.q = rows(0, given.q_len, variant.qk_dim());
  prepass.k = rows(1, keys, variant.qk_dim());
  prepass.v = rows(2, keys, variant.v_dim());
  stream.launch(plan.prepass, &prepass);

  Params params = given;
  if (copies_q) params.q = prepass.q;
  if (copies_k) params.k = prepass.k;
  if (copies_v) params.v = prepass.v;
  if constexpr (kBatched) {
    KvPages& pages = params.batch.pages = prepass.pages;
    pages.k_stride =
        copies_k ? pages.size.value() * params.k.token_stride : given.batch.pages.k_stride;
    pages.v_stride =
        copies_v ? pages.size.value() * params.v.token_stride : given.batch.pages.v_stride;
    if (copies_q) params.batch.q_gap = 0;
  }
  return params;
}

// The Hopper kernels also take tensor maps of K and V, as [page][head][slot][column].
template <class Params>
void launch_attend(const Launch& launch, const Params& params, GpuStream& stream) {
  if (launch.library.source == &kWarpSource) return stream.launch(launch, &params);
  const auto variant = variant_of<AttentionVariant>(launch.library.variant);
  const KvPages& pages = pages_of(params);
  const auto map_of = [&](const HeadRows& rows, int64_t page_stride, int dim, int element_bytes) {
    if (params.schedule.box_keys == 0) return TensorMap{};
    return stream.encode_tensor_map(
        {rows.data,
         element_bytes,
         {uint64_t(dim), uint64_t(pages.size.value()), uint64_t(params.kv_heads),
          uint64_t(pages.count)},
         {uint64_t(rows.token_stride), uint64_t(rows.head_stride), uint64_t(page_stride)},
         params.schedule.box_keys});
  };
  const auto second_map = [&] {
    if constexpr (std::is_same_v<Params, BatchParams>) {
      if (variant.is_mla()) return map_of(params.batch.k_tail, pages.tail_stride, kMlaTailDim, 2);
    }
    return map_of(params.v, pages.v_stride, variant.v_dim(), variant.widens ? 1 : 2);
  };
  const HopperParams<Params> all{
      map_of(params.k, pages.k_stride, variant.qk_dim() - variant.tail_dim(), bytes_of(variant.kv)),
      second_map(), params};
  stream.launch(launch, &all);
}

template <class T>
void point_at(T*& pointer, char* address) {
  pointer = reinterpret_cast<T*>(address);
}

void use_scratch(const ScratchLayout& layout, char* scratch, AttentionParams& params) {
  point_at(params.partial_values, scratch + layout.partial_values);
  point_at(params.partial_stats, scratch + layout.partial_stats);
}

// All of a batch's launches but its combine kernel.
void launch_up_to_combine(const AttentionPlan& plan, char* scratch, BatchParams& params,
                          GpuStream& stream) {
  const ScratchLayout& layout = plan.scratch;
  Batch& batch = params.batch;
  use_scratch(layout, scratch, params);
  point_at(batch.list, scratch + layout.work_list);
  point_at(batch.combine_tasks, scratch + layout.combine_tasks);
  point_at(batch.mask_tiles.bits, scratch + layout.mask_bits);
  point_at(batch.mask_tiles.lists, scratch + layout.mask_lists);
  if (layout.item_counter) point_at(batch.counter, scratch + *layout.item_counter);

  const auto attend = [&](const BatchParams& prepared) {
    stream.launch(plan.list, &prepared);
    launch_attend(plan.attend, prepared, stream);
    if (plan.attend_decodes.is_empty()) return;
    BatchParams decodes = plan.attend.library.source == &kWarpSource ? prepared : params;
    decodes.schedule = plan.decode_schedule;
    stream.launch(plan.attend_decodes, &decodes);
  };
  stream.launch(plan.mask_tiles, &params);
  plan.prepass.is_empty() ? attend(params) : attend(launch_prepass(plan, params, scratch, stream));
}

// `own_plan` is that of the requests' own keys.
void launch_with_shared_level(BatchProblem& own, const AttentionPlan& own_plan, GpuStream& stream,
                              const PlanOverrides& overrides) {
  BatchProblem level = shared_level_of(own);
  const AttentionPlan level_plan = plan_attention(level, stream.gpu, overrides);
  BatchParams& params = own.params;
  ScratchLayout layout = own_plan.scratch;
  const int64_t level_scratch = layout.reserve(level_plan.scratch.bytes);
  const int64_t row_stats =
      layout.reserve(int64_t{params.q_len} * params.query_heads * 2 * sizeof(float));
  const int64_t division =
      layout.reserve(own.shared_prefix_len ? PrefixDivision::bytes(params) : 0);
  char* scratch = static_cast<char*>(stream.allocate_scratch(layout.bytes));
  if (own.shared_prefix_len) {
    const PrefixDivision divided(params, own.shared_prefix_len, scratch + division);
    stream.launch(
        {.library = {&kSharedPrefixSource}, .grid = {1, 1}, .block = {kDivisionThreads, 1}},
        &divided);
    divided.describe(level.params.batch, params.batch);
  }
  point_at(params.row_stats, scratch + row_stats);
  level.params.row_stats = params.row_stats;

  launch_up_to_combine(level_plan, scratch + level_scratch, level.params, stream);
  launch_up_to_combine(own_plan, scratch, params, stream);
  stream.launch(own_plan.combine, &params);
  stream.launch(level_plan.combine, &level.params);
}

}  // namespace

void launch_attention(AttentionProblem& problem, GpuStream& stream,
                      const PlanOverrides& overrides) {
  if (runs_as_batch(problem, stream.gpu)) {
    BatchProblem batch = as_batch(problem);
    return launch_attention(batch, stream, overrides);
  }
  const AttentionPlan plan = plan_attention(problem, stream.gpu, overrides);
  if (plan.attend.is_empty()) return;
  AttentionParams& params = problem.params;
  char* scratch = static_cast<char*>(stream.allocate_scratch(plan.scratch.bytes));
  use_scratch(plan.scratch, scratch, params);
  if (params.kv_len) params.fault = stream.fault_report();
  if (!plan.prepass.is_empty()) params = launch_prepass(plan, params, scratch, stream);
  launch_attend(plan.attend, params, stream);
  stream.launch(plan.combine, &params);
}

void launch_attention(BatchProblem& problem, GpuStream& stream, const PlanOverrides& overrides) {
  const AttentionPlan plan = plan_attention(problem, stream.gpu, overrides);
  if (plan.attend.is_empty()) return;
  BatchParams& params = problem.params;
  params.fault = stream.fault_report();
  if (problem.has_shared_level()) return launch_with_shared_level(problem, plan, stream, overrides);
  launch_up_to_combine(plan, static_cast<char*>(stream.allocate_scratch(plan.scratch.bytes)),
                       params, stream);
  stream.launch(plan.combine, &params);
}

}  // namespace flashinfer_lite
