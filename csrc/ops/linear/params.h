// One projection of few rows, as the kernel receives it.
#pragma once

#include "base/activation.h"
#include "base/rows.h"
#include "base/variant_key.h"

namespace flashinfer_lite {

inline constexpr int kMostLinearRows = 32;

struct StridedVector {
  const void* data = nullptr;
  int64_t stride = 1;
};

// out [rows, width] = input [rows, depth] weight^T. With a gate, the weight has 2 * width rows.
struct LinearParams {
  int rows = 0, depth = 0, width = 0;
  bool is_gated = false;
  Activation activation = Activation::kSilu;
  float eps = 0;
  // So many blocks prefetch so many columns of their weights before the PDL wait.
  int prefetch_blocks = 0, prefetch_depth = 0;
  // The next kernel may start once every block has come to this column. 0 is before the PDL wait.
  int release_depth = 0;
  int hold = 0;
  const void* weight = nullptr;
  int64_t weight_row_stride = 0, weight_column_stride = 1;
  StridedVector norm_weight, bias;
  RowAxes axes;
  StridedRows input, residual, out;
};

struct LinearVariant {
  DType type;
  bool normalises;
  uint8_t unused[6] = {};
};

// A block takes 8 * weight_groups rows of the weight against 8 * row_groups rows of the input. Its
// warps divide the depth, and each loads `steps` steps of 32 columns at a time.
struct LinearShape {
  int row_groups, weight_groups, steps, warps;
  bool is_aligned = true;  // Rows are read as vectors.

  FIL_HOST_DEVICE constexpr int threads() const { return warps * kWarpSize; }
  FIL_HOST_DEVICE constexpr int round_depth() const { return 32 * steps * warps; }
};

// In the order of the library's export.
inline constexpr LinearShape kLinearShapes[] = {
    {1, 1, 4, 16}, {1, 2, 4, 8},  {1, 4, 2, 8},  {1, 8, 2, 8},       {1, 2, 2, 16},
    {1, 1, 4, 8},  {2, 1, 4, 16}, {2, 2, 4, 8},  {2, 4, 2, 8},       {2, 8, 2, 8},
    {2, 2, 2, 16}, {2, 4, 2, 16}, {4, 1, 2, 16}, {4, 2, 2, 8},       {4, 4, 2, 8},
    {4, 8, 2, 8},  {4, 2, 2, 16}, {4, 4, 2, 16}, {4, 2, 2, 8, false}};

}  // namespace flashinfer_lite
