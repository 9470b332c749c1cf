// The pass that widens fp8 and applies RoPE once, ahead of an attention kernel that does neither.
#pragma once

#include "core/attention_params.h"
#include "core/variant.h"

namespace flashinfer_lite {

inline constexpr int kConvertThreads = 128;
inline constexpr int kConvertHeads = 4;  // Per thread. They share its sines.
// A tile of keys can start this far before the first visible one.
inline constexpr int kConvertMargin = 256;

FIL_HOST_DEVICE constexpr DType converted_type(AttentionVariant variant) {
  return is_fp8(variant.q) ? DType::kFloat16 : variant.q;
}

// A thread takes this many adjacent elements from each half of a row.
FIL_HOST_DEVICE constexpr int convert_width(int dim) { return dim % 16 == 0 ? 8 : 4; }

// Tokens that come in runs, as those of a padded batch do. The default is a single run.
struct TokenRuns {
  FastDivisor length{kMaxExtent};
  int64_t gap = 0;  // Bytes that the start of each run lies beyond the end of the one before.
};

struct ConvertParams {
  AttentionParams source;
  HeadRows q, k, v;   // Where each goes.
  int block_ends[3];  // Blocks take Q, then K, then V. One that stays as it is has none.
  TokenRuns runs[3];  // Of the sources.
};

}  // namespace flashinfer_lite
