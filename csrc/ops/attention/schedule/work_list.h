// The work list, for requests with many rows. Their time is that of the MMAs, and the tiles of one
// head must run together to share its keys in L2, which stream-K's ranges would prevent. So the
// requests are sorted by the keys of their longest item, and persistent blocks draw their items in
// that order, the longest first.
#pragma once

#include "ops/attention/schedule/item_grid.h"
#include "ops/attention/schedule/stream_k.h"

namespace flashinfer_lite {

inline constexpr int kListThreads = 256;
inline constexpr int kListWaves = 2;  // Split items number at most this many times the workers.

// A request that is left to stream-K has an entry without items.
struct alignas(16) ListEntry {
  int first_item;
  int first_split_item;  // The place of its first item among the items of all split requests.
  Request request;
  ItemGrid grid;
};

// Followed by an entry for each request of the batch. A first kernel leaves it in scratch memory,
// or each block makes its own in shared memory.
struct alignas(16) WorkList {
  int items, split_items;  // All items, and those of split requests.

  FIL_HOST_DEVICE ListEntry* entries() { return reinterpret_cast<ListEntry*>(this + 1); }
};

FIL_HOST_DEVICE constexpr int list_bytes(int requests) {
  return sizeof(WorkList) + sizeof(ListEntry) * requests;
}

// In scratch memory. The list's own kernel zeroes it. Where there is no such kernel, it holds
// whatever the memory held before, so block 0 zeroes it and then sets `mark` to tell the others.
struct alignas(16) ItemCounter {
  int drawn[2];  // For each slice of V's columns.
  uint64_t mark;
};

// The mark is cleared again by the last draw, so that a later call cannot find it. Its bits read as
// a NaN in every float type, and so are no tensor's leftovers either.
inline constexpr uint64_t kCounterIsReady = 0xfffb'7fd3'ffe9'7fc5;

FIL_HOST_DEVICE bool goes_to_list(const BatchParams& params, Request request) {
  return request.q_len > 0 && !goes_to_stream_k(params, request) &&
         (request.kv_len > 0 || !params.batch.is_shared_level);
}

FIL_HOST_DEVICE UnsplitWork listed_work(const BatchParams& params, Request request) {
  if (!goes_to_list(params, request)) return {};
  return unsplit_work(params, request, params.schedule.tile_rows, params.batch.work_list.key_bytes);
}

// A request is split as if it ran alone on a part of the workers, equal to its part of the cost.
FIL_HOST_DEVICE int listed_splits(const BatchParams& params, const UnsplitWork& work,
                                  int64_t total_cost) {
  if (params.batch.list_tasks == 0) return 1;  // No block would combine the splits.
  const int all = params.batch.work_list.workers;
  // The other cost is the host's guess, so it may take no more than two thirds of the workers.
  total_cost += min_of<int64_t>(params.batch.work_list.other_cost, 2 * total_cost);
  // Rounding must not take a worker from a request whose part is a whole number of them.
  const int workers = int(work.cost() * fast_reciprocal(total_cost) * all + 1e-3f);
  if (workers == 0) return 1;
  return splits_for_arithmetic(work, workers, all * fast_reciprocal(workers), kListWaves);
}

FIL_HOST_DEVICE ItemGrid listed_grid(const BatchParams& params, const UnsplitWork& work,
                                     int splits) {
  return item_grid(params.kv_heads, work, splits, 0, params.batch.work_list.l2_bytes);
}

FIL_HOST_DEVICE int split_item_of(const ListEntry& entry, int item) {
  return entry.first_split_item + item - entry.first_item;
}

FIL_HOST_DEVICE Work listed_item(const BatchParams& params, const ListEntry& entry, int item,
                                 int granule) {
  const QTile tile = q_tile(params, entry.grid, entry.request.q_len, item - entry.first_item);
  Work work = split_work(params, entry.request, tile, entry.grid.splits, granule);
  const int first_split = is_partial(params, work) ? split_item_of(entry, item) - tile.split : 0;
  work.first_state = params.batch.first_list_state + first_split * params.schedule.tile_rows;
  return work;
}

}  // namespace flashinfer_lite
