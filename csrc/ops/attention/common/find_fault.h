// Finds the length, offset or page number that points outside its tensor, for the error message.
// An attention kernel has no registers to track which value failed its check. So the metadata is
// read again here, which only delays an error that ends the CUDA context anyway.
#pragma once

#include "ops/attention/common/batch.h"

namespace flashinfer_lite {

FIL_HOST_DEVICE Fault find_fault(const AttentionParams& params) {
  FaultSearch search;
  search.read(IndexArgument::kKvLen, params.kv_len, 0, 0, params.kv_capacity);
  return search.fault;
}

// Tests the conditions of load_request() one at a time, to tell which of them fails.
FIL_HOST_DEVICE Request check_lengths(const BatchParams& params, FaultSearch& search) {
  using enum IndexArgument;
  const Batch& batch = params.batch;
  const int b = search.request, extent = batch.kv_extent;
  const int q_begin = search.read(kQIndptr, batch.q_indptr, b, 0, params.q_len);
  const int q_end =
      search.read(kQIndptr, batch.q_indptr, b + 1, q_begin, params.q_len, batch.request_tokens);
  const bool is_indptr = batch.has_kv_indptr || batch.sums_kv_lens;
  const int begin =
      search.read(is_indptr ? kKvIndptr : kKvStarts, batch.kv_begins, b, 0, batch.most_kv_end);
  const int most_end = begin + min_of(extent, batch.most_kv_end - begin);
  const int end =
      search.read(is_indptr ? kKvIndptr : kKvEnds, is_indptr ? batch.kv_begins : batch.kv_ends,
                  b + is_indptr, begin, most_end, extent);
  const int unit = batch.pages.entry_slots;
  const int room = int(min_of<int64_t>((int64_t{end} - begin) * unit, kMaxExtent - 1));
  const IndexArgument lengths = params.kv_len ? kKvLen : kKvLens;
  const int length = !batch.counts_last_page ? search.read(lengths, batch.kv_lens, b, 0, room, room)
                     : room > 0 ? room - unit + search.read(kLastPageLen, batch.kv_lens, b, 0, unit)
                                : 0;
  return {q_end - q_begin, length, b, q_begin, batch.sums_kv_lens ? 0 : begin};
}

FIL_HOST_DEVICE void check_mask(const Batch& batch, Request request, FaultSearch& search) {
  if (batch.mask_indptr) {
    const int64_t size =
        ceil_div<int64_t>(int64_t{request.q_len} * request.kv_len, batch.mask_element_bits);
    search.expect(IndexArgument::kMaskIndptr, request.index,
                  batch.mask_indptr.signed_at(request.index), 0, batch.mask_extent - size);
  } else if (batch.mask_element_bits) {
    search.expect(IndexArgument::kTreeMask, 0, request.q_len, 0, batch.mask_extent);
  }
}

// Checks only the pages that hold visible keys, since no other entry of the table is used.
FIL_HOST_DEVICE void check_pages(const BatchParams& params, Request request, FaultSearch& search) {
  const KvPages& pages = params.batch.pages;
  const KeyRange keys = request_keys(params, request);
  if (!pages.table || request.q_len == 0 || keys.size() == 0) return;
  const IndexArgument table =
      params.batch.has_kv_indptr ? IndexArgument::kPageIndices : IndexArgument::kBlockTables;
  const Indices row = table_of(pages, {.index = request.index});
  const int last = pages.size.divide(keys.end - 1).quotient;
  FIL_ROLLED
  for (int page = pages.size.divide(keys.begin).quotient; page <= last; ++page) {
    search.read(table, row, request.kv_start + page, 0, pages.count - 1);
  }
}

// The first bad page number of a request whose lengths are valid.
FIL_HOST_DEVICE Fault find_fault(const BatchParams& params, Request request) {
  FaultSearch search{.request = request.index};
  check_pages(params, request, search);
  return search.fault;
}

// The first fault of any kind, in the order of the requests.
FIL_HOST_DEVICE Fault find_fault(const BatchParams& params) {
  FaultSearch search;
  search.read(IndexArgument::kQIndptr, params.batch.q_indptr, 0, 0, params.q_len);
  FIL_ROLLED
  for (; search.request < params.batch.size && !search.fault.is_found(); ++search.request) {
    const Request request = check_lengths(params, search);
    if (search.fault.is_found()) break;
    check_mask(params.batch, request, search);
    check_pages(params, request, search);
  }
  return search.fault;
}

}  // namespace flashinfer_lite
