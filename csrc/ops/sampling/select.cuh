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

// A search for the place at which amounts, in order, come to a goal.
struct Search {
  uint64_t goal;
  uint64_t before = 0, through = 0;  // The running sum before that place, and with it.

  // Each lane has an amount that follows `before`. Returns the lane, or -1 if they fall short.
  FIL_DEVICE int narrow(uint64_t amount) {
    const uint64_t running = before + prefix_sum(amount);
    const int lane = first_lane_where(running >= goal);
    before = __shfl_sync(kAllLanes, running - amount, lane);
    through = __shfl_sync(kAllLanes, running, lane);
    return lane;
  }
};

struct Selection {
  float floor;
  float amount;  // Of the values that reach it, or 0 if no pass was needed to find it.
};

// The highest floor, from `floor` up, at which the values that reach it come to `goal`: a weight if
// that is a float, and otherwise a number. If they never do, it is `floor`. Weights are added in
// fixed point, so that the order of the atomics does not matter.
template <class Row, class Goal>
FIL_DEVICE Selection select_floor(const Row& row, float floor, Goal goal, Histogram& histogram) {
  constexpr bool kByWeight = std::is_same_v<Goal, float>;
  // Keys this close together cannot be those of two different inputs.
  constexpr int kSpareBits = kInput == DType::kBFloat16 ? 16 : kInput == DType::kFloat16 ? 13 : 0;
  const float one =
      kByWeight ? __uint_as_float((127 + 62 - bit_width(row.params.vocabulary)) << 23) : 1;
  Search search{max_of<uint64_t>(kByWeight ? __float2ull_ru(goal * one) : uint64_t(goal), 1)};
  uint32_t low = to_key(floor), high = to_key(row.largest);
  while ((high - low) >> kSpareBits && search.through != search.goal) {
    const int shift = max_of(bit_width(high - low) - Histogram::kLog2Bins, 0);
    __syncthreads();
    for (int bin = threadIdx.x; bin < Histogram::kBins; bin += kSamplingThreads) {
      histogram.low[bin] = histogram.high[bin] = 0;
    }
    __syncthreads();
    const float from = from_key(low), to = from_key(high) < kHugeValue ? from_key(high) : kInfinity;
    row.for_own_chunks(from, [&](int, const Tile& x) {
      // After the first round, few lanes have a value in the range.
      bool may_have_one = false;
      for (float value : x.items) may_have_one |= (value >= from) & (value <= to);
      if (!may_have_one) return;
      for (float value : x.items) {
        const uint32_t below_high = high - to_key(cleaned(value));
        if (below_high > high - low) continue;
        if constexpr (kByWeight) {
          histogram.add(below_high >> shift, uint64_t(row.weigher(value) * one));
        } else {
          atomicAdd(&histogram.low[below_high >> shift], 1);
        }
      }
    });
    __syncthreads();
    for (int bin = threadIdx.x; bin < Histogram::kBins; bin += kSamplingThreads) {
      const uint64_t sum = prefix_sum(histogram.at(bin));
      if (lane_id() == kWarpSize - 1) histogram.groups[bin / kWarpSize] = sum;
    }
    __syncthreads();

    const int group = search.narrow(row.team.cluster_sum(histogram.groups[lane_id()]));
    if (group < 0) break;
    const int bin =
        search.narrow(row.team.cluster_sum(histogram.at(group * kWarpSize + lane_id())));
    high -= uint32_t(group * kWarpSize + bin) << shift;
    low = high - min_of(high - low, (1u << shift) - 1);
  }
  return {from_key(low), __fdividef(search.through, one)};
}

}  // namespace flashinfer_lite
