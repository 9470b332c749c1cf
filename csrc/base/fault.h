// What a kernel tells the host about an index that points outside its tensor.
#pragma once

#include "base/indices.h"

namespace flashinfer_lite {

enum class IndexArgument : uint32_t {
  kNone,
  kKvLen,
  kQIndptr,
  kKvIndptr,
  kKvStarts,
  kKvEnds,
  kKvLens,
  kLastPageLen,
  kBlockTables,
  kPageIndices,
  kMaskIndptr,
  kTreeMask,
  kDraftTokens,
  // From here on, a fault belongs to an entry and not to a request.
  kSlots,
  kPositions,
  kBatchIndices,
  kKvIndices,
  kIndptr,
  kIndices,
  kCheckNan,  // `value` is the row.
};

// `value`, at `entry` of the argument's last axis, should have been from `low` to `high`.
struct alignas(16) Fault {
  IndexArgument argument : 5;
  uint32_t request : 27;
  int entry;
  int64_t value, low, high;

  FIL_HOST_DEVICE bool is_found() const { return argument != IndexArgument::kNone; }
};

// Keeps the first value that is out of range.
struct FaultSearch {
  Fault fault{};
  int request = 0;

  FIL_HOST_DEVICE void expect(IndexArgument argument, int entry, int64_t value, int64_t low,
                              int64_t high) {
    if (!fault.is_found() && (value < low || value > high)) {
      fault = Fault{argument, uint32_t(request), entry, value, low, high};
    }
  }

  // Returns the value, or `when_absent` if the argument was not given. After a fault it returns
  // `low`, so that the caller's arithmetic cannot overflow.
  FIL_HOST_DEVICE int read(IndexArgument argument, const Indices& indices, int entry, int low,
                           int high, int when_absent = 0) {
    if (!indices) return when_absent;
    const int64_t value = indices.signed_at(entry);
    expect(argument, entry, value, low, high);
    return fault.is_found() ? low : int(value);
  }
};

}  // namespace flashinfer_lite
