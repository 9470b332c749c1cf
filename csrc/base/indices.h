// Lengths, offsets and tables on the device, of either integer type.
#pragma once

#include <type_traits>

#include "base/common.h"

namespace flashinfer_lite {

// No valid index is negative, and one that is reads as 2^31 or more. The halves stay apart, and
// have no sign to extend, so that nothing waits for their load until the value is used.
struct Index {
  uint32_t low = 0, high = 0;

  FIL_HOST_DEVICE operator uint64_t() const { return uint64_t{high} << 32 | low; }
};

// int32 or int64 on the device. Volatile, since it may be read both before and after the PDL
// wait, and the previous kernel may write it in between.
struct Indices {
  const char* data = nullptr;
  int stride = 0;  // In bytes.
  bool is_int64 = false;

  explicit FIL_HOST_DEVICE operator bool() const { return data != nullptr; }

  FIL_HOST_DEVICE Indices only_if(bool is_needed) const {
    return {is_needed ? data : nullptr, stride, is_needed && is_int64};
  }

  // A read that is not kSpeculative must come after the PDL wait, and may then be served by L1.
  template <bool kSpeculative = true>
  FIL_HOST_DEVICE Index at_or(uint32_t index, uint32_t when_absent) const {
    using Word = std::conditional_t<kSpeculative, const volatile uint32_t, const uint32_t>;
    const auto* words = reinterpret_cast<Word*>(data + uint64_t{index} * uint32_t(stride));
    Index value{when_absent};
    if (data) value.low = words[0];
    if (is_int64) value.high = words[1];
    return value;
  }

  FIL_HOST_DEVICE int64_t with_sign(Index value) const {
    return is_int64 ? int64_t(uint64_t{value}) : int32_t(value.low);
  }

  FIL_HOST_DEVICE int64_t signed_at(uint32_t index) const { return with_sign(at_or(index, 0)); }
};

// int32 or int64 that a kernel writes.
struct IndexOutput {
  void* data = nullptr;
  int64_t stride = 0;  // In elements.
  bool is_int64 = false;

  FIL_HOST_DEVICE void store(int64_t index, int64_t value) const {
    if (is_int64) {
      static_cast<int64_t*>(data)[index * stride] = value;
    } else {
      static_cast<int32_t*>(data)[index * stride] = int32_t(value);
    }
  }

  FIL_HOST_DEVICE void add(int64_t index, int64_t value) const {
    const int64_t at = index * stride;
    store(index,
          value + (is_int64 ? static_cast<int64_t*>(data)[at] : static_cast<int32_t*>(data)[at]));
  }
};

}  // namespace flashinfer_lite
