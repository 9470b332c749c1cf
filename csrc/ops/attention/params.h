// One attention call, as every attention kernel receives it.
#pragma once

#include "base/fast_divisor.h"
#include "base/fault.h"
#include "base/scales.h"

namespace flashinfer_lite {

// Lengths, head counts and packed rows stay below this, so that sums of two fit an int.
inline constexpr int kMaxExtent = 1 << 30;

// A right window that hides no key from any query.
inline constexpr int kNoRightWindow = kMaxExtent - 1;

// Q, K or V in either layout. Strides are in bytes.
struct HeadRows {
  const char* data = nullptr;
  int64_t token_stride = 0, head_stride = 0;

  FIL_HOST_DEVICE const char* row(int token, int head) const {
    return data + token * token_stride + head * head_stride;
  }
};

// Strides are in bits, which makes a bool mask and a packed one the same thing.
struct CustomMask {
  const uint8_t* data = nullptr;
  int64_t token_stride = 0, key_stride = 0;
};

// For each position, RoPE turns dimension pair d by first * ratio^d of a full circle.
struct RopeTurns {
  double first = 0, ratio = 0;
};

// Rotation halves both Q and K, so that turning the largest fp16 cannot overflow. The logit scale
// makes up for it.
inline constexpr float kRopeShrink = 0.5f;

// ALiBi's slopes, where they are given and not computed. Strides are in elements.
struct AlibiSlopes {
  const volatile float* data = nullptr;
  int64_t request_stride = 0, head_stride = 0;
};

// A log-sum-exp of [request][query head][token]. Ragged queries count as one request.
struct TransposedLse {
  FastDivisor heads, tokens;

  // `row` is an index into [request][token][query head].
  FIL_HOST_DEVICE int place_of(int row) const {
    const auto [token_of_call, head] = heads.divide(row);
    const auto [request, token] = tokens.divide(token_of_call);
    return (request * heads.value() + head) * tokens.value() + token;
  }
};

enum class SplitMerge : uint8_t {
  kNone,
  kCluster,  // The splits are one cluster and meet in its shared memory.
  kKernel,   // They meet in scratch memory, and a second kernel combines them.
};

// How a request is cut into work items. A row is a (token, query head) pair of one KV head, with
// the heads of a token adjacent; an item is a tile of rows against one split of its keys.
struct ItemGrid {
  FastDivisor splits;
  FastDivisor section_heads;  // KV heads that run together, few enough to stay in L2.
  FastDivisor row_tiles;
  int last_section = 0;
};

struct Schedule {
  ItemGrid grid;  // In a batch, each request has its own.
  int tile_rows = 0;
  int items = 0;
  // The keys of one TMA box: a power of two for pages, or 0 if they are too short for TMA.
  int box_keys = 0;
  int prefetch_keys = 0;  // Of each item, prefetched into L2 before the PDL wait.
  // Only under a cluster grid: the part of the batch's keys that a block may take unsplit.
  float largest_share = 0;
  SplitMerge merge = SplitMerge::kNone;
  uint8_t merge_lanes_log2 = 0;  // Lanes that combine the splits of one output vector.
  // Use fewer cp.async stages. When every SM loads, more in flight only costs DRAM its locality.
  bool fewer_stages = false;
  // Two stages hide little of DRAM's latency, so a Hopper producer can have L2 hold a third.
  bool prefetches_next_tile = false;
};

struct AttentionParams {
  HeadRows q, k, v;
  void* out = nullptr;  // [token][query head][v_dim]
  float* lse = nullptr;
  float* partial_values = nullptr;  // [state][v_dim], with the states of a row adjacent.
  float* partial_stats = nullptr;   // [state][max, sum]

  int query_heads = 0, kv_heads = 0;
  FastDivisor group;  // Query heads per KV head.
  int q_len = 0, kv_capacity = 0;
  float soft_cap = 0;
  Indices kv_len;  // kv_capacity if there is none.
  DType out_type = DType::kFloat16;
  DType sink_type = DType::kFloat32;
  bool has_natural_transposed_lse = false;
  bool has_symmetric_alibi = false;
  // Keys are not split, and KV tiles start at multiples of their size from a request's first key.
  // A row then meets the same tiles whatever else is in the call.
  bool is_batch_invariant = false;
  int window_left = -1;
  int window_right = kNoRightWindow;  // A causal mask is a right window of 0.
  Schedule schedule;

  const void* sinks = nullptr;
  int sink_stride = 0;
  int alibi_heads = 0;     // The largest power of two up to query_heads; 0 without ALiBi.
  Fault* fault = nullptr;  // In host memory, where a kernel says what made it stop.
  CustomMask mask;
  RopeTurns rope;
  ScaleProduct<2> value_scale;
  ScaleProduct<5> logit_scale;
  AlibiSlopes alibi_slopes;
  TransposedLse transposed_lse;
  float* row_stats = nullptr;  // [token][query head][max, sum], for a shared level to join `out`.

  FIL_HOST_DEVICE bool has_device_scales() const {
    return sinks || logit_scale.device_count || value_scale.device_count;
  }
};

}  // namespace flashinfer_lite
