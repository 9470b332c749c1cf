// One warp fills a ring's next tile with keys of a batch's request.
#pragma once

#include "device/shared_tile.cuh"
#include "kernels/hopper_ring.cuh"

namespace flashinfer_lite {

// Of each 32 rows, the one whose address this lane works out for the 8 lanes that copy it.
FIL_DEVICE int lent_row() { return lane_id() / 8 + lane_id() % 8 * 4; }

// A tensor whose rows of kDataBytes go to the tile's bytes [kFirstByte, kFirstByte + kRowBytes).
template <int kFirstByte, int kRowBytes, int kDataBytes>
struct TileColumns {
  const TensorMap& map;
  const HeadRows& rows;
  int64_t page_stride;

  template <class Ring>
  FIL_DEVICE void copy_box(const Ring& ring, int row, BoxOrigin from) const {
    ring.template copy_box<kFirstByte, kRowBytes>(map, row, from, 1);
  }

  // 32 rows of the tile from `first_row` on. `place` is that of lent_row().
  template <class Ring>
  FIL_DEVICE void copy_rows(const Ring& ring, const KvPages& pages, const Work& work, int first_row,
                            KeyPlace place, int valid_rows) const {
    using Copy = TileCopy<Ring::kKeys, kRowBytes, kDataBytes, false, kWarpSize>;
    const unsigned lane = lane_id();
    const char* own =
        RequestRows(pages, rows, page_stride, work.request, work.tile.kv_head).at(place);
    const uint32_t shared =
        ring.tile() + kFirstByte * Ring::kKeys + first_row * kPanelBytes + Copy::first_offset(lane);
    FIL_UNROLL
    for (int pass = 0; pass < kWarpSize / Copy::kPassRows; ++pass) {
      const int row = pass * Copy::kPassRows + Copy::first_row(lane);
      if (first_row + pass * Copy::kPassRows >= Ring::kKeys) break;
      Copy::start(lane, pass, shared,
                  from_lane(own, pass, Copy::kRowLanes) + Copy::first_byte(lane),
                  first_row + row < valid_rows);
    }
  }
};

// An assert is a function call, and with one in the kernel ptxas serialises every wgmma.
FIL_DEVICE void check_page(const KvPages& pages, KeyPlace place) {
  if (!holds(pages, place)) __trap();
}

// By the copy engine if the pages are long enough for it. Otherwise, and where the request ends, by
// cp.async, which puts zeros past the end: a weight of 0 times a stray NaN would be NaN. Pages are
// looked up while the tile's place is still taken.
template <class Ring, class... Columns>
FIL_DEVICE void fill_from_pages(const BatchParams& params, const Work& work, int first_key,
                                Ring& ring, const Columns&... columns) {
  const KvPages& pages = params.batch.pages;
  const int box = params.schedule.box_keys, head = uniform(work.tile.kv_head);
  const Indices table = table_of(pages, work.request);
  const int valid_rows = uniform(work.request.kv_len - first_key);
  if (box > 0 && valid_rows >= Ring::kKeys) {
    const KeyPlace place =
        place_of(pages, table, first_key + min_of<int>(lane_id() * box, Ring::kKeys - box));
    ring.fill([&] {
      check_page(pages, place);
      const KeyPlace origin = origin_of(pages, work.request);
      const int page = origin.page.low + place.page.low, slot = origin.slot + place.slot;
#pragma unroll 1
      for (int row = 0, lane = 0; row < Ring::kKeys; row += box, ++lane) {
        const BoxOrigin from{__shfl_sync(kAllLanes, page, lane), head,
                             __shfl_sync(kAllLanes, slot, lane)};
        if (is_elected()) (columns.copy_box(ring, row, from), ...);
      }
    });
    return;
  }
  constexpr int kTurns = ceil_div(Ring::kKeys, kWarpSize);
  KeyPlace places[kTurns] = {};
  FIL_UNROLL
  for (int turn = 0; turn < kTurns; ++turn) {
    const int row = turn * kWarpSize + lent_row();
    if (row < min_of(valid_rows, Ring::kKeys))
      places[turn] = place_of(pages, table, first_key + row);
  }
  ring.fill_by_lanes([&] {
    FIL_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      check_page(pages, places[turn]);
      (columns.copy_rows(ring, pages, work, turn * kWarpSize, places[turn], valid_rows), ...);
    }
  });
}

}  // namespace flashinfer_lite
