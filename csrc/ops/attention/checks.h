// From the arguments of an attention call to a checked problem.
#pragma once

#include <utility>

#include "ops/attention/params.h"
#include "ops/attention/signature.h"
#include "ops/attention/variant.h"

namespace flashinfer_lite {

// The variant describes the arguments. The planner derives those of its kernels from it.
struct AttentionProblem {
  AttentionVariant variant;
  AttentionParams params;
};

// The output's addresses are left for the caller to fill in, once it has been allocated.
AttentionProblem check_decode(const DecodeArguments& in);
AttentionProblem check_prefill(const PrefillArguments& in);

// Checks that kernels exist for these types and head dims.
AttentionVariant attention_variant(DType q, DType kv, int64_t qk_dim, int64_t v_dim, bool rope,
                                   bool modifiers);

// The checks that a batch shares with a single request. They look at the tensors' last axes.
// A token axis of 0 stands for decode's single query.
HeadRows check_rows(const TensorView& tensor, int token_axis, int head_axis);
AttentionVariant check_tensors(const TensorView& q, const TensorView& k, const TensorView& v,
                               std::string_view layout, AttentionParams& params);
// It comes after the masks, which decide on the variant too.
void check_options(const AttentionOptions& in, int64_t requests, AttentionVariant& variant,
                   AttentionParams& params);
// It comes after the options, whose right window it narrows. A custom mask replaces it.
inline void set_causal(bool causal, AttentionParams& params) {
  if (causal && !params.mask.data) params.window_right = 0;
}
void check_common(const CommonArguments& in, DType q, std::optional<DType> o_dtype,
                  AttentionParams& params);

// The shape of q, with another head dim. The log-sum-exp lacks that axis.
class OutputShape {
 public:
  OutputShape(const TensorView& q, int64_t v_dim) : rank_(q.rank()) {
    for (int axis = 0; axis < rank_; ++axis)
      sizes_[axis] = axis + 1 < rank_ ? q.sizes[axis] : v_dim;
  }
  Shape of_out() const { return {sizes_, sizes_ + rank_}; }
  Shape of_lse() const { return {sizes_, sizes_ + rank_ - 1}; }
  void swap_tokens_and_heads() { std::swap(sizes_[rank_ - 3], sizes_[rank_ - 2]); }

 private:
  int rank_;
  int64_t sizes_[4];
};

}  // namespace flashinfer_lite
