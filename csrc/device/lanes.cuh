// Searches over the lanes of a warp. The whole warp calls each.
#pragma once

#include "device/memory.cuh"

namespace flashinfer_lite {

// Over this lane and those before it.
FIL_DEVICE uint32_t running_sum(uint32_t value) {
  FIL_UNROLL
  for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_id() >= distance) value += earlier;
  }
  return value;
}

FIL_DEVICE int first_lane_where(bool condition) {
  return __ffs(__ballot_sync(kAllLanes, condition)) - 1;
}

}  // namespace flashinfer_lite
