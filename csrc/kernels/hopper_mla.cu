// Absorbed MLA on Hopper. 64 rows of 512 outputs fill the registers of two warpgroups, so a third
// computes the weights for both, and a fourth loads. A tile of keys is also the tile of values.
#include "device/batch_schedule.cuh"
#include "device/epilogue.cuh"
#include "device/logits.cuh"
#include "device/prefetch.cuh"
#include "device/wgmma.cuh"
#include "kernels/export.cuh"
#include "kernels/hopper_pages.cuh"
#include "kernels/hopper_tickets.cuh"

namespace flashinfer_lite {
namespace {

constexpr VariantKey kKey = FLASHINFER_LITE_VARIANT;
constexpr DType kType = variant_of<AttentionVariant>(kKey).q;
constexpr int kRows = kConsumerRows, kTileKeys = kMlaTileKeys;
constexpr int kLatentBytes = 2 * kMlaLatentDim, kTailBytes = 2 * kMlaTailDim;
constexpr int kRowBytes = kLatentBytes + kTailBytes;
constexpr int kAccumulators = 2, kOwnColumns = kMlaLatentDim / kAccumulators;
constexpr int kWarps = kWarpgroupSize / kWarpSize, kSteps = kTileKeys / 16;
constexpr int kLoaderRegisters = 56, kScorerRegisters = 104, kAccumulatorRegisters = 176;
// Shared memory holds one tile beside the one in use, too few to cover a trip to DRAM.
constexpr int kPrefetchTiles = 2;

using Ring = TileRing<kHopperStages, kTileKeys, kRowBytes, 2>;
using Rules = LogitRules<2, kTileKeys, false>;
using Prefetcher = Prefetch<kKey, kWarpSize>;

// From a warp of the scorer to the warps of the accumulators that have its rows, lane to lane.
struct Handover {
  Weights<2> weights[kSteps][kWarpSize];
  // For the output: before these weights' values are added, and at the end of an item.
  float2 rescale[kGroupSize], normalise[kGroupSize];
  uint64_t full, was_read;
};

struct SharedMemory {
  char queries[kRows * kRowBytes];
  char tiles[kHopperStages * kTileKeys * kRowBytes];
  Handover handovers[kWarps];
  TicketRing tickets;
  uint64_t ring_barriers[2 * kHopperStages];
  ShareWindow window;
};
static_assert(sizeof(SharedMemory) <= kHopperSharedMemory);

enum { kLoadersBarrier = 1, kScorerBarrier };

FIL_DEVICE int own_warp() { return threadIdx.x / kWarpSize % kWarps; }
FIL_DEVICE int own_row(int r) { return own_warp() * 16 + 8 * r + fragment_row(); }

// Four warps add up the batch and prefetch. Then the first finds the block's items.
FIL_DEVICE void dispatch(const BatchParams& params, SharedMemory& memory) {
  const NamedBarrier loaders{kLoadersBarrier, kWarpgroupSize};
  const Shares<kWarps> shares(params, memory.window);
  for (bool has_waited = false;; has_waited = true) {
    const Request seen = shares.add_up();
    loaders.sync();
    if (own_warp() == 0) {
      shares.start();
      const Work first = shares.next();
      if (lane_id() == 0) memory.window.work = first;
    }
    loaders.sync();
    if (has_waited) break;
    Prefetch<kKey, kWarpgroupSize>::start_of(params, memory.window.work);
    wait_for_previous_kernel();
    if (!loaders.any(shares.has_changed(seen))) break;
  }
  if (own_warp() != 0) return;
  Work work = memory.window.work;
  if (lane_id() == 0) shares.post_merge(work);
  for (unsigned round = 0;; work = shares.next()) {
    memory.tickets.post(round++, work);
    if (work.tile.rows == 0) return;
    Prefetcher::page_table(params, work);
    if (round > 1) Prefetcher::queries(params, work);
  }
}

FIL_DEVICE void load(const HopperParams<BatchParams>& all, SharedMemory& memory, Ring ring) {
  const BatchParams& params = all.attention;
  const KvPages& pages = params.batch.pages;
  const TileColumns<0, kLatentBytes, kLatentBytes> latent{all.k, params.k, pages.k_stride};
  const TileColumns<kLatentBytes, kTailBytes, kTailBytes> tail{all.v, params.batch.k_tail,
                                                               pages.tail_stride};
  for (unsigned round = 0;; ++round) {
    const Work& work = memory.tickets.take(round);
    if (work.tile.rows == 0) break;
    const KeyTiles tiles = key_tiles(params, work, kTileKeys);
#pragma unroll 1
    for (int index = 0; index < uniform(tiles.count); ++index) {
      const int first_key = tiles.first_key + index * kTileKeys;
      fill_from_pages(params, work, first_key, ring, latent, tail);
      const int ahead = first_key + kPrefetchTiles * kTileKeys;
      if (work.tile.first_row == 0) Prefetcher::keys(params, work, {ahead, ahead + kTileKeys});
    }
  }
  let_next_kernel_start();
  wait_for_all_copies();
}

FIL_DEVICE void load_queries(const BatchParams& params, const Work& work, uint32_t queries) {
  using Latent = TileCopy<kRows, kLatentBytes, kLatentBytes, false, kWarpgroupSize>;
  using Tail = TileCopy<kRows, kTailBytes, kTailBytes, false, kWarpgroupSize>;
  const NamedBarrier scorer{kScorerBarrier, kWarpgroupSize};
  const unsigned thread = threadIdx.x % kWarpgroupSize, byte = Latent::first_byte(thread);
  queries += Latent::first_offset(thread);
  scorer.sync();
  FIL_UNROLL
  for (int pass = 0; pass < Latent::kPasses; ++pass) {
    const int index = Latent::first_row(thread) + pass * Latent::kPassRows;
    const QueryRow row = work.tile.query(params, index);
    const bool is_row = index < work.tile.rows;
    Latent::start(thread, pass, queries, query_address(params, work.request, row) + byte, is_row);
    Tail::start(thread, pass, queries + kRows * kLatentBytes,
                query_address<true>(params, work.request, row) + byte, is_row);
  }
  commit_copies();
}

FIL_DEVICE void score(const BatchParams& params, SharedMemory& memory, Ring ring) {
  const uint32_t queries = shared_address(memory.queries);
  Handover& handover = memory.handovers[own_warp()];
  Fragment<2, kTileKeys / 8> scores;
  for (unsigned round = 0, handed = 0;; ++round) {
    const Work& work = memory.tickets.take(round);
    if (uniform(work.tile.rows) == 0) return;
    load_queries(params, work, queries);
    Rules rules;
    rules.request = work.request;
    rules.keys = work.keys;
    float scales[2], sinks[2];
    FIL_UNROLL
    for (int r = 0; r < 2; ++r) {
      const QueryRow row = work.tile.query(params, own_row(r));
      rules.set_row(params, r, row);
      scales[r] = load_logit_scale(params, row.head, 0);
      sinks[r] = load_sink(params, row.head, work.tile.split == 0);
    }
    const float value_scale = params.value_scale.at(0, 0);
    Rules::Softmax softmax;
    softmax.start(scales, sinks);
    const KeyTiles tiles = key_tiles(params, work, kTileKeys);
    wait_for_copies<0>();
    show_to_wgmma();
    NamedBarrier{kScorerBarrier, kWarpgroupSize}.sync();

    for (int index = 0, count = uniform(tiles.count); index < count; ++index) {
      ring.wait_for_tile();
      start_row_products<kType, kRows, kTileKeys, kRowBytes>(scores, queries, ring.tile());
      wait_for_wgmma<0>(scores);
      ring.release(1);
      rules.apply(params, scores, tiles.first_key + index * kTileKeys, softmax);
      float2 rescale{1, 1}, normalise;
      if (index == 0 || softmax.would_overflow(scores)) {
        softmax.raise_max(scores, [&](const auto& factors) { rescale = {factors[0], factors[1]}; });
      }
      Weights<2> weights[kSteps];
      FIL_UNROLL
      for (int step = 0; step < kSteps; ++step)
        softmax.weigh<kType>(scores, 2 * step, weights[step], softmax.sum);
      if (index + 1 == count) {
        softmax.gather_sums();
        const auto factor = [&](int r) {
          const RowWriter<kMlaLatentDim> writer(params, destination(params, work, own_row(r)),
                                                is_partial(params, work));
          const bool is_leader = own_row(r) < work.tile.rows && fragment_column() == 0;
          return value_scale * writer.write_stats(softmax.max[r], softmax.sum[r], is_leader);
        };
        normalise = {factor(0), factor(1)};
      }
      barrier_at(handover.was_read).wait(handed++ % 2 ^ 1);
      FIL_UNROLL
      for (int step = 0; step < kSteps; ++step) handover.weights[step][lane_id()] = weights[step];
      if (fragment_column() == 0) {
        handover.rescale[fragment_row()] = rescale;
        if (index + 1 == count) handover.normalise[fragment_row()] = normalise;
      }
      barrier_at(handover.full).arrive();
    }
  }
}

FIL_DEVICE void accumulate(const BatchParams& params, SharedMemory& memory, Ring ring,
                           int first_column) {
  const Handover& handover = memory.handovers[own_warp()];
  for (unsigned round = 0, handed = 0;; ++round) {
    const Work& work = memory.tickets.take(round);
    if (uniform(work.tile.rows) == 0) return;
    Fragment<2, kOwnColumns / 8> output = {};
    float2 normalise;
    for (int left = uniform(key_tiles(params, work, kTileKeys).count); left > 0; --left) {
      ring.wait_for_tile();
      barrier_at(handover.full).wait(handed++ % 2);
      Weights<2> weights[kSteps];
      FIL_UNROLL
      for (int step = 0; step < kSteps; ++step) weights[step] = handover.weights[step][lane_id()];
      const float2 rescale = handover.rescale[fragment_row()];
      normalise = handover.normalise[fragment_row()];
      barrier_at(handover.was_read).arrive();
      if (__any_sync(kAllLanes, rescale.x != 1 || rescale.y != 1)) {
        output.scale_rows({rescale.x, rescale.y});
      }
      const ValueOperand<kTileKeys> values(ring.tile() + 2 * first_column * kTileKeys);
      fence_registers(output);
      begin_wgmma();
      FIL_UNROLL
      for (int step = 0; step < kSteps; ++step) values.add_to<kType>(output, weights[step], step);
      commit_wgmma();
      wait_for_wgmma<0>(output);
      ring.release(1);
    }
    FIL_UNROLL
    for (int r = 0; r < 2; ++r) {
      RowWriter<kMlaLatentDim>(params, destination(params, work, own_row(r)),
                               is_partial(params, work))
          .write_fragment_row(output.at[r], first_column, r == 0 ? normalise.x : normalise.y,
                              own_row(r) < work.tile.rows);
    }
  }
}

__global__ void __launch_bounds__(kMlaThreads, 1)
    hopper_mla(const __grid_constant__ HopperParams<BatchParams> all) {
  extern __shared__ __align__(1024) char shared_memory[];
  SharedMemory& memory = *reinterpret_cast<SharedMemory*>(shared_memory);
  const BatchParams& params = all.attention;
  const Ring ring(shared_address(memory.tiles), shared_address(memory.ring_barriers));
  if (threadIdx.x == 0) {
    for (const Handover& handover : memory.handovers) {
      barrier_at(handover.full).init(kWarpSize);
      barrier_at(handover.was_read).init(kAccumulators * kWarpSize);
    }
    ring.init(1 + kAccumulators);
    memory.tickets.init(1 + (1 + kAccumulators) * kWarps);
    Barrier::publish();
  }
  __syncthreads();

  // All but the first warpgroup touch global memory only after a ticket, and so after the wait.
  const int warpgroup = uniform(threadIdx.x / kWarpgroupSize);
  if (warpgroup == 0) {
    keep_registers<kLoaderRegisters>();
    dispatch(params, memory);
    if (uniform(own_warp()) == 1) load(all, memory, ring);
  } else if (warpgroup == 1) {
    keep_registers<kScorerRegisters>();
    score(params, memory, ring);
  } else {
    claim_registers<kAccumulatorRegisters>();
    accumulate(params, memory, ring, (warpgroup - 2) * kOwnColumns);
  }
}

}  // namespace

FIL_EXPORT_KERNELS(hopper_mla)

}  // namespace flashinfer_lite
