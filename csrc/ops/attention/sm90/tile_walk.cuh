// The two ways in which a consumer steps through an item's KV tiles, and applies a custom mask.
// After start(), it calls load_mask(), apply_mask() and advance() for each tile.
#pragma once

#include "ops/attention/common/logits.cuh"
#include "ops/attention/sm90/block.cuh"

namespace flashinfer_lite {

// Every tile in turn. If there is a mask, it is a modifier and LogitRules applies it.
class DenseTileWalk {
 public:
  FIL_DEVICE void start(const Params&, const WorkDescriptor::Item& item) {
    first_key_ = item.tiles.first_key;
  }
  FIL_DEVICE int first_key() const { return first_key_; }
  FIL_DEVICE bool is_masked() const { return false; }
  FIL_DEVICE void load_mask(const Params& params, auto& rules) const {
    rules.load_mask(params, first_key_);
  }
  FIL_DEVICE void apply_mask(auto&) const {}
  FIL_DEVICE void advance() { first_key_ += kTileKeys; }

 private:
  int first_key_;
};

// The tiles of a list: see mask/tile_lists.h.
class ListedTileWalk {
 public:
  FIL_DEVICE void start(const BatchParams& params, const WorkDescriptor::Item& item) {
    cursor_ = {params, item.list_index, {item.tiles.first_key}};
    origin_ = item.mask_origin + fragment_column();
  }
  FIL_DEVICE int first_key() const { return cursor_.tile().first_key(); }
  FIL_DEVICE bool is_masked() const { return cursor_.tile().is_partial(); }

  // Each lane reads its own two rows, and does not wait for them here.
  FIL_DEVICE void load_mask(const BatchParams& params, const auto& rules) {
    if (!is_masked()) return;
    FIL_UNROLL
    for (int r = 0; r < 2; ++r) {
      const uint64_t bit =
          origin_ + first_key() + int64_t{rules.token(r)} * packed_pitch(params, rules.request);
      const uint32_t* words = params.batch.mask_tiles.bits + bit / kWordBits;
      shifts_[r] = bit;
      FIL_UNROLL
      for (int i = 0; i < kWords; ++i) words_[r][i] = __ldca(words + i);
    }
  }

  FIL_DEVICE void apply_mask(Fragment<2, kTileKeys / 8>& scores) const {
    if (!is_masked()) return;
    FIL_UNROLL
    for (int n = 0; n < 2 * (kWords - 1); ++n) {
      const int r = n % 2, word = n / 2;
      const uint32_t keys = __funnelshift_r(words_[r][word], words_[r][word + 1], shifts_[r]);
      // The lane's keys are the low two of each byte. The product gathers them into one byte, from
      // which one instruction can set many predicates.
      const uint32_t kept = no_hoist((keys & 0x03030303) * 0x01041040 >> 23);
      FIL_UNROLL
      for (int bit = 0; bit < min_of(8, (kTileKeys - word * kWordBits) / 4); ++bit) {
        float& score = scores.at[r][4 * word + bit / 2][bit % 2];
        score = kept & 2 << bit ? score : -kInfinity;
      }
    }
  }

  FIL_DEVICE void advance() { cursor_.advance(); }

 private:
  static constexpr int kWords = words_of_tile(kTileKeys);
  static_assert(!kSkipsTiles || kTileKeys <= kMostMaskTileKeys);

  TileCursor cursor_;
  int64_t origin_;                         // Of this lane's first column.
  uint32_t words_[2][kWords], shifts_[2];  // A funnel shift uses only the lowest five bits.
};

}  // namespace flashinfer_lite
