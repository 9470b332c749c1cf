// The prepass: it widens fp8, applies RoPE or gathers short pages once, ahead of an attention
// kernel that would otherwise do so for each tile of rows, or not at all.
#pragma once

#include "ops/attention/common/batch.h"
#include "ops/attention/variant.h"

namespace flashinfer_lite {

inline constexpr int kPrepassThreads = 128;
inline constexpr int kPrepassHeads = 4;  // For each thread, which computes RoPE's angles once.

FIL_HOST_DEVICE constexpr DType prepass_type(AttentionVariant variant) {
  return is_fp8(variant.q) ? DType::kFloat16 : variant.q;
}

// A thread takes this many adjacent elements from each half of a row.
FIL_HOST_DEVICE constexpr int prepass_width(int dim) { return dim % 16 == 0 ? 8 : 4; }

template <class Params>
struct PrepassParams {
  Params source;
  HeadRows q, k, v;   // The copies.
  int block_ends[3];  // Blocks take Q, then K, then V. One that stays as it is has none.
  // In a batch, the requests share each tensor's blocks evenly, and keys go to these pages.
  KvPages pages;
  int fewest_rows;  // Shorter requests are skipped.
};

// A batch's keys are copied into pages without a table, with a slot for every key that its
// metadata could name: a page for each row of a table, or for each page that there was.
inline int gathered_page_count(const Batch& batch) {
  return !batch.pages.table ? batch.pages.count : batch.has_kv_indptr ? 1 : batch.size;
}

inline int64_t nameable_keys(const Batch& batch) {
  const int64_t slots = int64_t{batch.kv_extent} * batch.pages.entry_slots;
  return gathered_page_count(batch) * min_of<int64_t>(slots, kMaxExtent);
}

// The planner makes sure that the nameable keys are few enough.
inline KvPages gathered_pages(const Batch& batch) {
  return {.size = FastDivisor(batch.kv_extent * batch.pages.entry_slots),
          .entry_slots = batch.pages.entry_slots,
          .count = gathered_page_count(batch)};
}

}  // namespace flashinfer_lite
