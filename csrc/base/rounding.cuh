// Rounding from fp32 to any element type. It is apart from base/elements.cuh because CUDA's fp8
// header is slow to compile.
#pragma once

#include <cuda_fp8.h>

#include "base/elements.cuh"

namespace flashinfer_lite {

// To nearest. fp8 saturates at its largest finite value.
template <DType kType, int kCount>
FIL_DEVICE Vector<Element<kType>, kCount> round_to(const Vector<float, kCount>& values) {
  constexpr auto kFormat = kType == DType::kE4M3 ? __NV_E4M3 : __NV_E5M2;
  if constexpr (!is_fp8(kType)) {
    return from_floats<kType>(values);
  } else if constexpr (kCount == 1) {
    return {__nv_cvt_float_to_fp8(values[0], __NV_SATFINITE, kFormat)};
  } else {
    Vector<uint16_t, kCount / 2> pairs;
    FIL_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      pairs[i] =
          __nv_cvt_float2_to_fp8x2({values[2 * i], values[2 * i + 1]}, __NV_SATFINITE, kFormat);
    }
    return bits_as<Vector<Element<kType>, kCount>>(pairs);
  }
}

}  // namespace flashinfer_lite
