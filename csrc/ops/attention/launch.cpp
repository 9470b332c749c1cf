#include "ops/attention/launch.h"

#include "ops/attention/plan/plan.h"
#include "ops/attention/prepass.h"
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

char* allocate_scratch(const ScratchLayout& layout, AttentionParams& params, GpuStream& stream) {
  char* scratch = static_cast<char*>(stream.allocate_scratch(layout.bytes));
  params.partial_values = reinterpret_cast<float*>(scratch + layout.partial_values);
  params.partial_stats = reinterpret_cast<float*>(scratch + layout.partial_stats);
  return scratch;
}

}  // namespace

void launch_attention(AttentionProblem& problem, GpuStream& stream,
                      const PlanOverrides& overrides) {
  const AttentionPlan plan = plan_attention(problem, stream.gpu, overrides);
  if (plan.attend.is_empty()) return;
  AttentionParams& params = problem.params;
  char* scratch = allocate_scratch(plan.scratch, params, stream);
  if (params.kv_len) params.fault = stream.fault_report();
  if (!plan.prepass.is_empty()) params = launch_prepass(plan, params, scratch, stream);
  launch_attend(plan.attend, params, stream);
  stream.launch(plan.combine, &params);
}

void launch_attention(BatchProblem& problem, GpuStream& stream, const PlanOverrides& overrides) {
  const AttentionPlan plan = plan_attention(problem, stream.gpu, overrides);
  if (plan.attend.is_empty()) return;
  BatchParams& params = problem.params;
  const ScratchLayout& layout = plan.scratch;
  char* scratch = allocate_scratch(layout, params, stream);
  params.fault = stream.fault_report();
  params.batch.list = reinterpret_cast<WorkList*>(scratch + layout.work_list);
  params.batch.combine_tasks = reinterpret_cast<CombineTask*>(scratch + layout.combine_tasks);
  if (layout.item_counter)
    params.batch.counter = reinterpret_cast<ItemCounter*>(scratch + *layout.item_counter);

  const auto attend = [&](const BatchParams& prepared) {
    stream.launch(plan.list, &prepared);
    launch_attend(plan.attend, prepared, stream);
    if (plan.attend_decodes.is_empty()) return;
    BatchParams decodes = plan.attend.library.source == &kWarpSource ? prepared : params;
    decodes.schedule = plan.decode_schedule;
    stream.launch(plan.attend_decodes, &decodes);
  };
  plan.prepass.is_empty() ? attend(params) : attend(launch_prepass(plan, params, scratch, stream));
  stream.launch(plan.combine, &params);
}

}  // namespace flashinfer_lite
