// How the Hopper kernel skips what a custom mask hides. A first kernel (mask/kernel.cu) packs the
// mask into aligned words, in which a request's rows follow each other without gaps. For each Q
// tile, it lists the KV tiles in which some row sees a key. The attention kernel loads only those,
// and reads the mask only for the partial ones, in which some key is hidden as well.
#pragma once

#include "ops/attention/common/batch.h"

namespace flashinfer_lite {

inline constexpr int kMaskThreads = 1024;
inline constexpr int kWordBits = 32, kMostMaskTileKeys = 128;
// A list is its number of entries, and then those. A cursor reads this far past the last.
inline constexpr int kListLookahead = 2;

// KV tiles start at multiples of 16, which leaves four bits of an entry for more.
struct ListedTile {
  static constexpr int kLongestRun = 8;

  int entry;

  static FIL_HOST_DEVICE ListedTile of(int first_key, int run, bool is_partial) {
    return {first_key | (min_of(run, kLongestRun) - 1) << 1 | is_partial};
  }
  FIL_HOST_DEVICE int first_key() const { return entry & ~15; }
  // At least so many entries, from this one on, are adjacent tiles.
  FIL_HOST_DEVICE int run() const { return (entry >> 1 & (kLongestRun - 1)) + 1; }
  FIL_HOST_DEVICE bool is_partial() const { return entry & 1; }
};

// A row's first bit is packed_origin() + token * packed_pitch().
FIL_HOST_DEVICE int64_t packed_origin(const BatchParams& params, Request request) {
  const Batch& batch = params.batch;
  return batch.mask_indptr.at_or(request.index, 0) * batch.mask_element_bits;
}

FIL_HOST_DEVICE int packed_pitch(const BatchParams& params, Request request) {
  return params.batch.mask_indptr ? request.kv_len : params.kv_capacity;
}

FIL_HOST_DEVICE int64_t packed_bits(const BatchParams& params) {
  const Batch& batch = params.batch;
  return batch.mask_indptr ? batch.mask_extent * batch.mask_element_bits
                           : int64_t{params.q_len} * params.kv_capacity;
}

// Lists are numbered without a scan over the requests, by leaving one to spare for each of them.
// For the request after the last, this is the number of lists.
FIL_HOST_DEVICE int first_list(const BatchParams& params, int request, int q_start) {
  return unsigned(q_start * params.group.value()) / params.schedule.tile_rows + request;
}

// What the Q tile sees of the keys, whichever split the work item is.
FIL_HOST_DEVICE TileKeys unsplit_keys(const AttentionParams& params, const Work& work) {
  return tile_keys(params, work.request, work.tile, [](KeyRange keys) { return keys; });
}

// A work item's part of its Q tile's list. Even an empty list holds a tile that is safe to load.
struct ListedTiles {
  int index, count;
  ListedTile first;
};

FIL_HOST_DEVICE ListedTiles listed_tiles(const BatchParams& params, const Work& work) {
  const MaskTiles& mask = params.batch.mask_tiles;
  const int list = first_list(params, work.request.index, work.request.q_start) +
                   unsigned(work.tile.first_row) / params.schedule.tile_rows;
  const int start = list * mask.list_pitch + 1;
  const ListedTiles whole{start, int(mask.lists[start - 1]), {int(mask.lists[start])}};
  if (work.splits == 1) return whole;
  const int begin = unsigned(whole.count * work.tile.split) / work.splits;
  const int end = unsigned(whole.count * (work.tile.split + 1)) / work.splits;
  return {start + begin, end - begin, {int(mask.lists[start + begin])}};
}

// Steps through a list, and reads one entry ahead to hide the latency.
class TileCursor {
 public:
  TileCursor() = default;
  FIL_HOST_DEVICE TileCursor(const BatchParams& params, int index, ListedTile first)
      : next_(params.batch.mask_tiles.lists + index + 1), tile_(first), upcoming_{int(*next_)} {}

  FIL_HOST_DEVICE ListedTile tile() const { return tile_; }
  FIL_HOST_DEVICE void advance() { tile_ = upcoming_, upcoming_ = {int(*++next_)}; }

 private:
  const uint32_t* next_;
  ListedTile tile_, upcoming_;
};

}  // namespace flashinfer_lite
