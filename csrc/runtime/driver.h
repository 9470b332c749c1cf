// The driver's entry points, taken from the runtime because there may be no libcuda to link.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "plan/errors.h"

namespace flashinfer_lite {

inline void check_cuda(cudaError_t status, const char* action) {
  if (status != cudaSuccess) {
    fail<std::runtime_error>("CUDA error while ", action, ": ", cudaGetErrorString(status));
  }
}

template <class Function>
Function* driver_function(const char* name) {
  constexpr int kOldestDriver = 12000;
  void* address = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &address, kOldestDriver, cudaEnableDefault),
             "looking up a driver function");
  if (!address) fail<std::runtime_error>("the CUDA driver lacks ", name, "; it needs CUDA 12");
  return reinterpret_cast<Function*>(address);
}

#define FIL_DRIVER(name)                                                  \
  [] {                                                                    \
    static auto* const function = driver_function<decltype(name)>(#name); \
    return function;                                                      \
  }()

inline void check_cuda(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  FIL_DRIVER(cuGetErrorString)(status, &text);
  fail<std::runtime_error>("CUDA error while ", action, ": ", text ? text : "unknown");
}

// A new thread has a current device, but no context until its first call into the runtime.
inline void ensure_context(int device) {
  CUcontext context = nullptr;
  check_cuda(FIL_DRIVER(cuCtxGetCurrent)(&context), "reading the current context");
  if (!context) check_cuda(cudaSetDevice(device), "selecting the device");
}

}  // namespace flashinfer_lite
