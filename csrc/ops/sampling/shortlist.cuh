// The usual top-k, with a small k. The summary gives a floor that only a few more than k values
// reach. Each block collects and sorts those by itself, and the filters and the draw are then one
// warp's work.
#pragma once

#include "ops/sampling/summary.cuh"

namespace flashinfer_lite {

struct Shortlist {
  static constexpr int kRoom = kChunkTokens;
  // A value's key above its token's complement, so that entries are distinct and sort one way.
  uint64_t found[kRoom], sorted[kRoom];
  int length;

  static FIL_DEVICE bool suits(int k, int chunks) {
    return k <= kRoom * 3 / 4 && (k <= chunks || chunks == 1);
  }

  // Some barrier of the block must come between this and collect().
  FIL_DEVICE void clear() {
    if (threadIdx.x == 0) length = 0;
  }

  // Returns false if too many values reach the floor.
  template <class Row>
  FIL_DEVICE bool collect(const Row& row, float floor) {
    row.for_chunks({0, row.params.chunks}, floor, [&](int chunk, const Tile& x) {
      uint32_t reaching = 0;
      FIL_UNROLL
      for (int i = 0; i < kLaneTokens; ++i) reaching |= (x[i] >= floor) << i;
      FIL_ROLLED
      for (; reaching; reaching &= reaching - 1) {
        const int token = token_at(chunk, __ffs(reaching) - 1);
        const uint32_t key = to_key(cleaned(row.source.at(token)));
        const int place = atomicAdd(&length, 1);
        if (place >= kRoom) break;
        found[place] = uint64_t{key} << 32 | uint32_t(~token);
      }
    });
    TRACE(6);
    __syncthreads();
    if (length > kRoom) return false;

    // An entry's place is the number of greater ones, which a few lanes count together.
    constexpr int kLanes = 8;
    FIL_ROLLED
    for (int first = 0; first < length; first += kSamplingThreads / kLanes) {
      const int index = first + threadIdx.x / kLanes;
      const uint64_t entry = found[min_of(index, length - 1)];
      int greater = 0;
      FIL_ROLLED
      for (int other = threadIdx.x % kLanes; other < length; other += kLanes) {
        greater += found[other] > entry;
      }
      FIL_UNROLL
      for (int distance = 1; distance < kLanes; distance *= 2) {
        greater += __shfl_xor_sync(kAllLanes, greater, distance);
      }
      if (index < length && threadIdx.x % kLanes == 0) sorted[greater] = entry;
    }
    __syncthreads();
    return true;
  }

  FIL_DEVICE Token operator[](int place) const {
    return {int(~uint32_t(sorted[place])), from_key(sorted[place] >> 32)};
  }

  static FIL_DEVICE int place_of(int i) { return lane_id() * kLaneTokens + i; }

  // The values in falling order, lane by lane.
  FIL_DEVICE Tile values() const {
    Tile x;
    FIL_UNROLL
    for (int i = 0; i < kLaneTokens; ++i) {
      x[i] = place_of(i) < length ? (*this)[place_of(i)].value : kMasked;
    }
    return x;
  }
};

}  // namespace flashinfer_lite
