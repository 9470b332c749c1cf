// The ways in which a block's warps go through chunks of a row. Each has several loads in flight,
// and calls visit(chunk, values as they are stored) with the whole warp.
#pragma once

#include "ops/sampling/team.cuh"
#include "ops/sampling/values.cuh"

namespace flashinfer_lite {

struct ChunkRange {
  int begin, end;
};

template <class Source, class Visit>
FIL_DEVICE void for_every_chunk(const Source& source, ChunkRange range, Visit visit) {
  constexpr int kBatch = Source::kChunksInFlight, kStep = kBatch * kSamplingWarps;
  FIL_ROLLED
  for (int first = range.begin + Team::warp(); first < range.end; first += kStep) {
    typename Source::Loaded loaded[kBatch];
    FIL_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      loaded[i] = source.load(min_of(first + i * kSamplingWarps, range.end - 1));
    }
    FIL_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int chunk = first + i * kSamplingWarps;
      if (i == 0 || chunk < range.end) visit(chunk, source.values(loaded[i], chunk));
    }
  }
}

// Only the chunks whose maximum reaches `floor`.
template <class Source, class Visit>
FIL_DEVICE void for_chunks_reaching(const Source& source, ChunkRange range, const float* maxima,
                                    float floor, Visit visit) {
  // These passes mostly hit a cache, and the row's state takes more of the registers.
  constexpr int kBatch = 2;
  FIL_ROLLED
  for (int first = range.begin + Team::warp(); first < range.end; first += kSamplingThreads) {
    // A bit for each of the warp's next 32 chunks, the first of them highest.
    const int candidate = first + (kWarpSize - 1 - lane_id()) * kSamplingWarps;
    uint32_t pending =
        __ballot_sync(kAllLanes, candidate < range.end && maxima[candidate] >= floor);
    while (pending) {
      typename Source::Loaded loaded[kBatch];
      int chunks[kBatch];
      FIL_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        chunks[i] = -1;
        if (!pending) continue;
        const int skipped = __clz(pending);
        pending ^= 0x80000000u >> skipped;
        loaded[i] = source.load(chunks[i] = first + skipped * kSamplingWarps);
      }
      FIL_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (i == 0 || chunks[i] >= 0) visit(chunks[i], source.values(loaded[i], chunks[i]));
        __syncwarp();  // Lanes that went separate ways would each wait for their own loads.
      }
    }
  }
}

}  // namespace flashinfer_lite
