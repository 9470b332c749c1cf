// The logits or probabilities of a row: how they are read, ordered and turned into weights.
#pragma once

#include <cfloat>

#include "base/approximate.h"
#include "base/elements.cuh"
#include "ops/sampling/params.h"
#include "ptx/compiler_hints.cuh"
#include "ptx/reduce.cuh"

namespace flashinfer_lite {

inline constexpr SamplingVariant kVariant = variant_of<SamplingVariant>(FLASHINFER_LITE_VARIANT);
inline constexpr DType kInput = kVariant.input;
inline constexpr bool kLogits = kVariant.has_logits;

// Every filter keeps the values from some floor upwards. NaN and negative probabilities are read as
// masked, which is below every floor, and +inf as a huge value.
inline constexpr float kMasked = kLogits ? -kInfinity : 0;
inline constexpr float kLowestFloor = kLogits ? -FLT_MAX : FLT_TRUE_MIN;
inline constexpr float kHugeValue = kLogits ? FLT_MAX : 0x1p126f;

// An integer that is ordered as the value is.
FIL_DEVICE uint32_t to_key(float value) {
  if (!kLogits) return __float_as_uint(fabsf(value));
  const uint32_t bits = __float_as_uint(__fadd_rn(value, 0));  // -0 ties with 0.
  return bits ^ (int32_t(bits) >> 31 | 0x80000000);
}

FIL_DEVICE float from_key(uint32_t key) {
  return __uint_as_float(kLogits ? key ^ (int32_t(~key) >> 31 | 0x80000000) : key);
}

// A lane's share of a chunk.
inline constexpr int kLaneTokens = kChunkTokens / kWarpSize;
using Tile = Vector<float, kLaneTokens>;

// Which tokens a lane has does not depend on how the row is aligned, so no sum does either.
inline constexpr int kRun = kVectorBytes / bytes_of(kInput);
FIL_DEVICE int token_at(int chunk, unsigned i) {
  return chunk * kChunkTokens + (i / kRun * kWarpSize + lane_id()) * kRun + i % kRun;
}

FIL_DEVICE float cleaned(float value) { return fminf(fmaxf(value, kMasked), kHugeValue); }

FIL_DEVICE float largest_of(const Tile& x) {
  static_assert(kLaneTokens == 8);
  return cleaned(fmaxf(fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3])),
                       fmaxf(fmaxf(x[4], x[5]), fmaxf(x[6], x[7]))));
}

// A row in global memory. Loading and converting are apart, so that several loads can be in flight.
template <bool kAligned>
struct RowSource {
  static constexpr bool kIsAligned = kAligned;
  static constexpr int kWidth = kAligned ? kRun : 1;
  static constexpr int kChunksInFlight = kInput == DType::kFloat32 ? 3 : 4;
  struct Loaded {
    Packed<kInput, kWidth> parts[kLaneTokens / kWidth];
  };

  const Element<kInput>* data;
  int64_t stride;
  int tokens;

  FIL_DEVICE const Element<kInput>* address(uint32_t token) const {
    return kAligned ? data + token : data + token * stride;
  }

  FIL_DEVICE float at(int token) const { return float(*address(token)); }

  // Past the end of the row it reads the row's last part again, which values() then masks.
  FIL_DEVICE Loaded load(int chunk) const {
    Loaded loaded;
    FIL_UNROLL
    for (int part = 0; part < kLaneTokens / kWidth; ++part) {
      const int token = min_of(token_at(chunk, part * kWidth), tokens - kWidth);
      loaded.parts[part] = *reinterpret_cast<const Packed<kInput, kWidth>*>(address(token));
    }
    return loaded;
  }

  static FIL_DEVICE Tile unmasked(const Loaded& loaded) {
    Tile x;
    FIL_UNROLL
    for (int i = 0; i < kLaneTokens; ++i) {
      x[i] = unpack_floats<kInput, kWidth>(loaded.parts[i / kWidth])[i % kWidth];
    }
    return x;
  }

