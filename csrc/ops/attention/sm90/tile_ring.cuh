// The pipeline of K or V tiles: a ring of stages in shared memory, each with a full and an empty
// mbarrier. One producer warp fills the stages, and the consumer warpgroups release them.
#pragma once

#include "ops/attention/common/shared_tile.cuh"
#include "ops/attention/sm90/tiling.h"
#include "ptx/cp_async.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace flashinfer_lite {

// Where a TMA box starts in K or V.
struct BoxOrigin {
  int page, head, slot, column = 0;
};

// A stage is [kTileKeys, kRowBytes]. Each warp tracks its stage and phase in its own copy of this
// object. kCpAsync allows fill_by_cp_async(), by making `full` count all 32 producer lanes.
// A ring that kIsWidened is filled by the block's own widening warps instead.
template <int kTileKeys, int kRowBytes, int kElementBytes, bool kCpAsync, bool kIsWidened = false>
class TileRing {
  static constexpr int kStages = kHopperStages, kTileBytes = kTileKeys * kRowBytes;
  static constexpr int kPanels = kRowBytes / kPanelBytes, kBothBlocks = 0b11;

 public:
  static constexpr int kKeys = kTileKeys, kBytes = kRowBytes;
  static constexpr int kBarrierBytes = 2 * kStages * sizeof(uint64_t);

  FIL_DEVICE TileRing(uint32_t tiles, uint32_t barriers) : tiles_(tiles), barriers_(barriers) {}

  // `consumers` counts the warpgroups that release a stage, over the whole cluster.
  FIL_DEVICE void init(int consumers) const {
    for (int stage = 0; stage < kStages; ++stage) {
      full(stage).init(kIsWidened ? kWarpgroupSize / kWarpSize : kCpAsync ? kWarpSize : 1);
      empty(stage).init(consumers * kWarpgroupSize / kWarpSize);
    }
  }

  // The producer warp fills the next stage. load() calls load_box() for this block's part of it.
  template <class Load>
  FIL_DEVICE void fill_by_tma(Load load) {
    empty(stage_).wait(phase_ ^ 1);
    if (elect_one()) {
      full(stage_).arrive_expect_tx(kTileBytes);
    } else if (kCpAsync) {
      full(stage_).arrive();
    }
    load();
    advance();
  }

  // Here load() issues cp.async. As in FlashInfer's paged loader for sm90, only the mbarrier orders
  // those copies before wgmma, since an async proxy fence would put a MEMBAR in the main loop.
  template <class Load>
  FIL_DEVICE void fill_by_cp_async(Load load) {
    static_assert(kCpAsync);
    empty(stage_).wait(phase_ ^ 1);
    load();
    full(stage_).arrive_after_cp_async();
    advance();
  }

  // Each widening warp writes its part of the next stage with ordinary stores.
  template <class Write>
  FIL_DEVICE void fill_by_stores(Write write) {
    static_assert(kIsWidened);
    empty(stage_).wait(phase_ ^ 1);
    write();
    fence_async_proxy();
    __syncwarp();
    if (lane_id() == 0) full(stage_).arrive();
    advance();
  }

  // Fills a stage with zeros in place of the keys outside `visible`, which TMA cannot do. Such
  // tiles are rare, so this is written for few registers and not for speed: each lane copies whole
  // rows, from the address row_of(key, whether it is visible).
  template <int kDataBytes, class RowOf>
  FIL_DEVICE void fill_visible(int first_key, KeyRange visible, RowOf row_of) {
    static_assert(!kCpAsync);
    empty(stage_).wait(phase_ ^ 1);
    FIL_ROLLED
    for (int first_row = 0; first_row < kTileKeys; first_row += kWarpSize) {
      const int row = first_row + lane_id();
      const bool is_visible = visible.contains(first_key + row);
      const char* source = row_of(max_of(first_key + row, 0), is_visible);
      FIL_ROLLED
      for (int byte = 0; byte < kRowBytes; byte += kVectorBytes) {
        if (row >= kTileKeys) continue;
        cp_async<kVectorBytes>(tile() + SharedTile<kTileKeys, kRowBytes>::offset(row, byte),
                               source + byte, is_visible && byte < kDataBytes);
      }
    }
    cp_async_wait_all();
    fence_async_proxy();
    __syncwarp();
    if (elect_one()) full(stage_).arrive();
    advance();
  }

  // One lane loads a box into each panel, from `row` down. A cluster of two `blocks` multicasts it.
  FIL_DEVICE void load_box(const TensorMap& map, int row, BoxOrigin from, int blocks) const {
    FIL_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      const auto to = [&] { return tile() + (panel * kTileKeys + row) * kPanelBytes; };
      if (blocks == 1) {
        tma_load<false>(to(), map, coordinates(from, panel), full(stage_), kBothBlocks);
      } else {
        tma_load<true>(to(), map, coordinates(from, panel), full(stage_), kBothBlocks);
      }
    }
  }

  static FIL_DEVICE void prefetch_box(const TensorMap& map, BoxOrigin from) {
    FIL_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) tma_prefetch_l2(map, coordinates(from, panel));
  }

  // A block must not exit while the other block's consumers may still arrive on its mbarriers.
  FIL_DEVICE void wait_until_drained() {
    for (int stage = 0; stage < kStages; ++stage, advance()) empty(stage_).wait(phase_ ^ 1);
  }

  // A consumer warp waits for the current stage, reads it, and releases it in all `blocks`.
  FIL_DEVICE void wait_for_tile() const { full(stage_).wait(phase_); }
  FIL_DEVICE uint32_t tile() const { return tiles_ + stage_ * kTileBytes; }
  FIL_DEVICE void release(int blocks) {
    if (kIsWidened && lane_id() == 0) empty(stage_).arrive();
    if (!kIsWidened && lane_id() < blocks) empty(stage_).arrive_at_rank(lane_id());
    advance();
  }

  // Moves to the next stage. A reader that init() did not count calls this in place of release().
  FIL_DEVICE void advance() {
    if (++stage_ == kStages) stage_ = 0, phase_ ^= 1;
  }

 private:
  FIL_DEVICE MBarrier full(int stage) const { return {barriers_ + 16 * stage}; }
  FIL_DEVICE MBarrier empty(int stage) const { return {barriers_ + 16 * stage + 8}; }

  static FIL_DEVICE int4 coordinates(BoxOrigin from, int panel) {
    return {from.column + panel * kPanelBytes / kElementBytes, from.slot, from.head, from.page};
  }

  uint32_t tiles_, barriers_;
  int stage_ = 0, phase_ = 0;
};

}  // namespace flashinfer_lite
