#include "plan/attention_arguments.h"

#include <cmath>
#include <numbers>

namespace flashinfer_lite {
namespace {

struct KvAxes {
  int token, head;
};

KvAxes check_layout(std::string_view layout) {
  if (layout == "NHD") return {0, 1};
  if (layout == "HND") return {1, 0};
  fail("kv_layout is '", layout, "'; expected 'NHD' or 'HND'");
}

// A token axis of -1 stands for decode's single query.
HeadRows check_rows(const TensorView& tensor, int token_axis, int head_axis) {
  if (tensor.elements() == 0) return {};
  if (tensor.strides.back() != 1) {
    fail(tensor.name, " has strides ", tensor.strides, "; expected the last stride to be 1");
  }
  if (tensor.device != kCpu && !tensor.has_aligned_rows(kVectorBytes)) {
    fail(tensor.name, " has address ", tensor.data, " and strides ", tensor.strides,
         "; expected rows aligned to 16 bytes, as they are after .clone()");
  }
  const int element = bytes_of(tensor.dtype);
  return {static_cast<const char*>(tensor.data),
          token_axis < 0 ? 0 : tensor.stride(token_axis) * element,
          tensor.stride(head_axis) * element};
}

Indices check_indices(const TensorView& tensor) {
  check_dtype(tensor, {DType::kInt32, DType::kInt64});
  check_contiguous(tensor);
  return {tensor.data, tensor.dtype == DType::kInt64};
}

Indices check_index(const TensorView& tensor) {
  if (tensor.elements() != 1)
    fail(tensor.name, " has shape ", tensor.sizes, "; expected one element");
  return check_indices(tensor);
}

TensorView first_page(TensorView pages, int64_t& page_stride) {
  check_rank(pages, 4, "pages, each of keys and heads by head_dim");
  check_rows(pages, 1, 2);
  page_stride = pages.stride(0) * bytes_of(pages.dtype);
  pages.sizes = {pages.sizes.data() + 1, 3};
  pages.strides = {pages.strides.data() + 1, 3};
  return pages;
}

// `slots` is the length of a page, or of a ragged tensor. Returns the most keys of the request.
int64_t check_pages(const AttentionArguments& in, int64_t slots, KvPages& pages) {
  if (!in.page_table && !in.kv_start) return slots;
  if (slots == 0 || slots >= kMaxExtent)
    fail("k has pages of ", slots, " keys; expected 1 to 2^30 - 1");
  pages.size = FastDivisor(int(slots));
  if (!in.page_table) {
    pages.start = check_index(in.kv_start);
    return slots;
  }
  if (in.kv_start) fail("page_table and kv_start are both given; expected at most one");
  const int64_t count = in.k.sizes[0];
  if (count != in.v.sizes[0] || count == 0 || count >= kMaxExtent ||
      in.page_table.elements() == 0) {
    fail("k, v and page_table have ", count, ", ", in.v.sizes[0], " and ", in.page_table.elements(),
         " pages; expected 1 to 2^30 - 1 each, and as many in v as in k");
  }
  pages.table = check_indices(in.page_table);
  pages.count = int(count);
  return in.page_table.elements() * slots;
}

void check_tensors(const AttentionArguments& in, AttentionProblem& problem) {
  KvPages& pages = problem.params.pages;
  const TensorView &q = in.q, k = in.page_table ? first_page(in.k, pages.k_stride) : in.k,
                   v = in.page_table ? first_page(in.v, pages.v_stride) : in.v;
  const KvAxes axes = check_layout(in.kv_layout);
  const char* kv_axes = axes.token == 0 ? "[keys, heads, head_dim]" : "[heads, keys, head_dim]";
  check_rank(q, in.decode ? 2 : 3, in.decode ? "[heads, head_dim]" : "[queries, heads, head_dim]");
  check_rank(k, 3, kv_axes);
  check_rank(v, 3, kv_axes);
  if (in.decode) check_dtype(q, {DType::kFloat16, DType::kBFloat16});
  check_dtype(q, {DType::kFloat16, DType::kBFloat16, DType::kE4M3, DType::kE5M2});
  if (is_fp8(q.dtype)) check_dtype(k, {q.dtype});
  check_dtype(k, {q.dtype, DType::kE4M3, DType::kE5M2});
  check_dtype(v, {k.dtype});
  check_shape(k, {k.sizes[0], k.sizes[1], q.sizes.back()});
  check_shape(v, {k.sizes[0], k.sizes[1], v.sizes[2]});

  const int64_t q_len = in.decode ? 1 : q.sizes[0], query_heads = q.sizes[q.rank() - 2];
  const int64_t keys = check_pages(in, k.sizes[axes.token], pages), kv_heads = k.sizes[axes.head];
  if (query_heads == 0 || kv_heads == 0 || query_heads % kv_heads != 0) {
    fail("q has ", query_heads, " heads and k has ", kv_heads, " (kv_layout is '", in.kv_layout,
         "'); expected those of q to be a positive multiple of those of k");
  }
  if (keys >= kMaxExtent) fail("k has ", keys, " keys; expected fewer than 2^30");
  if (max_of<int64_t>(q_len, 1) * query_heads >= kMaxExtent) {
    fail("q has shape ", q.sizes, "; expected fewer than 2^30 queries times heads");
  }
  problem.variant = attention_variant(q.dtype, k.dtype, q.sizes.back(), v.sizes[2], false, false);

  AttentionParams& params = problem.params;
  params.q = check_rows(q, q.rank() - 3, q.rank() - 2);
  params.k = check_rows(k, axes.token, axes.head);
  params.v = check_rows(v, axes.token, axes.head);
  params.query_heads = int(query_heads);
  params.kv_heads = int(kv_heads);
  params.group = FastDivisor(params.query_heads / params.kv_heads);
  params.q_len = int(q_len);
  params.kv_capacity = int(keys);
}

void check_visibility(const AttentionArguments& in, AttentionParams& params) {
  if (in.window_left < -1) {
    fail("window_left is ", in.window_left, "; expected -1 for no window, or 0 or more");
  }
  params.window_left = in.window_left < params.kv_capacity ? int(in.window_left) : -1;
  if (in.kv_len) params.kv_len = check_index(in.kv_len);
  if (in.custom_mask && in.packed_custom_mask) {
    fail("custom_mask and packed_custom_mask are both given; expected at most one");
  }
  if (const TensorView& mask = in.custom_mask) {
    check_dtype(mask, {DType::kBool});
    check_shape(mask, {params.q_len, params.kv_capacity});
    params.mask = {static_cast<const uint8_t*>(mask.data), 8 * mask.stride(0), 8 * mask.stride(1)};
  }
  if (const TensorView& mask = in.packed_custom_mask) {
    check_dtype(mask, {DType::kUInt8});
    check_shape(mask, {ceil_div<int64_t>(int64_t{params.q_len} * params.kv_capacity, 8)});
    check_contiguous(mask);
    params.mask = {static_cast<const uint8_t*>(mask.data), params.kv_capacity, 1};
  }
  params.causal = in.causal && !in.custom_mask && !in.packed_custom_mask;
}

double check_positive(const char* name, double value) {
  if (!(check_finite(name, value) > 0)) fail(name, " is ", value, "; expected more than 0");
  return value;
}

void check_logits(const AttentionArguments& in, AttentionProblem& problem) {
  AttentionParams& params = problem.params;
  const double rope_scale = check_positive("rope_scale", in.rope_scale);
  const double rope_theta = check_positive("rope_theta", in.rope_theta);
  if (in.pos_encoding_mode == "ROPE_LLAMA") {
    problem.variant.rope = true;
    params.rope = {0.5 * std::numbers::inv_pi / rope_scale,
                   std::pow(rope_theta, -2.0 / problem.variant.qk_dim())};
  } else if (in.pos_encoding_mode == "ALIBI") {
    params.alibi_heads = int(std::bit_floor(unsigned(params.query_heads)));
  } else if (in.pos_encoding_mode != "NONE") {
    fail("pos_encoding_mode is '", in.pos_encoding_mode,
         "'; expected 'NONE', 'ROPE_LLAMA' or 'ALIBI'");
  }
  if (in.logits_soft_cap != 0) {
    // Beyond these, the cap or its inverse would leave float32, and no weight would change.
    params.soft_cap =
        float(clamp_to(check_positive("logits_soft_cap", in.logits_soft_cap), 1e-30, 1e30));
  }
  problem.variant.modifiers = params.soft_cap != 0 || params.alibi_heads != 0 || params.mask.data;

  if (const TensorView& sinks = in.sinks) {
    check_dtype(sinks, {DType::kFloat32, DType::kFloat16, DType::kBFloat16});
    params.sink_stride = check_per_head(sinks, params.query_heads);
    params.sinks = sinks.data;
    params.sink_type = sinks.dtype;
  }
}

void check_scales(const AttentionArguments& in, AttentionProblem& problem) {
  AttentionParams& params = problem.params;
  if (in.sm_scale) {
    multiply_by(params.logit_scale, *in.sm_scale);
  } else {
    params.logit_scale.host = float(1 / std::sqrt(double(problem.variant.qk_dim())));
  }
  if (problem.variant.rope)
    multiply_by(params.logit_scale, {"sm_scale", 1 / (kRopeShrink * kRopeShrink)});
  multiply_by(params.logit_scale, in.q_scale);
  multiply_by(params.logit_scale, in.k_scale);
  multiply_by(params.logit_scale, in.scale_q, params.query_heads, 0);
  multiply_by(params.logit_scale, in.scale_k, 0, params.kv_heads);
  multiply_by(params.value_scale, in.v_scale);
  multiply_by(params.value_scale, in.scale_v, 0, params.kv_heads);
}

void check_results(const AttentionArguments& in, int v_dim, AttentionParams& params) {
  if (is_fp8(in.q.dtype) && !in.o_dtype && !in.out) {
    fail("o_dtype is None, and q is ", in.q.dtype, "; expected torch.float16 or torch.bfloat16");
  }
  params.out_type = in.o_dtype.value_or(in.out ? in.out.dtype : in.q.dtype);
  const int64_t axes[] = {params.q_len, params.query_heads, v_dim};
  if (const TensorView& out = in.out) {
    check_dtype(out, {DType::kFloat16, DType::kBFloat16});
    check_dtype(out, {params.out_type});
    check_shape(out, Shape(axes + in.decode, axes + 3));
    check_contiguous(out);
    check_rows(out, out.rank() - 3, out.rank() - 2);
    params.out = out.data;
  }
  if (const TensorView& lse = in.lse) {
    check_dtype(lse, {DType::kFloat32});
    check_shape(lse, Shape(axes + in.decode, axes + 2));
    check_contiguous(lse);
    params.lse = static_cast<float*>(lse.data);
  }
}

}  // namespace

AttentionVariant attention_variant(DType q, DType kv, int64_t qk_dim, int64_t v_dim, bool rope,
                                   bool modifiers) {
  if (is_fp8(q) ? kv != q : !is_16_bit(q) || (kv != q && !is_fp8(kv))) {
    fail("q is ", q, " and k is ", kv, "; expected one 16-bit or fp8 type, or 16-bit q with fp8 k");
  }
  const int multiple = kVectorBytes / bytes_of(kv);
  if (qk_dim <= 0 || qk_dim % multiple != 0 || (qk_dim > 256 && qk_dim != 512)) {
    fail("q and k have head dim ", qk_dim, "; expected a multiple of ", multiple,
         " up to 256, or 512");
  }
  if (v_dim != qk_dim && !(qk_dim == 192 && v_dim == 128)) {
    fail("v has head dim ", v_dim, "; expected that of k, ", qk_dim, " (or 128 when that is 192)");
  }
  return {Family::kWarpRows8, q,    kv,        uint8_t(qk_dim / 8),
          uint8_t(v_dim / 8), rope, modifiers, false};
}

AttentionProblem check_attention(const AttentionArguments& in) {
  const TensorView* sm_scale = in.sm_scale ? &in.sm_scale->tensor : &in.q;
  const std::initializer_list<const TensorView*> tensors = {&in.q,
                                                            &in.k,
                                                            &in.v,
                                                            sm_scale,
                                                            &in.q_scale.tensor,
                                                            &in.k_scale.tensor,
                                                            &in.v_scale.tensor,
                                                            &in.scale_q.tensor,
                                                            &in.scale_k.tensor,
                                                            &in.scale_v.tensor,
                                                            &in.custom_mask,
                                                            &in.packed_custom_mask,
                                                            &in.kv_len,
                                                            &in.sinks,
                                                            &in.out,
                                                            &in.lse,
                                                            &in.page_table,
                                                            &in.kv_start};
  check_same_device(in.q, tensors);
  AttentionProblem problem;
  check_tensors(in, problem);
  check_visibility(in, problem.params);
  check_logits(in, problem);
  check_scales(in, problem);
  check_results(in, problem.variant.v_dim(), problem.params);
  check_output(in.out, tensors);
  check_output(in.lse, tensors);
  return problem;
}

}  // namespace flashinfer_lite