  FIL_DEVICE Tile values(const Loaded& loaded, int chunk) const {
    Tile x = unmasked(loaded);
    if (__builtin_expect(chunk >= tokens / unsigned{kChunkTokens}, false)) {
      chunk = no_hoist(chunk);  // So that this stays a branch, which all other chunks skip.
      FIL_UNROLL
      for (int i = 0; i < kLaneTokens; ++i) {
        if (token_at(chunk, i / kWidth * kWidth) >= tokens) x[i] = kMasked;
      }
    }
    return x;
  }
};

// Weights in proportion to the probabilities, such that `largest` weighs from 1/2 to 1. Logits are
// multiplied by `sharpness`, which is log2(e) / temperature.
class Weigher {
 public:
  Weigher() = default;
  FIL_DEVICE Weigher(float largest, float sharpness) : unit_(largest), factor_(sharpness) {
    if constexpr (!kLogits) {  // A power of two, so that weighing rounds nothing.
      const uint32_t exponent = min_of((to_key(largest) >> 23) + 1, 253u);
      unit_ = __uint_as_float(exponent << 23);
      factor_ = __uint_as_float((254 - exponent) << 23);
    }
  }

  // The value that weighs 1.
  FIL_DEVICE float unit() const { return unit_; }

  // The difference comes first, since it is exact near the maximum at any temperature.
  FIL_DEVICE float log2_weight(float logit) const { return (logit - unit_) * factor_; }

  // Saturating takes NaN and negative weights to 0, so the value need not have been cleaned.
  FIL_DEVICE float operator()(float value) const {
    return __saturatef(kLogits ? fast_exp2(log2_weight(value)) : value * factor_);
  }

  FIL_DEVICE float value_that_weighs(float weight) const {
    return kLogits ? unit_ + __fdividef(fast_log2(weight), factor_) : weight * unit_;
  }

 private:
  float unit_, factor_;
};

// A point in (0, total]. Whatever starts last before it is drawn.
FIL_DEVICE float random_target(float total, uint64_t random) {
  return fmaxf(total * (float(uint32_t(random)) * 0x1p-32f), FLT_MIN);
}

// The running sum of a warp's weights, lane by lane, over the values that reach a floor.
class WarpCdf {
 public:
  FIL_DEVICE WarpCdf(const Tile& x, float floor, const Weigher& weigher) {
    float sum = 0;
    FIL_UNROLL
    for (int i = 0; i < kLaneTokens; ++i) {
      const float weight = x[i] >= floor ? weigher(x[i]) : 0;
      starts_[i] = weight > 0 ? sum : kInfinity;
      sum += weight;
    }
    const float through = prefix_sum(sum), earlier = __shfl_up_sync(kAllLanes, through, 1);
    for (float& start : starts_) start += lane_id() > 0 ? earlier : 0;
    total = __shfl_sync(kAllLanes, through, kWarpSize - 1);
  }

  // What `describe(i)` gives, in its own lane, for the last element that has a weight and starts
  // before `target`, which is positive. So however the sums are rounded, an element without weight
  // is never found.
  template <class Describe>
  FIL_DEVICE auto find(float target, Describe describe) const {
    auto found = describe(0);
    bool has_one = false;
    FIL_UNROLL
    for (int i = 0; i < kLaneTokens; ++i) {
      if (starts_[i] < target) found = describe(i), has_one = true;
    }
    return __shfl_sync(kAllLanes, found, bit_width(__ballot_sync(kAllLanes, has_one)) - 1);
  }

  template <class Describe>
  FIL_DEVICE auto draw(uint64_t random, Describe describe) const {
    return find(random_target(total, random), describe);
  }

  float total;

 private:
  float starts_[kLaneTokens];
};

struct Token {
  int id;
  float value;
};

}  // namespace flashinfer_lite
