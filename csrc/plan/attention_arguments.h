// From the arguments of an attention call to a checked problem.
#pragma once

#include <optional>

#include "core/attention_params.h"
#include "core/variant.h"
#include "plan/tensor_view.h"

namespace flashinfer_lite {

struct AttentionArguments {
  bool decode = false;  // q has no token axis.
  TensorView q, k, v;
  std::string_view kv_layout = "NHD", pos_encoding_mode = "NONE";
  bool causal = false;
  int64_t window_left = -1;
  double logits_soft_cap = 0;
  std::optional<ScaleArgument> sm_scale;
  ScaleArgument q_scale, k_scale, v_scale, scale_q, scale_k, scale_v;
  double rope_scale = 1, rope_theta = 1e4;
  TensorView custom_mask, packed_custom_mask, kv_len, sinks;
  std::optional<DType> o_dtype;
  TensorView out, lse;
  // At most one. With a table, k and v have a leading axis of pages.
  TensorView page_table, kv_start;
};

// The variant describes the arguments. The planner derives those of its kernels from it.
struct AttentionProblem {
  AttentionVariant variant;
  AttentionParams params;
};

AttentionProblem check_attention(const AttentionArguments& arguments);

// Checks that kernels exist for these types and head dims.
AttentionVariant attention_variant(DType q, DType kv, int64_t qk_dim, int64_t v_dim, bool rope,
                                   bool modifiers);

}  // namespace flashinfer_lite
