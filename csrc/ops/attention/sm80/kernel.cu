// Attention by mma.sync and cp.async, for sm80 and later. It serves decode on every GPU, and
// prefill where the sm90 kernel does not. There is a kernel for each schedule, and they differ only
// in how a block finds its work items. ptx/pdl.cuh explains how they speculate before the PDL wait
// and verify after it.
#include <concepts>

#include "base/export.cuh"
#include "ops/attention/schedule/batch_grid.cuh"
#include "ops/attention/schedule/stream_k.cuh"
#include "ops/attention/schedule/work_list.cuh"
#include "ops/attention/sm80/block.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/pdl.cuh"
#include "ptx/shared_memory.cuh"

namespace flashinfer_lite {
namespace {

FIL_DEVICE uint32_t dynamic_shared_address() {
  extern __shared__ __align__(128) char shared_memory[];
  return warp_uniform(shared_address(shared_memory));
}

FIL_DEVICE Cluster cluster_of(const AttentionParams& params, const Work& work, uint32_t shared) {
  const bool merges = kKvWarps > 1 && is_in_cluster(params);
  return {shared + kExtraOffset, merges ? work.splits : 1, work.tile.split,
          work.tile.rows * kRowVectors};
}

// Each block takes the one work item that blockIdx.x names, and sets up for it before the PDL wait.
template <std::same_as<AttentionParams> Params>
FIL_DEVICE void attend_grid(const Params& params, uint32_t shared) {
  const FastDivisor splits = params.schedule.grid.splits;
  const Request request = speculative_request(params);
  const QTile tile = q_tile(params, blockIdx.x);
  Block<AttentionParams> block(params, shared);
  Work work = split_work(params, request, tile, splits, kTileKeys);
  block.set_keys(work);
  if (kHopperOrLater && params.schedule.prefetch_keys > 0)
    Prefetcher::q_and_first_keys(params, work);
  const bool in_cluster = kKvWarps > 1 && is_in_cluster(params);
  const Cluster cluster = cluster_of(params, work, shared);
  if (in_cluster) Cluster::init_mbarrier(shared + kExtraOffset), cluster.expect_states();
  const Queries queries(params, work, shared);
  block.fill_rope_table();
  block.set_rows(work);
  if (in_cluster) wait_for_cluster();

  pdl_wait();
  block.load_q(queries, true);
  if (params.kv_len) {
    if (const Request verified = load_request(params); verified != request) {
      work = split_work(params, verified, tile, splits, kTileKeys);
      block.set_keys(work);
    }
  }
  block.kv().start();
  block.attend(work, &cluster);
}

// The same for a batch, where even a block's rows may depend on device metadata. That is verified,
// with the first page numbers, while the first KV tiles load. A warp that finds a difference starts
// again by itself, since no warp has yet used what another loads.
template <std::same_as<BatchParams> Params>
FIL_DEVICE void attend_grid(const Params& params, uint32_t shared) {
  BatchGrid<kTileRows, kTileKeys, kVariant.modifiers, (kKvWarps > 1 && kHopperOrLater)> grid(
      params);
  const bool in_cluster = kKvWarps > 1 && is_in_cluster(params);
  if (in_cluster) Cluster::init_mbarrier(shared + kExtraOffset);
  Block<AttentionParams> block(params, shared);
  block.fill_rope_table();
  Work work;
  for (bool is_speculative = true;; is_speculative = false) {
    const auto wait = [&] {
      if (is_speculative && in_cluster) wait_for_cluster();
      if (is_speculative) pdl_wait();
    };
    work = grid.find();
    const bool has_rows = warp_uniform(work.tile.rows) > 0;
    bool pages_differ = false;
    if (has_rows) {
      block.set_keys(work);
      if (kHopperOrLater && is_speculative) Prefetcher::q_and_first_keys(params, work);
      Prefetcher::page_table(params, work);
      const Queries queries(params, work, shared);
      block.set_rows(work);
      wait();
      block.load_q(queries, true);
      if (is_speculative) {
        pages_differ = block.kv().start_speculatively(work);
      } else {
        block.kv().start();
      }
    } else {
      wait();
    }
    if (is_speculative && __any_sync(kAllLanes, grid.reload() | pages_differ)) {
      cp_async_wait_all();
      continue;
    }
    if (has_rows) break;
    return;
  }
  const Cluster cluster = cluster_of(params, work, shared);
  if (in_cluster) cluster.expect_states();
  block.attend(work, &cluster);
}

// A batch with few rows for each request. Each block takes the work items of one stream-K range,
// which its first warp finds, up to 32 at a time. The first of them are found speculatively, and
// found again only if the verification fails.
template <class Params>
FIL_DEVICE void attend_stream_k(const Params& params, uint32_t shared) {
  StreamKWorks& schedule = shared_at<StreamKWorks>(shared + kExtraOffset);
  const StreamKScheduler<kThreads / kWarpSize, decltype(schedule.state)> scheduler(params,
                                                                                   schedule.state);
  Block<> block(params, shared);
  block.fill_rope_table();
  // The first two phases scan the batch, before and after the PDL wait. With overlaps_list, the
  // previous kernel is this call's attention over the work list. That has passed its own PDL wait,
  // so this one runs beside it and can trust the metadata at once.
  enum Phase { kSpeculating, kStarting, kRunning };
  for (int phase = params.batch.overlaps_list ? kStarting : kSpeculating, index = 0;;) {
    if (phase != kRunning) scheduler.add_up();
    __syncthreads();
    if (index == 0) {
      if (warp_uniform(threadIdx.x / kWarpSize) == 0) {
        if (phase != kRunning) scheduler.start();
        const Work own = scheduler.next_works();
        // Compact the lanes' work items. If there are none, works[0] becomes an empty one.
        const unsigned found = __ballot_sync(kAllLanes, own.tile.rows > 0);
        if (own.tile.rows > 0 || !found)
          schedule.works[__popc(found & (1u << lane_id()) - 1)] = own;
        schedule.count = __popc(found);
      }
      __syncthreads();
    }
    const Work& work = schedule.works[index];
    const int count = warp_uniform(schedule.count);
    if (phase == kSpeculating && kHopperOrLater) {
      // A short batch leaves ranges empty, and the others may prefetch in their place.
      const int parts = small_quotient(params.batch.stream_k.ranges, schedule.state.cuts.count());
      Prefetcher::q_and_first_keys(params, work, parts);
    }
    const Queries queries(params, work, shared);
    if (count > 0) block.set_rows(work);
    Prefetcher::page_table(params, work);
    block.set_keys(work);
    const bool is_speculative = phase == kSpeculating && kHopperOrLater;
    if (is_speculative) pdl_wait();
    const int next = index + 1 < count ? index + 1 : 0;
    const bool is_last = next == 0 && scheduler.is_at_end();
    block.load_q(queries, is_last);
    if (is_speculative) {
      phase = kStarting;
      const bool pages_differ = block.kv().start_speculatively(work);
      if (warp_uniform(__syncthreads_or(scheduler.has_changed() || pages_differ))) {
        // The verification has failed, so discard the loads and start over.
        cp_async_wait_all();
        continue;
      }
    } else {
      block.kv().start();
    }
    if (phase != kRunning && threadIdx.x == 0) scheduler.post_combine_task(work);
    phase = kRunning;
    if (count == 0) break;
    index = next;
    block.attend(work, nullptr, index > 0 ? &schedule.works[index] : nullptr);
    if (is_last) break;
  }
  pdl_launch_dependents();
  // The combine kernel waits only for this kernel, which must therefore outlast the previous one.
  if (params.batch.overlaps_list && blockIdx.x == 0) pdl_wait();
}

// A batch with many rows for each request. Persistent blocks take work items from the list that the
// previous kernel makes, by an atomic counter. Nothing here is speculative.
template <class Params>
FIL_DEVICE void attend_work_list(const Params& params, uint32_t shared) {
  Work& work = shared_at<Work>(shared + kExtraOffset);
  Block<> block(params, shared);
  block.fill_rope_table();
  pdl_wait();
  for (bool is_first = true;; is_first = false) {
    if (warp_uniform(threadIdx.x / kWarpSize) == 0) {
      WorkList& list = *params.batch.list;
      const int item = is_first ? blockIdx.x : draw_item(params.batch, list);
      const Work next = take_item(params, list, item, kTileKeys);
      if (threadIdx.x == 0) work = next;
    }
    __syncthreads();
    if (warp_uniform(work.tile.rows) == 0) return;
    block.set_keys(work);
    block.load_q(Queries(params, work, shared), true);
    block.kv().start();
    block.set_rows(work);
    block.attend(work, nullptr);
    __syncthreads();
  }
}

// The kernels take kRows only so that a profiler shows it in their names.
template <int kRows, class Params>
__global__ void __launch_bounds__(kThreads, kTiling.blocks_per_sm())
    sm80_attention_fixed_grid(const __grid_constant__ Params params) {
  attend_grid(params, dynamic_shared_address());
}

template <int kRows, class Params>
__global__ void __launch_bounds__(kThreads, kTiling.blocks_per_sm())
    sm80_attention_stream_k(const __grid_constant__ Params params) {
  attend_stream_k(params, dynamic_shared_address());
}

template <int kRows, class Params>
__global__ void __launch_bounds__(kThreads, kTiling.blocks_per_sm())
    sm80_attention_work_list(const __grid_constant__ Params params) {
  attend_work_list(params, dynamic_shared_address());
}

// The library's first kernel. A single request has only the fixed grid.
template <int kRows>
constexpr auto main_kernel() {
  if constexpr (!kBatched) {
    return sm80_attention_fixed_grid<kRows, Params>;
  } else if constexpr (kKvWarps > 1) {
    return sm80_attention_stream_k<kRows, Params>;
  } else {
    return sm80_attention_work_list<kRows, Params>;
  }
}

}  // namespace

FIL_EXPORT_KERNELS(main_kernel<kTileRows>(), combine_splits<kValueDim>,
                   sm80_attention_fixed_grid<kTileRows, Params>)

}  // namespace flashinfer_lite
