// The online softmax of every attention kernel.
#pragma once

#include "ops/attention/common/softmax_state.h"
#include "ptx/mma.cuh"
#include "ptx/reduce.cuh"

namespace flashinfer_lite {

// P for 16 keys, as packed 16-bit A operands of P V: keys 0 to 7 of each row group, then 8 to 15.
template <int kRowGroups>
using PFragment = Vector<uint32_t, 2 * kRowGroups>;

// The running max and sum of the rows that a lane holds, one in each row group. With S = Q K^T, the
// base-2 logits are scale * S, and P = 2^(scale * S - max).
//
// The scale is normally applied "late", in the FMA that subtracts the max, where it is free. It is
// applied "early", to S itself, with kAlwaysEarly, if it is not positive, and once the logits are
// so large that the rounding error of `max`, which that FMA does not share, would show in P.
//
// Rescaling is lazy: `max` may lie below the true row maximum, as long as P fits kType, to which it
// is rounded for P V. In fp16 a P under 2^-24 vanishes from P V but still counts in the sum, and
// beside one dominant key that can be all other keys. So in fp16 the largest P starts well above 1.
//
// The warp branches as a whole, but each row decides for itself whether to rescale and when to
// apply its scale. A row's bits thus depend on its own tiles of S alone, as batch invariance needs.
template <DType kType, int kRowGroups, bool kAlwaysEarly>
class OnlineSoftmax {
 public:
  float scale[kRowGroups];
  float max[kRowGroups];
  float sum[kRowGroups];  // Over this lane's columns only, until reduce_row_sums().

  // An attention sink is a logit without a row of V. A sink of -inf means none.
  FIL_DEVICE void start(const float (&scales)[kRowGroups], const float (&sinks)[kRowGroups]) {
    unsigned early_rows = 0;
    FIL_UNROLL
    for (int r = 0; r < kRowGroups; ++r) {
      scale[r] = scales[r];
      const bool has_sink = sinks[r] != -kInfinity;
      max[r] = !has_sink ? kNoKeys : kIsFp16 ? below(sinks[r], kSinkBits) : sinks[r];
      const float sink_p = kIsFp16 ? fast_exp2(fminf(sinks[r] - max[r], kSinkBits)) : has_sink;
      sum[r] = fragment_column() == 0 ? sink_p : 0;
      early_rows |= !(scales[r] > 0) << r;
    }
    early_rows_ = kAlwaysEarly ? 0 : early_rows | kInWarp * __any_sync(kAllLanes, early_rows);
  }

  // `factor` is positive. A late scale must not underflow to 0, since a masked -inf times 0 is NaN.
  FIL_DEVICE void adjust_scale(int r, float factor) {
    scale[r] = is_early(r) ? scale[r] * factor : fmaxf(scale[r] * factor, FLT_MIN);
  }

  // Whether the caller must call scale_early(), before it masks S.
  FIL_DEVICE bool scales_early() const { return kAlwaysEarly || early_rows_ != 0; }

  template <int kKeyGroups>
  FIL_DEVICE void scale_early(Fragment<kRowGroups, kKeyGroups>& scores) const {
    scale_rows(scores, kAlwaysEarly ? ~0u : early_rows_);
  }

  // Whether P would be too large in any row of the warp, so that raise_max() is needed. Most tiles
  // do not need it. Either ask this before exp2_to_p(), or ask overflowed() after it.
  template <int kKeyGroups>
  FIL_DEVICE bool would_overflow(const Fragment<kRowGroups, kKeyGroups>& scores) const {
    bool exceeds = false;
    FIL_UNROLL
    for (int r = 0; r < kRowGroups; ++r) {
      const float2 halves = largest_by_halves(scores.at[r]);
      exceeds |= overflows(r, fmaxf(halves.x, halves.y));
    }
    return __any_sync(kAllLanes, exceeds);
  }

  // Tests each lane's sums of a tile's P, which bound its elements, and so saves finding a max.
  static FIL_DEVICE bool overflowed(const float (&tile_sums)[kRowGroups]) {
    bool exceeds = false;
    for (float tile_sum : tile_sums) exceeds |= tile_sum > kLargestP;
    return __any_sync(kAllLanes, exceeds);
  }

  // Raises `max` and rescales `sum` in the rows whose P would overflow, or whose `tile_sums` have.
  // Unless O is still zero, it then calls rescale(factors), which must multiply each row of O by
  // its factor.
  template <int kKeyGroups, class Rescale>
  FIL_DEVICE void raise_max(Fragment<kRowGroups, kKeyGroups>& scores, Rescale rescale,
                            const float* tile_sums = nullptr) {
    float factors[kRowGroups];
    unsigned huge_rows = 0;
    bool has_output = false;
    FIL_UNROLL
    for (int r = 0; r < kRowGroups; ++r) {
      const float2 halves = largest_by_halves(scores.at[r]);
      const float top = max_over_lanes(fmaxf(halves.x, halves.y), 4);
      const bool must_rise =
          overflows(r, top) | (tile_sums && max_over_lanes(tile_sums[r], 4) > kLargestP);
      const float suitable = max_for(halves, top, late_scale(r));
      const float new_max = must_rise ? fmaxf(max[r], suitable) : max[r];
      has_output |= max[r] != kNoKeys;
      huge_rows |= (must_rise && fabsf(new_max) > kHugeLogit && !is_early(r)) << r;
      factors[r] = fast_exp2(max[r] - new_max);
      // Fused with the next addition on only some paths, this would round differently on them.
      sum[r] = __fmul_rn(sum[r], factors[r]);
      max[r] = new_max;
    }
    if (!kAlwaysEarly && __any_sync(kAllLanes, huge_rows)) {
      scale_rows(scores, huge_rows);
      early_rows_ |= huge_rows | kInWarp;
    }
    if (__any_sync(kAllLanes, has_output)) rescale(factors);
  }

