// Split-KV without a combine kernel: the splits of a Q tile are adjacent blocks of one cluster.
// Each block owns some of the output vectors. All blocks send their states of a vector into its
// owner's distributed shared memory by st.async, and the owner waits for them on one mbarrier.
#pragma once

#include "ops/attention/common/epilogue.cuh"
#include "ops/attention/sm80/tiling.h"
#include "ptx/cluster.cuh"
#include "ptx/compiler_hints.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/shared_memory.cuh"

namespace flashinfer_lite {

FIL_DEVICE unsigned floor_log2(unsigned value) { return 31 - __clz(value); }

FIL_DEVICE bool is_in_cluster(const AttentionParams& params) {
  return kHopperOrLater && params.schedule.merge == SplitMerge::kCluster;
}

// Runs of kClusterRun output vectors are dealt to the blocks round-robin. A vector has adjacent
// slots in its owner's buffer, one for each sender, and one thread reads each slot. The buffer is
// kSlots float4 of O, then kSlots float2 of (max, sum), then the mbarrier.
template <int kSlots>
class ClusterMerge {
 public:
  // The tile has `blocks` splits, a power of two, of which this block has number `rank`. `vectors`
  // is a whole number of runs.
  FIL_DEVICE ClusterMerge(uint32_t buffer, int blocks, int rank, int vectors)
      : buffer_(buffer),
        blocks_(blocks),
        blocks_log2_(floor_log2(blocks)),
        rank_(rank),
        slots_((unsigned(vectors) / kClusterRun + blocks - 1 - rank & -blocks) * kClusterRun) {}

  // The whole block calls this, and then wait_for_cluster() before send().
  static FIL_DEVICE void init_mbarrier(uint32_t buffer) {
    init_cluster_mbarrier({buffer + kBarrierOffset});
  }

  // The whole block calls this once, before receive(). States may have arrived already.
  FIL_DEVICE void expect_states() const {
    if (threadIdx.x == 0) barrier().arrive_expect_tx(slots_ * sizeof(MergeState));
    __syncwarp();
  }

  FIL_DEVICE bool has_peers() const { return kHopperOrLater && blocks_ > 1; }

  FIL_DEVICE void send(unsigned vector, const MergeState& state) const {
    const unsigned run = vector / kClusterRun, owner = run & blocks_ - 1;
    const unsigned place = place_of(run - owner, vector % kClusterRun, rank_);
    const uint32_t buffer = map_to_rank(buffer_, cluster_rank() - rank_ + owner);
    const auto& [a, b, c, d] = state.values;
    st_async(buffer + place * 16, {buffer + kBarrierOffset}, float4{a, b, c, d});
    st_async(buffer + kStatsOffset + place * 8, {buffer + kBarrierOffset},
             float2{state.max, state.sum});
  }

  FIL_DEVICE bool is_used(unsigned slot) const { return slot < slots_; }
  FIL_DEVICE bool writes(unsigned slot) const { return is_used(slot) && sender_of(slot) == 0; }
  FIL_DEVICE unsigned vector_of(unsigned slot) const {
    return (first_run_of(slot) + rank_) * kClusterRun + (slot >> blocks_log2_) % kClusterRun;
  }

  // The merged state of vector_of(slot). A warp calls it with 32 adjacent slots.
  FIL_DEVICE MergeState receive(unsigned slot) const {
    const unsigned place = compute_now(
        place_of(first_run_of(slot), (slot >> blocks_log2_) % kClusterRun, sender_of(slot)));
    barrier().wait(0);
    return merge_lanes(state_from(shared_at<float2>(buffer_ + kStatsOffset + place * 8),
                                  shared_at<float4>(buffer_ + place * 16)),
                       blocks_);
  }

 private:
  static constexpr int kStatsOffset = kSlots * 16, kBarrierOffset = kSlots * sizeof(MergeState);

  FIL_DEVICE MBarrier barrier() const { return {buffer_ + kBarrierOffset}; }
  FIL_DEVICE unsigned sender_of(unsigned slot) const { return slot & blocks_ - 1; }
  // The run that block 0 owns in the same round of the dealing.
  FIL_DEVICE unsigned first_run_of(unsigned slot) const { return slot / kClusterRun & -blocks_; }

  // A slot's index in the buffer. A sender's run is contiguous, and is swizzled so that the readers
  // have no bank conflicts.
  static FIL_DEVICE unsigned place_of(unsigned first_run, unsigned member, unsigned sender) {
    return (first_run + sender) * kClusterRun + (member ^ sender) % kClusterRun;
  }

  uint32_t buffer_;
  unsigned blocks_, blocks_log2_, rank_;
  unsigned slots_;  // How many this block receives.
};

}  // namespace flashinfer_lite
