// One call of RoPE, of a cache write or of their fused form, as the kernel receives it.
#pragma once

#include "base/fast_divisor.h"
#include "base/fault.h"
#include "base/indptr.h"
#include "base/scales.h"
#include "base/variant_key.h"

namespace flashinfer_lite {

// [tokens, heads, width], or one page of a cache. Strides are in elements.
struct TokenHeads {
  void* data = nullptr;
  int64_t token_stride = 0, head_stride = 0, column_stride = 1;
};

// What happens to q, to k or to v: each of the pointers but `in` may be null.
struct RopeOperand {
  int heads = 0, width = 0;
  int rotary_dim = 0;  // The first columns, which are rotated.
  int first_group = 0;
  TokenHeads in, out, cache;
  int64_t page_stride = 0;
  const void* weight = nullptr;
  int64_t weight_stride = 1;
  DeviceFactor device_scale;  // Of the cache. Without it, host_scale is.
  float host_scale = 1;
};

// Pair p turns by `exp2(p * log2_ratio)` radians a position, divided by the RoPE scale.
// Llama 3.1 spares fast pairs that division, by the share `(turns - ramp_start) * ramp_slope`,
// clamped to [0, 1].
struct RopeFrequencies {
  double log2_ratio = 0, inverse_scale = 1;
  double ramp_start = 0, ramp_slope = 0;
};

// [positions, rotary_dim]: cosines, then sines.
struct RopeTable {
  const void* data = nullptr;
  int64_t rows = 0, row_stride = 0, column_stride = 1;
};

// FlashInfer's way to name a token's slot: by its request and position, through a page table.
struct AppendPages {
  Indices batch_indices, kv_indices;
  Indptr kv_indptr;
  int entries = 0;  // Of kv_indices.
};

// A group of lanes takes a few heads of one token of one operand. A token's groups are those of q,
// of k and of v, in that order.
struct RopeParams {
  int tokens = 0;
  int log2_lanes = 0;
  int tokens_ahead = 0;  // A large grid prefetches for the token this much later.
  FastDivisor groups_per_token;
  bool interleave = false;
  // With few tokens, the next kernel may start before this one's PDL wait. After rope_append that
  // is attention, whose set-up takes longer than this whole kernel.
  bool releases_early = false;
  float eps = 0;
  Indices positions;  // For each token or, with `indptr`, for each request's first token.
  RopeTable table;
  Indices slots;
  FastDivisor page_size;
  int pages = 0;
  Fault* fault = nullptr;
  RopeOperand operands[3];
  AppendPages page_table;
  Indptr indptr;
  RopeFrequencies frequencies;
};

enum class RopeAngles : uint8_t { kNone, kComputed, kTable };

struct RopeVariant {
  DType input, cache;
  RopeAngles angles = RopeAngles::kNone;
  DType table = DType::kOther, weight = DType::kOther;  // kOther if there is none.
  uint8_t unused[3] = {};
};

inline constexpr int kRopeThreads = 128;
// With many tokens, a lane takes this many heads, which share its angles and its index lookups.
inline constexpr int kManyHeads = 4;

// Elements in a vector.
FIL_HOST_DEVICE constexpr int rope_vector_width(DType input) { return is_fp8(input) ? 16 : 8; }

// In the order of the library's export.
enum RopeKernel { kOneHeadALane, kManyHeadsALane, kLoopOverVectors, kLoopOverElements };

}  // namespace flashinfer_lite
