// Prefetches a work item's Q, first KV tiles and page table into L2. The item may be speculative
// (see ptx/pdl.cuh). Its lengths are then still in bounds, and its page numbers are checked here.
#pragma once

#include "ops/attention/common/batch.h"
#include "ops/attention/variant.h"
#include "ptx/pdl.cuh"
#include "ptx/warp.cuh"

namespace flashinfer_lite {

// kThreads consecutive threads call each function together.
template <VariantKey kKey, int kThreads>
struct Prefetch {
  static constexpr AttentionVariant kVariant = variant_of<AttentionVariant>(kKey);
  static constexpr int kTailBytes = 2 * kVariant.tail_dim();
  static constexpr int kQueryBytes = bytes_of(kVariant.q) * kVariant.qk_dim() - kTailBytes;
  static constexpr int kKeyBytes = bytes_of(kVariant.kv) * kVariant.qk_dim() - kTailBytes;
  static constexpr int kValueBytes = bytes_of(kVariant.kv) * kVariant.v_dim();
  using Params = ParamsFor<kVariant.batched>;

  static FIL_DEVICE void queries(const Params& params, const Work& work) {
    FIL_ROLLED
    for (int index = thread(); index < work.tile.rows; index += kThreads) {
      const QueryRow row = work.tile.query(params, index);
      prefetch_l2<kQueryBytes>(query_address(params, work.request, row));
      if constexpr (kTailBytes > 0) prefetch_l2(query_address<true>(params, work.request, row));
    }
  }

  static FIL_DEVICE void keys(const Params& params, const Work& work, KeyRange keys) {
    const int head = work.tile.kv_head;
    keys = keys & work.keys.any;
    // All lanes run the same number of iterations. If they left a loop of volatile loads at
    // different times, ptxas would treat the warp as diverged from then on, and use no uniform
    // registers.
    FIL_ROLLED
    for (int left = warp_uniform(ceil_div<unsigned>(keys.size(), kThreads)),
             key = keys.begin + thread();
         left > 0; --left, key += kThreads) {
      if (key >= keys.end) continue;
      if constexpr (kVariant.batched) {
        const KvPages& pages = params.batch.pages;
        const KeyPlace place = place_of(pages, table_of(pages, work.request), key);
        const auto row = [&](const HeadRows& rows, int64_t page_stride) {
          return RequestRows(pages, rows, page_stride, work.request, head).at(place);
        };
        if (!holds(pages, place)) continue;
        prefetch_l2<kKeyBytes>(row(params.k, pages.k_stride));
        kTailBytes > 0 ? prefetch_l2(row(params.batch.k_tail, pages.tail_stride))
                       : prefetch_l2<kValueBytes>(row(params.v, pages.v_stride));
      } else {
        prefetch_l2<kKeyBytes>(params.k.row(key, head));
        prefetch_l2<kValueBytes>(params.v.row(key, head));
      }
    }
  }

  // Q, and as many of the first keys as the planner has asked for, `parts` times over.
  static FIL_DEVICE void q_and_first_keys(const Params& params, const Work& work, int parts = 1) {
    queries(params, work);
    keys(params, work, {0, work.keys.any.begin + parts * params.schedule.prefetch_keys});
  }

  // With small pages, each KV tile's entries would otherwise cost a DRAM latency of their own.
  static FIL_DEVICE void page_table(const BatchParams& params, const Work& work) {
    const KvPages& pages = params.batch.pages;
    if (!pages.table || work.keys.any.size() == 0) return;
    constexpr int kLineEntries = kCacheLine / sizeof(int64_t);
    const char* row = table_of(pages, work.request).data;
    const int last = pages.size.divide(work.keys.any.end - 1).quotient;
    FIL_ROLLED
    for (int entry = pages.size.divide(work.keys.any.begin).quotient + thread() * kLineEntries;
         entry <= last; entry += kThreads * kLineEntries) {
      prefetch_l2(row + int64_t{entry} * pages.table.stride);
    }
  }

 private:
  static FIL_DEVICE int thread() { return threadIdx.x % kThreads; }
};

}  // namespace flashinfer_lite
