// The launches of one attention call.
#include "core/convert_params.h"
#include "core/hopper_tiling.h"
#include "runtime/driver.h"
#include "runtime/runtime.h"

namespace flashinfer_lite {
namespace {

// Afterwards `params` names the converted tensors, each laid out as [head][token][column].
void convert(const ConvertPlan& plan, ConvertParams convert, AttentionParams& params, char* scratch,
             const Queue& queue) {
  const auto variant = variant_of<AttentionVariant>(plan.launch.variant);
  const auto& ends = plan.block_ends;
  const auto rows = [&](int tensor, int64_t tokens, int dim) {
    convert.block_ends[tensor] = ends[tensor];
    return HeadRows{scratch + plan.converted_at[tensor], 2 * dim, 2 * dim * tokens};
  };
  convert.q = rows(0, convert.source.q_len, variant.qk_dim());
  convert.k = rows(1, convert.source.kv_capacity, variant.qk_dim());
  convert.v = rows(2, convert.source.kv_capacity, variant.v_dim());
  launch(plan.launch, &convert, queue);
  if (ends[0] > 0) params.q = convert.q;
  if (ends[1] > ends[0]) params.k = convert.k;
  if (ends[2] > ends[1]) params.v = convert.v;
}

// All tokens and all slots of a batch, as if they were one request's.
void convert_batch(const ConvertPlan& plan, BatchParams& params, char* scratch,
                   const Queue& queue) {
  Batch& batch = params.batch;
  KvPages& pages = batch.pages;
  const auto& ends = plan.block_ends;
  const int slots = pages.size.value();
  ConvertParams all{params};
  all.source.window_left = -1;
  if (ends[2] > ends[0]) all.source.kv_capacity = pages.count * slots;
  all.runs[0] = {FastDivisor(max_of(batch.request_tokens, 1)), batch.q_gap};
  all.runs[1] = {pages.size, pages.k_stride - slots * params.k.token_stride};
  all.runs[2] = {pages.size, pages.v_stride - slots * params.v.token_stride};
  convert(plan, all, params, scratch, queue);
  if (ends[0] > 0) batch.q_gap = 0;
  if (ends[1] > ends[0]) pages.k_stride = slots * params.k.token_stride;
  if (ends[2] > ends[1]) pages.v_stride = slots * params.v.token_stride;
}

struct PagedRows {
  const HeadRows& rows;
  int64_t page_stride;
  int dim, element_bytes;
};

void describe(TensorMap& map, const AttentionParams& params, int pages, int slots,
              const PagedRows& tensor) {
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
  const auto& [rows, page_stride, dim, element_bytes] = tensor;
  const cuuint64_t sizes[] = {cuuint64_t(dim), cuuint64_t(slots), cuuint64_t(params.kv_heads),
                              cuuint64_t(pages)};
  const cuuint64_t strides[] = {cuuint64_t(rows.token_stride), cuuint64_t(rows.head_stride),
                                cuuint64_t(page_stride)};
  const cuuint32_t box[] = {cuuint32_t(kPanelBytes / element_bytes),
                            cuuint32_t(params.schedule.box_keys), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  check_cuda(
      FIL_DRIVER(cuTensorMapEncodeTiled)(
          reinterpret_cast<CUtensorMap*>(&map),
          element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 4,
          const_cast<char*>(rows.data), sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
          CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "describing k and v to the copy engine");
}

void describe(HopperParams<AttentionParams>& all, AttentionVariant variant) {
  const AttentionParams& params = all.attention;
  describe(all.k, params, 1, params.kv_capacity,
           {params.k, 0, variant.qk_dim(), bytes_of(variant.q)});
  describe(all.v, params, 1, params.kv_capacity, {params.v, 0, variant.v_dim(), 2});
}

void describe(HopperParams<BatchParams>& all, AttentionVariant variant) {
  const BatchParams& params = all.attention;
  const KvPages& pages = params.batch.pages;
  const int tail = variant.tail_dim(), slots = pages.size.value();
  if (params.schedule.box_keys == 0) return;
  describe(all.k, params, pages.count, slots,
           {params.k, pages.k_stride, variant.qk_dim() - tail, bytes_of(variant.q)});
  describe(all.v, params, pages.count, slots,
           tail ? PagedRows{params.batch.k_tail, pages.tail_stride, tail, 2}
                : PagedRows{params.v, pages.v_stride, variant.v_dim(), 2});
}

template <class Params>
void attend(const Launch& shape, const Params& params, const Queue& queue) {
  const auto variant = variant_of<AttentionVariant>(shape.variant);
  if (variant.family < Family::kHopper) return launch(shape, &params, queue);
  HopperParams<Params> all{.attention = params};
  ensure_context(queue.device);
  describe(all, variant);
  launch(shape, &all, queue);
}

void place_states(const ScratchLayout& layout, AttentionParams& params, char* scratch) {
  params.partial_values = reinterpret_cast<float*>(scratch + layout.partial_values_at);
  params.partial_stats = reinterpret_cast<float*>(scratch + layout.partial_stats_at);
}

}  // namespace

void run_attention(const AttentionPlan& plan, AttentionParams& params, void* scratch,
                   const Queue& queue) {
  char* bytes = static_cast<char*>(scratch);
  place_states(plan.scratch, params, bytes);
  if (!plan.convert.launch.is_empty()) convert(plan.convert, {params}, params, bytes, queue);
  attend(plan.attend, params, queue);
  launch(plan.merge_splits, &params, queue);
}

void run_attention(const BatchPlan& plan, BatchParams& params, void* scratch, const Queue& queue) {
  char* bytes = static_cast<char*>(scratch);
  place_states(plan.scratch, params, bytes);
  params.batch.list = reinterpret_cast<WorkList*>(bytes + plan.list_at);
  params.batch.merges = reinterpret_cast<Work*>(bytes + plan.merges_at);
  if (!plan.convert.launch.is_empty()) convert_batch(plan.convert, params, bytes, queue);
  if (!plan.list.is_empty()) {
    params.schedule = plan.list_schedule;
    const ListParams list{params, plan.attend_list.grid[0], plan.key_bytes, plan.l2_bytes};
    launch(plan.list, &list, queue);
    attend(plan.attend_list, params, queue);
  }
  if (!plan.attend_shares.is_empty()) {
    params.schedule = plan.share_schedule;
    attend(plan.attend_shares, params, queue);
  }
  launch(plan.finish, &params, queue);
}

}  // namespace flashinfer_lite
