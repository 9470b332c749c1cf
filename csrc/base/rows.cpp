#include "base/rows.h"

#include "base/tensor_view.h"

namespace flashinfer_lite {

RowAxes describe_rows(std::initializer_list<std::pair<const TensorView*, StridedRows*>> tensors) {
  const TensorView& first = *tensors.begin()->first;
  int64_t sizes[kMaxRowAxes] = {};
  int count = 0;
  for (int axis = first.rank() - 2; axis >= 0; --axis) {
    const int64_t size = first.sizes[axis];
    if (size == 1) continue;
    bool joins = count > 0;
    for (const auto& [view, rows] : tensors) {
      joins = joins && view->strides[axis] == rows->row_strides[count - 1] * sizes[count - 1];
    }
    if (joins) {
      sizes[count - 1] *= size;
      continue;
    }
    if (count == kMaxRowAxes) {
      fail(first.name, " has shape ", first.sizes, " and strides ", first.strides,
           "; expected at most ", kMaxRowAxes, " leading axes that cannot be joined");
    }
    for (const auto& [view, rows] : tensors) rows->row_strides[count] = view->strides[axis];
    sizes[count++] = size;
  }
  RowAxes axes{.count = max_of(count, 1)};
  for (int axis = 0; count > 1 && axis < min_of(count, kMaxRowAxes - 1); ++axis) {
    axes.sizes[axis] = FastDivisor(int(sizes[axis]));
  }
  for (const auto& [view, rows] : tensors) {
    rows->data = view->data;
    rows->column_stride = view->strides.back();
  }
  return axes;
}

}  // namespace flashinfer_lite
