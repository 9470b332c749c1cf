// One call of a gated activation, as the kernel receives it.
#pragma once

#include "base/activation.h"
#include "base/rows.h"
#include "base/variant_key.h"

namespace flashinfer_lite {

// The vectors of all rows are numbered in one sequence. So that the numbers fit 31 bits, each
// blockIdx.y has a slice of the rows.
struct ActivationParams {
  int rows = 0, slice_rows = 0;
  int width = 0;  // Of the output.
  FastDivisor row_vectors;
  RowAxes axes;
  StridedRows input, out;
};

struct ActivationVariant {
  Activation activation;
  DType type;
  uint8_t unused[6] = {};
};

inline constexpr int kActivationThreads = 256;

// The library's kernels, in the order of its export: the elements of a vector, and a thread's
// vectors.
struct ActivationShape {
  int width, vectors;
};
inline constexpr ActivationShape kActivationKernels[] = {{4, 1}, {8, 1}, {4, 2}, {2, 4}, {1, 4}};

}  // namespace flashinfer_lite
