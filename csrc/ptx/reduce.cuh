// Scans and reductions over the lanes of a warp. The whole warp must call each of them.
#pragma once

#include "ptx/warp.cuh"

namespace flashinfer_lite {

// The inclusive prefix sum.
template <class Number>
FIL_DEVICE Number prefix_sum(Number value) {
  FIL_UNROLL
  for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
    const Number earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_id() >= distance) value += earlier;
  }
  return value;
}

FIL_DEVICE uint32_t warp_max(uint32_t value) { return __reduce_max_sync(kAllLanes, value); }

// Returns -1 if there is none.
FIL_DEVICE int first_lane_where(bool condition) {
  return __ffs(__ballot_sync(kAllLanes, condition)) - 1;
}

// A butterfly all-reduce within aligned groups of `lanes` lanes, a power of two. All lanes of a
// group get the same bits.
template <class Combine>
FIL_DEVICE float reduce_lanes(float value, int lanes, Combine combine) {
  FIL_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

FIL_DEVICE float max_over_lanes(float value, int lanes) {
  return reduce_lanes(value, lanes, [](float a, float b) { return fmaxf(a, b); });
}

FIL_DEVICE float sum_over_lanes(float value, int lanes) {
  return reduce_lanes(value, lanes, [](float a, float b) { return a + b; });
}

}  // namespace flashinfer_lite
