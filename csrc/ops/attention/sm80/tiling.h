// The tile shapes and shared memory layout of the sm80 kernel, for both the planner and the kernel.
#pragma once

#include "ops/attention/common/softmax_state.h"
#include "ops/attention/schedule/stream_k.h"
#include "ops/attention/variant.h"

namespace flashinfer_lite {

// MMA operands are made of 8 x 8 matrices. A "group" is 8 rows, 8 keys or 8 columns.
inline constexpr int kCoreMatrixSize = 8;
inline constexpr int kLargestCluster = 16;  // In blocks.
inline constexpr int kClusterRun = 8;       // Adjacent output vectors with one owner in a cluster.
inline constexpr int kMostValueColumns = 256;  // The widest O that a block accumulates.

// Each size of Q tile sums in its own order, so batch-invariant calls all take this one.
inline constexpr int kInvariantWarpRows = 64;

FIL_HOST_DEVICE constexpr bool may_be_invariant(AttentionVariant variant) {
  return variant.batched && variant.warp_rows == kInvariantWarpRows;
}

// A wider O is sliced by columns over this many blocks along gridDim.y. Each computes all of S.
FIL_HOST_DEVICE constexpr int value_slices(AttentionVariant variant) {
  return ceil_div(variant.v_dim(), kMostValueColumns);
}

// Bytes that a row takes in swizzled shared memory.
FIL_HOST_DEVICE constexpr int swizzled_pitch(int row_bytes) {
  return row_bytes <= 64 ? 64 : round_up(row_bytes, 128);
}

// A block takes a Q tile of [rows(), qk_columns], and its warps divide either the keys or the rows:
// - With few rows (decode), each warp takes all rows against its own KV tiles, through a cp.async
//   pipeline of its own, and the warps merge their softmax states at the end.
// - With many rows (prefill), each warp takes its own rows and all share one pipeline, as in
//   FlashAttention-2.
struct Sm80Tiling {
  int kv_warps, q_warps;  // Warps along the keys and along the rows. At most one of them exceeds 1.
  int row_groups;         // A warp has 8 row_groups rows.
  int tile_keys;          // Keys in a KV tile.
  int stages;             // Of a pipeline. A stage holds one tile of K or one of V.
  int qk_columns;         // The head dim of Q and K, padded to a multiple of 32.
  int value_columns;      // The block's columns of V and O, padded likewise.
  int kv_bytes;           // The size of an element of K or V.
  bool rope, modifiers, rescales_queries, batched;

  FIL_HOST_DEVICE constexpr int threads() const { return kv_warps * q_warps * kWarpSize; }
  FIL_HOST_DEVICE constexpr int rows() const { return q_warps * row_groups * kCoreMatrixSize; }

  // Two blocks share an SM if that leaves a lane enough registers for O, RoPE and page addresses.
  FIL_HOST_DEVICE constexpr int blocks_per_sm() const {
    const int lane_registers =
        row_groups * value_columns / 4 + (rope ? qk_columns / 8 : 0) + (batched ? 16 : 0);
    return threads() <= 128 || (lane_registers <= 64 && !modifiers) ? 2 : 1;
  }

  FIL_HOST_DEVICE constexpr int stage_bytes() const {
    return tile_keys * swizzled_pitch(max_of(qk_columns, value_columns) * kv_bytes);
  }
  // After the main loop, a warp stores its fp32 O over its stages for the merge. The 32 bytes after
  // each row hold its max and sum, and avoid bank conflicts.
  FIL_HOST_DEVICE constexpr int state_pitch() const { return 4 * value_columns + 32; }
  FIL_HOST_DEVICE constexpr int pipeline_bytes() const {
    return max_of(stages * stage_bytes(), kv_warps > 1 ? round_up(rows() * state_pitch(), 128) : 0);
  }
  // The capacity of the buffer in which a block receives softmax states from its cluster.
  FIL_HOST_DEVICE constexpr int cluster_states() const {
    return round_up(rows() * value_columns / kMergeWidth, kClusterRun * kLargestCluster);
  }

  // Shared memory holds, in order: the pipelines, Q, the RoPE table, the scales of Q's rows, and an
  // extra part, which is either the cluster's buffer and its mbarrier or a batch's scheduler state.
  FIL_HOST_DEVICE constexpr int queries_offset() const { return kv_warps * pipeline_bytes(); }
  FIL_HOST_DEVICE constexpr int rope_offset() const {
    return queries_offset() + rows() * swizzled_pitch(2 * qk_columns);
  }
  FIL_HOST_DEVICE constexpr int query_scales_offset() const {
    return rope_offset() + (rope ? 32 * qk_columns : 0);
  }
  FIL_HOST_DEVICE constexpr int extra_offset() const {
    return query_scales_offset() + (rope || rescales_queries ? 4 * rows() : 0);
  }
  FIL_HOST_DEVICE constexpr int shared_bytes(bool cluster) const {
    const int buffer = cluster_states() * sizeof(SoftmaxState<kMergeWidth>) + sizeof(uint64_t);
    const int schedule = kv_warps > 1 ? sizeof(StreamKWorks) : sizeof(Work);
    return extra_offset() + (cluster ? buffer : batched ? schedule : 0);
  }
  // On an SM that lets a block have so much shared memory.
  constexpr int resident_blocks(int shared_memory, bool cluster = false) const {
    return 2 * (shared_bytes(cluster) + 1024) <= shared_memory ? blocks_per_sm() : 1;
  }
};

FIL_HOST_DEVICE constexpr Sm80Tiling sm80_tiling(AttentionVariant variant) {
  Sm80Tiling tiling{
      .kv_warps = 1,
      .q_warps = 1,
      .row_groups = variant.warp_rows == 8 ? 1 : 2,
      .tile_keys = 16,
      .stages = 3,
      .qk_columns = round_up(variant.qk_dim(), 32),
      .value_columns = min_of(round_up(variant.v_dim(), 32), kMostValueColumns),
      .kv_bytes = bytes_of(variant.kv),
      .rope = variant.rope,
      .modifiers = variant.modifiers,
      // fp8 converts cheaply only to fp16, so a bf16 Q is converted too, each row scaled to fit.
      .rescales_queries = is_fp8(variant.kv) && variant.q == DType::kBFloat16,
      .batched = variant.batched,
  };
  if (variant.warp_rows <= 16) {
    // Stages of 96 KiB keep enough bytes in flight and leave half an H100's SM to the next kernel.
    constexpr int kAllStagesBytes = 96 * 1024;
    tiling.kv_warps = 8;
    while (tiling.queries_offset() > kAllStagesBytes) tiling.kv_warps /= 2;
    tiling.stages = min_of(kAllStagesBytes / (tiling.kv_warps * tiling.stage_bytes()), 5);
  } else {
    tiling.q_warps = tiling.qk_columns > 256 ? 2 : 4;
    tiling.tile_keys = tiling.qk_columns > 256 ? 16 : tiling.qk_columns > 128 ? 32 : 64;
    if (variant.warp_rows == 128) tiling.row_groups = 4, tiling.tile_keys = 32;
  }
  if (variant.compact) tiling.stages = 2;
  return tiling;
}

}  // namespace flashinfer_lite
