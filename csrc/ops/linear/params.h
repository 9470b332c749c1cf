// One projection of few rows, as the kernel receives it.
#pragma once

#include "base/activation.h"
#include "base/rows.h"
#include "base/variant_key.h"

namespace flashinfer_lite {

inline constexpr int kMostLinearRows = 32;
inline constexpr int kLinearWarps = 8, kLinearThreads = kLinearWarps * kWarpSize;
// A stage of a warp's pipeline has this many columns of a tile's rows, which is a cache line of
// each.
inline constexpr int kStageDepth = 64, kStageRowBytes = 2 * kStageDepth;
inline constexpr int kMostLinearStages = 6;

// There is a kernel for each of these limits on the input's rows, with each number of the weight's
// rows in a tile. One more reads operands that are not aligned.
inline constexpr int kLinearRows[] = {8, 16, 32}, kLinearTiles[] = {8, 16, 32, 48, 64};
inline constexpr int kStridedTileRows = 8;

// out [rows, width] = input [rows, depth] weight^T. A block has a run of the outputs, which it
// takes a tile at a time. With a gate, each output has two rows of the weight, `width` rows apart.
struct LinearParams {
  int rows = 0, depth = 0, width = 0;
  int block_outputs = 0;
  int tile_outputs = 0;
  int stages = 0;
  int stage_bytes = 0;  // A warp's: the tile of the weight, the input, and the norm's weight.
  bool is_gated = false, has_constant_weight = false;
  Activation activation = Activation::kSilu;
  float eps = 0;
  const void* weight = nullptr;
  int64_t weight_row_stride = 0, weight_column_stride = 1;
  int64_t weight_step = 0;  // From a row of a stage to the fourth after it.
  StridedVector norm_weight, bias;
  RowAxes axes;
  StridedRows input, residual, out;
};

struct LinearVariant {
  DType type;
  bool normalises;
  uint8_t unused[6] = {};
};

}  // namespace flashinfer_lite
