// From the arguments of a batched or an MLA call to a checked problem.
#pragma once

#include "ops/attention/checks.h"
#include "ops/attention/common/batch.h"

namespace flashinfer_lite {

inline constexpr int kMostRequests = 1 << 24;

// `because` ends the message, and says what excludes these arguments.
inline void refuse(std::initializer_list<const TensorView*> arguments, const char* because) {
  for (const TensorView* argument : arguments) {
    if (*argument) fail(argument->name, " is given; expected None ", because);
  }
}

// The metadata of a shared level, over the pages of the batch that it joins.
struct SharedLevelLists {
  int groups, pages;
  Indices q_indptr, kv_indptr, page_indices, last_page_len;
};

struct BatchProblem {
  AttentionVariant variant;
  BatchParams params;
  int expected_q_len;        // The most tokens of a request, as far as shapes and the hint say.
  bool knows_q_len;          // Whether more than the number of all tokens went into that.
  int expected_kv_len;       // Likewise the most keys. Only speed depends on these.
  bool doubts_hint = false;  // `max_q_len` is either wrong, or q is padded.
  // At most one of these is given: see shared_prefix/level.h.
  Indices shared_prefix_len;
  std::optional<SharedLevelLists> level_lists;

  bool has_shared_level() const { return shared_prefix_len || level_lists; }
};

BatchProblem check_batch(const BatchAttentionArguments& arguments);
BatchProblem check_mla(const MlaArguments& arguments);

// The same problem as a batch of one padded request.
BatchProblem as_batch(const AttentionProblem& single);

AttentionVariant mla_variant(DType type);

}  // namespace flashinfer_lite
