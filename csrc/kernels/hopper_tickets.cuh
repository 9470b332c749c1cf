// How the warps of a Hopper block agree on their next item, where one of them has to find it.
#pragma once

#include "core/hopper_tiling.h"
#include "device/barrier.cuh"

namespace flashinfer_lite {

FIL_DEVICE Barrier barrier_at(const uint64_t& barrier) { return {shared_address(&barrier)}; }

struct TicketRing {
  static constexpr int kSlots = 3;

  Work work[kSlots];
  uint64_t posted[kSlots], was_read[kSlots];

  FIL_DEVICE void init(int reading_warps) const {
    for (int slot = 0; slot < kSlots; ++slot) {
      barrier_at(posted[slot]).init(1);
      barrier_at(was_read[slot]).init(reading_warps);
    }
  }

  // Whole warps call these. A tile without rows ends the block's work.
  FIL_DEVICE void post(unsigned round, const Work& next) {
    barrier_at(was_read[round % kSlots]).wait(round / kSlots % 2 ^ 1);
    if (lane_id() == 0) {
      work[round % kSlots] = next;
      barrier_at(posted[round % kSlots]).arrive();
    }
    __syncwarp();
  }

  // It stays in place until the warp asks for the next, and so takes no registers.
  FIL_DEVICE const Work& take(unsigned round) const {
    __syncwarp();
    if (round > 0 && lane_id() == 0) barrier_at(was_read[(round - 1) % kSlots]).arrive();
    barrier_at(posted[round % kSlots]).wait(round / kSlots % 2);
    return work[round % kSlots];
  }
};
static_assert(sizeof(TicketRing) == kTicketBytes);

}  // namespace flashinfer_lite
