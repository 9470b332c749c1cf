// From the arguments of a batched or an MLA call to a checked problem.
#pragma once

#include "ops/attention/checks.h"
#include "ops/attention/common/batch.h"

namespace flashinfer_lite {

struct BatchProblem {
  AttentionVariant variant;
  BatchParams params;
  int expected_q_len;   // The most tokens of a request, as far as shapes and the hint say.
  bool knows_q_len;     // Whether more than the number of all tokens went into that.
  int expected_kv_len;  // Likewise the most keys. Only speed depends on these.
};

BatchProblem check_batch(const BatchAttentionArguments& arguments);
BatchProblem check_mla(const MlaArguments& arguments);

AttentionVariant mla_variant(DType type);

}  // namespace flashinfer_lite
