// The online softmax of every attention kernel.
#pragma once

#include "core/softmax_state.h"
#include "device/fragment.cuh"

namespace flashinfer_lite {

// The running state of the rows that a lane holds, one in each row group. Logits are in base 2.
template <int kRowGroups>
struct OnlineSoftmax {
  // A row's maximum moves only when it is exceeded by this much. Weights then reach 2^8, which 16
  // bits hold, and most tiles leave the output as it is.
  static constexpr float kSlack = 8;
  // Past this, the rounding error of score * scale would show in a fused multiply-add.
  static constexpr float kHugeLogit = 1024;

  float max[kRowGroups];
  float sum[kRowGroups];      // This lane's share.
  float rescale[kRowGroups];  // Owed by the output since the last update.

  // A sink is a key without a value. -inf is no sink.
  FIL_DEVICE void start(int r, float sink) {
    max[r] = sink;
    sum[r] = sink != -kInfinity && fragment_column() == 0;
  }

  // Turns scores into weights. The logits are scores * scale, with every scale positive; without
  // kScaled, they are the scores.
  template <bool kScaled, int kKeyGroups>
  FIL_DEVICE void update(Fragment<kRowGroups, kKeyGroups>& scores,
                         const float (&scale)[kRowGroups]) {
    float offset[kRowGroups], factor[kRowGroups];
    bool is_huge = false;
    FIL_UNROLL
    for (int r = 0; r < kRowGroups; ++r) {
      float even = scores.at[r][0][0], odd = scores.at[r][0][1];
      FIL_UNROLL
      for (int c = 1; c < kKeyGroups; ++c) {
        even = fmaxf(even, scores.at[r][c][0]);
        odd = fmaxf(odd, scores.at[r][c][1]);
      }
      factor[r] = kScaled ? scale[r] : 1;
      const float tile_max = max_over_lanes(fmaxf(even, odd), 4) * factor[r];
      const bool grows = tile_max > max[r] + kSlack;
      rescale[r] = grows && max[r] != -kInfinity ? fast_exp2(max[r] - tile_max) : 1;
      max[r] = grows ? tile_max : max[r];
      offset[r] = logit_offset(max[r]);
      sum[r] *= rescale[r];
      is_huge |= fabsf(offset[r]) > kHugeLogit;
    }
    if (kScaled && __any_sync(kAllLanes, is_huge)) {
      scores.scale_rows(factor);
      for (float& applied : factor) applied = 1;
    }
    scores.for_each([&](float& score, int r, int, int) {
      score = fast_exp2(fmaf(score, factor[r], -offset[r]));
      sum[r] += score;
    });
  }

  FIL_DEVICE void gather_sums() {
    for (float& share : sum) share = sum_over_lanes(share, 4);
  }
};

}  // namespace flashinfer_lite
