// cp.async: each thread copies 4, 8 or 16 bytes from global to shared memory, in commit groups.
#pragma once

#include "base/common.h"

namespace flashinfer_lite {

// Unless `is_valid`, it fills the destination with zeros and does not read `global`.
template <int kBytes>
FIL_DEVICE void cp_async(uint32_t shared, const void* global, bool is_valid) {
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

FIL_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's commit groups but the newest kStillPending.
template <int kStillPending>
FIL_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
}

FIL_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace flashinfer_lite
