// PTX for moving data and for ordering kernels. Shared memory is named by 32-bit addresses.
#pragma once

#include <type_traits>

#include "core/common.h"

namespace flashinfer_lite {

inline constexpr unsigned kAllLanes = 0xffffffff;
inline constexpr int kCacheLine = 128;

#if __CUDA_ARCH__ >= 900
inline constexpr bool kHopperOrLater = true;
#else
inline constexpr bool kHopperOrLater = false;
#endif

FIL_DEVICE unsigned lane_id() { return threadIdx.x % kWarpSize; }

// Computes a value here and keeps it in a register. The compiler would rather recompute addresses
// where they are used, which is on the critical path; it cannot see through a shuffle.
template <class T>
FIL_DEVICE T pinned(T value) {
  if constexpr (std::is_pointer_v<T>) {
    return reinterpret_cast<T>(pinned(reinterpret_cast<uint64_t>(value)));
  } else {
    return __shfl_xor_sync(kAllLanes, value, 0);
  }
}

// Likewise for a value that all lanes share, which then tells the compiler that they do.
FIL_DEVICE uint32_t uniform(uint32_t value) { return __shfl_sync(kAllLanes, value, 0); }

// `lane` counts within this lane's aligned group of `lanes`.
FIL_DEVICE const char* from_lane(const char* pointer, int lane, int lanes = kWarpSize) {
  return reinterpret_cast<const char*>(
      __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(pointer), lane, lanes));
}

// The opposite of pinned(): what is derived from the result is computed here, not hoisted into
// registers.
template <class T>
FIL_DEVICE T unhoisted(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

FIL_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// With programmatic dependent launch a kernel starts while its predecessor still runs. Until this
// returns, global memory may be prefetched, but nothing read from it can be trusted.
FIL_DEVICE void wait_for_previous_kernel() {
  if constexpr (kHopperOrLater) asm volatile("griddepcontrol.wait;" ::: "memory");
}

FIL_DEVICE void let_next_kernel_start() {
  if constexpr (kHopperOrLater) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// Safe before the wait, because L2 is where the previous kernel's writes land too.
template <int kBytes = 1>
FIL_DEVICE void prefetch_l2(const void* global) {
  FIL_UNROLL
  for (int byte = 0; byte < kBytes; byte += kCacheLine) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(global) + byte));
  }
}

// Writes zeros, and reads nothing, unless `is_valid`.
template <int kBytes>
FIL_DEVICE void copy_async(uint32_t shared, const void* global, bool is_valid) {
  const int source_bytes = is_valid ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
                 "r"(source_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared), "l"(global),
                 "n"(kBytes), "r"(source_bytes)
                 : "memory");
  }
}

FIL_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillPending>
FIL_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
}

FIL_DEVICE void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

template <class T>
FIL_DEVICE T& shared_at(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// kCount elements that move as one access, or as several of 16 bytes.
template <class T, int kCount>
struct alignas(min_of<int>(sizeof(T) * kCount, kVectorBytes)) Vector {
  T items[kCount];

  FIL_DEVICE T& operator[](int i) { return items[i]; }
  FIL_DEVICE const T& operator[](int i) const { return items[i]; }
};

// Lanes 8 m to 8 m + 7 give the row addresses of 8 x 8 matrix m.
template <int kMatrices, bool kTransposed>
FIL_DEVICE Vector<uint32_t, kMatrices> load_matrices(uint32_t row) {
  Vector<uint32_t, kMatrices> m;
#define FIL_LDMATRIX(modifier)                                                               \
  if constexpr (kMatrices == 4) {                                                            \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])                            \
                 : "r"(row)                                                                  \
                 : "memory");                                                                \
  } else {                                                                                   \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" modifier ".shared.b16 {%0,%1}, [%2];"       \
                 : "=r"(m[0]), "=r"(m[1])                                                    \
                 : "r"(row)                                                                  \
                 : "memory");                                                                \
  }
  if constexpr (kTransposed) {
    FIL_LDMATRIX(".trans")
  } else {
    FIL_LDMATRIX("")
  }
#undef FIL_LDMATRIX
  return m;
}

}  // namespace flashinfer_lite
