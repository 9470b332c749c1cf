// How a block finds its work in a batch: in its share of the requests with few rows, or in the list
// of the others. A tile without rows means that there is no more.
#pragma once

#include "core/work_list.h"
#include "device/memory.cuh"

namespace flashinfer_lite {

// Over this lane and those before it.
FIL_DEVICE uint32_t running_sum(uint32_t value) {
  FIL_UNROLL
  for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_id() >= distance) value += earlier;
  }
  return value;
}

FIL_DEVICE int first_lane_where(bool condition) {
  return __ffs(__ballot_sync(kAllLanes, condition)) - 1;
}

FIL_DEVICE ShareCost sum_over_warp(ShareCost cost) {
  return {__reduce_add_sync(kAllLanes, cost.passes), __reduce_add_sync(kAllLanes, cost.total)};
}

// Every block adds up the whole batch for itself, which is quicker than a kernel that does it once.
// The block's first kWarps warps do that, and its first warp alone walks through the share. All of
// its state is in the window, so none takes a register from the main loop.
template <int kWarps>
class Shares {
 public:
  FIL_DEVICE Shares(const BatchParams& params, ShareWindow& window)
      : params_(params), window_(window) {}

  // A barrier must follow, and then start(). Returns what has_changed() needs.
  FIL_DEVICE Request add_up() const {
    Request seen{};
#pragma unroll 1
    for (int chunk = uniform(threadIdx.x / kWarpSize); chunk < kWarpSize; chunk += kWarps) {
      const int end = min_of((chunk + 1) * chunk_requests(), params_.batch.size);
      ShareCost sum;
#pragma unroll 1
      for (int first = chunk * chunk_requests(); first < end; first += kWarpSize) {
        seen = load_request(params_, first + lane_id());
        const ShareCost cost = share_cost(params_, seen);
        sum = {sum.passes + cost.passes, sum.total + cost.total};
      }
      window_.chunks[chunk] = sum_over_warp(sum);
    }
    return seen;
  }

  // After the wait for the previous kernel. Unless this is true in some thread, what was worked out
  // before the wait holds.
  FIL_DEVICE bool has_changed(Request seen) const {
    if (params_.batch.size > kWarps * kWarpSize) return true;
    const Request now = load_request(params_, threadIdx.x);
    const unsigned in_window = threadIdx.x - window_.first_request;
    return now != seen || (in_window < kWarpSize && now != window_.requests[in_window]);
  }

  FIL_DEVICE void start() const {
    const ShareCuts cuts(params_.batch.share, sum_over_warp(window_.chunks[lane_id()]));
    window_.ends[lane_id()] = 0;
    if (lane_id() == 0) {
      window_.cuts = cuts;
      window_.position = cuts.begin(block().share);
      window_.end = cuts.begin(block().share + 1);
      window_.first_request = -kWarpSize;
    }
    __syncwarp();
  }

  FIL_DEVICE Work next() const {
    uint32_t position = window_.position;
    Work work{};
    while (work.tile.rows == 0 && position < window_.end && move_window_to(position)) {
      const int index = first_lane_where(window_.ends[lane_id()] > position);
      const Request request = window_.requests[index];
      const uint32_t begin = window_.ends[index] - share_cost(params_, request).total;
      work = share_work(params_, window_.cuts, block(), request, begin, position);
    }
    __syncwarp();
    if (lane_id() == 0) window_.position = position;
    __syncwarp();
    return work;
  }

  FIL_DEVICE bool is_at_end() const { return uniform(window_.position >= window_.end); }

  // One thread calls this with the block's first work. If that continues a pass, the last kernel's
  // block of the same number helps to merge it.
  FIL_DEVICE void post_merge(const Work& first) const {
    params_.batch.merges[blockIdx.x] = first.tile.split > 0 ? first : Work{};
  }

 private:
  FIL_DEVICE ShareBlock block() const { return share_block(params_.batch.share, blockIdx.x); }
  FIL_DEVICE int chunk_requests() const {
    return ceil_div<unsigned>(params_.batch.size, kWarpSize * kWarpSize) * kWarpSize;
  }

  // Fails only if the lengths changed meanwhile, which they may before the wait.
  FIL_DEVICE bool move_window_to(uint32_t position) const {
    uint32_t begin = window_.ends[kWarpSize - 1];
    if (position < begin) return true;
    int first = window_.first_request + kWarpSize;
    const uint32_t chunk_cost = window_.chunks[lane_id()].total,
                   chunk_end = running_sum(chunk_cost);
    if (const int chunk = first_lane_where(chunk_end > position);
        chunk * chunk_requests() > first) {
      first = chunk * chunk_requests();
      begin = __shfl_sync(kAllLanes, chunk_end - chunk_cost, chunk);
    }
#pragma unroll 1
    for (; first < params_.batch.size; first += kWarpSize) {
      const Request request = load_request(params_, first + lane_id());
      const uint32_t end = begin + running_sum(share_cost(params_, request).total);
      begin = __shfl_sync(kAllLanes, end, kWarpSize - 1);
      if (position >= begin) continue;
      __syncwarp();
      window_.requests[lane_id()] = request;
      window_.ends[lane_id()] = end;
      if (lane_id() == 0) window_.first_request = first;
      __syncwarp();
      return true;
    }
    return false;
  }

  const BatchParams& params_;
  ShareWindow& window_;
};

// The block's next item. A whole warp calls this, after the wait for the kernel that made the list.
FIL_DEVICE Work take_from_list(const BatchParams& params, bool is_first, int granule) {
  const Batch& batch = params.batch;
  int item = blockIdx.x;
  if (!is_first && lane_id() == 0) item = atomicAdd(&batch.list->next_item[blockIdx.y], 1);
  const int items = batch.list->items;
  item = uniform(item);
  const ListEntry* entry = batch.list->entries();
#pragma unroll 1
  for (unsigned count = batch.size; count > 1;) {
    const unsigned step = ceil_div<unsigned>(count, kWarpSize), own = lane_id() * step;
    const bool has_begun = own < count && own > 0 && entry[own].first_item <= item;
    const unsigned passed = __popc(__ballot_sync(kAllLanes, has_begun)) * step;
    entry += passed;
    count = min_of(step, count - passed);
  }
  if (item >= items) return {};
  const Work work = listed_item(params, *entry, item, granule);
  if (work.splits > 1 && lane_id() == 0) batch.merges[batch.share_merges + item] = work;
  return work;
}

}  // namespace flashinfer_lite
