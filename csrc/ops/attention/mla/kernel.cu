// Absorbed MLA on Hopper. A key is 512 latent columns, which are also its value, and a tail of 64.
// O [64, 512] fills the registers of two warpgroups, so a block has four:
//
//   0      Producers. Warp 0 schedules; warps 1 to 3 load the tail and the two latent halves of K.
//   1      Softmax. It loads Q [64, 576], and computes S = Q K^T and P = exp2(S - m) [64, 64].
//   2, 3   P V. Each reads P from shared memory, and computes O += P V [64, 256] for one half.
#include "base/export.cuh"
#include "ops/attention/common/epilogue.cuh"
#include "ops/attention/common/logits.cuh"
#include "ops/attention/common/prefetch.cuh"
#include "ops/attention/schedule/stream_k.cuh"
#include "ops/attention/sm90/gemms.cuh"
#include "ops/attention/sm90/page_loader.cuh"
#include "ops/attention/sm90/work_queue.cuh"
#include "ptx/named_barrier.cuh"
#include "ptx/pdl.cuh"
#include "ptx/reduce.cuh"

namespace flashinfer_lite {
namespace {

constexpr VariantKey kKey = FLASHINFER_LITE_VARIANT;
constexpr DType kType = variant_of<AttentionVariant>(kKey).q;
constexpr int kRows = kConsumerRows, kTileKeys = kMlaTileKeys;
constexpr int kLatentBytes = 2 * kMlaLatentDim, kTailBytes = 2 * kMlaTailDim;
constexpr int kRowBytes = kLatentBytes + kTailBytes;
constexpr int kHalves = 2, kHalfColumns = kMlaLatentDim / kHalves;
constexpr int kWarps = kWarpgroupSize / kWarpSize, kSteps = kTileKeys / 16;
constexpr int kProducerRegisters = 64, kSoftmaxRegisters = 96, kPvRegisters = 176;
constexpr int kHalfBytes = kLatentBytes / kHalves, kSchedulingWarps = 2;

// Shared memory has room for only two stages, so the pace is set by one stage's round trip: load,
// Q K^T, softmax, P V. To shorten it, each part of a tile (the tail and the two halves) has its
// own ring, and Q K^T starts on the first while the others still load.
using HalfRing = TileRing<kTileKeys, kHalfBytes, 2, true>;
using TailRing = TileRing<kTileKeys, kTailBytes, 2, true>;
using Rules = LogitRules<kType, 2, kTileKeys, false>;

// Carries P from a softmax warp to the two P V warps that have the same 16 rows. P stays in its
// register layout: a lane reads what the lane of the same number wrote.
struct PBuffer {
  PFragment<2> p[kSteps][kWarpSize];
  // Factors for the rows of O: one to apply before this P V, and one after an item's last.
  float2 rescale[kCoreMatrixSize], normalise[kCoreMatrixSize];
  uint64_t full, empty;
};

struct SharedMemory {
  char q[kRows * kRowBytes];
  char halves[kHalves][kHopperStages * kTileKeys * kHalfBytes];
  char tails[kHopperStages * kTileKeys * kTailBytes];
  PBuffer p_buffers[kWarps];
  WorkQueue queue;
  uint64_t ring_barriers[kHalves + 1][2 * kHopperStages];
  StreamKState<kSchedulingWarps * kWarpSize> stream_k;
  Work first_work;

