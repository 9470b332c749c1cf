// The warp that streams K, or V, into its ring: dense, ragged or paged.
#pragma once

#include "kernels/hopper_items.cuh"
#include "kernels/hopper_ring.cuh"

namespace flashinfer_lite {

// Rows [row, end_row) of a tile, a box to a lane. Nothing past the request may reach V's tile,
// since a weight of 0 times a stray NaN is NaN, so V's last box goes key by key. K's is masked
// anyway.
template <class Ring>
FIL_DEVICE void copy_pages(const AttentionParams& params, const TensorMap& map,
                           const TensorMap* row_map, const Ring& ring, int blocks, int head,
                           int first_key, int kv_len, int row, int end_row) {
  const KvPages& pages = params.pages;
  const int box = params.schedule.box_keys;
#pragma unroll 1
  for (row += lane_id() * box; row < end_row; row += kWarpSize * box) {
    const int keys_left = kv_len - (first_key + row);
    BoxOrigin from{-1, head, 0};
    if (keys_left > 0 && pages.table) {
      const auto [index, slot] = pages.size.divide(first_key + row);
      const int64_t page = pages.table[index];
      if (page < 0 || page >= pages.count) __trap();
      from = {int(page), head, slot};
    } else if (keys_left > 0) {
      const int64_t start = pages.start[0];
      if (start < 0 || start > pages.size.value() - kv_len) __trap();
      from = {0, head, int(start) + first_key + row};
    }
    if (!row_map || keys_left <= 0 || keys_left >= box) {
      ring.copy_box(map, row, from, blocks);
      continue;
    }
#pragma unroll 1
    for (int key = 0; key < box; ++key) {
      ring.copy_box(*row_map, row + key, {key < keys_left ? from.page : -1, head, from.slot + key},
                    blocks);
    }
  }
  __syncwarp();
}

template <int kTileKeys, class Ring>
FIL_DEVICE void load_tiles(const AttentionParams& params, const TensorMap& map,
                           const TensorMap* row_map, Ring ring, int tiles_before_queries) {
  const Worker worker(params.schedule);
  const int first_row = worker.rank * (kTileKeys / 2),
            end_row = first_row + (worker.blocks == 1 ? kTileKeys : kTileKeys / 2);
  const bool is_dense = params.pages.is_dense();
  Request request = guess_request(params);
  for (int round = 0; worker.item(round) < params.schedule.items; ++round) {
    const RowTile tile = row_tile(params, worker.item(round));
    const auto tiles_to_load = [&] {
      return key_tiles(params, request, tile_keys(params, request, tile, kTileKeys).any, kTileKeys);
    };
    KeyTiles tiles = tiles_to_load();
    if (round == 0) {
      const int prefetch_keys =
          is_dense ? min_of(tiles.count * kTileKeys, params.schedule.prefetch_keys) : 0;
#pragma unroll 1
      for (int key = 0; key < prefetch_keys; key += kTileKeys) {
        if (is_elected())
          Ring::prefetch_box(map, {0, tile.kv_head, tiles.first_key + key + first_row});
      }
      wait_for_previous_kernel();
      if (params.kv_len) request = load_request_or_trap(params), tiles = tiles_to_load();
    }
#pragma unroll 1
    for (int index = 0; index < tiles.count; ++index) {
      if (round == 0 && index == tiles_before_queries) first_queries(params.schedule).sync();
      const int first_key = tiles.first_key + index * kTileKeys;
      ring.fill([&] {
        if (!is_dense) {
          copy_pages(params, map, row_map, ring, worker.blocks, tile.kv_head, first_key,
                     request.kv_len, first_row, end_row);
        } else if (is_elected()) {
          ring.copy_box(map, first_row, {0, tile.kv_head, first_key + first_row}, worker.blocks);
        }
      });
    }
    if (round == 0 && tiles.count == tiles_before_queries) first_queries(params.schedule).sync();
  }
  if (worker.blocks > 1) ring.wait_until_drained();
}

}  // namespace flashinfer_lite
