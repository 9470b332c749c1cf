// Loads and stores of global memory that C++ cannot express.
#pragma once

#include "ptx/warp.cuh"

namespace flashinfer_lite {

// For data that is read once. It takes no room in L1, and is the first to leave L2.
FIL_DEVICE uint4 load_streaming(const uint4* global) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  uint4 value;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0,%1,%2,%3}, [%4], %5;"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(global), "l"(policy));
  return value;
}

// A flag between blocks: whoever acquires the value that a thread released also sees that thread's
// earlier writes.
FIL_DEVICE void store_release(uint64_t* global, uint64_t value) {
  asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(global), "l"(value) : "memory");
}

FIL_DEVICE uint64_t load_acquire(const uint64_t* global) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(global) : "memory");
  return value;
}

}  // namespace flashinfer_lite
