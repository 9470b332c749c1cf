// How a producer warp loads a batch's K or V, which may be paged, into a TileRing.
#pragma once

#include "ops/attention/common/stop.cuh"
#include "ops/attention/sm90/tile_ring.cuh"

namespace flashinfer_lite {

struct PagedTensor {
  const TensorMap& map;
  const HeadRows& rows;
  int64_t page_stride;
  int first_column = 0;  // Counted in 16-bit elements.
};

// TMA loads a tile if the pages are long enough for its boxes, and in a cluster of two each block
// then multicasts half. cp.async loads shorter pages, and the tile in which a request ends, where
// it writes zeros past the end: the cache may hold NaN there, and 0 * NaN is NaN in P V. The page
// table is read one tile ahead.
//
// One loader in a block has kValidates. It reports bad page numbers.
// The others read the same table, so they need only stay within their tensors.
template <class Ring, int kDataBytes, bool kValidates, bool kIsV = false>
class PageLoader {
 public:
  static constexpr int kKeys = Ring::kKeys;

  FIL_DEVICE PageLoader(const BatchParams& params, Ring ring, PagedTensor tensor, int rank,
                        int blocks)
      : params_(params), ring_(ring), tensor_(tensor), rank_(rank), blocks_(blocks) {}

  FIL_DEVICE Ring ring() const { return ring_; }

  // Loads adjacent tiles of an item, and calls after_tile(how many are left) as each is issued.
  // Every instruction here delays the softmax of the consumer warps on the same warp scheduler.
  template <class AfterTile>
  FIL_DEVICE void load(const Work& work, KeyTiles tiles, AfterTile after_tile) {
    int first_key = warp_uniform(tiles.first_key), count = warp_uniform(tiles.count),
        tiles_left = count;
    const auto count_down = [&] { after_tile(--tiles_left); };
    // A tile starts on a whole box, and so may start before a sliding window. Those rows of V may
    // hold NaN, and 0 * NaN is NaN, so they get copies of the window's first row.
    if (const int begin = warp_uniform(request_keys(params_, work.request).begin);
        kIsV && first_key < begin) {
      load_by_cp_async(work, first_key, 1, count_down, [=](int key) { return max_of(key, begin); });
      first_key += kKeys, --count;
    }
    const int keys = warp_uniform(work.request.kv_len) - first_key;
    const int tma_tiles = params_.schedule.box_keys > 0 ? clamp_to(keys / kKeys, 0, count) : 0;
    load_by_tma(work, first_key, tma_tiles, count_down);
    if (tma_tiles == count) return;
    load_by_cp_async(work, first_key + tma_tiles * kKeys, count - tma_tiles, count_down,
                     [](int key) { return key; });
  }

 private:
  using Copy = TileCopy<kKeys, Ring::kBytes, kDataBytes, false, kWarpSize>;
  static constexpr int kChunks = ceil_div(kKeys, kWarpSize), kChunkPasses = Copy::kRowLanes;

  FIL_DEVICE const KvPages& pages() const { return params_.batch.pages; }

