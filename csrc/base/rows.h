// Tensors of shape [..., width] with any strides, as numbered rows.
#pragma once

#include <initializer_list>
#include <utility>

#include "base/fast_divisor.h"

namespace flashinfer_lite {

struct TensorView;

// Leading axes that remain once those with compatible strides are joined.
inline constexpr int kMaxRowAxes = 4;

// Strides are in elements, and the innermost leading axis comes first.
struct StridedRows {
  void* data = nullptr;
  int64_t row_strides[kMaxRowAxes] = {};
  int64_t column_stride = 1;
};

// A tensor of shape [width], such as a weight or a bias, which every row reads.
struct StridedVector {
  const void* data = nullptr;
  int64_t stride = 1;
};

// The leading axes that several tensors share.
struct RowAxes {
  int count = 1;
  FastDivisor sizes[kMaxRowAxes - 1];

  // Elements from tensor.data to the start of a row.
  FIL_HOST_DEVICE int64_t offset(const StridedRows& tensor, int row) const {
    if (count == 1) return row * tensor.row_strides[0];
    int64_t offset = 0;
    FIL_UNROLL
    for (int axis = 0; axis < kMaxRowAxes - 1; ++axis) {
      const auto [outer, index] = sizes[axis].divide(row);
      offset += index * tensor.row_strides[axis];
      row = outer;
    }
    return offset + row * tensor.row_strides[kMaxRowAxes - 1];
  }
};

// Fills in each tensor's rows, joining leading axes wherever all the tensors step evenly from one
// to the next. The tensors have the first one's leading axes, and under 2^31 rows.
RowAxes describe_rows(std::initializer_list<std::pair<const TensorView*, StridedRows*>> tensors);

}  // namespace flashinfer_lite
