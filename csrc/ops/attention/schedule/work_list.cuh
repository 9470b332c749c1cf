// How the work list is made, and how blocks draw its items. A tile without rows means that there is
// no more.
#pragma once

#include "base/elements.cuh"
#include "ops/attention/schedule/work_list.h"
#include "ptx/global_memory.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/named_barrier.cuh"

namespace flashinfer_lite {

// Sorts kRequests requests at a time, by counting for each how many are longer. That is order
// enough for the blocks to end on short items. It lives in shared memory. The block's first
// kRequests threads call each function, and bring a request each.
template <int kRequests, int kBarrier>
class ListBuilder {
 public:
  FIL_DEVICE int64_t total_cost(int64_t own) {
    FIL_UNROLL
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      own += __shfl_xor_sync(kAllLanes, own, distance);
    }
    warp_costs_[threadIdx.x / kWarpSize] = own;
    sync();
    int64_t total = 0;
    for (int64_t cost : warp_costs_) total += cost;
    return total;
  }

  // Adds the requests from `first` on to the list.
  FIL_DEVICE void append(const BatchParams& params, WorkList& list, int first, Request request,
                         const UnsplitWork& work, int64_t total_cost) {
    const int count = min_of(params.batch.size - first, kRequests), index = threadIdx.x;
    ListEntry entry{first > 0 ? list.items : 0, first > 0 ? list.split_items : 0, request};
    Candidate own{};
    if (work.blocks > 0) {
      const int splits = listed_splits(params, work, total_cost), items = work.blocks * splits;
      entry.grid = listed_grid(params, work, splits);
      own = {entry.grid.splits.divide(work.longest_keys).quotient, items,
             needs_combining(params.batch, splits) ? items : 0};
    }
    if (index < count) candidates_[index] = own;
    sync();
    int rank = 0;
#pragma unroll 4
    for (int place = warp_uniform(index) < count ? count - 1 : -1; place >= 0; --place) {
      const Candidate other = candidates_[place];
      // A request goes behind the longer ones, and behind equally long ones of a lower index.
      if (other.keys - own.keys < (place >= index)) continue;
      ++rank;
      entry.first_item += other.items;
      entry.first_split_item += other.split_items;
    }
    // An assignment of the struct would be compiled to stores of single bytes.
    using Words = Vector<uint4, sizeof(ListEntry) / sizeof(uint4)>;
    if (index < count)
      reinterpret_cast<Words*>(list.entries())[first + rank] = bits_as<Words>(entry);
    if (index < count && rank == count - 1) {
      list.items = entry.first_item + own.items;
      list.split_items = entry.first_split_item + own.split_items;
    }
    sync();
  }

 private:
  struct alignas(16) Candidate {
    int keys, items, split_items;
  };

  static FIL_DEVICE void sync() { NamedBarrier{kBarrier, kRequests}.sync(); }

  Candidate candidates_[kRequests];
  int64_t warp_costs_[kRequests / kWarpSize];
};

// The combine kernel's blocks are divided evenly among the split items.
FIL_DEVICE int tasks_per_split_item(const Batch& batch, const WorkList& list) {
  return min_of<int>(small_quotient(batch.list_tasks, max_of(list.split_items, 1)), kWarpSize);
}

struct ListedItem {
  Work work;
  int split_item;  // Its place among the items of split requests, if it is one.

  // One warp of the block that takes the item calls this, so that its splits get combined.
  FIL_DEVICE void post_combine_tasks(const Batch& batch, const WorkList& list) const {
    if (!needs_combining(batch, work.splits)) return;
    if (const int copies = tasks_per_split_item(batch, list); lane_id() < copies) {
      batch.combine_tasks[batch.stream_k_tasks + split_item * copies + lane_id()] =
          combine_task(work, lane_id(), copies);
    }
  }
};

// A search over the entries, 32 ways at a time. A whole warp calls this.
FIL_DEVICE ListedItem find_item(const BatchParams& params, WorkList& list, int item, int granule) {
  const ListEntry* entry = list.entries();
  const int items = list.items;
  FIL_ROLLED
  for (unsigned count = params.batch.size; count > 1;) {
    const unsigned step = ceil_div<unsigned>(count, kWarpSize), own = lane_id() * step;
    const bool has_begun = own < count && own > 0 && entry[own].first_item <= item;
    const unsigned passed = __popc(__ballot_sync(kAllLanes, has_begun)) * step;
    entry += passed;
    count = min_of(step, count - passed);
  }
  if (item >= items) return {};
  return {listed_item(params, *entry, item, granule), split_item_of(*entry, item)};
}

// For the combine kernel's blocks that no split item needs.
FIL_DEVICE void clear_spare_tasks(const Batch& batch, const WorkList& list, int thread,
                                  int threads) {
  FIL_ROLLED
  for (int index = list.split_items * tasks_per_split_item(batch, list) + thread;
       index < batch.list_tasks; index += threads) {
    batch.combine_tasks[batch.stream_k_tasks + index] = {};
  }
}

// One thread of block 0 calls this after the PDL wait, if the blocks make the list themselves.
FIL_DEVICE void open_counter(ItemCounter& counter) {
  counter.drawn[0] = 0;
  store_release(&counter.mark, kCounterIsReady);
}

// Blocks start in order, so block 0 is running by now, and has almost always got there already.
// A whole warp calls this, since ptxas takes a warp for diverged after a loop of one lane.
FIL_DEVICE void wait_for_counter(const ItemCounter& counter) {
  while (warp_uniform(load_acquire(&counter.mark) != kCounterIsReady)) __nanosleep(100);
}

// A worker's first item is the one of its own number. For each later one, a whole warp calls this.
FIL_DEVICE int draw_item(const Batch& batch, const WorkList& list, bool must_wait = false) {
  const int items = warp_uniform(list.items), workers = batch.work_list.workers;
  if (items <= workers) return items;
  if (must_wait) wait_for_counter(*batch.counter);
  int drawn = 0;
  if (lane_id() == 0) {
    drawn = atomicAdd(&batch.counter->drawn[blockIdx.y], 1);
    // Each item ends in one draw, so after this one nobody looks at the counter again.
    if (drawn == items - 1) batch.counter->mark = 0;
  }
  return workers + warp_uniform(drawn);
}

// A whole warp calls this.
FIL_DEVICE Work take_item(const BatchParams& params, WorkList& list, int item, int granule) {
  const ListedItem found = find_item(params, list, item, granule);
  found.post_combine_tasks(params.batch, list);
  return found.work;
}

}  // namespace flashinfer_lite
