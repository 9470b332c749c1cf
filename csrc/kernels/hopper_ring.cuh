// A ring of K or V tiles that the copy engine fills and the consumer warpgroups drain. In a
// cluster, each block loads its share of a tile's keys into all blocks.
#pragma once

#include "core/hopper_tiling.h"
#include "device/barrier.cuh"

namespace flashinfer_lite {

// True in one lane. Unlike a test of the lane's number, it leaves values in uniform registers.
FIL_DEVICE bool is_elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

template <int kStages, int kTileKeys, int kRowBytes, int kElementBytes>
class TileRing {
  static constexpr int kTileBytes = kTileKeys * kRowBytes;

 public:
  static constexpr int kBarrierBytes = 2 * kStages * sizeof(uint64_t);

  FIL_DEVICE TileRing(uint32_t tiles, uint32_t barriers) : tiles_(tiles), barriers_(barriers) {}

  FIL_DEVICE void init(int consumers) const {
    for (int stage = 0; stage < kStages; ++stage) {
      full(stage).init(1);
      empty(stage).init(consumers * kWarpgroupSize / kWarpSize);
    }
  }

  // For the warp that loads this ring.
  FIL_DEVICE void load(const TensorMap& map, int head, int first_key, int rank, int blocks) {
    empty(stage_).wait(phase_ ^ 1);
    if (is_elected()) start_copies(map, head, first_key, rank, blocks);
    advance();
  }

  static FIL_DEVICE void prefetch(const TensorMap& map, int head, int first_key, int rank) {
    if (!is_elected()) return;
    FIL_UNROLL
    for (int panel = 0; panel < kRowBytes / kPanelBytes; ++panel) {
      asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1,%2,%3}];" ::"l"(&map),
                   "r"(panel * kPanelBytes / kElementBytes),
                   "r"(first_key + rank * (kTileKeys / 2)), "r"(head));
    }
  }

  // A block must outlive the arrivals of its partner's consumers.
  FIL_DEVICE void wait_until_drained() {
    for (int stage = 0; stage < kStages; ++stage, advance()) empty(stage_).wait(phase_ ^ 1);
  }

  // For the consumers.
  FIL_DEVICE void wait_for_tile() const { full(stage_).wait(phase_); }
  FIL_DEVICE uint32_t tile() const { return tiles_ + stage_ * kTileBytes; }

  FIL_DEVICE void release(int blocks) {
    if (lane_id() < blocks) empty(stage_).arrive_in_block(lane_id());
    advance();
  }

 private:
  FIL_DEVICE void start_copies(const TensorMap& map, int head, int first_key, int rank,
                               int blocks) const {
    full(stage_).arrive_expecting(kTileBytes);
    const int share = rank * (kTileKeys / 2);
    FIL_UNROLL
    for (int panel = 0; panel < kRowBytes / kPanelBytes; ++panel) {
      const uint32_t to = tile() + (panel * kTileKeys + share) * kPanelBytes;
#define FIL_COPY(multicast, mask)                                                             \
  asm volatile(                                                                               \
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" multicast \
      " [%0], [%1, {%2,%3,%4}], [%5]" mask ";" ::"r"(to),                                     \
      "l"(&map), "r"(panel * kPanelBytes / kElementBytes), "r"(first_key + share), "r"(head), \
      "r"(full(stage_).address), "h"(uint16_t{3})                                             \
      : "memory")
      if (blocks == 1) {
        FIL_COPY("", "");
      } else {
        FIL_COPY(".multicast::cluster", ", %6");
      }
#undef FIL_COPY
    }
  }

  FIL_DEVICE Barrier full(int stage) const { return {barriers_ + 16 * stage}; }
  FIL_DEVICE Barrier empty(int stage) const { return {barriers_ + 16 * stage + 8}; }

  FIL_DEVICE void advance() {
    if (++stage_ == kStages) stage_ = 0, phase_ ^= 1;
  }

  uint32_t tiles_, barriers_;
  int stage_ = 0, phase_ = 0;
};

}  // namespace flashinfer_lite
