#include "ops/attention/batch_checks.h"

#include <algorithm>

#include "ops/attention/shared_prefix/checks.h"

namespace flashinfer_lite {
namespace {

// Views that the checks make of their arguments need sizes and strides of their own.
struct FourAxes {
  int64_t sizes[4], strides[4];

  TensorView of(TensorView tensor) const {
    tensor.sizes = sizes;
    tensor.strides = strides;
    return tensor;
  }
};

// The axes that K and V each have within `stacked`.
FourAxes unstacked_axes(const TensorView& stacked) {
  if (stacked.rank() != 5 || stacked.sizes[1] != 2) {
    fail("k has shape ", stacked.sizes,
         " and v is None; expected K and V stacked, [pages, 2, ...]");
  }
  const Shape sizes = stacked.sizes, strides = stacked.strides;
  return {{sizes[0], sizes[2], sizes[3], sizes[4]},
          {strides[0], strides[2], strides[3], strides[4]}};
}

void check_q_rank(const TensorView& q) {
  if (q.rank() != 4) {
    check_rank(q, 3, "[tokens, heads, head_dim] or [requests, tokens, heads, head_dim]");
  }
}

int64_t check_kv_indptr(const TensorView& indptr, Batch& batch) {
  batch.kv_ends = batch.kv_begins = check_indptr(indptr).offsets;
  batch.kv_ends.data += batch.kv_ends.stride;
  batch.has_kv_indptr = true;
  return indptr.sizes[0] - 1;
}

// It turns kv_capacity from a page's slots into a request's.
void check_table(const BatchArguments& in, BatchParams& params) {
  Batch& batch = params.batch;
  const TensorView& table = in.block_tables ? in.block_tables : in.page_indices;
  batch.pages.table = check_indices(table);
  check_rank(table, in.block_tables ? 2 : 1, in.block_tables ? "[requests, pages]" : "[pages]");
  if (table.sizes.back() >= kMaxExtent) {
    fail(table.name, " has shape ", table.sizes, "; expected fewer than 2^30 pages");
  }
  batch.kv_extent = int(table.sizes.back());
  batch.pages.entry_slots = batch.pages.size.value();
  const int64_t keys = batch.pages.count > 0 ? int64_t{batch.kv_extent} * params.kv_capacity : 0;
  params.kv_capacity = int(min_of<int64_t>(keys, kMaxExtent - 1));
  if (in.block_tables && batch.pages.table) batch.pages.table_row_stride = table.byte_stride(0);
}

// Returns the number of requests.
int64_t check_page_table(const BatchArguments& in, const TensorView& last_page_len,
                         BatchParams& params) {
  check_table(in, params);
  if (in.block_tables) {
    refuse({&in.kv_indptr, &in.page_indices, &last_page_len}, "with block_tables");
    if (!in.kv_lens) fail("kv_lens is None; expected each request's length, with block_tables");
    return in.block_tables.sizes[0];
  }
  if (!in.kv_indptr) fail("kv_indptr is None; expected [requests + 1], with page_indices");
  if (in.kv_lens) refuse({&last_page_len}, "with kv_lens");
  if (!in.kv_lens && !last_page_len) {
    fail("last_page_len and kv_lens are None; expected one of them, with page_indices");
  }
  return check_kv_indptr(in.kv_indptr, params.batch);
}

// A block table without kv_lens. Its rows are measured in keys and not in pages, so that a
// request's part of its row is its length.
int64_t check_table_of_keys(const BatchAttentionArguments& in, BatchParams& params) {
  const BatchArguments& requests = in.requests;
  Batch& batch = params.batch;
  refuse({&requests.kv_lens, &requests.page_indices, &in.last_page_len},
         "when the lengths are given otherwise");
  check_table(requests, params);
  batch.pages.entry_slots = 1;
  batch.kv_extent = params.kv_capacity;
  const int64_t count = requests.block_tables.sizes[0];
  if (in.flash_attn.common_kv_end) return count;
  if (check_kv_indptr(requests.kv_indptr, batch) != count) {
    fail("block_tables has ", count, " rows and kv_indptr has shape ", requests.kv_indptr.sizes,
         "; expected one more offset than rows");
  }
  batch.has_kv_indptr = false;
  batch.sums_kv_lens = true;
  return count;
}

// Without kv_ends and kv_lens, every request ends at kv_extent.
void check_common_kv_end(const BatchAttentionArguments& in, BatchParams& params) {
  const int64_t end = *in.flash_attn.common_kv_end;
  refuse({&in.requests.kv_indptr, &in.requests.kv_lens, &in.kv_ends}, "with common_kv_end");
  if (end < 0 || end > params.kv_capacity) {
    fail("the length of the cached keys is ", end, "; expected 0 to ", params.kv_capacity,
         ", the room that each request has");
  }
  params.batch.kv_extent = params.kv_capacity = int(end);
}

void check_kv_ranks(const BatchAttentionArguments& in, const TensorView& k, const TensorView& v,
                    bool is_paged) {
  const bool is_nhd = check_layout(in.options.kv_layout).token == -3;
  const bool is_ragged = !is_paged && in.requests.kv_indptr;
  const char* axes[][2] = {
      {"[pages, heads, page_size, head_dim]", "[pages, page_size, heads, head_dim]"},
      {"[heads, keys, head_dim] for ragged keys", "[keys, heads, head_dim] for ragged keys"},
      {"[requests, heads, keys, head_dim], or a page table or kv_indptr",
       "[requests, keys, heads, head_dim], or a page table or kv_indptr"}};
  for (const TensorView* tensor : {&k, &v}) {
    check_rank(*tensor, is_ragged ? 3 : 4, axes[is_paged ? 0 : is_ragged ? 1 : 2][is_nhd]);
  }
}

// Ragged keys are one page, and padded keys a page for each request. So far, kv_capacity is the
// slots of a page.
void describe_pages(const TensorView& k, const TensorView& v, BatchParams& params) {
  KvPages& pages = params.batch.pages;
  pages.size = FastDivisor(max_of(params.kv_capacity, 1));
  params.batch.kv_extent = params.kv_capacity;
  if (k.rank() != 4) return;
  if (k.sizes[0] >= kMaxExtent)
    fail(k.name, " has ", k.sizes[0], " pages; expected fewer than 2^30");
  pages.count = int(k.sizes[0]);
  pages.k_stride = k.byte_stride(0);
  pages.v_stride = v.byte_stride(0);
}

// Checks where each request's keys are, in any of the forms. Returns the number of requests.
int64_t check_addressing(const BatchAttentionArguments& in, bool is_paged, BatchParams& params) {
  Batch& batch = params.batch;
  if (is_paged) {
    refuse({&in.kv_starts, &in.kv_ends, &in.kv_pad_counts}, "for paged k and v");
    const bool has_sums = in.flash_attn.kv_indptr_counts_keys && in.requests.kv_indptr;
    if (in.requests.block_tables && (has_sums || in.flash_attn.common_kv_end)) {
      return check_table_of_keys(in, params);
    }
    return check_page_table(in.requests, in.last_page_len, params);
  }
  if (in.requests.kv_indptr) {
    refuse({&in.last_page_len, &in.kv_starts, &in.kv_ends, &in.kv_pad_counts},
           "for ragged k and v");
    return check_kv_indptr(in.requests.kv_indptr, batch);
  }
  const int64_t requests = in.k.sizes[0];
  refuse({&in.last_page_len}, "for padded k and v");
  if (in.kv_ends) refuse({&in.requests.kv_lens}, "with kv_ends");
  batch.kv_begins = check_indices(in.kv_starts, requests);
  batch.kv_ends = check_indices(in.kv_ends, requests);
  if (const TensorView& counts = in.kv_pad_counts) {
    batch.pad_counts = check_indices(counts);
    check_shape(counts, {requests, params.kv_capacity + 1});
    batch.pad_row_stride = counts.byte_stride(0);
  }
  return requests;
}

void check_lengths(const TensorView& lengths, int64_t requests, Batch& batch) {
  if (requests > kMostRequests) fail("there are ", requests, " requests; expected 2^24 at most");
  batch.size = int(requests);
  batch.kv_lens = check_indices(lengths, requests);
}

// Elements from the end of one request's tokens to the start of the next one's.
int64_t request_gap(const TensorView& tensor) {
  return tensor.stride(0) - tensor.sizes[1] * tensor.stride(1);
}

void check_queries(const BatchArguments& in, const TensorView& q, BatchProblem& problem) {
  BatchParams& params = problem.params;
  Batch& batch = params.batch;
  if (q.rank() == 4) {
    refuse({&in.q_indptr}, "when the queries have an axis of requests");
    check_shape(q, {batch.size, q.sizes[1], q.sizes[2], q.sizes[3]});
    batch.q_gap = request_gap(q) * bytes_of(q.dtype);
  }
  batch.q_indptr = check_indices(in.q_indptr, batch.size + 1);
  if (!in.q_indptr && params.q_len > 0) {
    if (batch.size == 0 || params.q_len % batch.size != 0) {
      fail(q.name, " has ", params.q_len, " tokens and q_indptr is None; expected a multiple of ",
           batch.size, ", the number of requests");
    }
    batch.request_tokens = params.q_len / batch.size;
  }
  if (in.max_q_len < 0 && in.max_q_len)
    fail("max_q_len is ", *in.max_q_len, "; expected 0 or more");
  // A hint that leaves some tokens to no request may be wrong. Trusting a wrong one would cost far
  // more than doubting one that only comes with padding.
  const int most_tokens = int(min_of<int64_t>(in.max_q_len.value_or(0), params.q_len));
  const bool is_plausible = in.max_q_len && int64_t{most_tokens} * batch.size >= params.q_len;
  problem.knows_q_len = !in.q_indptr || is_plausible;
  problem.doubts_hint = in.max_q_len && !problem.knows_q_len;
  problem.expected_q_len = !in.q_indptr   ? batch.request_tokens
                           : is_plausible ? most_tokens
                                          : params.q_len;
}

// Causal requests that divide up one tensor or page list leave each other at least their own
// tokens.
int expected_kv_len(const BatchProblem& problem) {
  const BatchParams& params = problem.params;
  if (!params.batch.has_kv_indptr || params.window_right != 0) return params.kv_capacity;
  const int longest = problem.expected_q_len;
  const int64_t others =
      min_of<int64_t>(params.q_len - longest, int64_t{max_of(params.batch.size - 1, 0)} * longest);
  return others < params.kv_capacity ? params.kv_capacity - int(others) : params.kv_capacity;
}

void check_masks(const BatchAttentionArguments& in, BatchParams& params) {
  Batch& batch = params.batch;
  if (in.custom_mask) refuse({&in.packed_custom_mask, &in.tree_mask}, "with custom_mask");
  if (in.packed_custom_mask) refuse({&in.tree_mask}, "with packed_custom_mask");
  const TensorView& flat = in.custom_mask ? in.custom_mask : in.packed_custom_mask;
  if (!flat) refuse({&in.mask_indptr}, "without custom_mask or packed_custom_mask");
  const TensorView& mask = flat ? flat : in.tree_mask;
  if (!mask) return;

  if (flat) check_dtype(mask, {in.custom_mask ? DType::kBool : DType::kUInt8});
  check_dtype(mask, {DType::kBool, DType::kUInt8});
  const int leading_axes = flat ? 0 : in.q.rank() - 2;
  if (mask.rank() != leading_axes + 1 ||
      !std::ranges::equal(mask.sizes.first(leading_axes), in.q.sizes.first(leading_axes))) {
    fail(mask.name, " has shape ", mask.sizes, "; expected ",
         flat ? "one axis" : "the queries' tokens by a number of columns");
  }
  const bool is_packed = mask.dtype == DType::kUInt8;
  const int64_t step = mask.stride(leading_axes), columns = mask.sizes.back();
  if (is_packed && step != 1 && columns > 1) {
    fail(mask.name, " has strides ", mask.strides, "; expected the last stride to be 1");
  }
  params.mask = {static_cast<const uint8_t*>(mask.data), 0, is_packed ? 1 : 8 * step};
  batch.mask_element_bits = is_packed ? 8 : 1;
  if (flat) {
    if (!in.mask_indptr)
      fail("mask_indptr is None; expected where each request starts in ", mask.name);
    const bool has_end = in.mask_indptr.elements() > batch.size;
    batch.mask_indptr = check_indices(in.mask_indptr, batch.size + has_end);
    batch.mask_extent = columns;
    return;
  }
  batch.mask_extent = columns * batch.mask_element_bits;
  if (const int needed = max_of(batch.request_tokens, min_of(params.q_len, 1));
      batch.mask_extent < needed) {
    fail("tree_mask has shape ", mask.sizes, "; expected at least ", needed, " columns");
  }
  params.mask.token_stride = 8 * mask.stride(leading_axes - 1);
  if (leading_axes == 2) batch.mask_gap = 8 * request_gap(mask);
}

void describe_transposed_lse(const TensorView& q, AttentionParams& params) {
  const int64_t tokens = clamp_to<int64_t>(q.sizes[q.rank() - 3], 1, kMaxExtent);
  params.has_natural_transposed_lse = true;
  params.transposed_lse = {FastDivisor(params.query_heads), FastDivisor(int(tokens))};
}

// The last step of both operators' checks.
void finish(const BatchArguments& in, BatchProblem& problem) {
  Batch& batch = problem.params.batch;
  batch.most_kv_end = batch.sums_kv_lens ? INT32_MAX : batch.kv_extent;
  set_causal(in.causal, problem.params);
  problem.expected_kv_len = expected_kv_len(problem);
}

}  // namespace

AttentionVariant mla_variant(DType type) {
  AttentionVariant variant =
      attention_variant(type, type, kMlaLatentDim, kMlaLatentDim, false, false);
  variant.qk_octets += kMlaTailDim / 8;
  return variant;
}

BatchProblem as_batch(const AttentionProblem& single) {
  const AttentionParams& params = single.params;
  BatchProblem problem{single.variant, {params}, params.q_len, true, params.kv_capacity};
  Batch& batch = problem.params.batch;
  batch.size = 1;
  batch.request_tokens = params.q_len;
  batch.most_kv_end = batch.kv_extent = params.kv_capacity;
  batch.kv_lens = params.kv_len;
  batch.pages.size = FastDivisor(max_of(params.kv_capacity, 1));
  return problem;
}

BatchProblem check_batch(const BatchAttentionArguments& in) {
  check_q_rank(in.q);
  TensorView k = in.k, v = in.v;
  FourAxes axes;
  if (!in.v) {
    axes = unstacked_axes(in.k);
    v = k = axes.of(in.k);
    if (v.data) v.data = static_cast<char*>(v.data) + in.k.byte_stride(1);
  }
  const bool is_paged = in.requests.block_tables || in.requests.page_indices;
  check_kv_ranks(in, k, v, is_paged);

  BatchProblem problem;
  BatchParams& params = problem.params;
  problem.variant = check_tensors(in.q, k, v, in.options.kv_layout, params);
  describe_pages(k, v, params);
  const int64_t requests = check_addressing(in, is_paged, params);
  if (in.flash_attn.common_kv_end) check_common_kv_end(in, params);
  params.batch.counts_last_page = bool(in.last_page_len);
  check_lengths(in.last_page_len ? in.last_page_len : in.requests.kv_lens, requests, params.batch);
  check_queries(in.requests, in.q, problem);
  check_masks(in, params);
  check_options(in.options, requests, problem.variant, params);
  params.has_symmetric_alibi = in.flash_attn.symmetric_alibi;
  if (in.flash_attn.natural_transposed_lse && (in.common.return_lse || in.common.lse)) {
    describe_transposed_lse(in.q, params);
  }
  multiply_by(params.logit_scale, in.q_scale, params.query_heads, 0);
  multiply_by(params.logit_scale, in.k_scale, 0, params.kv_heads);
  multiply_by(params.value_scale, in.o_scale);
  multiply_by(params.value_scale, in.v_scale, 0, params.kv_heads);
  check_common(in.common, in.q.dtype, in.o_dtype, params);
  problem.variant.padding = in.kv_pad_counts && !problem.variant.modifiers;
  check_shared_keys(in, problem);
  finish(in.requests, problem);
  return problem;
}

BatchProblem check_mla(const MlaArguments& in) {
  const TensorView &q = in.q_nope, &ckv = in.ckv;
  check_q_rank(q);
  check_dtype(q, {DType::kFloat16, DType::kBFloat16});
  for (const TensorView* tensor : {&in.q_pe, &ckv, &in.kpe}) check_dtype(*tensor, {q.dtype});
  check_rank(ckv, 3, "[pages, page_size, 512]");
  check_shape(q, OutputShape(q, kMlaLatentDim).of_out());
  check_shape(in.q_pe, OutputShape(q, kMlaTailDim).of_out());
  check_shape(ckv, OutputShape(ckv, kMlaLatentDim).of_out());
  check_shape(in.kpe, OutputShape(ckv, kMlaTailDim).of_out());
  check_rows(ckv, -2, 0);
  if (!in.requests.block_tables && !in.requests.page_indices) {
    fail("block_tables and page_indices are None; expected one of them");
  }
  if (!in.requests.kv_lens) fail<TypeError>("kv_lens is None; expected each request's length");

  // The latent part is an ordinary problem with one KV head, whose values are its keys.
  const FourAxes axes{{ckv.sizes[0], ckv.sizes[1], 1, kMlaLatentDim},
                      {ckv.strides[0], ckv.strides[1], 0, 1}};
  const TensorView latent = axes.of(ckv);
  BatchProblem problem;
  BatchParams& params = problem.params;
  Batch& batch = params.batch;
  check_tensors(q, latent, latent, "NHD", params);
  problem.variant = mla_variant(q.dtype);
  describe_pages(latent, latent, params);
  check_lengths(in.requests.kv_lens, check_page_table(in.requests, kNoTensor, params), batch);
  check_queries(in.requests, q, problem);

  batch.q_tail = check_rows(in.q_pe, -3, -2);
  batch.k_tail = check_rows(in.kpe, -2, 0);
  batch.pages.tail_stride = in.kpe.byte_stride(0);
  if (q.rank() == 4) batch.q_tail_gap = request_gap(in.q_pe) * bytes_of(q.dtype);
  multiply_by(params.logit_scale, in.sm_scale);
  multiply_by(params.value_scale, in.v_scale);
  check_common(in.common, q.dtype, {}, params);
  finish(in.requests, problem);
  return problem;
}

}  // namespace flashinfer_lite
