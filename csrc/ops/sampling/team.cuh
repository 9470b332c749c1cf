// How the threads that work on one row share what they find: within their block, and among the
// blocks of its cluster. Every block takes the same decisions from the same shared values, so all
// threads of all blocks make the same calls.
#pragma once

#include "base/elements.cuh"
#include "ops/sampling/params.h"
#include "ptx/cluster.cuh"
#include "ptx/reduce.cuh"

namespace flashinfer_lite {

class Team {
 public:
  const int blocks, rank;

  FIL_DEVICE explicit Team(int log2_blocks)
      : blocks(kHopperOrLater ? 1 << log2_blocks : 1), rank(blockIdx.x & (blocks - 1)) {
    if (blocks == 1) return;
    if (threadIdx.x == 0) {
      for (uint64_t& barrier : memory().barriers) mbarrier_at(barrier).init(1);
      MBarrier::fence_init();
    }
    __syncwarp();
    cluster_sync_after_init();
  }

  static FIL_DEVICE int warp() { return threadIdx.x / kWarpSize; }

  // Each warp gives a value from its last lane. In every warp, lane w then gets warp w's, and the
  // lanes beyond the warps get zeros.
  FIL_DEVICE uint2 from_each_warp(uint2 value) {
    uint2* values = memory().warp_values[block_rounds_++ % 2];
    if (lane_id() == kWarpSize - 1) values[warp()] = value;
    __syncthreads();
    return lane_id() < kSamplingWarps ? values[lane_id()] : uint2{};
  }

  FIL_DEVICE uint2 block_max(uint2 value) {
    const uint2 all = from_each_warp({warp_max(value.x), warp_max(value.y)});
    return {warp_max(all.x), warp_max(all.y)};
  }

  // Each block has written its slice of these shared arrays, and gets the others' slices. A slice
  // is `chunks` entries long. The second array may be null.
  FIL_DEVICE void all_gather(int chunks, float2* pairs, float* singles) {
    __syncthreads();
    if (blocks == 1) return;
    const MBarrier barrier = expect((blocks - 1) * chunks * (singles ? 12 : 8));
    const int receiver = warp() & (blocks - 1), log2_blocks = __ffs(blocks) - 1;
    const int pair_vectors = chunks / 2, vectors = pair_vectors + (singles ? chunks / 4 : 0);
    FIL_ROLLED
    for (int i = (warp() >> log2_blocks) * kWarpSize + lane_id(); i < vectors && receiver != rank;
         i += kSamplingThreads >> log2_blocks) {
      const float4* vector = i < pair_vectors ? reinterpret_cast<float4*>(pairs + rank * chunks) + i
                                              : reinterpret_cast<float4*>(singles + rank * chunks) +
                                                    (i - pair_vectors);
      send_to(receiver, vector, barrier, *vector);
    }
    wait(barrier);
  }

  // Lane by lane, the sum over the blocks of a value that all warps of a block agree on.
  FIL_DEVICE uint64_t cluster_sum(uint64_t value) {
    if (blocks == 1) return value;
    __syncthreads();
    auto& received = memory().received[cluster_rounds_ % 2];
    const MBarrier barrier = expect(blocks * sizeof(received[0]));
    if (warp() < blocks) {
      send_to(warp(), &received[rank][lane_id()], barrier, bits_as<float2>(value));
    }
    wait(barrier);
    uint64_t sum = 0;
    FIL_ROLLED
    for (int block = 0; block < blocks; block += 2) {
      sum += received[block][lane_id()] + received[block + 1][lane_id()];
    }
    return sum;
  }

 private:
  // Rounds alternate between two buffers and two mbarriers. No block can be two rounds ahead of
  // another, since it needs that one's data, which is sent after a barrier of the whole block.
  struct Memory {
    uint2 warp_values[2][kSamplingWarps];
    uint64_t received[2][kMostSamplingBlocks][kWarpSize];
    uint64_t barriers[2];
  };

  static FIL_DEVICE Memory& memory() {
    __shared__ Memory memory;
    return memory;
  }

  FIL_DEVICE MBarrier expect(int bytes) const {
    const MBarrier barrier = mbarrier_at(memory().barriers[cluster_rounds_ % 2]);
    if (kHopperOrLater && threadIdx.x == 0) barrier.arrive_expect_tx(bytes);
    return barrier;
  }

  // A cluster barrier would do too, but its acquire empties L1, which holds the row.
  template <class Value>
  static FIL_DEVICE void send_to(int receiver, const void* shared, MBarrier barrier, Value value) {
    if constexpr (kHopperOrLater) {
      st_async(map_to_rank(shared_address(shared), receiver),
               {map_to_rank(barrier.address, receiver)}, value);
    }
  }

  FIL_DEVICE void wait(MBarrier barrier) {
    if constexpr (kHopperOrLater) barrier.wait(cluster_rounds_++ / 2 % 2);
    __syncwarp();
  }

  unsigned block_rounds_ = 0, cluster_rounds_ = 0;
};

}  // namespace flashinfer_lite
