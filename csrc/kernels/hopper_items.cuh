// How a consumer warpgroup learns of its next item. A warp of the loading warpgroup works out its
// rows and keys and copies its queries, so that none of that stands between two MMAs.
#pragma once

#include "core/hopper_tiling.h"
#include "device/barrier.cuh"
#include "device/epilogue.cuh"
#include "device/logits.cuh"
#include "device/shared_tile.cuh"

namespace flashinfer_lite {

// The blocks of a cluster, one or two, work on the same items with different rows.
struct Worker {
  int blocks, rank, index, count;

  FIL_DEVICE explicit Worker(const Schedule& schedule) {
    const int pairs = schedule.tile_rows > kHopperRows;
    blocks = 1 + pairs;
    rank = blockIdx.x & pairs;
    index = blockIdx.x >> pairs;
    count = gridDim.x >> pairs;
  }

  FIL_DEVICE int item(int round) const { return item_of(index, count, round); }
};

FIL_DEVICE int consumers_of(const Schedule& schedule) {
  return schedule.tile_rows > kConsumerRows ? kHopperConsumers : 1;
}

inline constexpr int kStaggerBarrier = 1, kFirstQueriesBarrier = 2;

// The first MMA needs only the queries and one tile of keys, so all other loads queue behind those.
FIL_DEVICE NamedBarrier first_queries(const Schedule& schedule) {
  return {kFirstQueriesBarrier, (2 + consumers_of(schedule)) * kWarpSize};
}

// From the start of shared memory to a consumer's first row.
template <int kRowBytes, int kBuffers>
FIL_DEVICE uint32_t query_buffer(int consumer, unsigned round) {
  return round % kBuffers * kHopperRows * kRowBytes + consumer * kConsumerRows * kPanelBytes;
}

// An assert is a function call, and with one in the kernel ptxas serialises every wgmma.
FIL_DEVICE Request load_request_or_trap(const AttentionParams& params) {
  const int64_t kv_len = load_kv_len(params);
  if (!is_valid_length(params, kv_len)) __trap();
  return {params.q_len, int(uniform(kv_len))};
}

// One consumer warpgroup's item, in shared memory. It is handed over together with the queries.
struct alignas(16) Mailbox {
  struct alignas(16) Row {
    int token, head;
    float scale, sink;
  };
  struct alignas(16) Item {
    TileKeys keys;
    KeyTiles tiles;
    int kv_len, is_last;
    int rows;  // That are not padding; may be negative.
    int split;
    float value_scale;
  };

  Row rows[kConsumerRows];
  Item item;
  uint64_t full, was_read, queries_were_read;
};
static_assert(sizeof(Mailbox) == kMailboxBytes);

FIL_DEVICE Barrier barrier_at(const uint64_t& barrier) { return {shared_address(&barrier)}; }

FIL_DEVICE void write_mail(const AttentionParams& params, Request request, const RowTile& tile,
                           int first_row, int keys_per_tile, bool is_last, Mailbox& mailbox) {
#pragma unroll 1
  for (int index = lane_id(); index < kConsumerRows; index += kWarpSize) {
    const QueryRow row = tile.query(params, first_row + index);
    Mailbox::Row& entry = mailbox.rows[index];
    entry.token = row.token;
    entry.head = row.head;
    entry.scale = load_logit_scale(params, row.head, tile.kv_head);
    entry.sink = load_sink(params, row.head, tile.split == 0);
  }
  const TileKeys keys = tile_keys(params, request, tile, keys_per_tile);
  if (lane_id() == 0) {
    mailbox.item = {keys,
                    key_tiles(params, request, keys.any, keys_per_tile),
                    request.kv_len,
                    is_last,
                    tile.rows - first_row,
                    tile.split,
                    params.value_scale.at(0, tile.kv_head)};
  }
}

// The whole warp calls this. A lane works out
// the addresses of two rows and lends them to the others, so any group of heads packs.
template <int kRowBytes, int kDataBytes, int kTileKeys, int kQueryBuffers>
FIL_DEVICE void post_items(const AttentionParams& params, int consumer, Mailbox& mailbox,
                           uint32_t shared) {
  using Copy = TileCopy<kHopperRows, kRowBytes, kDataBytes, false, kWarpSize>;
  const Worker worker(params.schedule);
  const int first_row = worker.rank * kHopperRows + consumer * kConsumerRows;
  const unsigned lane = lane_id();
  for (int round = 0; worker.item(round) < params.schedule.items; ++round) {
    const RowTile tile = row_tile(params, worker.item(round));
    const bool is_last = worker.item(round + 1) >= params.schedule.items;
    uint64_t sources[2];
    FIL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const QueryRow row = tile.query(params, first_row + half * kWarpSize + lane);
      sources[half] = reinterpret_cast<uint64_t>(params.q.row(row.token, row.head));
      prefetch_l2<kDataBytes>(reinterpret_cast<const void*>(sources[half]));
    }
    barrier_at(mailbox.was_read).wait(round % 2 ^ 1);
    write_mail(params, guess_request(params), tile, first_row, kTileKeys, is_last, mailbox);
    wait_for_previous_kernel();
    // With two buffers, the mail that was read says that the item before it has left the other one.
    if (kQueryBuffers == 1) barrier_at(mailbox.queries_were_read).wait(round % 2 ^ 1);
    const uint32_t queries = shared + query_buffer<kRowBytes, kQueryBuffers>(consumer, round) +
                             Copy::first_offset(unhoisted(lane));
    FIL_UNROLL
    for (int half = 0; half < 2; ++half) {
#pragma unroll 4
      for (int pass = 0; pass < kWarpSize / Copy::kPassRows; ++pass) {
        const auto source =
            __shfl_sync(kAllLanes, sources[half], pass * Copy::kPassRows + Copy::first_row(lane));
        Copy::start(lane, pass, queries + half * kWarpSize * kPanelBytes,
                    reinterpret_cast<const char*>(source) + Copy::first_byte(lane), true);
      }
    }
    commit_copies();
    if (round == 0) first_queries(params.schedule).arrive();
    let_next_kernel_start();
    if (round == 0 && (params.kv_len || params.has_device_scales())) {
      write_mail(params, load_request_or_trap(params), tile, first_row, kTileKeys, is_last,
                 mailbox);
    }
    wait_for_copies<0>();
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // wgmma may read the queries.
    __syncwarp();
    barrier_at(mailbox.full).arrive();
  }
}

}  // namespace flashinfer_lite
