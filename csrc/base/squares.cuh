// The sum of squares of the norms that are fused into other kernels.
#pragma once

#include "base/elements.cuh"

namespace flashinfer_lite {

template <int kCount>
FIL_DEVICE float add_squares(float sum, const Vector<float, kCount>& x) {
  FIL_UNROLL
  for (int i = 0; i < kCount; ++i) sum = fmaf(x[i], x[i], sum);
  return sum;
}

}  // namespace flashinfer_lite
