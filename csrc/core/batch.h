// A batch of requests whose lengths and addresses are on the device.
#pragma once

#include <type_traits>

#include "core/work.h"

namespace flashinfer_lite {

// K and V as pages of slots. Ragged ones are a single page, and padded ones a page for each
// request.
struct KvPages {
  Indices table;
  int64_t table_row_stride = 0;  // In bytes. A page list is one row that all requests share.
  FastDivisor size;              // Slots of a page.
  int count = 1;
  int64_t k_stride = 0, v_stride = 0, tail_stride = 0;  // In bytes.
};

// How the requests with few rows are cut into shares: see core/shares.h.
struct ShareRule {
  int most_rows = 0;  // Longer requests go to the list.
  int shares = 0;
  FastDivisor row_lanes;  // Tiles of rows that run side by side, for each KV head.
  FastDivisor lanes;      // Blocks that take the same share.
  FastDivisor pass_rows;  // The rows of a KV head that they take together.
  int granule_log2 = 0;   // Of keys. Costs are counted in granules.
  int overhead = 0;       // The cost of starting on a request.
  int shortest = 1;       // The least cost that is worth a share.
};

struct WorkList;

struct Batch {
  int size = 0;
  Indices q_indptr;
  int request_tokens = 0;  // Without q_indptr.
  // A request's part of a table's row or, without a table, of a page's slots. The default is all.
  Indices kv_begins, kv_ends;
  int kv_extent = 0;
  Indices kv_lens, last_page_len;  // At most one. Without either, the keys fill that part.
  KvPages pages;
  ShareRule share;
  WorkList* list = nullptr;
  // What the last kernel merges: one entry for each block of the shares, then those of the list.
  Work* merges = nullptr;
  int share_merges = 0, list_merges = 0;
  int first_list_state = 0;
  bool overlaps_list = false;  // The shares start beside the list's kernel, and end after it.

  // What each request lies beyond the end of the one before, when q has an axis for requests.
  int64_t q_gap = 0, q_tail_gap = 0, mask_gap = 0;
  HeadRows q_tail, k_tail;  // For MLA.
  Indices mask_indptr;      // Without it, a mask covers each request's newest keys.
  int64_t mask_extent = 0;  // Elements of the mask with mask_indptr, or else its columns.
  int mask_element_bits = 0;
};

// q_len counts the tokens of all requests, and kv_capacity is the most keys of any.
struct BatchParams : AttentionParams {
  Batch batch;
};

template <bool kBatched>
using ParamsFor = std::conditional_t<kBatched, BatchParams, AttentionParams>;

// The q_len of a request whose metadata points outside a tensor. It gets no work, and the batch's
// last kernel reports it.
inline constexpr int kBadRequest = -1;

FIL_HOST_DEVICE bool mask_covers(const BatchParams& params, uint64_t start, Request request) {
  const Batch& batch = params.batch;
  if (!batch.mask_indptr) return !params.mask.data || request.q_len <= batch.mask_extent;
  const bool is_negative = !batch.mask_indptr.is_int64 && start > INT32_MAX;
  return !is_negative && start <= uint64_t(batch.mask_extent) &&
         int64_t{request.q_len} * request.kv_len <=
             int64_t(batch.mask_extent - start) * batch.mask_element_bits;
}

// Past the batch's end, an empty request.
FIL_HOST_DEVICE Request load_request(const BatchParams& params, int index) {
  const Batch& batch = params.batch;
  if (index >= batch.size) return {};
  const uint64_t q_begin = batch.q_indptr.at_or(index, index * batch.request_tokens);
  const uint64_t q_end = batch.q_indptr.at_or(index + 1, (index + 1) * batch.request_tokens);
  const uint64_t begin = batch.kv_begins.at_or(index, 0);
  const uint64_t end = batch.kv_ends.at_or(index, batch.kv_extent);
  const uint64_t given = batch.kv_lens.at_or(index, 0);
  const uint32_t unit = batch.pages.table ? batch.pages.size.value() : 1;
  const uint64_t last = batch.last_page_len.at_or(index, unit);
  const uint64_t mask_start = batch.mask_indptr.at_or(index, 0);

  const uint64_t room = uint64_t{uint32_t(end - begin)} * unit;
  const uint64_t kv_len = batch.kv_lens ? given : room > 0 ? room - unit + last : 0;
  const Request request{int(q_end - q_begin), int(kv_len), index, int(q_begin), int(begin)};
  const bool is_valid = q_begin <= q_end && q_end <= uint32_t(params.q_len) && begin <= end &&
                        end <= uint32_t(batch.kv_extent) && (last <= unit || room == 0) &&
                        kv_len <= room && kv_len < kMaxExtent;
  return is_valid && mask_covers(params, mask_start, request) ? request : Request{kBadRequest};
}

FIL_HOST_DEVICE int rows_of(const AttentionParams& params, Request request) {
  return request.q_len * params.group.value();
}

// Counted from the request's origin_of().
struct KeyPlace {
  Index page;  // As the table has it: check it with holds().
  int slot = 0;
};

FIL_HOST_DEVICE bool holds(const KvPages& pages, KeyPlace place) {
  return place.page < uint32_t(pages.count);
}

FIL_HOST_DEVICE KeyPlace origin_of(const KvPages& pages, Request request) {
  if (pages.table) return {};
  return {{uint32_t(min_of(request.index, pages.count - 1))}, request.kv_start};
}

FIL_HOST_DEVICE Indices table_of(const KvPages& pages, Request request) {
  Indices table = pages.table;
  table.data += request.index * pages.table_row_stride + int64_t{request.kv_start} * table.stride;
  return table;
}

// `key` is below the request's length.
FIL_HOST_DEVICE KeyPlace place_of(const KvPages& pages, const Indices& table, int key) {
  const auto [entry, slot] = pages.size.divide(key);
  return {table.at_or(entry, 0), slot};
}

// One head of one request in K or V.
struct RequestRows {
  const char* origin;
  int64_t token_stride, page_stride;

