// The global addresses from which a thread copies its part of each K and V tile, dense or paged.
#pragma once

#include "ops/attention/common/shared_tile.cuh"
#include "ops/attention/common/stop.cuh"
#include "ops/attention/sm80/tiling.h"
#include "ptx/compiler_hints.cuh"
#include "ptx/pdl.cuh"

namespace flashinfer_lite {

// How the threads of one pipeline divide a tile. The tail is MLA's last 64 columns of K, which come
// from a tensor of their own.
template <VariantKey kKey>
struct KvCopies {
  static constexpr AttentionVariant kVariant = variant_of<AttentionVariant>(kKey);
  static constexpr Sm80Tiling kTiling = sm80_tiling(kVariant);
  static constexpr int kKeys = kTiling.tile_keys, kTileStride = kTiling.kv_warps * kKeys;
  static constexpr int kThreads = kTiling.q_warps * kWarpSize, kElement = kTiling.kv_bytes;
  static constexpr int kTailBytes = kElement * kVariant.tail_dim();
  static constexpr int kKeyBytes = kElement * kVariant.qk_dim() - kTailBytes;
  static constexpr int kValueBytes = kElement * min_of(kVariant.v_dim(), kTiling.value_columns);

  using Key = TileCopy<kKeys, kElement * kTiling.qk_columns - kTailBytes, kKeyBytes, kVariant.rope,
                       kThreads>;
  using Tail = TileCopy<kKeys, kTailBytes, kTailBytes, false, kThreads>;
  using Value = TileCopy<kKeys, kElement * kTiling.value_columns, kValueBytes, false, kThreads>;

  static FIL_DEVICE unsigned thread() { return threadIdx.x % kThreads; }
  static FIL_DEVICE unsigned first_value_byte() {
    return kVariant.v_dim() > kTiling.value_columns ? blockIdx.y * kValueBytes : 0;
  }
};

// Both classes below are used alike: seek() once for a work item, and then for each KV tile in
// order, begin_tile(), keys() for each pass of the K copy, and values() for each pass of the V
// copy.
template <VariantKey kKey>
class DenseKvRows {
  using Copies = KvCopies<kKey>;

 public:
  FIL_DEVICE void seek(const AttentionParams& params, const Work& work, int first_key) {
    const auto first_byte = [&]<class Copy>(const HeadRows& rows, Copy) {
      const unsigned thread = Copies::thread();
      return rows.row(first_key + Copy::first_row(thread), work.tile.kv_head) +
             Copy::first_byte(thread);
    };
    keys_ = compute_now(first_byte(params.k, typename Copies::Key{}));
    values_ =
        compute_now(first_byte(params.v, typename Copies::Value{}) + Copies::first_value_byte());
  }

  FIL_DEVICE void begin_tile(const AttentionParams&) const {}

  FIL_DEVICE const char* keys(const AttentionParams& params, int pass) {
    return step<typename Copies::Key>(keys_, params.k.token_stride, pass);
  }
  FIL_DEVICE const char* values(const AttentionParams& params, int pass) {
    return step<typename Copies::Value>(values_, params.v.token_stride, pass);
  }

 private:
  template <class Copy>
  static FIL_DEVICE const char* step(const char*& next, int64_t stride, int pass) {
    const char* row = next;
    const int rows_done = pass * Copy::kPassRows;
    next += (pass + 1 < Copy::kPasses ? Copy::kPassRows : Copies::kTileStride - rows_done) * stride;
    asm("" : "+l"(next));  // Otherwise the compiler keeps a pointer for each pass.
    return row;
  }

  const char *keys_, *values_;
};

// The lanes that copy a row together divide the address arithmetic, and exchange the results by
// shuffles: lane 2 p finds the K row of pass p, and lane 2 p + 1 its V row. A lane thus looks up
// one page for each tile, whatever the page size. It does so a tile ahead, to hide the latency.
template <VariantKey kKey>
class PagedKvRows {
  using Copies = KvCopies<kKey>;

 public:
  FIL_DEVICE void seek(const BatchParams& params, const Work& work, int first_key) {
    const KvPages& pages = params.batch.pages;
    const bool finds_values = threadIdx.x % 2;
    rows_ = {pages, finds_values ? params.v : params.k,
             finds_values ? pages.v_stride : pages.k_stride, work.request, work.tile.kv_head};
    if (finds_values) rows_.origin += Copies::first_value_byte();
    tails_ = {pages, params.batch.k_tail, pages.tail_stride, work.request, 0};
    table_ = table_of(pages, work.request).data;
    key_ = first_key +
           (finds_values ? own_row<typename Copies::Value>() : own_row<typename Copies::Key>());
    begin_ = work.keys.any.begin, end_ = work.keys.any.end;
    look_up(pages);
  }

  // The table is not read for a key past the end. Nor is its row, so any address will do. An
  // invariant tile may start before the window, where V may hold NaN, and takes the first key
  // there.
  FIL_DEVICE void look_up(const KvPages& pages) {
    const Indices table{table_, pages.table.stride, pages.table.is_int64};
    const int key = may_be_invariant(Copies::kVariant) ? max_of(key_, begin_) : key_;
    place_ = place_of(pages, table.only_if(key < end_), key);
  }

  FIL_DEVICE Index next_page() const { return place_.page; }

  // A bad page number is not an error while it is speculative. This replaces it with page 0, and
  // returns whether it did.
  FIL_DEVICE bool replace_bad_page(const KvPages& pages) {
    const bool is_bad = !holds(pages, place_);
    if (is_bad) place_.page = {};
    return is_bad;
  }

  // Prefetches one KV tile into L2.
  static FIL_DEVICE void prefetch(const BatchParams& params, const Work& work, int first_key) {
    PagedKvRows rows;
    rows.seek(params, work, first_key);
    if (rows.key_ < rows.end_ && holds(params.batch.pages, rows.place_))
      prefetch_l2<Copies::kValueBytes>(rows.rows_.at(rows.place_));
  }

  FIL_DEVICE void begin_tile(const BatchParams& params) {
    const KvPages& pages = params.batch.pages;
    check(__all_sync(kAllLanes, holds(pages, place_)), params);
    row_ = rows_.at(place_);
    tail_ = tails_.at(place_);
    key_ += Copies::kTileStride;
    look_up(pages);
  }

  FIL_DEVICE const char* keys(const BatchParams&, int pass) const {
    return address_for<typename Copies::Key>(row_, 0, pass);
  }
  FIL_DEVICE const char* tails(int pass) const {
    return address_for<typename Copies::Tail>(tail_, 0, pass);
  }
  FIL_DEVICE const char* values(const BatchParams&, int pass) const {
    return address_for<typename Copies::Value>(row_, 1, pass);
  }

 private:
  template <class Copy>
  static FIL_DEVICE int own_row() {
    static_assert(2 * Copy::kPasses <= Copy::kRowLanes);
    const unsigned thread = Copies::thread();
    return Copy::first_row(thread) + thread % Copy::kRowLanes / 2 * Copy::kPassRows;
  }

  template <class Copy>
  static FIL_DEVICE const char* address_for(const char* row, int parity, int pass) {
    return from_lane(row, 2 * pass + parity, Copy::kRowLanes) + Copy::first_byte(lane_id());
  }

  RequestRows rows_, tails_;
  const char* table_;
  int key_, begin_, end_;
  KeyPlace place_;           // Of key_, which is this lane's key in the next tile.
  const char *row_, *tail_;  // The addresses that this lane found for the current tile.
};

}  // namespace flashinfer_lite
