// The two producer warps that load K and V, each into its own ring of stages.
#pragma once

#include "ops/attention/schedule/work_list.cuh"
#include "ops/attention/sm90/page_loader.cuh"
#include "ops/attention/sm90/q_producer.cuh"

namespace flashinfer_lite {

// For a single request. Before the PDL wait, it prefetches its first tiles into L2.
template <bool kIsK, class Ring>
FIL_DEVICE void produce_single(const AttentionParams& params, const TensorMap& map, Ring ring) {
  constexpr int kTilesBeforeQ = kIsK ? 1 : 0;
  const Worker worker(params.schedule);
  const int first_row = worker.rank * (kTileKeys / 2);
  Request request = speculative_request(params);
  for (int round = 0; worker.item(round) < params.schedule.items; ++round) {
    const QTile tile = q_tile(params, worker.item(round));
    const auto tiles_to_load = [&] {
      const Work work = split_work(params, request, tile, params.schedule.grid.splits, kTileKeys);
      return key_tiles(params, work, kTileKeys);
    };
    KeyTiles tiles = tiles_to_load();
    if (round == 0) {
      const int prefetch_keys = min_of(tiles.count * kTileKeys, params.schedule.prefetch_keys);
      FIL_ROLLED
      for (int key = 0; key < prefetch_keys; key += kTileKeys) {
        if (elect_one())
          Ring::prefetch_box(map, {0, tile.kv_head, tiles.first_key + key + first_row});
      }
      pdl_wait();
      if (params.kv_len) request = load_request_or_trap(params), tiles = tiles_to_load();
    }
    FIL_ROLLED
    for (int index = 0; index < tiles.count; ++index) {
      if (round == 0 && index == kTilesBeforeQ) first_q_barrier(params.schedule).sync();
      const int first_key = tiles.first_key + index * kTileKeys;
      // A tile that key_tiles() has shifted can start before the window, where V may hold NaN.
      if (const KeyRange seen = request_keys(params, request);
          !kIsK && max_of(first_key, 0) < seen.begin) {
        ring.template fill_visible<kVDataBytes>(
            first_key, seen, [&](int key, bool) { return params.v.row(key, tile.kv_head); });
        continue;
      }
      ring.fill_by_tma([&] {
        if (elect_one())
          ring.load_box(map, first_row, {0, tile.kv_head, first_key + first_row}, worker.blocks);
      });
    }
    if (round == 0 && tiles.count == kTilesBeforeQ) first_q_barrier(params.schedule).sync();
  }
  if (worker.blocks > 1) ring.wait_until_drained();
}

// For a batch. The K producer runs furthest ahead, so it is also the scheduler: it draws the next
// item from the work list and posts it to the work queue. It does so kLeadTiles before the end of
// an item, which just leaves time to load Q, since drawing late balances the blocks best.
template <bool kIsK, class Loader>
FIL_DEVICE void produce_batch(const BatchParams& params, WorkList& list, WorkQueue& queue,
                              uint32_t shared, Loader loader) {
  constexpr int kLeadTiles = 3;
  const Worker worker(params.schedule);
  const bool is_scheduler = kIsK && worker.rank == 0;
  const auto schedule = [&](int round) {
    if (!is_scheduler) return;
    const bool must_wait = round == 1 && params.batch.work_list.is_made_by_each_block;
    const int item = draw_item(params.batch, list, must_wait);
    queue.post(round, take_item(params, list, item, kTileKeys), worker.blocks);
  };
  int round = 0;
  for (;; ++round) {
    const Work& work = queue.take(round, worker.rank);
    if (warp_uniform(work.tile.rows) == 0) break;
    const auto scheduling_within = [&](int tiles) {
      return [&, lead = min_of(tiles, kLeadTiles) - 1](int tiles_left) {
        if (tiles_left == lead) schedule(round + 1);
      };
    };
    if constexpr (kSkipsTiles) {
      const ListedTiles listed = listed_tiles(params, work);
      int tiles_left = max_of<int>(warp_uniform(listed.count), 1);
      const auto after_tile = scheduling_within(tiles_left);
      const uint32_t* entry = params.batch.mask_tiles.lists + listed.index;
      FIL_ROLLED
      for (ListedTile next = listed.first; tiles_left > 0;) {
        const KeyTiles run{next.first_key(), min_of<int>(warp_uniform(next.run()), tiles_left)};
        next = {int(*(entry += run.count))};
        loader.load(work, run, [&](int) { after_tile(--tiles_left); });
      }
    } else {
      const KeyTiles tiles = key_tiles(params, work, kTileKeys);
      loader.load(work, tiles, scheduling_within(warp_uniform(tiles.count)));
    }
  }
  // The consumers wait for a next K tile before they learn that no item follows, so one more stage
  // is marked full. Nobody releases it, so a copy of the ring fills it and the drain ignores it.
  // The widening warps learn of the end from such a stage of the first tensor that they widen.
  if (kIsK || (kWidensV && !kWidensK)) {
    auto ring = loader.ring();
    ring.fill_by_cp_async([&] {
      if (!(kIsK ? kWidensK : kWidensV)) return;
      last_fp8_stage_of(shared) = ring.tile();
      __threadfence_block();
    });
  }
  cp_async_wait_all();
  if (worker.blocks == 1) return;
  loader.ring().wait_until_drained();
  if (is_scheduler) queue.wait_until_read(round - 1);
}

}  // namespace flashinfer_lite
