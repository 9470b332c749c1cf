// The tile shapes and shared memory layout of the Hopper kernels, which the planner needs too.
#pragma once

#include "base/tensor_map.h"
#include "ops/attention/schedule/work_list.h"
#include "ops/attention/variant.h"

namespace flashinfer_lite {

inline constexpr int kHopperConsumers = 2;  // Consumer warpgroups, beside one producer warpgroup.
inline constexpr int kConsumerRows = 64;
inline constexpr int kHopperRows = kConsumerRows * kHopperConsumers;
inline constexpr int kHopperSharedMemory = 227 * 1024;
inline constexpr int kHopperStages = 2;  // For each of K and V. A third stage was no faster.
// The sizes of WorkDescriptor and WorkQueue, whose definitions host code cannot include.
inline constexpr int kDescriptorBytes = 20 * kConsumerRows + 96, kWorkQueueBytes = 240;
// A block can make its own work list for a batch of up to this many requests.
inline constexpr int kMostBlockListRequests = 128;

// In the MMAs, Q and K are of one type, which may be fp8, and V is 16-bit. A tensor that the kernel
// widens is loaded into a ring of fp8 stages first.
struct HopperTiling {
  int qk_bytes, value_bytes;  // The bytes of a row of Q or K, and of V, padded to whole panels.
  int tile_keys;              // The rows of a tile of K or V.
  int query_buffers;          // With two, the next item's Q loads while this item's is in use.
  int fp8_key_bytes, fp8_value_bytes;  // Of a row before it is widened, or 0 if it is not.

  // The consumers, the producers, and a warpgroup that widens.
  FIL_HOST_DEVICE constexpr int threads() const {
    return (kHopperConsumers + 1 + (fp8_value_bytes > 0)) * kWarpgroupSize;
  }

  // Shared memory holds, in order: Q, the stages of K and of V, those of fp8 K and V, the work
  // descriptors, the stages' mbarriers, the work queue, and the work list if the block makes its
  // own.
  FIL_HOST_DEVICE constexpr int keys_offset() const {
    return query_buffers * kHopperRows * qk_bytes;
  }
  FIL_HOST_DEVICE constexpr int values_offset() const {
    return keys_offset() + kHopperStages * tile_keys * qk_bytes;
  }
  FIL_HOST_DEVICE constexpr int fp8_keys_offset() const {
    return values_offset() + kHopperStages * tile_keys * value_bytes;
  }
  FIL_HOST_DEVICE constexpr int fp8_values_offset() const {
    return fp8_keys_offset() + kHopperStages * tile_keys * fp8_key_bytes;
  }
  FIL_HOST_DEVICE constexpr int descriptors_offset() const {
    return fp8_values_offset() + kHopperStages * tile_keys * fp8_value_bytes;
  }
  FIL_HOST_DEVICE constexpr int barriers_offset() const {
    return descriptors_offset() + kHopperConsumers * kDescriptorBytes;
  }
  FIL_HOST_DEVICE constexpr int work_queue_offset() const {
    // Full and empty for each ring, and the mark that ends the widening.
    constexpr int kRingBytes = 2 * kHopperStages * 8;
    return barriers_offset() + (fp8_value_bytes > 0 ? 4 * kRingBytes + 16 : 2 * kRingBytes);
  }
  FIL_HOST_DEVICE constexpr int shared_bytes() const {
    return work_queue_offset() + kWorkQueueBytes;
  }

  FIL_HOST_DEVICE constexpr int list_offset() const { return shared_bytes(); }
  FIL_HOST_DEVICE constexpr bool has_room_to_list(int requests) const {
    return requests <= kMostBlockListRequests &&
           list_offset() + list_bytes(requests) <= kHopperSharedMemory;
  }
};

FIL_HOST_DEVICE constexpr HopperTiling hopper_tiling(AttentionVariant variant) {
  HopperTiling tiling{
      .qk_bytes = round_up(variant.qk_dim() * bytes_of(variant.q), kPanelBytes),
      .value_bytes = round_up(variant.v_dim() * 2, kPanelBytes),
      .query_buffers = 2,
      .fp8_key_bytes =
          variant.widens && !is_fp8(variant.q) ? round_up(variant.qk_dim(), kPanelBytes) : 0,
      .fp8_value_bytes = variant.widens ? round_up(variant.v_dim(), kPanelBytes) : 0,
  };
  // S and P must fit in the registers that O leaves. Where Q K^T is cheap, the softmax is the
  // bottleneck, and more keys in a tile amortise its fixed cost.
  const bool is_plain = !variant.modifiers && !variant.skips_tiles;
  const bool is_cheap = tiling.qk_bytes == kPanelBytes && is_plain;
  // A batch's producers need more registers, to load short pages.
  tiling.tile_keys = variant.v_dim() > 128 ? (is_plain && !variant.batched ? 80 : 64)
                     : !is_cheap           ? 128
                     : variant.v_dim() > 64 || variant.batched ? 160
                                                               : 192;
  // A fourth warpgroup leaves the consumers fewer registers, and fp8 stages leave less memory.
  if (variant.widens) {
    tiling.tile_keys = variant.v_dim() > 128 ? 48 : is_plain ? 128 : 96;
    if (tiling.shared_bytes() > kHopperSharedMemory)
      tiling.tile_keys = min_of(tiling.tile_keys, 96);
  }
  if (tiling.shared_bytes() > kHopperSharedMemory) tiling.query_buffers = 1;
  while (tiling.shared_bytes() > kHopperSharedMemory) tiling.tile_keys -= 16;
  return tiling;
}

// The MLA kernel takes kConsumerRows rows at a time.
inline constexpr int kMlaTileKeys = 64;
inline constexpr int kMlaThreads = 4 * kWarpgroupSize;

template <class Params>
struct HopperParams {
  // TMA descriptors of [page, head, slot, column], with a box of [schedule.box_keys, one panel].
  // For MLA, k describes the latent part of the keys and v their tail.
  TensorMap k, v;
  Params attention;
};

// The static schedule of a single request. A worker is done once this passes the last item. Items
// get shorter as they go, so odd rounds run in reverse to even out the workers' loads.
FIL_HOST_DEVICE int item_of(int worker, int workers, int round) {
  return round * workers + (round % 2 == 0 ? worker : workers - 1 - worker);
}

// The tiles that cover an item's keys. There is at least one, so an empty item is no special case.
struct KeyTiles {
  int first_key, count;
};

// TMA reads zeros outside the tensor, but knows nothing of a kv_len in device memory. V may hold
// NaN past that length, and 0 * NaN is NaN, so the tiles shift down until they end within it.
FIL_HOST_DEVICE KeyTiles key_tiles(const AttentionParams& params, const Work& work, int tile_keys) {
  const KeyRange keys = work.keys.any;
  const int count = max_of(ceil_div(keys.size(), tile_keys), 1);
  const int last_start = params.kv_len ? work.request.kv_len - count * tile_keys : keys.begin;
  return {min_of(keys.begin, last_start), count};
}

// In a batch, tiles start on a multiple of the TMA box, so that no box straddles two pages. They
// need no shift, because cp.async loads the tile in which a request ends.
FIL_HOST_DEVICE KeyTiles key_tiles(const BatchParams& params, const Work& work, int tile_keys) {
  KeyRange keys = work.keys.any;
  if (params.batch.pages.table) keys.begin &= -max_of(params.schedule.box_keys, 1);
  if (params.is_batch_invariant) keys.begin -= unsigned(keys.begin) % tile_keys;
  return {keys.begin, max_of(ceil_div(keys.size(), tile_keys), 1)};
}

}  // namespace flashinfer_lite
