// Requests with many rows cost arithmetic, and must share their keys in L2. A first kernel lists
// them, the longest first, and blocks take the items in that order.
#pragma once

#include "core/item_grid.h"
#include "core/shares.h"

namespace flashinfer_lite {

inline constexpr int kBatchStepThreads = 256;
inline constexpr int kListWaves = 2;  // So split items number at most twice the workers.

struct alignas(16) ListEntry {
  int first_item;  // INT32_MAX past the last entry.
  int first_slot;  // If it is split: of its items among all that are.
  Request request;
  ItemGrid grid;
};

// In scratch memory, followed by an entry for each request of the batch.
struct alignas(128) WorkList {
  int items;
  int has_shares;    // Whether any request was left off the list.
  int next_item[2];  // For each slice of the value columns. A worker's first item is its number.

  FIL_HOST_DEVICE ListEntry* entries() { return reinterpret_cast<ListEntry*>(this + 1); }
};

struct ListParams {
  BatchParams attention;  // With the schedule of the kernel that will take the items.
  int workers, key_bytes, l2_bytes;
};

FIL_HOST_DEVICE bool goes_to_list(const BatchParams& params, Request request) {
  return request.q_len > 0 && !goes_to_shares(params, request);
}

FIL_HOST_DEVICE UnsplitWork listed_work(const ListParams& list, Request request) {
  return unsplit_work(list.attention, request, list.attention.schedule.tile_rows, list.key_bytes);
}

// As if the request had as large a part of the workers to itself as it has of the cost.
FIL_HOST_DEVICE int listed_splits(const ListParams& list, const UnsplitWork& work,
                                  int64_t total_cost) {
  const int workers = int(float(work.cost()) / float(total_cost) * list.workers);
  if (workers == 0) return 1;
  return splits_for_arithmetic(work, workers, float(list.workers) / workers, kListWaves);
}

FIL_HOST_DEVICE int slot_of(const ListEntry& entry, int item) {
  return entry.first_slot + item - entry.first_item;
}

FIL_HOST_DEVICE Work listed_item(const BatchParams& params, const ListEntry& entry, int item,
                                 int granule) {
  const RowTile tile = row_tile(params, entry.grid, entry.request.q_len, item - entry.first_item);
  Work work = split_work(params, entry.request, tile, entry.grid.splits, granule);
  const int first_split = work.splits > 1 ? slot_of(entry, item) - tile.split : 0;
  work.first_state = params.batch.first_list_state + first_split * params.schedule.tile_rows;
  return work;
}

}  // namespace flashinfer_lite
