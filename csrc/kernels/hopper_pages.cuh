// The warp that streams keys or values of a batch's requests into a ring.
#pragma once

#include "device/shared_tile.cuh"
#include "kernels/hopper_ring.cuh"

namespace flashinfer_lite {

struct PagedTensor {
  const TensorMap& map;
  const HeadRows& rows;
  int64_t page_stride;
  int first_column = 0;  // Of 16-bit elements.
};

// Tiles go by the copy engine if the pages are long enough for it, and then each block of a pair
// loads half. Otherwise, and where a request ends, they go by cp.async, which puts zeros past the
// end: a weight of 0 times a stray NaN would be NaN. Pages are looked up a tile ahead.
template <class Ring, int kDataBytes>
class PageLoader {
 public:
  static constexpr int kKeys = Ring::kKeys;

  FIL_DEVICE PageLoader(const BatchParams& params, Ring ring, PagedTensor tensor, int rank,
                        int blocks)
      : params_(params), ring_(ring), tensor_(tensor), rank_(rank), blocks_(blocks) {}

  FIL_DEVICE Ring ring() const { return ring_; }

  // Calls after_tile(index, count) once each tile is under way.
  template <class AfterTile>
  FIL_DEVICE void load(const Work& work, AfterTile after_tile) {
    const KeyTiles tiles = key_tiles(params_, work, kKeys);
    const int count = uniform(tiles.count), kv_len = uniform(work.request.kv_len);
    const Indices table = table_of(pages(), work.request);
    int first_key = uniform(tiles.first_key);
    Places places = look_up(table, first_key, kv_len - first_key);
#pragma unroll 1
    for (int index = 0; index < count; ++index, first_key += kKeys) {
      const int keys = kv_len - first_key, later_keys = index + 1 < count ? keys - kKeys : 0;
      const Places next = look_up(table, first_key + kKeys, later_keys);
      for (const KeyPlace& place : places.of_turn) {
        // An assert is a function call, and with one in the kernel ptxas serialises every wgmma.
        if (!holds(pages(), place)) __trap();
      }
      if (goes_in_boxes(keys)) {
        const BoxOrigin from = box_origin(work, places);
        ring_.fill([&] {
          if (has_box()) ring_.copy_box(tensor_.map, box_row(), from, blocks_);
          __syncwarp();
        });
      } else {
        copy_rows(work, places, keys);
      }
      places = next;
      after_tile(index, count);
    }
  }

 private:
  using Copy = TileCopy<kKeys, Ring::kBytes, kDataBytes, false, kWarpSize>;
  static constexpr int kTurns = ceil_div(kKeys, kWarpSize), kTurnPasses = Copy::kRowLanes;

  // Of this lane's box or, in each turn of 32 rows, of the row whose address it lends to the lanes
  // that copy it.
  struct Places {
    KeyPlace of_turn[kTurns];
  };

  FIL_DEVICE const KvPages& pages() const { return params_.batch.pages; }
  FIL_DEVICE int box_keys() const { return params_.schedule.box_keys; }
  FIL_DEVICE bool goes_in_boxes(int keys) const { return box_keys() > 0 && keys >= kKeys; }
  FIL_DEVICE bool has_box() const { return lane_id() * box_keys() * blocks_ < kKeys; }
  FIL_DEVICE int box_row() const { return rank_ * (kKeys / 2) + lane_id() * box_keys(); }

  // `keys` is how many the request has from the tile's first on.
  FIL_DEVICE Places look_up(const Indices& table, int first_key, int keys) const {
    Places places;
    const int lent_row = Copy::first_row(lane_id()) + lane_id() % kTurnPasses * Copy::kPassRows;
    FIL_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      const int row = !goes_in_boxes(keys)     ? turn * kWarpSize + lent_row
                      : turn == 0 && has_box() ? box_row()
                                               : kKeys;
      places.of_turn[turn] =
          place_of(pages(), table.only_if(row < min_of(keys, kKeys)), first_key + row);
    }
    return places;
  }

  FIL_DEVICE BoxOrigin box_origin(const Work& work, const Places& places) const {
    const KeyPlace origin = origin_of(pages(), work.request), place = places.of_turn[0];
    return {int(origin.page.low + place.page.low), work.tile.kv_head, origin.slot + place.slot,
            tensor_.first_column};
  }

  FIL_DEVICE void copy_rows(const Work& work, const Places& places, int keys) {
    const RequestRows rows(pages(), tensor_.rows, tensor_.page_stride, work.request,
                           work.tile.kv_head);
    const unsigned lane = lane_id();
    const int own_keys = keys - Copy::first_row(lane);
    ring_.fill_by_lanes([&] {
      FIL_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) {
        const char* own = rows.at(places.of_turn[turn]) + 2 * tensor_.first_column;
        // All shuffles first: while the MMAs keep shared memory busy, each takes long to return.
        const char* sources[kTurnPasses];
        FIL_UNROLL
        for (int pass = 0; pass < kTurnPasses; ++pass)
          sources[pass] = from_lane(own, pass, kTurnPasses);
        FIL_UNROLL
        for (int pass = turn * kTurnPasses; pass < min_of((turn + 1) * kTurnPasses, Copy::kPasses);
             ++pass) {
          Copy::start(lane, pass, ring_.tile() + Copy::first_offset(lane),
                      sources[pass % kTurnPasses] + Copy::first_byte(lane),
                      pass * Copy::kPassRows < own_keys);
        }
      }
    });
  }

  const BatchParams& params_;
  Ring ring_;
  const PagedTensor tensor_;
  const int rank_, blocks_;
};

}  // namespace flashinfer_lite
