// The exact floor of a top-k or a top-p filter, for any k and p. Each pass makes a histogram of
// the values in a range of keys, and narrows the range to the bin in which the filter ends.
#pragma once

#include "ops/sampling/summary.cuh"

namespace flashinfer_lite {

// Bins of 64 bits in two halves, since only 32-bit atomics on shared memory are single
// instructions.
struct Histogram {
  static constexpr int kLog2Bins = 10, kBins = 1 << kLog2Bins;
  uint32_t low[kBins], high[kBins];
  uint64_t groups[kWarpSize];  // The sums of 32 bins each.

  FIL_DEVICE void add(int bin, uint64_t amount) {
    const uint32_t old = atomicAdd(&low[bin], uint32_t(amount));
    const uint32_t carry = (amount + old) >> 32;
    if (carry) atomicAdd(&high[bin], carry);
  }

  FIL_DEVICE uint64_t at(int bin) const { return uint64_t{high[bin]} << 32 | low[bin]; }
};

// Of a value in each lane: the first lane at which their running sum reaches `goal`, or -1. The
// goal is reduced by the earlier lanes, and `is_met` says whether that lane meets it exactly.
FIL_DEVICE int lane_reaching(uint64_t amount, uint64_t& goal, bool& is_met) {
  const uint64_t through = prefix_sum(amount);
  const int lane = first_lane_where(through >= goal);
  is_met = __any_sync(kAllLanes, through == goal);
  goal -= __shfl_sync(kAllLanes, through - amount, lane);
  return lane;
}

// The highest floor, from `floor` up, at which the values that reach it come to `goal`: in mass
// if kByMass, and otherwise in number. If they never do, it is `floor`.
template <bool kByMass, class Row>
FIL_DEVICE float select_floor(const Row& row, float floor, uint64_t goal, Histogram& histogram) {
  // Keys this close together cannot be those of two different inputs.
  constexpr int kSpareBits = kInput == DType::kBFloat16 ? 16 : kInput == DType::kFloat16 ? 13 : 0;
  uint32_t low = to_key(floor), high = to_key(row.largest);
  while ((high - low) >> kSpareBits) {
    const int shift = max_of(bit_width(high - low) - Histogram::kLog2Bins, 0);
    __syncthreads();
    for (int bin = threadIdx.x; bin < Histogram::kBins; bin += kSamplingThreads) {
      histogram.low[bin] = histogram.high[bin] = 0;
    }
    __syncthreads();
    row.for_own_chunks(row.reaching(from_key(low)), [&](int, const Tile& x) {
      for (float value : x.items) {
        const uint32_t below_high = high - to_key(cleaned(value));
        if (below_high > high - low) continue;
        const int bin = below_high >> shift;
        if constexpr (kByMass) {
          histogram.add(bin, Mass(row.weigher(value) * row.mass_of_one));
        } else {
          atomicAdd(&histogram.low[bin], 1);
        }
      }
    });
    __syncthreads();
    for (int bin = threadIdx.x; bin < Histogram::kBins; bin += kSamplingThreads) {
      const uint64_t sum = prefix_sum(histogram.at(bin));
      if (lane_id() == kWarpSize - 1) histogram.groups[bin / kWarpSize] = sum;
    }
    __syncthreads();

    bool is_met;
    const int group =
        lane_reaching(row.team.cluster_sum(histogram.groups[lane_id()]), goal, is_met);
    if (group < 0) break;
    const uint64_t bins = row.team.cluster_sum(histogram.at(group * kWarpSize + lane_id()));
    high -= uint32_t(group * kWarpSize + lane_reaching(bins, goal, is_met)) << shift;
    low = high - min_of(high - low, (1u << shift) - 1);
    if (is_met) break;
  }
  return from_key(low);
}

}  // namespace flashinfer_lite
