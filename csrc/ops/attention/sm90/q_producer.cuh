// The producer warp that prepares one consumer's next item. It loads Q by cp.async and writes the
// work descriptor, so that the consumer does no index arithmetic between two items' MMAs.
#pragma once

#include "ops/attention/common/epilogue.cuh"
#include "ops/attention/common/logits.cuh"
#include "ops/attention/common/prefetch.cuh"
#include "ops/attention/sm90/block.cuh"
#include "ptx/pdl.cuh"

namespace flashinfer_lite {

// Like load_request(), but without its assert: a function call makes ptxas serialise every wgmma.
FIL_DEVICE Request load_request_or_trap(const AttentionParams& params) {
  const uint64_t kv_len = load_kv_len(params);
  trap_unless(is_valid_length(params, kv_len), params);
  return {params.q_len, int(warp_uniform(kv_len))};
}

class QProducer {
  using Copy = TileCopy<kHopperRows, kQkRowBytes, kQkDataBytes, false, kWarpSize>;

 public:
  FIL_DEVICE QProducer(const Params& params, int consumer, WorkDescriptor& descriptor,
                       uint32_t shared)
      : params_(params),
        consumer_(consumer),
        first_row_(Worker(params.schedule).rank * kHopperRows + consumer * kConsumerRows),
        descriptor_(descriptor),
        shared_(shared) {}

  // The first descriptor is written before the PDL wait, when a length or scale in device memory
  // may still be stale. If the call has any, it is written again after the wait.
  FIL_DEVICE void run_single() {
    const Worker worker(params_.schedule);
    for (; worker.item(round_) < params_.schedule.items; ++round_) {
      const QTile tile = q_tile(params_, worker.item(round_));
      const bool is_last = worker.item(round_ + 1) >= params_.schedule.items;
      const auto describe = [&](Request request) {
        write_descriptor(
            split_work(params_, request, tile, params_.schedule.grid.splits, kTileKeys), is_last);
      };
      locate_q({params_.q_len}, tile);
      wait_for_empty_descriptor();
      describe(speculative_request(params_));
      pdl_wait();
      load_q();
      if (round_ == 0) first_q_barrier(params_.schedule).arrive();
      pdl_launch_dependents();
      if (round_ == 0 && (params_.kv_len || params_.has_device_scales())) {
        describe(load_request_or_trap(params_));
      }
      signal_full();
    }
  }

  FIL_DEVICE void run_batch(const BatchParams& params, const WorkQueue& queue) {
    for (;; ++round_) {
      const Work& work = queue.take(round_, Worker(params_.schedule).rank);
      if (work.tile.rows == 0) break;
      locate_q(work.request, work.tile);
      if (consumer_ == 0) Prefetch<kKey, kWarpSize>::page_table(params, work);
      wait_for_empty_descriptor();
      load_q();
      write_descriptor(work, false);
      signal_full();
    }
    wait_for_empty_descriptor();
    descriptor_.item.is_last = true;
    signal_full();
  }

 private:
  FIL_DEVICE void wait_for_empty_descriptor() const {
    mbarrier_at(descriptor_.empty).wait(round_ % 2 ^ 1);
  }

  // Each lane computes the addresses of two rows, which load_q() shuffles to the lanes that copy
  // them. Unlike a TMA box, this packs GQA groups of any size into the tile.
  FIL_DEVICE void locate_q(Request request, const QTile& tile) {
    FIL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const QueryRow row = tile.query(params_, first_row_ + half * kWarpSize + lane_id());
      q_rows_[half] = query_address(params_, request, row);
      prefetch_l2<kQkDataBytes>(q_rows_[half]);
    }
  }

  FIL_DEVICE void write_descriptor(const Work& work, bool is_last) const {
    const QTile& tile = work.tile;
    FIL_ROLLED
    for (int index = lane_id(); index < kConsumerRows; index += kWarpSize) {
      const int tile_row = first_row_ + index;
      const QueryRow row = tile.query(params_, tile_row);
      descriptor_.destinations[index] =
          tile_row < tile.rows ? destination(params_, work, tile_row) : -1;
      WorkDescriptor::Row& entry = descriptor_.rows[index];
      entry.token = row.token;
      entry.head = row.head;
      entry.scale = load_logit_scale(params_, row.head, tile.kv_head);
      entry.sink = load_sink(params_, row.head, takes_sinks(params_, work));
    }
    constexpr bool kPadding = kVariant.hides_padding();
    const int unmasked_end =
        kPadding && has_padding(params_, work) ? kHasPadding : work.keys.every.end;
    WorkDescriptor::Item item{{work.keys.any, {work.keys.every.begin, unmasked_end}},
                              key_tiles(params_, work, kTileKeys),
                              work.request,
                              is_last,
                              is_partial(params_, work),
                              params_.value_scale.at(0, tile.kv_head)};
    if constexpr (kSkipsTiles) follow_tile_list(params_, work, item);
    if (lane_id() == 0) descriptor_.item = item;
  }

  // A split takes a part of the list, and not of the keys. If that part is empty, it runs one tile
  // in which it sees no key.
  static FIL_DEVICE void follow_tile_list(const auto& params, const Work& work,
                                          WorkDescriptor::Item& item) {
    const ListedTiles listed = listed_tiles(params, work);
    item.keys = listed.count > 0 ? unsplit_keys(params, work) : TileKeys{};
    item.tiles = {listed.first.entry, max_of(listed.count, 1)};
    item.list_index = listed.index;
    item.mask_origin = packed_origin(params, work.request);
  }

  FIL_DEVICE void load_q() const {
    // Two buffers need no wait here. The consumer has read the previous item's descriptor, so it
    // has finished the Q K^T of the item before that, which was the last to use this buffer.
    if (kQBuffers == 1) mbarrier_at(descriptor_.q_empty).wait(round_ % 2 ^ 1);
    const unsigned lane = lane_id();
    const uint32_t q = shared_ + q_offset(consumer_, round_) + Copy::first_offset(no_hoist(lane));
    FIL_UNROLL
    for (int half = 0; half < 2; ++half) {
#pragma unroll 4
      for (int pass = 0; pass < kWarpSize / Copy::kPassRows; ++pass) {
        const char* source =
            from_lane(q_rows_[half], pass * Copy::kPassRows + Copy::first_row(lane));
        Copy::start(lane, pass, q + half * kWarpSize * kPanelBytes, source + Copy::first_byte(lane),
                    true);
      }
    }
    cp_async_commit();
  }

  FIL_DEVICE void signal_full() const {
    cp_async_wait<0>();
    fence_async_proxy();
    __syncwarp();
    mbarrier_at(descriptor_.full).arrive();
  }

  const Params& params_;
  const int consumer_, first_row_;
  WorkDescriptor& descriptor_;
  const uint32_t shared_;
  int round_ = 0;
  const char* q_rows_[2];
};

}  // namespace flashinfer_lite
