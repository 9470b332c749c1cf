// How a kernel stops at an index that points outside its tensor. It first leaves a description in
// host memory, which outlives the CUDA context, for runtime/faults.cpp to print.
#pragma once

#include "base/elements.cuh"
#include "base/fault.h"

namespace flashinfer_lite {

// Many threads may report at once, so the 16 bytes that name the value go last and in one store.
FIL_DEVICE void report(Fault* host_memory, const Fault& fault) {
  const auto halves = bits_as<Vector<uint4, 2>>(fault);
  for (int half : {1, 0}) {
    __stwt(reinterpret_cast<uint4*>(host_memory) + half, halves[half]);
    __threadfence_system();
  }
}

FIL_DEVICE void stop(Fault* host_memory, const Fault& fault) {
  report(host_memory, fault);
  __trap();
}

}  // namespace flashinfer_lite
