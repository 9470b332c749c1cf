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

  // Each lane reads its own two rows. Q K^T runs meanwhile, so this leaves little for after it.
  FIL_DEVICE void load_mask(const BatchParams& params, const auto& rules) {
    if (!is_masked()) return;
    uint32_t words[2][kWords + 1], shifts[2];  // A funnel shift uses only the lowest five bits.
    FIL_UNROLL
    for (int r = 0; r < 2; ++r) {
      const uint64_t bit =
          origin_ + first_key() + int64_t{rules.token(r)} * packed_pitch(params, rules.request);
      shifts[r] = bit;
      FIL_UNROLL
      for (int i = 0; i <= kWords; ++i) {
        words[r][i] = __ldca(params.batch.mask_tiles.bits + bit / kWordBits + i);
      }
    }
    FIL_UNROLL
    for (int n = 0; n < 2 * kWords; ++n) {
      const int r = n % 2, i = n / 2;
      // The lane's keys are the low two of each byte. The product gathers them into adjacent bits,
      // from which one instruction can set many predicates.
      const uint32_t keys = __funnelshift_r(words[r][i], words[r][i + 1], shifts[r]) & 0x03030303;
      kept_[r][i] = no_hoist(keys * 0x01041040 >> 23);
    }
  }

  FIL_DEVICE void apply_mask(Fragment<2, kTileKeys / 8>& scores) const {
    if (!is_masked()) return;
    FIL_UNROLL
    for (int n = 0; n < 2 * kWords; ++n) {
      const int r = n % 2, i = n / 2;
      FIL_UNROLL
      for (int bit = 0; bit < min_of(8, (kTileKeys - i * kWordBits) / 4); ++bit) {
        float& score = scores.at[r][4 * i + bit / 2][bit % 2];
        score = kept_[r][i] & 2 << bit ? score : -kInfinity;
      }
    }
  }

  FIL_DEVICE void advance() { cursor_.advance(); }

 private:
  static constexpr int kWords = ceil_div(kTileKeys, kWordBits);
  static_assert(!kSkipsTiles || kTileKeys <= kMostMaskTileKeys);

  TileCursor cursor_;
  int64_t origin_;            // Of this lane's first column.
  uint32_t kept_[2][kWords];  // Bits 1 to 8 are for the lane's columns among 32 keys.
};

}  // namespace flashinfer_lite
