#include "ops/attention/checks.h"

#include <cmath>
#include <numbers>

namespace flashinfer_lite {
namespace {

void check_masks(const PrefillArguments& in, AttentionParams& params) {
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
}

int64_t check_window(const char* name, int64_t keys) {
  if (keys < -1) fail(name, " is ", keys, "; expected -1 for no window, or 0 or more");
  return keys;
}

AlibiSlopes check_slopes(const TensorView& slopes, int64_t requests, int64_t heads) {
  check_dtype(slopes, {DType::kFloat32});
  const bool is_per_request = slopes.rank() == 2;
  is_per_request ? check_shape(slopes, {requests, heads}) : check_shape(slopes, {heads});
  return {static_cast<const float*>(slopes.data), is_per_request ? slopes.stride(0) : 0,
          slopes.stride(is_per_request)};
}

// The checks of decode and prefill that come before their masks.
void check_single(const SingleArguments& in, AttentionProblem& problem) {
  const std::string_view layout = in.options.kv_layout;
  const bool is_nhd = check_layout(layout).token == -3;
  const char* kv_axes = is_nhd ? "[keys, heads, head_dim]" : "[heads, keys, head_dim]";
  check_rank(in.k, 3, kv_axes);
  check_rank(in.v, 3, kv_axes);
  problem.variant = check_tensors(in.q, in.k, in.v, layout, problem.params);
  if (!in.kv_len) return;
  if (in.kv_len.elements() != 1) {
    fail("kv_len has shape ", in.kv_len.sizes, "; expected one element");
  }
  problem.params.kv_len = check_indices(in.kv_len);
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
  return {0, q, kv, uint8_t(qk_dim / 8), uint8_t(v_dim / 8), rope, modifiers};
}

HeadRows check_rows(const TensorView& tensor, int token_axis, int head_axis) {
  if (tensor.elements() == 0) return {};
  if (tensor.strides.back() != 1) {
    fail(tensor.name, " has strides ", tensor.strides, "; expected the last stride to be 1");
  }
  if (tensor.device != kCpu && !tensor.has_aligned_rows(kVectorBytes)) {
    fail(tensor.name, " has address ", tensor.data, " and strides ", tensor.strides,
         "; expected rows aligned to 16 bytes, as they are after .clone()");
  }
  const auto bytes = [&](int axis) {
    return axis == 0 ? 0 : tensor.byte_stride(tensor.rank() + axis);
  };
  return {static_cast<const char*>(tensor.data), bytes(token_axis), bytes(head_axis)};
}

AttentionVariant check_tensors(const TensorView& q, const TensorView& k, const TensorView& v,
                               std::string_view layout, AttentionParams& params) {
  const KvAxes axes = check_layout(layout);
  const bool is_decode = q.rank() == 2;
  check_dtype(q, {DType::kFloat16, DType::kBFloat16, DType::kE4M3, DType::kE5M2});
  if (is_fp8(q.dtype)) check_dtype(k, {q.dtype});
  check_dtype(k, {q.dtype, DType::kE4M3, DType::kE5M2});
  check_dtype(v, {k.dtype});
  check_shape(k, OutputShape(k, q.sizes.back()).of_out());
  check_shape(v, OutputShape(k, v.sizes.back()).of_out());

  const int64_t query_heads = q.sizes[q.rank() - 2], kv_heads = k.sizes[k.rank() + axes.head];
  const int64_t q_len = is_decode ? 1 : q.sizes[0] * (q.rank() == 4 ? q.sizes[1] : 1);
  const int64_t keys = k.sizes[k.rank() + axes.token];
  if (query_heads == 0 || kv_heads == 0 || query_heads % kv_heads != 0) {
    fail(q.name, " has ", query_heads, " heads and ", k.name, " has ", kv_heads, " (kv_layout is '",
         layout, "'); expected those of q to be a positive multiple of those of k");
  }
  if (keys >= kMaxExtent) fail(k.name, " has ", keys, " keys; expected fewer than 2^30");
  if (max_of<int64_t>(q_len, 1) * query_heads >= kMaxExtent) {
    fail(q.name, " has shape ", q.sizes, "; expected fewer than 2^30 queries times heads");
  }
  const AttentionVariant variant =
      attention_variant(q.dtype, k.dtype, q.sizes.back(), v.sizes.back(), false, false);
  params.q = check_rows(q, is_decode ? 0 : -3, -2);
  params.k = check_rows(k, axes.token, axes.head);
  params.v = check_rows(v, axes.token, axes.head);
  params.query_heads = int(query_heads);
  params.kv_heads = int(kv_heads);
  params.group = FastDivisor(params.query_heads / params.kv_heads);
  params.q_len = int(q_len);
  params.kv_capacity = int(keys);
  return variant;
}

void check_options(const AttentionOptions& in, int64_t requests, AttentionVariant& variant,
                   AttentionParams& params) {
  const int64_t left = check_window("window_left", in.window_left);
  const int64_t right = check_window("window_right", in.window_right);
  params.window_left = left < params.kv_capacity ? int(left) : -1;
  // No key lies further to the right of a query than the last query does.
  params.window_right = right >= 0 && right < params.q_len ? int(right) : kNoRightWindow;

  const double rope_scale = check_positive("rope_scale", in.rope_scale);
  const double rope_theta = check_positive("rope_theta", in.rope_theta);
  if (in.pos_encoding_mode == "ROPE_LLAMA") {
    variant.rope = true;
    params.rope = {0.5 * std::numbers::inv_pi / rope_scale,
                   std::pow(rope_theta, -2.0 / variant.qk_dim())};
  } else if (in.pos_encoding_mode != "ALIBI" && in.pos_encoding_mode != "NONE") {
    fail("pos_encoding_mode is '", in.pos_encoding_mode,
         "'; expected 'NONE', 'ROPE_LLAMA' or 'ALIBI'");
  }
  if (in.alibi_slopes)
    params.alibi_slopes = check_slopes(in.alibi_slopes, requests, params.query_heads);
  if (in.alibi_slopes || in.pos_encoding_mode == "ALIBI") {
    params.alibi_heads = int(std::bit_floor(unsigned(params.query_heads)));
  }
  if (in.logits_soft_cap != 0) {
    // Beyond these, the cap or its inverse would leave float32, and no weight would change.
    params.soft_cap =
        float(clamp_to(check_positive("logits_soft_cap", in.logits_soft_cap), 1e-30, 1e30));
  }
  variant.modifiers = params.soft_cap != 0 || params.alibi_heads != 0 || params.mask.data;

  if (!in.sm_scale) params.logit_scale.host = float(1 / std::sqrt(double(variant.qk_dim())));
  multiply_by(params.logit_scale, in.sm_scale);
  if (variant.rope) multiply_by(params.logit_scale, {"sm_scale", 1 / (kRopeShrink * kRopeShrink)});
}

void check_common(const CommonArguments& in, DType q, std::optional<DType> o_dtype,
                  AttentionParams& params) {
  if (const TensorView& sinks = in.sinks) {
    check_dtype(sinks, {DType::kFloat32, DType::kFloat16, DType::kBFloat16});
    params.sink_stride = check_per_head(sinks, params.query_heads);
    params.sinks = sinks.data;
    params.sink_type = sinks.dtype;
  }
  params.out_type = o_dtype.value_or(in.out ? in.out.dtype : is_fp8(q) ? DType::kBFloat16 : q);
  if (const TensorView& out = in.out) {
    check_dtype(out, {DType::kFloat16, DType::kBFloat16});
    check_contiguous(out);
    if (out.rank() >= 2) check_rows(out, 0, -2);  // Call::run checks the shape.
  }
  if (in.lse) check_contiguous(in.lse);
  params.is_batch_invariant = in.batch_invariant;
}

AttentionProblem check_decode(const DecodeArguments& in) {
  const SingleArguments& single = in.single;
  check_rank(single.q, 2, "[heads, head_dim]");
  check_dtype(single.q, {DType::kFloat16, DType::kBFloat16});
  AttentionProblem problem;
  AttentionParams& params = problem.params;
  check_single(single, problem);
  check_options(single.options, 1, problem.variant, params);
  multiply_by(params.logit_scale, in.q_scale);
  multiply_by(params.logit_scale, single.k_scale);
  multiply_by(params.value_scale, single.v_scale);
  check_common(single.common, single.q.dtype, {}, params);
  return problem;
}

AttentionProblem check_prefill(const PrefillArguments& in) {
  const SingleArguments& single = in.single;
  check_rank(single.q, 3, "[queries, heads, head_dim]");
  AttentionProblem problem;
  AttentionParams& params = problem.params;
  check_single(single, problem);
  check_masks(in, params);
  check_options(single.options, 1, problem.variant, params);
  set_causal(in.causal, params);
  multiply_by(params.logit_scale, single.k_scale);
  multiply_by(params.logit_scale, in.scale_q, params.query_heads, 0);
  multiply_by(params.logit_scale, in.scale_k, 0, params.kv_heads);
  multiply_by(params.value_scale, single.v_scale);
  multiply_by(params.value_scale, in.scale_v, 0, params.kv_heads);
  check_common(single.common, single.q.dtype, in.o_dtype, params);
  return problem;
}

}  // namespace flashinfer_lite
