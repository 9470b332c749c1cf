// Barriers in shared memory that count arrivals and bytes, and stores across a cluster that
// complete on them. Hopper and later.
#pragma once

#include "device/memory.cuh"

namespace flashinfer_lite {

// The same place in the shared memory of another block of the cluster.
FIL_DEVICE uint32_t in_block(uint32_t address, unsigned rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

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

  // Once this thread's cp.async copies so far have landed.
  FIL_DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  FIL_DEVICE void arrive_in_block(unsigned rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(address, rank))
                 : "memory");
  }

  FIL_DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // For an address that in_block() gave.
  FIL_DEVICE void arrive_there_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(address),
                 "r"(bytes)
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

// One of the block's hardware barriers, for a whole number of warps. __syncthreads() has number 0.
struct NamedBarrier {
  int number, threads;

  FIL_DEVICE void sync() const {
    asm volatile("barrier.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
  }
  FIL_DEVICE bool any(bool condition) const {
    uint32_t result = condition;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; barrier.red.or.pred p, %1, %2, p;\n"
        "selp.u32 %0, 1, 0, p; }"
        : "+r"(result)
        : "r"(number), "r"(threads)
        : "memory");
    return result;
  }
  FIL_DEVICE void arrive() const {
    asm volatile("barrier.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
  }
};

// A barrier that completes once `bytes` have come from the blocks of the cluster. The whole block
// calls this, and later wait_for_open_inboxes() before it sends.
FIL_DEVICE void open_inbox(Barrier barrier, int bytes) {
  if (threadIdx.x == 0) {
    barrier.init(1);
    Barrier::publish();
  }
  __syncwarp();
  if (threadIdx.x == 1) barrier.arrive_expecting(bytes);
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

FIL_DEVICE void wait_for_open_inboxes() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

#define FIL_SEND "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
FIL_DEVICE void send(uint32_t to, Barrier barrier, float value) {
  asm volatile(FIL_SEND ".f32 [%0], %2, [%1];" ::"r"(to), "r"(barrier.address), "f"(value)
               : "memory");
}

FIL_DEVICE void send(uint32_t to, Barrier barrier, float2 value) {
  asm volatile(FIL_SEND ".v2.f32 [%0], {%2,%3}, [%1];" ::"r"(to), "r"(barrier.address),
               "f"(value.x), "f"(value.y)
               : "memory");
}

FIL_DEVICE void send(uint32_t to, Barrier barrier, float4 value) {
  asm volatile(FIL_SEND ".v4.f32 [%0], {%2,%3,%4,%5}, [%1];" ::"r"(to), "r"(barrier.address),
               "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
               : "memory");
}
#undef FIL_SEND

}  // namespace flashinfer_lite
