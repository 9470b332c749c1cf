// What is fixed when an attention kernel is compiled.
#pragma once

#include "base/variant_key.h"

namespace flashinfer_lite {

// MLA's queries and keys are a latent part, which is also the value, and a tail in another tensor.
inline constexpr int kMlaLatentDim = 512, kMlaTailDim = 64;

struct AttentionVariant {
  uint8_t warp_rows;  // The most rows in a tile of the warp kernel: 8, 16, 64 or 128. Otherwise 0.
  DType q, kv;
  uint8_t qk_octets, v_octets;  // Head dims over 8.
  bool rope;
  bool modifiers;    // A soft cap, ALiBi or a custom mask, told apart at run time.
  bool compact;      // Tiled for 99 KiB of shared memory.
  bool batched;      // Takes BatchParams.
  bool padding;      // Takes kv_pad_counts. A variant with modifiers does so without this.
  bool widens;       // The Hopper kernel converts fp8 tiles to 16 bits itself.
  bool skips_tiles;  // It follows the tile lists of a custom mask, which is then no modifier.

  bool operator==(const AttentionVariant&) const = default;

  FIL_HOST_DEVICE constexpr int qk_dim() const { return 8 * qk_octets; }
  FIL_HOST_DEVICE constexpr int v_dim() const { return 8 * v_octets; }
  FIL_HOST_DEVICE constexpr int tail_dim() const { return max_of(qk_dim() - kMlaLatentDim, 0); }
  FIL_HOST_DEVICE constexpr bool is_mla() const { return tail_dim() > 0; }
  FIL_HOST_DEVICE constexpr bool hides_padding() const { return batched && (padding || modifiers); }
};

// It has more than eight bytes, so its flags share one.
template <>
constexpr VariantKey key_of(AttentionVariant v) {
  const VariantKey flags = v.rope | v.modifiers << 1 | v.compact << 2 | v.batched << 3 |
                           v.padding << 4 | v.widens << 5 | v.skips_tiles << 6;
  return VariantKey(v.warp_rows) | VariantKey(v.q) << 8 | VariantKey(v.kv) << 16 |
         VariantKey(v.qk_octets) << 24 | VariantKey(v.v_octets) << 32 | flags << 40;
}

template <>
constexpr AttentionVariant variant_of(VariantKey key) {
  const auto byte = [&](int index) { return uint8_t(key >> 8 * index); };
  const auto flag = [&](int index) { return bool(byte(5) >> index & 1); };
  return {byte(0), DType(byte(1)), DType(byte(2)), byte(3), byte(4), flag(0),
          flag(1), flag(2),        flag(3),        flag(4), flag(5), flag(6)};
}

// The kernels of an attention library, in the order of its export. All that a longer cache can ask
// of a decode is in one library, so that it never stops a running server to compile.
enum AttentionKernel { kAttend, kCombineSplits, kAttendFixedGrid };

}  // namespace flashinfer_lite
