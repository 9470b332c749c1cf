// How a Hopper block finds its first item of a batch. The producer warpgroup does this as a whole,
// before its warps take up their roles.
#pragma once

#include "ops/attention/common/idle_rows.cuh"
#include "ops/attention/common/prefetch.cuh"
#include "ops/attention/schedule/work_list.cuh"
#include "ops/attention/sm90/q_producer.cuh"
#include "ptx/named_barrier.cuh"
#include "ptx/pdl.cuh"
#include "ptx/shared_memory.cuh"

namespace flashinfer_lite {

template <VariantKey kKey>
class BatchStart {
  static constexpr AttentionVariant kVariant = variant_of<AttentionVariant>(kKey);
  static constexpr HopperTiling kTiling = hopper_tiling(kVariant);
  static constexpr int kTileKeys = kTiling.tile_keys, kListOffset = kTiling.list_offset();
  static constexpr int kThreads = kWarpgroupSize;
  static_assert(kThreads == kMostBlockListRequests);
  static constexpr bool kMayList = kTiling.has_room_to_list(1);

 public:
  FIL_DEVICE BatchStart(const BatchParams& params, uint32_t shared)
      : params_(params), shared_(shared), worker_(params.schedule) {}

  FIL_DEVICE WorkList& list() const {
    return lists_here() ? shared_at<WorkList>(shared_ + kListOffset) : *params_.batch.list;
  }

  // Includes the PDL wait.
  FIL_DEVICE void run(WorkQueue& queue) const {
    const Batch& batch = params_.batch;
    ListedItem first;
    Request request{};
    if (!lists_here()) pdl_wait();
    if (lists_here()) request = own_request();
    // A block's own list is made speculatively before the PDL wait, and again only if a length
    // differs after it.
    for (bool is_speculative = lists_here();; is_speculative = false) {
      if (lists_here()) make_list(request);
      first = find_item(params_, list(), worker_.index, kTileKeys);
      if (!is_speculative) break;
      if (!kVariant.skips_tiles && warp_uniform(first.work.tile.rows) > 0)
        Prefetch<kKey, kThreads>::q_and_first_keys(params_, first.work);
      pdl_wait();
      const Request verified = own_request();
      // Bad offsets can make requests overlap, and a shared level's scratch has no room for that.
      const bool is_reported_later = batch.has_combine_kernel && !batch.is_shared_level;
      trap_unless(verified.q_len != kBadRequest || is_reported_later, params_);
      if (!warp_uniform(NamedBarrier{kListBarrier, kThreads}.any(verified != request))) break;
      request = verified;
    }
    pdl_launch_dependents();

    const int warp = warp_uniform(threadIdx.x / kWarpSize);
    if (warp == 0 && worker_.rank == 0) {
      queue.post(0, first.work, worker_.blocks);
      first.post_combine_tasks(batch, list());
    }
    // The first thread of V's producer has the most time to spare.
    if (blockIdx.x == 0 && threadIdx.x == kWarpSize && lists_here() &&
        list().items > worker_.count) {
      open_counter(*batch.counter);
    }
  }

  // Does the rest of the jobs of the list kernel and the combine kernel, where the call has none.
  // Each warp calls this once it has nothing left to load.
  FIL_DEVICE void tidy_up() const {
    const int thread = blockIdx.x * kThreads + threadIdx.x;
    if (lists_here()) clear_spare_tasks(params_.batch, list(), thread, gridDim.x * kThreads);
    if (!kMayList || params_.batch.has_combine_kernel) return;
    write_padding_tokens<kVariant.v_dim()>(params_, thread, gridDim.x * kThreads);
  }

 private:
  FIL_DEVICE bool lists_here() const {
    return kMayList && params_.batch.work_list.is_made_by_each_block;
  }
  FIL_DEVICE Request own_request() const {
    return load_request<kVariant.modifiers>(params_, threadIdx.x);
  }

  FIL_DEVICE void make_list(Request request) const {
    auto& builder =
        shared_at<ListBuilder<kThreads, kListBarrier>>(shared_);  // Q is not loaded yet.
    const UnsplitWork work = listed_work(params_, request);
    const int64_t total_cost = params_.batch.list_tasks > 0 ? builder.total_cost(work.cost()) : 0;
    builder.append(params_, list(), 0, request, work, total_cost);
  }

  const BatchParams& params_;
  const uint32_t shared_;
  const Worker worker_;
};

}  // namespace flashinfer_lite
