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
  int chunks[kRoom];  // Those that have an entry.
  int length, chunk_count;

  static FIL_DEVICE bool suits(int k, int chunks) {
    return k <= kRoom * 3 / 4 && (k <= chunks || chunks == 1);
  }

  // Some barrier of the block must come between this and make().
  FIL_DEVICE void clear() {
    if (threadIdx.x == 0) length = chunk_count = 0;
  }

  // Returns false if too many values reach the floor.
  template <class Row>
  FIL_DEVICE bool make(const Row& row, float floor) {
    // A list of the chunks lets the warps share them evenly.
    FIL_ROLLED
    for (int chunk = threadIdx.x; chunk < row.params.chunks; chunk += kSamplingThreads) {
      if (!row.reaches(chunk, floor)) continue;
      if (const int place = atomicAdd(&chunk_count, 1); place < kRoom) chunks[place] = chunk;
    }
    __syncthreads();
    if (chunk_count > kRoom) return false;
    collect(row.source, floor);
    __syncthreads();
    if (length > kRoom) return false;
    sort();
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

 private:
  // A lane first marks its values in several chunks. It seldom has more than one, which it then
  // reads again, from L1.
  template <class Source>
  FIL_DEVICE void collect(const Source& source, float floor) {
    constexpr int kBatch = 32 / kLaneTokens;
    const int count = chunk_count;
    FIL_ROLLED
    for (int first = Team::warp() * kBatch; first < count; first += kSamplingWarps * kBatch) {
      typename Source::Loaded loaded[kBatch];
      FIL_UNROLL
      for (int i = 0; i < kBatch; ++i)
        loaded[i] = source.load(chunks[min_of(first + i, count - 1)]);
      uint32_t marks = 0;
      FIL_UNROLL
      for (int i = 0; i < kBatch * kLaneTokens; ++i) {
        if (Source::unmasked(loaded[i / kLaneTokens])[i % kLaneTokens] >= floor) marks |= 1u << i;
      }
      FIL_ROLLED
      for (; marks; marks &= marks - 1) {
        const unsigned mark = __ffs(marks) - 1, listed = first + mark / kLaneTokens;
        if (listed >= count) break;
        const int token = token_at(chunks[listed], mark % kLaneTokens);
        if (token >= source.tokens) continue;
        const uint32_t key = to_key(cleaned(source.at(token)));
        const int place = atomicAdd(&length, 1);
        if (place >= kRoom) break;
        found[place] = uint64_t{key} << 32 | uint32_t(~token);
      }
      __syncwarp();
    }
  }

  FIL_DEVICE void sort() {
    // An entry's place is the number of greater ones, which a few lanes count together.
    constexpr int kLanes = 8;
    const int count = length;
    FIL_ROLLED
    for (int first = 0; first < count; first += kSamplingThreads / kLanes) {
      const int index = first + threadIdx.x / kLanes;
      const uint64_t entry = found[min_of(index, count - 1)];
      int greater = 0;
#pragma unroll 4
      for (int other = threadIdx.x % kLanes; other < count; other += kLanes) {
        greater += found[other] > entry;
      }
      FIL_UNROLL
      for (int distance = 1; distance < kLanes; distance *= 2) {
        greater += __shfl_xor_sync(kAllLanes, greater, distance);
      }
      if (index < count && threadIdx.x % kLanes == 0) sorted[greater] = entry;
    }
  }
};

}  // namespace flashinfer_lite
