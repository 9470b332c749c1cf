// Barriers in shared memory that count arrivals and bytes. Hopper and later.
#pragma once

#include "device/memory.cuh"

namespace flashinfer_lite {

struct Barrier {
  uint32_t address;

  FIL_DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  // Makes initialised barriers visible to the copy engine and to other blocks of the cluster.
  static FIL_DEVICE void publish() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  FIL_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  FIL_DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Returns once the phase of this parity is complete.
  FIL_DEVICE void wait(int parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

}  // namespace flashinfer_lite
