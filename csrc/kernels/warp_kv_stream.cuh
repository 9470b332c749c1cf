// One team's K and V tiles, streamed through its ring in the order K0, V0, K1, V1, ...
#pragma once

#include "core/work.h"
#include "device/shared_tile.cuh"

namespace flashinfer_lite {

// The teams of a block take tiles in turn, so that they all read one stretch of memory.
template <VariantKey kKey>
class WarpKvStream {
  static constexpr AttentionVariant kVariant = variant_of<AttentionVariant>(kKey);
  static constexpr WarpTiling kTiling = warp_tiling(kVariant);
  static constexpr int kSlots = kTiling.slots, kSlotBytes = kTiling.slot_bytes();
  // An even number fewer, so that K and V are requested at the same points of the loop.
  static constexpr int kShortSlots = kSlots >= 5 ? kSlots - 2 : kSlots;
  static constexpr int kKeys = kTiling.tile_keys, kTileStride = kTiling.teams * kKeys;
  static constexpr int kThreads = kTiling.team_warps * kWarpSize, kElement = kTiling.kv_bytes;
  static constexpr int kKeyBytes = kElement * kVariant.qk_dim();
  static constexpr int kValueBytes = kElement * min_of(kVariant.v_dim(), kTiling.value_columns);
  using KeyCopy =
      TileCopy<kKeys, kElement * kTiling.qk_columns, kKeyBytes, kVariant.rope, kThreads>;
  using ValueCopy = TileCopy<kKeys, kElement * kTiling.value_columns, kValueBytes, false, kThreads>;
  static constexpr bool kAlike =
      KeyCopy::kWidth == ValueCopy::kWidth && KeyCopy::kRowLanes == ValueCopy::kRowLanes;

 public:
  // The whole block calls this.
  static FIL_DEVICE void prefetch(const AttentionParams& params, int kv_head, KeyRange keys) {
#pragma unroll 1
    for (int key = keys.begin + threadIdx.x; key < keys.end; key += kTiling.threads()) {
      prefetch_l2<kKeyBytes>(params.k.row(key, kv_head));
      prefetch_l2<kValueBytes>(params.v.row(key, kv_head) + blockIdx.y * kValueBytes);
    }
  }

  FIL_DEVICE WarpKvStream(const AttentionParams& params, uint32_t ring)
      : params_(params),
        ring_(ring),
        slot_(ring),
        free_slot_(last_slot()),
        key_offset_(pinned(KeyCopy::first_offset(thread()))),
        value_offset_(kAlike ? key_offset_ : pinned(ValueCopy::first_offset(thread()))),
        own_row_(pinned(KeyCopy::first_row(thread()))) {}

  FIL_DEVICE void aim(int kv_head, KeyRange keys, int team) {
    const auto first_byte = [&]<class Copy>(const HeadRows& rows, Copy) {
      return rows.row(first_key_ + Copy::first_row(thread()), kv_head) + Copy::first_byte(thread());
    };
    first_key_ = keys.begin + team * kKeys;
    keys_left_ = keys.end - first_key_;
    tiles_ = ceil_div<unsigned>(max_of(keys_left_, 0), kTileStride);
    next_keys_ = pinned(first_byte(params_.k, KeyCopy{}));
    next_values_ = pinned(first_byte(params_.v, ValueCopy{}) + blockIdx.y * kValueBytes);
  }

  FIL_DEVICE int tiles() const { return tiles_; }
  FIL_DEVICE int first_key(int tile) const { return first_key_ + tile * kTileStride; }

  FIL_DEVICE void start() {
    FIL_UNROLL
    for (int item = 0; item < kSlots - 1; ++item) {
      if (item == kShortSlots - 1 && is_short()) break;
      request(item % 2, ring_ + item * kSlotBytes);
    }
  }

  // Right after start(), this waits for the copies that were committed before it.
  FIL_DEVICE void wait_for_oldest() const {
    is_short() ? wait_for_copies<kShortSlots - 1>() : wait_for_copies<kSlots - 1>();
  }

  // Each returns the address of the next tile, which stays until the other is called.
  FIL_DEVICE uint32_t keys() { return advance((kSlots - 1) % 2); }
  FIL_DEVICE uint32_t values() { return advance(kSlots % 2); }

  // After this the ring may be reused.
  FIL_DEVICE void finish() const {
    wait_for_copies<0>();
    sync();
  }

 private:
  static FIL_DEVICE unsigned thread() { return threadIdx.x % kThreads; }
  static FIL_DEVICE void sync() { kThreads == kWarpSize ? __syncwarp() : __syncthreads(); }

  FIL_DEVICE bool is_short() const { return kShortSlots < kSlots && params_.schedule.short_rings; }
  FIL_DEVICE uint32_t last_slot() const {
    return ring_ + ((is_short() ? kShortSlots : kSlots) - 1) * kSlotBytes;
  }

  FIL_DEVICE uint32_t advance(bool request_values) {
    // A lone warp refills before it waits, which can keep its whole ring in flight.
    if constexpr (kThreads == kWarpSize) {
      sync();
      request(request_values, free_slot_);
      wait_for_oldest();
      sync();
    } else {
      wait_for_copies<kSlots - 2>();
      sync();
      request(request_values, free_slot_);
    }
    free_slot_ = slot_;
    slot_ = slot_ == last_slot() ? ring_ : slot_ + kSlotBytes;
    return free_slot_;
  }

  FIL_DEVICE void request(bool values, uint32_t slot) {
    if (values) {
      copy<ValueCopy>(next_values_, params_.v.token_stride, slot + value_offset_);
      keys_left_ -= kTileStride;
    } else {
      copy<KeyCopy>(next_keys_, params_.k.token_stride, slot + key_offset_);
    }
    commit_copies();
  }

  // Rows past the range become zeros: a weight of 0 times a stray NaN would still be NaN.
  template <class Copy>
  FIL_DEVICE void copy(const char*& next, int64_t stride, uint32_t shared) const {
    if (keys_left_ <= 0) return;
    const unsigned own_row = kThreads == kWarpSize && kAlike ? own_row_ : Copy::first_row(thread());
    const int own_left = keys_left_ - int(own_row);
    FIL_UNROLL
    for (int pass = 0; pass < Copy::kPasses; ++pass) {
      const int row = pass * Copy::kPassRows;
      Copy::start(thread(), pass, shared, next, row < own_left);
      next += (pass + 1 < Copy::kPasses ? Copy::kPassRows : kTileStride - row) * stride;
      asm("" : "+l"(next));  // One running pointer, not one for each pass.
    }
  }

  const AttentionParams& params_;
  uint32_t ring_, slot_, free_slot_;
  uint32_t key_offset_, value_offset_;  // Of this thread's first bytes in a slot.
  unsigned own_row_;
  int first_key_, tiles_;
  int keys_left_;  // From the first key of the tile that is requested next.
  const char *next_keys_, *next_values_;
};

}  // namespace flashinfer_lite
