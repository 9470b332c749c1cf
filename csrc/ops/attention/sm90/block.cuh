// What the producers and consumers of a block share: this variant's shapes, and its shared memory.
#pragma once

#include "ops/attention/mask/tile_lists.h"
#include "ops/attention/sm90/tile_ring.cuh"
#include "ops/attention/sm90/work_queue.cuh"
#include "ptx/named_barrier.cuh"

namespace flashinfer_lite {

constexpr VariantKey kKey = FLASHINFER_LITE_VARIANT;
constexpr AttentionVariant kVariant = variant_of<AttentionVariant>(kKey);
constexpr HopperTiling kTiling = hopper_tiling(kVariant);
constexpr bool kBatched = kVariant.batched, kSkipsTiles = kVariant.skips_tiles;
constexpr bool kWidensK = kTiling.fp8_key_bytes > 0, kWidensV = kTiling.fp8_value_bytes > 0;
constexpr DType kQkType = kVariant.q, kPvType = is_fp8(kVariant.kv) ? DType::kFloat16 : kQkType;
constexpr int kTileKeys = kTiling.tile_keys, kQBuffers = kTiling.query_buffers;
// A row has its data bytes in global memory, and is padded to whole panels in shared memory.
constexpr int kQkDataBytes = kVariant.qk_dim() * bytes_of(kQkType), kQkRowBytes = kTiling.qk_bytes;
constexpr int kVDim = kVariant.v_dim(), kVDataBytes = 2 * kVDim, kVRowBytes = kTiling.value_bytes;

using Params = ParamsFor<kBatched>;
using KRing = TileRing<kTileKeys, kQkRowBytes, bytes_of(kQkType), kBatched, kWidensK>;
using VRing = TileRing<kTileKeys, kVRowBytes, 2, kBatched, kWidensV>;
using Fp8KRing = TileRing<kTileKeys, kTiling.fp8_key_bytes, 1, true>;
using Fp8VRing = TileRing<kTileKeys, kTiling.fp8_value_bytes, 1, true>;

// A worker takes one item at a time. It is a block, or for items of 256 rows a cluster of two
// blocks, which take half of the rows each and multicast K and V to each other.
struct Worker {
  int blocks, rank;  // The size of the cluster, and this block's place in it.
  int index, count;  // This worker's place in the grid, and the number of workers.

  FIL_DEVICE explicit Worker(const Schedule& schedule) {
    const int is_pair = schedule.tile_rows > kHopperRows;
    blocks = 1 + is_pair;
    rank = blockIdx.x & is_pair;
    index = blockIdx.x >> is_pair;
    count = gridDim.x >> is_pair;
  }

  FIL_DEVICE int item(int round) const { return item_of(index, count, round); }
};

// Items of 64 rows leave the second consumer warpgroup idle.
FIL_DEVICE int active_consumers(const Schedule& schedule) {
  return schedule.tile_rows > kConsumerRows ? kHopperConsumers : 1;
}

inline constexpr int kPingPongBarrier = 1, kFirstQBarrier = 2, kListBarrier = 3;

// The first Q K^T needs only Q and one K tile, so other loads wait here until Q's are issued.
FIL_DEVICE NamedBarrier first_q_barrier(const Schedule& schedule) {
  return {kFirstQBarrier, (2 + active_consumers(schedule)) * kWarpSize};
}

// All that a consumer warpgroup needs to know of an item. Its Q producer warp writes it.
struct alignas(16) WorkDescriptor {
  struct alignas(16) Row {
    int token, head;
    float scale, sink;
  };
  struct alignas(16) Item {
    TileKeys keys;
    KeyTiles tiles;
    Request request;
    // A single request sets this on its last item. A batch learns of the end too late for that, and
    // sets it on an extra descriptor that holds no item.
    int16_t is_last;
    int16_t is_partial;
    float value_scale;
    // With kSkipsTiles, tiles.first_key is the first entry of a tile list, and these are its index
    // and the request's first bit in the packed mask.
    int list_index;
    int64_t mask_origin;
  };

  Row rows[kConsumerRows];
  int destinations[kConsumerRows];  // Rows of the output, or -1 for rows that only pad the tile.
  Item item;
  // These are mbarriers. `full` covers Q too, and `q_empty` is used only with a single Q buffer.
  uint64_t full, empty, q_empty;
  int never_read;  // See Consumer::pin_early_exp2().
};
static_assert(sizeof(WorkDescriptor) == kDescriptorBytes);

// In these, `shared` is the address at which the block's shared memory starts.
FIL_DEVICE KRing k_ring_of(uint32_t shared) {
  return {shared + kTiling.keys_offset(), shared + kTiling.barriers_offset()};
}

FIL_DEVICE VRing v_ring_of(uint32_t shared) {
  return {shared + kTiling.values_offset(),
          shared + kTiling.barriers_offset() + KRing::kBarrierBytes};
}

FIL_DEVICE Fp8KRing fp8_k_ring_of(uint32_t shared) {
  return {shared + kTiling.fp8_keys_offset(),
          shared + kTiling.barriers_offset() + 2 * KRing::kBarrierBytes};
}

FIL_DEVICE Fp8VRing fp8_v_ring_of(uint32_t shared) {
  return {shared + kTiling.fp8_values_offset(),
          shared + kTiling.barriers_offset() + 3 * KRing::kBarrierBytes};
}

// The address of the fp8 stage that holds no tile, and so tells the widening warps to stop.
FIL_DEVICE volatile uint32_t& last_fp8_stage_of(uint32_t shared) {
  return shared_at<volatile uint32_t>(shared + kTiling.barriers_offset() +
                                      4 * KRing::kBarrierBytes);
}

FIL_DEVICE WorkDescriptor& descriptor_of(int consumer, uint32_t shared) {
  return shared_at<WorkDescriptor>(shared + kTiling.descriptors_offset() +
                                   consumer * kDescriptorBytes);
}

FIL_DEVICE WorkQueue& work_queue_of(uint32_t shared) {
  return shared_at<WorkQueue>(shared + kTiling.work_queue_offset());
}

// The offset from `shared` of a consumer's rows, in this round's buffer Q [128, kQkRowBytes].
FIL_DEVICE uint32_t q_offset(int consumer, unsigned round) {
  return round % kQBuffers * kHopperRows * kQkRowBytes + consumer * kConsumerRows * kPanelBytes;
}

}  // namespace flashinfer_lite
