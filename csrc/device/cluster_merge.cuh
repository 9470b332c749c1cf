// Merges the splits of a cluster through its shared memory. Each block owns some of the output
// vectors; the others push their states into its inbox, and nobody waits for a reply.
#pragma once

#include "core/warp_tiling.h"
#include "device/barrier.cuh"
#include "device/epilogue.cuh"

namespace flashinfer_lite {

// Runs of kInboxRun output vectors go to the blocks in turn. A vector's states arrive in adjacent
// slots of its owner's inbox, one from each block, and a thread reads each slot.
template <int kSlots>
class ClusterMerge {
 public:
  // `blocks` is a power of two, and `vectors` a whole number of runs.
  FIL_DEVICE ClusterMerge(uint32_t inbox, unsigned blocks, unsigned rank, unsigned vectors)
      : inbox_(inbox),
        blocks_(blocks),
        blocks_log2_(31 - __clz(blocks)),
        rank_(rank),
        slots_((vectors / kInboxRun + blocks - 1 - rank & -blocks) * kInboxRun) {}

  FIL_DEVICE void open_inbox() const {
    if (threadIdx.x == 0) {
      barrier().init(1);
      barrier().arrive_expecting(slots_ * sizeof(MergeState));
      Barrier::publish();
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }

  FIL_DEVICE void wait_for_inboxes() const {
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
  }

  FIL_DEVICE void send(unsigned vector, const MergeState& state) const {
    const unsigned run = vector / kInboxRun, owner = run & blocks_ - 1;
    const unsigned place = place_of(run - owner, vector % kInboxRun, rank_);
    uint32_t inbox;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(inbox) : "r"(inbox_), "r"(owner));
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%3,%4,%5,%6}, "
        "[%2];"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%1], {%7,%8}, [%2];" ::
            "r"(inbox + place * 16),
        "r"(inbox + kStats + place * 8), "r"(inbox + kBarrier), "f"(state.values[0]),
        "f"(state.values[1]), "f"(state.values[2]), "f"(state.values[3]), "f"(state.max),
        "f"(state.sum)
        : "memory");
  }

  FIL_DEVICE bool is_used(unsigned slot) const { return slot < slots_; }
  FIL_DEVICE bool writes(unsigned slot) const { return is_used(slot) && source_of(slot) == 0; }
  FIL_DEVICE unsigned vector_of(unsigned slot) const {
    return (first_run_of(slot) + rank_) * kInboxRun + (slot >> blocks_log2_) % kInboxRun;
  }

  // The merged state of vector_of(slot). A warp calls it with 32 adjacent slots.
  FIL_DEVICE MergeState receive(unsigned slot) const {
    const unsigned place =
        pinned(place_of(first_run_of(slot), (slot >> blocks_log2_) % kInboxRun, source_of(slot)));
    barrier().wait(0);
    return merge_lanes(state_from(shared_at<float2>(inbox_ + kStats + place * 8),
                                  shared_at<float4>(inbox_ + place * 16)),
                       blocks_);
  }

 private:
  static constexpr int kStats = kSlots * 16, kBarrier = kSlots * sizeof(MergeState);

  FIL_DEVICE Barrier barrier() const { return {inbox_ + kBarrier}; }
  FIL_DEVICE unsigned source_of(unsigned slot) const { return slot & blocks_ - 1; }
  // The run that block 0 gets in the same turn.
  FIL_DEVICE unsigned first_run_of(unsigned slot) const { return slot / kInboxRun & -blocks_; }

  // In memory a run stays contiguous for its sender, and is permuted for the banks of its readers.
  static FIL_DEVICE unsigned place_of(unsigned first_run, unsigned member, unsigned source) {
    return (first_run + source) * kInboxRun + (member ^ source) % kInboxRun;
  }

  uint32_t inbox_;
  unsigned blocks_, blocks_log2_, rank_;
  unsigned slots_;
};

}  // namespace flashinfer_lite
