// A flag between blocks: whoever acquires the value that a thread released also sees that thread's
// earlier writes.
#pragma once

#include "ptx/warp.cuh"

namespace flashinfer_lite {

FIL_DEVICE void store_release(uint64_t* global, uint64_t value) {
  asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(global), "l"(value) : "memory");
}

FIL_DEVICE uint64_t load_acquire(const uint64_t* global) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(global) : "memory");
  return value;
}

}  // namespace flashinfer_lite
