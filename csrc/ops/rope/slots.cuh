// The slot of the cache that a token goes to. Like the angles, it is looked up before the PDL wait,
// read again after it, and only then checked.
#pragma once

#include "base/stop.cuh"
#include "ops/rope/params.h"
#include "ptx/compiler_hints.cuh"
#include "ptx/pdl.cuh"

namespace flashinfer_lite {

struct Slot {
  int page = -1, offset = 0;  // A negative page stores nothing.
};

// With kPageTable, the call may give a page table in place of `slots`.
template <bool kPageTable, bool kSpeculates>
class SlotLookup {
 public:
  FIL_DEVICE SlotLookup(const RopeParams& params, int token) : params_(params), token_(token) {
    if (!kSpeculates) return;
    if (!has_page_table()) {
      if (lane_id() == 0) prefetch_entry(params.slots, token);
      return;
    }
    // With the start of the table in L2, only the first link waits for DRAM.
    const AppendPages& table = params.page_table;
    prefetch_entries(table.kv_indptr.offsets, table.kv_indptr.segments + 1);
    prefetch_entries(table.kv_indices, table.entries);
    chain_.request.low = table.kv_indptr.guess(token, params.tokens);
    chain_ = follow<true>(chain_);
  }

  FIL_DEVICE void read() {
    if (has_page_table()) {
      previous_ = chain_;
      chain_ = follow<false>(previous_);
    } else {
      slot_ = params_.slots.at_or<false>(token_, 0);
    }
  }

  FIL_DEVICE Slot checked() { return has_page_table() ? from_page_table() : from_slots(); }

 private:
  // The request gives the range of its pages, and that and the position give the page.
  struct Chain {
    Index request, position, begin, end, page;
  };

  FIL_DEVICE bool has_page_table() const { return kPageTable && params_.page_table.batch_indices; }

  FIL_DEVICE FastDivisor::Result page_and_offset(Index position) const {
    return params_.page_size.divide(position.low & INT32_MAX);
  }

  // Reads all links at once, each at the address that the `old` chain gives for it. If a chain that
  // was read after the PDL wait gives the addresses that it came from, it is the true one.
  template <bool kBeforeWait>
  FIL_DEVICE Chain follow(const Chain& old) const {
    const AppendPages& table = params_.page_table;
    const auto at = [](const Indices& indices, uint32_t entry) {
      return indices.at_or<kBeforeWait>(entry, 0);
    };
    const Indices offsets =
        table.kv_indptr.offsets.only_if(old.request < uint64_t(table.kv_indptr.segments));
    const uint32_t entry = old.begin.low + page_and_offset(old.position).quotient;
    return {at(table.batch_indices, token_), at(params_.positions, token_),
            at(offsets, old.request.low), at(offsets, old.request.low + 1),
            at(table.kv_indices.only_if(entry < uint32_t(table.entries)), entry)};
  }

  FIL_DEVICE Slot from_page_table() {
    using enum IndexArgument;
    while (chain_.request != previous_.request || chain_.position != previous_.position ||
           chain_.begin != previous_.begin) {
      read();
    }
    const AppendPages& table = params_.page_table;
    const int64_t request = table.batch_indices.with_sign(chain_.request);
    if (request < 0) return {};
    const auto [page_in_request, offset] = page_and_offset(chain_.position);
    const uint64_t begin = chain_.begin, end = chain_.end;
    if (request >= table.kv_indptr.segments || chain_.position > INT32_MAX || begin > end ||
        end > table.entries || begin + page_in_request >= end || chain_.page >= params_.pages) {
      FaultSearch search{.request = int(request)};
      search.expect(kBatchIndices, token_, request, -1, table.kv_indptr.segments - 1);
      if (!search.fault.is_found()) {
        const Indices& offsets = table.kv_indptr.offsets;
        const int first = search.read(kKvIndptr, offsets, request, 0, table.entries);
        const int pages =
            search.read(kKvIndptr, offsets, request + 1, first, table.entries) - first;
        const int64_t room = min_of(int64_t{pages} * params_.page_size.value(), int64_t{1} << 31);
        search.read(kPositions, params_.positions, token_, 0, int(room - 1));
        search.expect(kKvIndices, first + page_in_request, table.kv_indices.with_sign(chain_.page),
                      0, params_.pages - 1);
      }
      stop(params_.fault, search.fault);
    }
    return {int(chain_.page.low), offset};
  }

  FIL_DEVICE Slot from_slots() const {
    const int64_t slot = params_.slots.with_sign({no_hoist(slot_.low), no_hoist(slot_.high)});
    if (slot < 0) return {};
    const int count = params_.pages * params_.page_size.value();
    if (slot >= count) stop(params_.fault, {IndexArgument::kSlots, 0, token_, slot, -1, count - 1});
    const auto [page, offset] = params_.page_size.divide(int(slot));
    return {page, offset};
  }

  const RopeParams& params_;
  int token_;
  Index slot_;
  Chain chain_, previous_;
};

}  // namespace flashinfer_lite