  RequestRows() = default;
  FIL_HOST_DEVICE RequestRows(const KvPages& pages, const HeadRows& rows, int64_t page_stride,
                              Request request, int head)
      : origin(rows.row(0, head)), token_stride(rows.token_stride), page_stride(page_stride) {
    origin = at(origin_of(pages, request));
  }

  FIL_HOST_DEVICE const char* at(KeyPlace place) const {
    return origin + uint32_t(place.slot) * token_stride + place.page.low * page_stride;
  }
};

FIL_HOST_DEVICE bool is_partial(const BatchParams&, const Work& work) { return work.splits > 1; }

FIL_HOST_DEVICE int destination(const BatchParams& params, const Work& work, int row) {
  return is_partial(params, work) ? work.first_state + row * work.splits + work.tile.split
                                  : output_row(params, work.request, work.tile.query(params, row));
}

template <bool kTail = false>
FIL_HOST_DEVICE const char* query_address(const BatchParams& params, Request request,
                                          QueryRow row) {
  const Batch& batch = params.batch;
  return (kTail ? batch.q_tail : params.q).row(request.q_start + row.token, row.head) +
         request.index * (kTail ? batch.q_tail_gap : batch.q_gap);
}

FIL_HOST_DEVICE RequestMask mask_of(const BatchParams& params, Request request) {
  const Batch& batch = params.batch;
  const CustomMask& mask = params.mask;
  if (batch.mask_indptr) {
    const int64_t start = batch.mask_indptr.at_or(request.index, 0);
    return {start * batch.mask_element_bits * mask.key_stride,
            request.kv_len * mask.key_stride,
            {0, request.kv_len}};
  }
  const int first_key = request.position(0);
  return {request.q_start * mask.token_stride + request.index * batch.mask_gap -
              first_key * mask.key_stride,
          mask.token_stride,
          {first_key, request.kv_len}};
}

}  // namespace flashinfer_lite