  // Each lane looks up the page of one box, and issues its load. Under prefetches_next_tile, the
  // upper half of the warp does the same for the next tile, and prefetches that.
  template <class AfterTile>
  FIL_DEVICE void load_by_tma(const Work& work, int first_key, int count, AfterTile after_tile) {
    constexpr int kHalfWarp = kWarpSize / 2;
    // Fewer rows are bound by DRAM, where more in flight only costs it its locality.
    const bool prefetches =
        params_.schedule.prefetches_next_tile && warp_uniform(work.tile.rows) >= kConsumerRows;
    const auto lead = [&]() -> int {
      return prefetches ? no_hoist(lane_id()) / kHalfWarp : 0;
    };  // In tiles.
    const int box_start = (lane_id() - lead() * kHalfWarp) * params_.schedule.box_keys,
              row = rank_ * (kKeys / 2) + box_start;
    const bool has_box = box_start * blocks_ < kKeys;
    const Indices table = table_of(pages(), work.request).only_if(has_box);
    const KeyPlace origin = origin_of(pages(), work.request);
    const int head = work.tile.kv_head;
    int key = first_key + lead() * kKeys + row;
    KeyPlace place = place_of(pages(), table.only_if(count > lead()), key);
    FIL_ROLLED
    while (count-- > 0) {
      // TMA reads zeros from a page outside the tensor, so the other loaders need no check.
      if (kValidates) trap_unless(holds(pages(), place), params_, work.request);
      const BoxOrigin from{int(origin.page.low + place.page.low), head, origin.slot + place.slot,
                           tensor_.first_column};
      place = place_of(pages(), table.only_if(count > lead()), key += kKeys);
      ring_.fill_by_tma([&] {
        if (has_box && lead() == 0) ring_.load_box(tensor_.map, row, from, blocks_);
        __syncwarp();
      });
      if (has_box && lead() > 0 && count >= lead()) Ring::prefetch_box(tensor_.map, from);
      __syncwarp();
      after_tile();
    }
  }

  // For each chunk of 32 rows, every lane computes the address of one row, and shuffles it to the
  // lanes that copy that row.
  template <class AfterTile, class SourceKey>
  FIL_DEVICE void load_by_cp_async(const Work& work, int first_key, int count, AfterTile after_tile,
                                   SourceKey source_key) {
    RequestRows rows(pages(), tensor_.rows, tensor_.page_stride, work.request, work.tile.kv_head);
    rows.origin += 2 * tensor_.first_column;
    const Indices table = table_of(pages(), work.request);
    const unsigned lane = lane_id();
    const int lane_row = Copy::first_row(lane) + lane % kChunkPasses * Copy::kPassRows;
    const int end = min_of(work.request.kv_len, first_key + count * kKeys);
    KeyPlace places[kChunks];
    // Without no_hoist() here and below, ptxas keeps a key for each chunk, and spills registers.
    const auto look_up = [&](int chunk, int tile_key) {
      const int key = tile_key + chunk * kWarpSize + no_hoist(lane_row);
      places[chunk] = place_of(pages(), table.only_if(key < end), source_key(key));
    };
    FIL_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) look_up(chunk, first_key);
    FIL_ROLLED
    for (; count > 0; --count, first_key += kKeys) {
      const char* row_addresses[kChunks];
      FIL_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        if (kValidates) trap_unless(holds(pages(), places[chunk]), params_, work.request);
        if (!kValidates && !holds(pages(), places[chunk])) places[chunk].page = {};
        row_addresses[chunk] = rows.at(places[chunk]);
      }
      FIL_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk) look_up(chunk, no_hoist(first_key) + kKeys);
      const int keys_left = end - first_key - Copy::first_row(no_hoist(lane));
      ring_.fill_by_cp_async([&] {
        FIL_UNROLL
        for (int chunk = 0; chunk < kChunks; ++chunk)
          copy_chunk(chunk, row_addresses[chunk], keys_left);
      });
      after_tile();
    }
  }

  FIL_DEVICE void copy_chunk(int chunk, const char* row_address, int keys_left) const {
    const unsigned lane = no_hoist(lane_id());
    // The shuffles are all issued first, since each is slow while wgmma keeps shared memory busy.
    const char* sources[kChunkPasses];
    FIL_UNROLL
    for (int pass = 0; pass < kChunkPasses; ++pass)
      sources[pass] = from_lane(row_address, pass, kChunkPasses);
    FIL_UNROLL
    for (int pass = chunk * kChunkPasses; pass < min_of((chunk + 1) * kChunkPasses, Copy::kPasses);
         ++pass) {
      Copy::start(lane, pass, ring_.tile() + Copy::first_offset(lane),
                  sources[pass % kChunkPasses] + Copy::first_byte(lane),
                  pass * Copy::kPassRows < keys_left);
    }
  }

  const BatchParams& params_;
  Ring ring_;
  const PagedTensor tensor_;
  const int rank_, blocks_;
};

}  // namespace flashinfer_lite
