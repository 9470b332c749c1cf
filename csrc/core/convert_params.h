// The pass that widens fp8 and applies RoPE once, ahead of an attention kernel that does neither.
#pragma once

#include "core/batch.h"
#include "core/variant.h"

namespace flashinfer_lite {

inline constexpr int kConvertThreads = 128;
inline constexpr int kConvertHeads = 4;  // Per thread. They share its sines.
// A tile of keys can start this far before the first visible one.
inline constexpr int kConvertMargin = 256;

FIL_HOST_DEVICE constexpr DType converted_type(AttentionVariant variant) {
  return is_fp8(variant.q) ? DType::kFloat16 : variant.q;
}

// A thread takes this many adjacent elements from each half of a row.
FIL_HOST_DEVICE constexpr int convert_width(int dim) { return dim % 16 == 0 ? 8 : 4; }

template <class Params>
struct ConvertParams {
  Params source;
  HeadRows q, k, v;   // Where each goes.
  int block_ends[3];  // Blocks take Q, then K, then V. One that stays as it is has none.
  // In a batch, the requests share each tensor's blocks evenly, and keys go to these pages.
  KvPages pages;
  int fewest_rows;  // Shorter requests are skipped.
};

// Pages without a table that have a slot for every key that a batch's metadata can name, at a place
// that follows from its request alone. The planner makes sure that they are not too many.
inline KvPages gathered_pages(const Batch& batch) {
  const KvPages& pages = batch.pages;
  const bool is_list = pages.table && batch.kv_begins;
  return {.size = FastDivisor(batch.kv_extent * pages.entry_slots),
          .entry_slots = pages.entry_slots,
          .count = !pages.table ? pages.count
                   : is_list    ? 1
                                : batch.size};
}

}  // namespace flashinfer_lite
