// One sampling call, as the kernel receives it.
#pragma once

#include "base/fault.h"
#include "base/rows.h"
#include "base/variant_key.h"

namespace flashinfer_lite {

inline constexpr int kSamplingThreads = 512, kSamplingWarps = kSamplingThreads / kWarpSize;
inline constexpr int kMostSamplingBlocks = 16;  // For one row.
// A row is summarised in chunks of this many tokens, each of which one warp reads at once.
inline constexpr int kChunkTokens = 256;
inline constexpr int kSummaryBytes = 20;  // For a chunk: its maximum, and two weights and counts.

// A setting of each row. An integer is `value`, plus the tensor's entry if there is a tensor. A
// float is that entry, or else has the bits of `value`.
struct RowSetting {
  const char* data = nullptr;
  int64_t byte_stride = 0;
  uint64_t value = 0;
  DType type = DType::kOther;
};

// The filters belong to the row of the input, and the others to the row of the output.
enum Setting { kTopK, kTopP, kMinP, kTemperature, kSeed, kOffset, kSettings };

// A request's chain of drafts. The probabilities of its target are the call's input.
struct Drafts {
  int count = 0;
  StridedRows
      probs;  // Both probabilities have the draft as their first axis, and then the request.
  Indices tokens;
  int64_t tokens_row_stride = 0;  // In bytes.
  IndexOutput accepted, emitted, accepted_total, emitted_total;
};

struct SamplingParams {
  int vocabulary = 0, chunks = 0;
  int log2_blocks = 0;   // The blocks of a row are a cluster.
  int block_chunks = 0;  // A multiple of 4.
  int input_rows = 0;
  bool is_joint = false, check_nan = false, has_row_seeds = false;
  bool is_softmax = false, writes_float32 = false;
  RowAxes axes;
  StridedRows input;
  Indices indices;
  // In scratch memory, if shared memory cannot hold them. Only the strided kernel allows that.
  float* summaries = nullptr;
  RowSetting settings[kSettings];
  IndexOutput tokens;
  bool* valid = nullptr;
  float *logprob = nullptr, *kept_logprob = nullptr;
  StridedRows out;
  Fault* fault = nullptr;
  Drafts drafts;
};

enum class SamplingTask : uint8_t { kDraw, kWriteRow, kVerifyChain };

struct SamplingVariant {
  SamplingTask task;
  DType input;
  bool has_logits;
  uint8_t unused[5] = {};
};

// In the order of the library's export.
enum SamplingKernel { kAlignedRows, kStridedRows };

}  // namespace flashinfer_lite
