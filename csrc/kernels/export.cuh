// The one symbol that a kernel library exports.
#pragma once

#include <cuda_runtime.h>

#include "core/variant.h"

// Fills `kernels` with the library's kernels for the current device, in the order of
// core/variant.h.
#define FIL_EXPORT_KERNELS(...)                                                          \
  extern "C" __attribute__((visibility("default"))) cudaError_t flashinfer_lite_kernels( \
      cudaFunction_t* kernels) {                                                         \
    return flashinfer_lite::resolve_kernels(kernels, __VA_ARGS__);                       \
  }

namespace flashinfer_lite {
namespace {

template <class... Kernels>
cudaError_t resolve_kernels(cudaFunction_t* functions, Kernels*... kernels) {
  for (const void* kernel : {reinterpret_cast<const void*>(kernels)...}) {
    const cudaError_t status = cudaGetFuncBySymbol(functions++, kernel);
    if (status != cudaSuccess) return status;
  }
  return cudaSuccess;
}

}  // namespace
}  // namespace flashinfer_lite