  // P = 2^(scale * S - max) for the 16 keys from key group `group` on, and sums += rowsum(P).
  template <int kKeyGroups>
  FIL_DEVICE void exp2_to_p(const Fragment<kRowGroups, kKeyGroups>& scores, int group,
                            PFragment<kRowGroups>& p, float (&sums)[kRowGroups]) const {
    FIL_UNROLL
    for (int n = 0; n < 2 * kRowGroups; ++n) {
      const int r = n % kRowGroups;
      const auto& [left, right] = scores.at[r][group + n / kRowGroups];
      const float a = fast_exp2(fmaf(left, late_scale(r), -max[r]));
      const float b = fast_exp2(fmaf(right, late_scale(r), -max[r]));
      sums[r] += a + b;
      p[n] = pack<kType>(a, b);
    }
  }

  // After the last tile, reduces `sum` over the quad of lanes that holds each row.
  FIL_DEVICE void reduce_row_sums() {
    for (float& part : sum) part = sum_over_lanes(part, 4);
  }

 private:
  static constexpr bool kIsFp16 = kType == DType::kFloat16;
  // bf16 has the range of fp32. Its limit only keeps the sum and O far from overflowing.
  static constexpr float kLargestPBits = kIsFp16 ? 15.9f : 12;
  // It is below 2^kLargestPBits, so overflowed() catches all that would_overflow() does.
  static constexpr float kLargestP = kIsFp16 ? 61000 : 4000;
  // In fp16, raise_max() puts a tile's typical P at 2^-kTypicalBits, as far as that keeps its
  // largest P between 2^kUsualBits and 2^kDominantBits. Headroom above the largest P saves
  // rescaling when later logits are larger, which is unlikely after a key that dominates its tile.
  static constexpr float kUsualBits = 4, kDominantBits = 14, kTypicalBits = 6;
  static constexpr float kSinkBits = 24;  // A sink takes no part in P V, so it need not fit fp16.
  static constexpr float kHugeLogit = 1024;  // Past this, the scale is applied early.

  static constexpr unsigned kInWarp = 1 << kRowGroups;

  FIL_DEVICE bool is_early(int r) const { return kAlwaysEarly || early_rows_ & 1 << r; }
  FIL_DEVICE float late_scale(int r) const { return is_early(r) ? 1 : scale[r]; }
  FIL_DEVICE bool overflows(int r, float score) const {
    return fmaf(score, late_scale(r), -max[r]) > kLargestPBits;
  }

  // `rows` has a bit for each row group.
  template <int kKeyGroups>
  FIL_DEVICE void scale_rows(Fragment<kRowGroups, kKeyGroups>& scores, unsigned rows) const {
    float factors[kRowGroups];
    FIL_UNROLL
    for (int r = 0; r < kRowGroups; ++r) factors[r] = rows & 1 << r ? scale[r] : 1;
    scores.scale_rows(factors);
  }

  // logit - bits, rounded up: if a huge `max` were rounded down, P could overflow.
  static FIL_DEVICE float below(float logit, float bits) { return __fadd_ru(logit, -bits); }

  // The `max` that suits one row of a tile. Each lane of the quad finds the maxima of two halves of
  // its columns, and the least of those eight maxima stands for the row's typical logit. A half
  // that is all masked is left out, as at the start of a sliding window.
  static FIL_DEVICE float max_for(float2 halves, float top_score, float scale) {
    const float top = top_score * scale;
    if constexpr (!kIsFp16) return top;
    const float lower = fminf(halves.x, halves.y), higher = fmaxf(halves.x, halves.y);
    const float typical =
        __fmul_rn(-max_over_lanes(lower == -kInfinity ? -higher : -lower, 4), scale);
    return fminf(fmaxf(typical + kTypicalBits, below(top, kDominantBits)), below(top, kUsualBits));
  }

  template <int kKeyGroups>
  static FIL_DEVICE float2 largest_by_halves(const float (&row)[kKeyGroups][2]) {
    constexpr int kHalf = kKeyGroups / 2;
    float2 largest{fmaxf(row[0][0], row[0][1]), fmaxf(row[kHalf][0], row[kHalf][1])};
    FIL_UNROLL
    for (int c = 1; c < kHalf; ++c) {
      largest.x = fmaxf(fmaxf(largest.x, row[c][0]), row[c][1]);
      largest.y = fmaxf(fmaxf(largest.y, row[kHalf + c][0]), row[kHalf + c][1]);
    }
    return largest;
  }

  // A bit for each of this lane's rows that is scaled early, and kInWarp if any lane has one.
  unsigned early_rows_;
};

}  // namespace flashinfer_lite
