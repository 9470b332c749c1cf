// Attention on Hopper, as a persistent, warp-specialised kernel. A block has three warpgroups:
//
//   0      Producers. Warps 0 and 1 load K and V (kv_producer.cuh). Warps 2 and 3 each load Q and
//          write the work descriptor for one consumer (q_producer.cuh).
//   1, 2   Consumers, which each run the main loop on 64 rows (consumer.cuh).
//   3      Only for a paged fp8 cache: it widens the tiles to 16 bits (widener.cuh).
#include "base/export.cuh"
#include "ops/attention/sm90/batch_start.cuh"
#include "ops/attention/sm90/consumer.cuh"
#include "ops/attention/sm90/kv_producer.cuh"
#include "ops/attention/sm90/widener.cuh"

namespace flashinfer_lite {
namespace {

// Every thread starts with 168 registers, or 128 with four warpgroups, and setmaxnreg then moves
// some to the consumers. The producers keep what O, S and P can spare, since loading short pages
// needs many registers.
constexpr int consumer_registers() {
  const int tiles = kVRowBytes / 4 + kTileKeys * 3 / 4 + (kVariant.modifiers ? 16 : 0);
  const int least = round_up(tiles + 40, 8);
  if (kWidensV) return clamp_to(least, 192, 208);
  if (tiles > 184) return 240;
  return kBatched && !kVariant.modifiers ? max_of(least, 208) : 232;
}
constexpr int kConsumerRegisters = consumer_registers(), kWidenerRegisters = 40;
constexpr int kProducerRegisters =
    (kWidensV ? 4 * 128 - kWidenerRegisters : 3 * 168) - kHopperConsumers * kConsumerRegisters;

extern __shared__ __align__(1024) char shared_memory[];

FIL_DEVICE void init_barriers(uint32_t shared, int blocks, int consumers) {
  if (threadIdx.x == 0) {
    if (kBatched) work_queue_of(shared).init(blocks * (2 + consumers));  // Producer warps read it.
    for (int consumer = 0; consumer < kHopperConsumers; ++consumer) {
      const WorkDescriptor& descriptor = descriptor_of(consumer, shared);
      mbarrier_at(descriptor.full).init(kWarpSize);
      mbarrier_at(descriptor.empty).init(kWarpgroupSize);
      mbarrier_at(descriptor.q_empty).init(kWarpgroupSize);
    }
    k_ring_of(shared).init(kWidensK ? consumers : blocks * consumers);
    v_ring_of(shared).init(kWidensV ? consumers : blocks * consumers);
    if (kWidensK) fp8_k_ring_of(shared).init(blocks);
    if (kWidensV) fp8_v_ring_of(shared).init(blocks), last_fp8_stage_of(shared) = 0;
    MBarrier::fence_init();
  }
  __syncthreads();
  if (blocks > 1) cluster_sync_after_init();
}

template <bool kWidens>
FIL_DEVICE auto loaded_ring(auto fp8_ring, auto ring) {
  if constexpr (kWidens) {
    return fp8_ring;
  } else {
    return ring;
  }
}

template <class Params>
FIL_DEVICE void produce(const HopperParams<Params>& all, int warp, uint32_t shared) {
  const Params& params = all.attention;
  const KRing k = k_ring_of(shared);
  const VRing v = v_ring_of(shared);
  WorkQueue& queue = work_queue_of(shared);
  if (const int consumer = warp - 2; consumer >= 0) {
    if (consumer >= active_consumers(params.schedule)) return;
    QProducer producer(params, consumer, descriptor_of(consumer, shared), shared);
    if constexpr (kBatched) {
      producer.run_batch(params, queue);
    } else {
      producer.run_single();
    }
  } else if constexpr (kBatched) {
    const KvPages& pages = params.batch.pages;
    const Worker worker(params.schedule);
    WorkList& list = BatchStart<kKey>(params, shared).list();
    const PagedTensor keys{all.k, params.k, pages.k_stride},
        values{all.v, params.v, pages.v_stride};
    if (warp == 0) {
      const auto ring = loaded_ring<kWidensK>(fp8_k_ring_of(shared), k);
      constexpr int kBytes = kVariant.qk_dim() * bytes_of(kVariant.kv);
      produce_batch<true>(params, list, queue, shared,
                          PageLoader<std::decay_t<decltype(ring)>, kBytes, false>(
                              params, ring, keys, worker.rank, worker.blocks));
    } else {
      const auto ring = loaded_ring<kWidensV>(fp8_v_ring_of(shared), v);
      constexpr int kBytes = kWidensV ? kVDim : kVDataBytes;
      produce_batch<false>(params, list, queue, shared,
                           PageLoader<std::decay_t<decltype(ring)>, kBytes, true, true>(
                               params, ring, values, worker.rank, worker.blocks));
    }
  } else {
    warp == 0 ? produce_single<true>(params, all.k, k) : produce_single<false>(params, all.v, v);
  }
}

// The consumers need no PDL wait, because their first work descriptor is signalled after a
// producer's.
template <class Params>
FIL_DEVICE void run_block(const HopperParams<Params>& all) {
  const Params& params = all.attention;
  const uint32_t shared = shared_address(shared_memory);
  const int blocks = Worker(params.schedule).blocks, warp = warp_uniform(threadIdx.x / kWarpSize);
  const int consumers = active_consumers(params.schedule);
  init_barriers(shared, blocks, consumers);
  if (warp < 4) {
    if constexpr (kBatched) BatchStart<kKey>(params, shared).run(work_queue_of(shared));
    setmaxnreg_dec<kProducerRegisters>();
    produce(all, warp, shared);
    if constexpr (kBatched) BatchStart<kKey>(params, shared).tidy_up();
  } else if (kWidensV && warp / 4 > kHopperConsumers) {
    if constexpr (kWidensV) {
      setmaxnreg_dec<kWidenerRegisters>();
      widen_tiles(fp8_k_ring_of(shared), k_ring_of(shared), fp8_v_ring_of(shared),
                  v_ring_of(shared), shared, blocks);
    }
  } else {
    setmaxnreg_inc<kConsumerRegisters>();
    if (warp / 4 <= consumers) Consumer(params, warp - 4, shared).run();
  }
}

// Two names, so that a profiler tells them apart. As templates, only a variant's own is compiled.
template <class Params>
__global__ void __launch_bounds__(kTiling.threads(), 1)
    sm90_attention(const __grid_constant__ HopperParams<Params> all) {
  run_block(all);
}

template <class Params>
__global__ void __launch_bounds__(kTiling.threads(), 1)
    sm90_batch_attention(const __grid_constant__ HopperParams<Params> all) {
  run_block(all);
}

template <class Params>
auto kernel_for() {
  if constexpr (kBatched) {
    return sm90_batch_attention<Params>;
  } else {
    return sm90_attention<Params>;
  }
}

}  // namespace

FIL_EXPORT_KERNELS(kernel_for<Params>(), combine_splits<kVDim>)

}  // namespace flashinfer_lite