  FIL_DEVICE HalfRing half_ring(int half) const {
    return {shared_address(halves[half]), shared_address(ring_barriers[half])};
  }
  FIL_DEVICE TailRing tail_ring() const {
    return {shared_address(tails), shared_address(ring_barriers[kHalves])};
  }
};
static_assert(sizeof(SharedMemory) <= kHopperSharedMemory);

enum { kSchedulingBarrier = 1, kSoftmaxBarrier, kPvOrderBarrier };

FIL_DEVICE int warp_in_group() { return threadIdx.x / kWarpSize % kWarps; }
FIL_DEVICE int lane_row(int r) { return warp_in_group() * 16 + 8 * r + fragment_row(); }

// Warp 0 posts the items of the block's stream-K range to the work queue. Warp 1 first helps it to
// sum the batch's costs, and to prefetch the first item.
FIL_DEVICE void schedule(const BatchParams& params, SharedMemory& memory) {
  constexpr int kThreads = kSchedulingWarps * kWarpSize;
  const NamedBarrier both_warps{kSchedulingBarrier, kThreads};
  const StreamKScheduler<kSchedulingWarps, decltype(memory.stream_k)> stream_k(params,
                                                                               memory.stream_k);
  const bool is_first_warp = warp_uniform(warp_in_group()) == 0;
  Work own{};  // Each lane finds one item, or none.
  // The first item is found before the PDL wait, and again if the lengths then differ. A grid that
  // fills the GPU starts only as the previous kernel ends, so it gains nothing and waits first.
  const bool speculates = params.schedule.prefetch_keys > 0;
  if (!speculates) pdl_wait();
  for (bool has_waited = !speculates;; has_waited = true) {
    stream_k.add_up();
    both_warps.sync();
    if (is_first_warp) {
      stream_k.start();
      own = stream_k.next_works();
      if (lane_id() == max_of(first_lane_where(own.tile.rows > 0), 0)) memory.first_work = own;
    }
    if (has_waited) break;
    both_warps.sync();
    Prefetch<kKey, kThreads>::q_and_first_keys(params, memory.first_work);
    pdl_wait();
    if (!warp_uniform(both_warps.any(stream_k.has_changed()))) break;
  }
  if (!is_first_warp) return;
  unsigned round = 0;
  for (unsigned found; (found = __ballot_sync(kAllLanes, own.tile.rows > 0));
       own = stream_k.next_works()) {
    for (; found; found &= found - 1, ++round) {
      memory.queue.post(round, own, 1, __ffs(found) - 1);
      const Work& work = memory.queue.work[round % WorkQueue::kSlots];
      Prefetch<kKey, kWarpSize>::page_table(params, work);
      if (round > 0) Prefetch<kKey, kWarpSize>::queries(params, work);
    }
  }
  memory.queue.post(round, {}, 1);
  if (lane_id() == 0) stream_k.post_combine_task(memory.first_work);
}

template <class Ring>
FIL_DEVICE void produce(const BatchParams& params, const WorkQueue& queue, Ring ring,
                        PagedTensor tensor) {
  PageLoader<Ring, Ring::kBytes, std::is_same_v<Ring, TailRing>> loader(params, ring, tensor, 0, 1);
  for (unsigned round = 0;; ++round) {
    const Work& work = queue.take(round);
    if (warp_uniform(work.tile.rows) == 0) break;
    loader.load(work, key_tiles(params, work, kTileKeys), [](int) {});
  }
  pdl_launch_dependents();
  cp_async_wait_all();
}

FIL_DEVICE void load_q(const BatchParams& params, const Work& work, uint32_t q) {
  using Latent = TileCopy<kRows, kLatentBytes, kLatentBytes, false, kWarpgroupSize>;
  using Tail = TileCopy<kRows, kTailBytes, kTailBytes, false, kWarpgroupSize>;
  const NamedBarrier warpgroup{kSoftmaxBarrier, kWarpgroupSize};
  const unsigned thread = threadIdx.x % kWarpgroupSize, byte = Latent::first_byte(thread);
  q += Latent::first_offset(thread);
  warpgroup.sync();  // All four warps have finished with the previous item's Q.
  FIL_UNROLL
  for (int pass = 0; pass < Latent::kPasses; ++pass) {
    const int index = Latent::first_row(thread) + pass * Latent::kPassRows;
    const QueryRow row = work.tile.query(params, index);
    const bool is_row = index < work.tile.rows;
    Latent::start(thread, pass, q, query_address(params, work.request, row) + byte, is_row);
    Tail::start(thread, pass, q + kRows * kLatentBytes,
                query_address<true>(params, work.request, row) + byte, is_row);
  }
  cp_async_commit();
}

FIL_DEVICE void run_softmax(const BatchParams& params, SharedMemory& memory) {
  HalfRing left = memory.half_ring(0), right = memory.half_ring(1);
  TailRing tail = memory.tail_ring();
  const uint32_t q = shared_address(memory.q);
  PBuffer& p_buffer = memory.p_buffers[warp_in_group()];
  Fragment<2, kTileKeys / 8> s;
  for (unsigned round = 0, p_count = 0;; ++round) {
    const Work& work = memory.queue.take(round);
    if (warp_uniform(work.tile.rows) == 0) return;
    load_q(params, work, q);
    Rules rules;
    rules.request = work.request;
    rules.keys = work.keys;
    float scales[2], sinks[2];
    FIL_UNROLL
    for (int r = 0; r < 2; ++r) {
      const QueryRow row = work.tile.query(params, lane_row(r));
      rules.set_row(params, r, row);
      scales[r] = load_logit_scale(params, row.head, 0);
      sinks[r] = load_sink(params, row.head, takes_sinks(params, work));
    }
    const float value_scale = params.value_scale.at(0, 0);
    Rules::Softmax softmax;
    softmax.start(scales, sinks);
    const KeyTiles tiles = key_tiles(params, work, kTileKeys);
    cp_async_wait<0>();
    fence_async_proxy();
    NamedBarrier{kSoftmaxBarrier, kWarpgroupSize}.sync();

    for (int index = 0, count = warp_uniform(tiles.count); index < count; ++index) {
      tail.wait_for_tile();  // S = Q K^T, summed over the three parts
      issue_qk<kType, kRows, kTileKeys, kTailBytes>(s, q + kRows * kLatentBytes, tail.tile());
      left.wait_for_tile();
      issue_qk<kType, kRows, kTileKeys, kHalfBytes, true>(s, q, left.tile());
      right.wait_for_tile();
      issue_qk<kType, kRows, kTileKeys, kHalfBytes, true>(s, q + kRows * kHalfBytes, right.tile());
      wgmma_wait<0>(s);
      tail.release(1);
      left.advance();
      right.advance();
      rules.apply(params, s, tiles.first_key + index * kTileKeys, softmax);
      float2 rescale{1, 1}, normalise;
      if (index == 0 || softmax.would_overflow(s)) {
        softmax.raise_max(s, [&](const auto& factors) { rescale = {factors[0], factors[1]}; });
      }
      PFragment<2> p[kSteps];  // P = exp2(S - m)
      FIL_UNROLL
      for (int step = 0; step < kSteps; ++step)
        softmax.exp2_to_p(s, 2 * step, p[step], softmax.sum);
      if (index + 1 == count) {
        softmax.reduce_row_sums();
        const auto factor = [&](int r) {
          const RowWriter<kMlaLatentDim> writer(params, destination(params, work, lane_row(r)),
                                                is_partial(params, work));
          const bool is_leader = lane_row(r) < work.tile.rows && fragment_column() == 0;
          return value_scale * writer.write_stats<false>(softmax.max[r], softmax.sum[r], is_leader);
        };
        normalise = {factor(0), factor(1)};
      }
      mbarrier_at(p_buffer.empty).wait(p_count++ % 2 ^ 1);
      FIL_UNROLL
      for (int step = 0; step < kSteps; ++step) p_buffer.p[step][lane_id()] = p[step];
      if (fragment_column() == 0) {
        p_buffer.rescale[fragment_row()] = rescale;
        if (index + 1 == count) p_buffer.normalise[fragment_row()] = normalise;
      }
      mbarrier_at(p_buffer.full).arrive();
    }
  }
}

FIL_DEVICE void run_pv(const BatchParams& params, SharedMemory& memory, int half) {
  // Half 0 runs its P V before half 1. Q K^T needs it first, so it should be refilled first.
  const NamedBarrier pv_order{kPvOrderBarrier, kHalves * kWarpgroupSize};
  HalfRing ring = memory.half_ring(half);
  const PBuffer& p_buffer = memory.p_buffers[warp_in_group()];
  for (unsigned round = 0, p_count = 0;; ++round) {
    const Work& work = memory.queue.take(round);
    if (warp_uniform(work.tile.rows) == 0) return;
    Fragment<2, kHalfColumns / 8> o = {};
    float2 normalise;
    for (int tiles = warp_uniform(key_tiles(params, work, kTileKeys).count); tiles > 0; --tiles) {
      ring.wait_for_tile();
      mbarrier_at(p_buffer.full).wait(p_count++ % 2);
      PFragment<2> p[kSteps];
      FIL_UNROLL
      for (int step = 0; step < kSteps; ++step) p[step] = p_buffer.p[step][lane_id()];
      const float2 rescale = p_buffer.rescale[fragment_row()];
      normalise = p_buffer.normalise[fragment_row()];
      mbarrier_at(p_buffer.empty).arrive();
      if (__any_sync(kAllLanes, rescale.x != 1 || rescale.y != 1)) {
        o.scale_rows({rescale.x, rescale.y});
      }
      const SharedOperand v = v_operand<kTileKeys>(ring.tile());
      if (half == 1) pv_order.sync();
      fence_registers(o);
      wgmma_fence();
      FIL_UNROLL
      for (int step = 0; step < kSteps; ++step)
        issue_pv_step<kType, kTileKeys>(o, p[step], v, step);
      wgmma_commit();
      wgmma_wait<0>(o);
      ring.release(1);
      if (half == 0) pv_order.sync();
    }
    FIL_UNROLL
    for (int r = 0; r < 2; ++r) {
      RowWriter<kMlaLatentDim>(params, destination(params, work, lane_row(r)),
                               is_partial(params, work))
          .write_fragment_row(o.at[r], half * kHalfColumns, r == 0 ? normalise.x : normalise.y,
                              lane_row(r) < work.tile.rows);
    }
  }
}

__global__ void __launch_bounds__(kMlaThreads, 1)
    sm90_mla_attention(const __grid_constant__ HopperParams<BatchParams> all) {
  extern __shared__ __align__(1024) char shared_memory[];
  SharedMemory& memory = *reinterpret_cast<SharedMemory*>(shared_memory);
  const BatchParams& params = all.attention;
  if (threadIdx.x == 0) {
    for (const PBuffer& p_buffer : memory.p_buffers) {
      mbarrier_at(p_buffer.full).init(kWarpSize);
      mbarrier_at(p_buffer.empty).init(kHalves * kWarpSize);
    }
    // Only a P V warpgroup releases its half. It has waited for P, so Q K^T has finished as well.
    for (int half = 0; half < kHalves; ++half) memory.half_ring(half).init(1);
    memory.tail_ring().init(1);
    memory.queue.init(4 * kWarps - 1);  // Every warp reads it but the one that schedules.
    MBarrier::fence_init();
  }
  __syncthreads();

  // Only schedule() has a PDL wait. The rest touch global memory only after it has posted an item.
  const int warpgroup = warp_uniform(threadIdx.x / kWarpgroupSize);
  if (warpgroup == 0) {
    setmaxnreg_dec<kProducerRegisters>();
    const KvPages& pages = params.batch.pages;
    const int warp = warp_uniform(warp_in_group());
    if (warp < kSchedulingWarps) schedule(params, memory);
    if (warp == 1) {
      produce(params, memory.queue, memory.tail_ring(),
              {all.v, params.batch.k_tail, pages.tail_stride});
    } else if (const int half = warp - 2; half >= 0) {
      produce(params, memory.queue, memory.half_ring(half),
              {all.k, params.k, pages.k_stride, half * kHalfColumns});
    }
  } else if (warpgroup == 1) {
    setmaxnreg_dec<kSoftmaxRegisters>();
    run_softmax(params, memory);
  } else {
    setmaxnreg_inc<kPvRegisters>();
    run_pv(params, memory, warpgroup - 2);
  }
}

}  // namespace

FIL_EXPORT_KERNELS(sm90_mla_attention)

}  // namespace flashinfer_lite
