// One team's K and V tiles, streamed through its ring in the order K0, V0, K1, V1, ...
#pragma once

#include "device/logits.cuh"
#include "device/shared_tile.cuh"

namespace flashinfer_lite {

// The teams of a block take groups of 8 keys in turn. So they all read one stretch of memory, a few
// dozen keys already occupy them all, and a team's groups are evenly spaced, as RoPE's steps need.
template <VariantKey kKey>
class WarpKvStream {
  static constexpr AttentionVariant kVariant = variant_of<AttentionVariant>(kKey);
  static constexpr WarpTiling kTiling = warp_tiling(kVariant);
  static constexpr int kTeams = kTiling.teams, kSlots = kTiling.slots, kKeys = kTiling.tile_keys;
  static constexpr int kThreads = kTiling.team_warps * kWarpSize;
  static constexpr int kSlotBytes = kTiling.slot_bytes(), kElement = kTiling.kv_bytes;
  static constexpr int kKeyBytes = kElement * kVariant.qk_dim();
  static constexpr int kValueBytes = kElement * min_of(kVariant.v_dim(), kTiling.value_columns);
  using KeyCopy =
      TileCopy<kKeys, kElement * kTiling.qk_columns, kKeyBytes, kVariant.rope, kThreads>;
  using ValueCopy = TileCopy<kKeys, kElement * kTiling.value_columns, kValueBytes, false, kThreads>;
  static constexpr bool kAlike =
      KeyCopy::kWidth == ValueCopy::kWidth && KeyCopy::kRowLanes == ValueCopy::kRowLanes;

 public:
  static constexpr int kGroupStride = kTeams * kGroupSize, kTileStride = kTeams * kKeys;

  // The whole block calls this.
  static FIL_DEVICE void prefetch(const AttentionParams& params, int kv_head, KeyRange keys) {
    if (params.schedule.tune[0] == 1) {
      for (int key = keys.begin + threadIdx.x; key < keys.end; key += kTeams * kThreads) {
        prefetch_l2_bulk(params.k.row(key, kv_head), kKeyBytes);
        prefetch_l2_bulk(params.v.row(key, kv_head) + blockIdx.y * kValueBytes, kValueBytes);
      }
      return;
    }
    const int line = params.schedule.tune[0] == 2   ? 64
                     : params.schedule.tune[0] == 3 ? 32
                                                    : kCacheLine;
    for (int key = keys.begin + threadIdx.x; key < keys.end; key += kTeams * kThreads) {
      const char* k = params.k.row(key, kv_head);
      const char* v = params.v.row(key, kv_head) + blockIdx.y * kValueBytes;
      for (int byte = 0; byte < kKeyBytes; byte += line) prefetch_l2(k + byte);
      for (int byte = 0; byte < kValueBytes; byte += line) prefetch_l2(v + byte);
    }
  }

  FIL_DEVICE WarpKvStream(const AttentionParams& params, uint32_t ring)
      : params_(params),
        ring_(ring),
        slot_(ring),
        free_slot_(ring + (kSlots - 1) * kSlotBytes),
        key_offset_(pinned(KeyCopy::first_offset(thread()))),
        value_offset_(kAlike ? key_offset_ : pinned(ValueCopy::first_offset(thread()))) {}

  FIL_DEVICE void aim(int kv_head, KeyRange keys, int team) {
    const auto first_byte = [&]<class Copy>(const HeadRows& rows, Copy) {
      const int key = first_key_ + key_offset(Copy::first_row(thread()));
      return rows.row(key, kv_head) + Copy::first_byte(thread());
    };
    first_key_ = keys.begin + team * kGroupSize;
    keys_left_ = keys.end - first_key_;
    tiles_ = ceil_div<unsigned>(max_of(keys_left_, 0), kTileStride);
    own_row_ = pinned(KeyCopy::first_row(thread()));
    next_keys_ = pinned(first_byte(params_.k, KeyCopy{}));
    next_values_ = pinned(first_byte(params_.v, ValueCopy{}) + blockIdx.y * kValueBytes);
  }

  FIL_DEVICE int tiles() const { return tiles_; }
  FIL_DEVICE KeyColumns columns(int tile) const {
    return {first_key_ + tile * kTileStride, kGroupStride};
  }
  FIL_DEVICE int last_key(int tile) const { return columns(tile).first + key_offset(kKeys - 1); }

  FIL_DEVICE void start() {
    FIL_UNROLL
    for (int item = 0; item < kSlots - 1; ++item) request(item % 2, ring_ + item * kSlotBytes);
  }

  // Waits for the copies that were committed before start().
  FIL_DEVICE void wait_for_earlier_copies() const { wait_for_copies<kSlots - 1>(); }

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

  // From a tile's first key to the key in one of its rows.
  static FIL_DEVICE constexpr int key_offset(unsigned row) {
    return kTeams == 1 ? row : row / kGroupSize * kGroupStride + row % kGroupSize;
  }

  FIL_DEVICE uint32_t advance(bool request_values) {
    // A lone warp refills before it waits, which keeps its whole ring in flight.
    if constexpr (kThreads == kWarpSize) {
      sync();
      request(request_values, free_slot_);
      wait_for_copies<kSlots - 1>();
      sync();
    } else {
      wait_for_copies<kSlots - 2>();
      sync();
      request(request_values, free_slot_);
    }
    free_slot_ = slot_;
    slot_ = slot_ == ring_ + (kSlots - 1) * kSlotBytes ? ring_ : slot_ + kSlotBytes;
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
    const unsigned own_row =
        Copy::kRowLanes == KeyCopy::kRowLanes ? own_row_ : Copy::first_row(thread());
    const int own_left = keys_left_ - int(own_row);
    FIL_UNROLL
    for (int pass = 0; pass < Copy::kPasses; ++pass) {
      const int key = key_offset(pass * Copy::kPassRows);
      Copy::start(thread(), pass, shared, next, key < own_left);
      const int next_key =
          pass + 1 < Copy::kPasses ? key_offset((pass + 1) * Copy::kPassRows) : kTileStride;
      next += (next_key - key) * stride;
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
