// Paged KV addressing: from a request and a key to the address of its row in K or V.
#pragma once

#include "ops/attention/common/work.h"

namespace flashinfer_lite {

// Every layout of K and V is treated as pages of slots, with one token in a slot. Ragged K and V
// are a single page, and padded ones a page for each request; neither has a page table.
struct KvPages {
  Indices table;
  int64_t table_row_stride = 0;  // In bytes. It is 0 for a flat list of all requests' pages.
  FastDivisor size;              // Slots in a page.
  int entry_slots = 1;           // Slots in one unit of a request's kv_start and kv_extent.
  int count = 1;                 // Pages in the cache.
  int64_t k_stride = 0, v_stride = 0, tail_stride = 0;  // Bytes from one page to the next.
};

// A key's page and slot, relative to its request's origin_of().
struct KeyPlace {
  Index page;  // Straight from the page table, so check it with holds() before use.
  int slot = 0;
};

FIL_HOST_DEVICE bool holds(const KvPages& pages, KeyPlace place) {
  return place.page < uint32_t(pages.count);
}

// Where a request starts if there is no page table. With one, page numbers are absolute.
FIL_HOST_DEVICE KeyPlace origin_of(const KvPages& pages, Request request) {
  if (pages.table) return {};
  return {{uint32_t(min_of(request.index, pages.count - 1))}, request.kv_start * pages.entry_slots};
}

// The page table from the request's first entry on.
FIL_HOST_DEVICE Indices table_of(const KvPages& pages, Request request) {
  Indices table = pages.table;
  table.data += request.index * pages.table_row_stride + int64_t{request.kv_start} * table.stride;
  return table;
}

// `table` comes from table_of(), and `key` is below the request's length.
FIL_HOST_DEVICE KeyPlace place_of(const KvPages& pages, const Indices& table, int key) {
  const auto [entry, slot] = pages.size.divide(key);
  return {table.at_or(entry, 0), slot};
}

// The row addresses of one head of one request, in K or in V.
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

}  // namespace flashinfer_lite
