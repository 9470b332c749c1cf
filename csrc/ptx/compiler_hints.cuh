// Identity functions that control where the compiler computes a value.
#pragma once

#include <type_traits>

#include "ptx/warp.cuh"

namespace flashinfer_lite {

// Forces the value into a register at this point, such as before the PDL wait. ptxas would
// otherwise rematerialise it at its use, on the critical path, but it cannot see through a shuffle.
// The whole warp must call it.
template <class T>
FIL_DEVICE T compute_now(T value) {
  if constexpr (std::is_pointer_v<T>) {
    return reinterpret_cast<T>(compute_now(reinterpret_cast<uint64_t>(value)));
  } else {
    return __shfl_xor_sync(kAllLanes, value, 0);
  }
}

// A weaker compute_now(), which costs no instruction and which any lanes may call. It binds the
// optimiser, and ptxas seldom moves a long chain of instructions by itself.
template <class T>
FIL_DEVICE T* pinned(T* global) {
  size_t address = __cvta_generic_to_global(global);
  asm volatile("" : "+l"(address));
  return static_cast<T*>(__cvta_global_to_generic(address));
}

// Keeps what is derived from the result from being hoisted out of a loop, or shared with earlier
// code, either of which would hold registers for longer.
template <class T>
FIL_DEVICE T no_hoist(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

}  // namespace flashinfer_lite
