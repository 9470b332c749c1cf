#include "ops/attention/shared_prefix/checks.h"

namespace flashinfer_lite {
namespace {

// A shared level does not know its queries' positions, and its keys are split from the others.
bool may_share_keys(const BatchProblem& problem) {
  const BatchParams& params = problem.params;
  return params.window_left < 0 && !params.alibi_heads && !problem.variant.rope &&
         !params.mask.data && !params.is_batch_invariant && !params.has_natural_transposed_lse &&
         params.batch.q_gap == 0 &&
         params.batch.pages.entry_slots == params.batch.pages.size.value() &&
         !params.batch.sums_kv_lens;
}

void check_shared_prefix_len(const TensorView& length, bool is_paged, BatchProblem& problem) {
  // Requests with so many rows gain nothing from each other's.
  constexpr int kManyRows = 64;
  if (!is_paged) refuse({&length}, "unless k and v are paged");
  if (length.elements() != 1) {
    fail("shared_prefix_len has shape ", length.sizes, "; expected one element");
  }
  const Indices checked = check_indices(length);
  const BatchParams& params = problem.params;
  if (may_share_keys(problem) && params.batch.size > 1 && params.kv_capacity > 0 &&
      rows_of(params, {params.q_len}) < int64_t{kManyRows} * params.batch.size) {
    problem.shared_prefix_len = checked;
  }
}

void check_shared_level(const BatchAttentionArguments& in, bool is_paged, BatchProblem& problem) {
  const SharedLevel& level = in.shared_level;
  refuse({&in.shared_prefix_len}, "with a shared level");
  if (!level.prefix_q_indptr || !level.prefix_kv_indptr || !level.prefix_page_indices ||
      !level.prefix_last_page_len) {
    fail("a shared level lacks some of its four tensors; expected all or none");
  }
  if (!is_paged || in.q.rank() != 3 || in.options.window_left >= 0 || !may_share_keys(problem)) {
    fail(
        "a shared level is given; expected paged k and v, a 3-D q, and no window, ALiBi, RoPE, "
        "mask or batch_invariant");
  }
  const Indices kv_indptr = check_indptr(level.prefix_kv_indptr).offsets;
  const int64_t groups = level.prefix_kv_indptr.sizes[0] - 1;
  check_rank(level.prefix_page_indices, 1, "[pages]");
  const int64_t pages = level.prefix_page_indices.sizes[0];
  if (groups > kMostRequests || pages >= kMaxExtent) {
    fail("a shared level has ", groups, " groups and ", pages,
         " pages; expected 2^24 at most and fewer than 2^30");
  }
  const SharedLevelLists lists{int(groups),
                               int(pages),
                               check_indices(level.prefix_q_indptr, groups + 1),
                               kv_indptr,
                               check_indices(level.prefix_page_indices),
                               check_indices(level.prefix_last_page_len, groups)};
  if (groups > 0 && pages > 0) problem.level_lists = lists;
}

}  // namespace

void check_shared_keys(const BatchAttentionArguments& in, BatchProblem& problem) {
  const SharedLevel& level = in.shared_level;
  const bool is_paged = in.requests.block_tables || in.requests.page_indices;
  if (level.prefix_q_indptr || level.prefix_kv_indptr || level.prefix_page_indices ||
      level.prefix_last_page_len) {
    check_shared_level(in, is_paged, problem);
  } else if (in.shared_prefix_len) {
    check_shared_prefix_len(in.shared_prefix_len, is_paged, problem);
  }
}

}  // namespace flashinfer_lite
