// st.async into the distributed shared memory (DSMEM) of a thread block cluster. Each store counts
// its bytes on an mbarrier of the receiving block.
#pragma once

#include "ptx/mbarrier.cuh"

namespace flashinfer_lite {

// Initialises this block's mbarrier for one arrive_expect_tx(), which thread 0 may do at any later
// time, and arrives at the cluster barrier. The whole block calls this, and then wait_for_cluster()
// before its first st_async(), so that no store reaches an uninitialised mbarrier.
FIL_DEVICE void init_cluster_mbarrier(MBarrier barrier) {
  if (threadIdx.x == 0) {
    barrier.init(1);
    MBarrier::fence_init();
  }
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

// The same, where the bytes to expect are known already.
FIL_DEVICE void init_cluster_mbarrier(MBarrier barrier, int bytes) {
  init_cluster_mbarrier(barrier);
  if (threadIdx.x == 0) barrier.arrive_expect_tx(bytes);
  __syncwarp();
}

FIL_DEVICE unsigned cluster_rank() {
  unsigned rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

FIL_DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// `to` and `barrier` are addresses in the same block, from map_to_rank().
#define FIL_ST_ASYNC "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
FIL_DEVICE void st_async(uint32_t to, MBarrier barrier, float value) {
  asm volatile(FIL_ST_ASYNC ".f32 [%0], %2, [%1];" ::"r"(to), "r"(barrier.address), "f"(value)
               : "memory");
}

FIL_DEVICE void st_async(uint32_t to, MBarrier barrier, float2 value) {
  asm volatile(FIL_ST_ASYNC ".v2.f32 [%0], {%2,%3}, [%1];" ::"r"(to), "r"(barrier.address),
               "f"(value.x), "f"(value.y)
               : "memory");
}

FIL_DEVICE void st_async(uint32_t to, MBarrier barrier, float4 value) {
  asm volatile(FIL_ST_ASYNC ".v4.f32 [%0], {%2,%3,%4,%5}, [%1];" ::"r"(to), "r"(barrier.address),
               "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
               : "memory");
}
#undef FIL_ST_ASYNC

}  // namespace flashinfer_lite
