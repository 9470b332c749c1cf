// The launches of one attention call.
#include "core/convert_params.h"
#include "core/hopper_tiling.h"
#include "runtime/driver.h"
#include "runtime/runtime.h"

namespace flashinfer_lite {
namespace {

// Afterwards `params` names the converted tensors, each laid out as [head][token][column].
void convert(const AttentionPlan& plan, AttentionParams& params, char* scratch,
             const Queue& queue) {
  const auto variant = variant_of<AttentionVariant>(plan.convert.variant);
  const auto& ends = plan.convert_block_ends;
  const auto rows = [&](int tensor, int64_t tokens, int dim) {
    return HeadRows{scratch + plan.converted_at[tensor], 2 * dim, 2 * dim * tokens};
  };
  const ConvertParams convert{params,
                              rows(0, params.q_len, variant.qk_dim()),
                              rows(1, params.kv_capacity, variant.qk_dim()),
                              rows(2, params.kv_capacity, variant.v_dim()),
                              {ends[0], ends[1], ends[2]}};
  launch(plan.convert, &convert, queue);
  if (ends[0] > 0) params.q = convert.q;
  if (ends[1] > ends[0]) params.k = convert.k;
  if (ends[2] > ends[1]) params.v = convert.v;
}

void describe(TensorMap& map, const AttentionParams& params, const HeadRows& rows,
              int64_t page_stride, int dim, int element_bytes, int box_keys) {
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
  const KvPages& pages = params.pages;
  const cuuint64_t sizes[] = {
      cuuint64_t(dim), cuuint64_t(pages.is_dense() ? params.kv_capacity : pages.size.value()),
      cuuint64_t(params.kv_heads), cuuint64_t(pages.count)};
  const cuuint64_t strides[] = {cuuint64_t(rows.token_stride), cuuint64_t(rows.head_stride),
                                cuuint64_t(page_stride)};
  const cuuint32_t box[] = {cuuint32_t(kPanelBytes / element_bytes), cuuint32_t(box_keys), 1, 1};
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

void launch_hopper(const Launch& shape, const AttentionParams& params, const Queue& queue) {
  const auto variant = variant_of<AttentionVariant>(shape.variant);
  const int box_keys = params.schedule.box_keys;
  const KvPages& pages = params.pages;
  HopperParams all{.attention = params};
  ensure_context(queue.device);
  describe(all.k, params, params.k, pages.k_stride, variant.qk_dim(), bytes_of(variant.q),
           box_keys);
  describe(all.v, params, params.v, pages.v_stride, variant.v_dim(), 2, box_keys);
  if (!pages.is_dense())
    describe(all.v_row, params, params.v, pages.v_stride, variant.v_dim(), 2, 1);
  launch(shape, &all, queue);
}

}  // namespace

void run_attention(const AttentionPlan& plan, AttentionParams& params, void* scratch,
                   const Queue& queue) {
  char* bytes = static_cast<char*>(scratch);
  params.partial_values = reinterpret_cast<float*>(bytes + plan.partial_values_at);
  params.partial_stats = reinterpret_cast<float*>(bytes + plan.partial_stats_at);
  if (!plan.convert.is_empty()) convert(plan, params, bytes, queue);
  if (variant_of<AttentionVariant>(plan.attend.variant).family == Family::kHopper) {
    launch_hopper(plan.attend, params, queue);
  } else {
    launch(plan.attend, &params, queue);
  }
  launch(plan.merge_splits, &params, queue);
}

}  // namespace flashinfer_lite
