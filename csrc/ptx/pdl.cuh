// Programmatic dependent launch (PDL), on sm90 and later. A kernel starts while the previous kernel
// of its stream still runs, and may still be writing its inputs. pdl_wait(), "the PDL wait",
// returns once those writes are visible. Kernels use the time before it by this protocol:
//
// 1. Speculate. Read device metadata (lengths, offsets, page numbers, scales) with volatile loads,
//    and compute addresses from it. A speculative value may be stale or garbage. So clamp or
//    bounds-check it before it forms an address, never report it as an error, and write nothing to
//    global memory.
// 2. Prefetch the data at those addresses into L2. That cannot leave stale data behind, because the
//    previous kernel's writes go to L2 as well.
// 3. Verify. After the PDL wait, read the metadata again. If any of it differs, redo all that was
//    derived from it. Only now is a bad value an error. To hide the latency of this read, loads
//    from the speculative addresses may be issued first, and discarded on a mismatch.
#pragma once

#include "base/indices.h"
#include "ptx/warp.cuh"

namespace flashinfer_lite {

FIL_DEVICE void pdl_wait() {
  if constexpr (kHopperOrLater) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// The next kernel may start once every block has called this or exited. If a call has several
// kernels, the first does so only after its own PDL wait, so the later ones can trust the call's
// inputs at once.
FIL_DEVICE void pdl_launch_dependents() {
  if constexpr (kHopperOrLater) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

template <int kBytes = 1>
FIL_DEVICE void prefetch_l2(const void* global) {
  FIL_UNROLL
  for (int byte = 0; byte < kBytes; byte += kCacheLine) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(global) + byte));
  }
}

FIL_DEVICE void prefetch_entry(const Indices& indices, uint32_t entry) {
  if (indices) prefetch_l2(indices.data + uint64_t{entry} * uint32_t(indices.stride));
}

// As many of the first `count` entries as the grid's threads reach with a cache line each.
FIL_DEVICE void prefetch_entries(const Indices& indices, uint32_t count) {
  const uint32_t entry = (blockIdx.x * blockDim.x + threadIdx.x) * (kCacheLine / sizeof(int64_t));
  if (entry < count) prefetch_entry(indices, entry);
}

// Only after the PDL wait: L1 would keep what it read before.
FIL_DEVICE void prefetch_l1(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

}  // namespace flashinfer_lite
