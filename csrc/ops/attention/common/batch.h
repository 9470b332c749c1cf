// A batch of requests whose lengths and addresses are on the device.
#pragma once

#include <type_traits>

#include "ops/attention/common/pages.h"

namespace flashinfer_lite {

// See schedule/stream_k.h.
struct StreamKParams {
  int most_rows = 0;  // Requests with more rows go to the work list.
  int ranges = 0;
  FastDivisor row_tiles;     // Tiles of rows that run side by side, for each KV head.
  FastDivisor range_blocks;  // Blocks that take the same range: those tiles for all KV heads.
  FastDivisor pass_rows;     // The rows of one KV head in those tiles.
  int granule_log2 = 0;      // The keys in a granule, which is the unit of the next three.
  int start_cost = 0;        // Of starting on a request.
  int longest_uncut = 0;     // Passes up to this long are not worth cutting.
  int shortest_range_log2 = 0;
};

// See schedule/work_list.h.
struct WorkListParams {
  int workers = 0;  // Persistent blocks, or pairs of them.
  int key_bytes = 0, l2_bytes = 0;
  int other_cost = 0;  // Of a kernel that runs beside this one, for which it leaves SMs free.
  bool is_made_by_each_block = false;  // Otherwise a kernel of its own makes it.
};

// See mask/tile_lists.h.
struct MaskTiles {
  uint32_t* bits = nullptr;
  uint32_t* lists = nullptr;
  int list_pitch = 0;  // In entries.
  int tile_keys = 0;
};

// What one block of the combine kernel does: its part of a tile whose keys were split.
struct alignas(16) CombineTask {
  int kv_head, first_row, rows, q_start;
  int splits, first_state;
  int part, parts;

  bool operator==(const CombineTask&) const = default;
};

// Each split from work.first_combiner on posts `copies` tasks.
FIL_HOST_DEVICE CombineTask combine_task(const Work& work, int copy = 0, int copies = 1) {
  const QTile& tile = work.tile;
  return {.kv_head = tile.kv_head,
          .first_row = tile.first_row,
          .rows = tile.rows,
          .q_start = work.request.q_start,
          .splits = work.splits,
          .first_state = work.first_state,
          .part = (tile.split - work.first_combiner) * copies + copy,
          .parts = (work.splits - work.first_combiner) * copies};
}

inline constexpr int kCombineThreads = 256;

// Under a grid with q_indptr, a warp has a lane for each request, and two for the padding
// tokens before the first and after the last.
inline constexpr int kMostRaggedGridRequests = kWarpSize - 2;

struct WorkList;
struct ItemCounter;

struct Batch {
  int size = 0;
  Indices q_indptr;
  int request_tokens = 0;  // Without q_indptr.
  // A request's part of a table's row or, without a table, of a page's slots. The default is all.
  Indices kv_begins, kv_ends;
  int kv_extent = 0;
  int most_kv_end = 0;            // That is kv_extent, unless sums_kv_lens.
  Indices kv_lens;                // Without it, the keys fill that part.
  bool has_kv_indptr = false;     // kv_begins and kv_ends are views of it.
  bool counts_last_page = false;  // kv_lens has the keys of the last page alone.
  // kv_begins and kv_ends are views of the running sums of the lengths, beside a block table. Each
  // request then starts its row of the table.
  bool sums_kv_lens = false;
  KvPages pages;
  FastDivisor request_items;  // The blocks of each request, under a fixed grid without q_indptr.
  StreamKParams stream_k;
  WorkListParams work_list;
  WorkList* list = nullptr;
  ItemCounter* counter = nullptr;
  // One task for each stream-K block, and then those of the work list.
  CombineTask* combine_tasks = nullptr;
  int stream_k_tasks = 0, list_tasks = 0;
  int first_list_state = 0, states = 0;  // Slots for partial states, in the same order.
  // The stream-K kernel runs beside the work list's, so it skips the PDL wait at its start.
  bool overlaps_list = false;
  bool has_combine_kernel = false;  // That also writes idle rows and reports bad metadata.
  // The requests are groups of another batch's tokens, over keys that they share: see
  // shared_prefix/level.h. Every result is then a partial state.
  bool is_shared_level = false;
  const bool* token_joins = nullptr;  // Whether each token sees those keys. The default is true.

  // When q has an axis of requests: the gap from the end of one's tokens to the start of the
  // next's.
  int64_t q_gap = 0, q_tail_gap = 0, mask_gap = 0;
  HeadRows q_tail, k_tail;    // For MLA.
  Indices mask_indptr;        // Without it, a mask covers each request's newest keys.
  int64_t mask_extent = 0;    // Elements of the mask with mask_indptr, or else its columns.
  int mask_element_bits = 0;  // It stays 0 for the mask of a single request.
  MaskTiles mask_tiles;

  // [request][slot + 1]: how many slots of a padded K and V before this one hold padding.
  Indices pad_counts;
  int64_t pad_row_stride = 0;  // In bytes.
};

// q_len counts the tokens of all requests, and kv_capacity is the most keys of any.
struct BatchParams : AttentionParams {
  Batch batch;
};

template <bool kBatched>
using ParamsFor = std::conditional_t<kBatched, BatchParams, AttentionParams>;

// The q_len of a request whose metadata points outside a tensor. It gets no work, and some kernel
// of the call stops at it.
inline constexpr int kBadRequest = -1;

FIL_HOST_DEVICE bool mask_covers(const BatchParams& params, Request request) {
  const Batch& batch = params.batch;
  if (!batch.mask_indptr) return request.q_len <= batch.mask_extent;
  const uint64_t start = batch.mask_indptr.at_or(request.index, 0);
  const bool is_negative = !batch.mask_indptr.is_int64 && start > INT32_MAX;
  return !is_negative && start <= uint64_t(batch.mask_extent) &&
         int64_t{request.q_len} * request.kv_len <=
             int64_t(batch.mask_extent - start) * batch.mask_element_bits;
}

// Past the batch's end, an empty request.
template <bool kMayHaveMask = true>
FIL_HOST_DEVICE Request load_request(const BatchParams& params, int index) {
  const Batch& batch = params.batch;
  if (index >= batch.size) return {};
  const uint32_t unit = batch.pages.entry_slots;
  const Index q_begin = batch.q_indptr.at_or(index, index * batch.request_tokens);
  const Index q_end = batch.q_indptr.at_or(index + 1, (index + 1) * batch.request_tokens);
  const Index begin = batch.kv_begins.at_or(index, 0);
  const Index end = batch.kv_ends.at_or(index, batch.kv_extent);
  const Index length = batch.kv_lens.at_or(index, unit);

  const uint32_t units = end.low - begin.low;
  const bool has_length = batch.kv_lens && !batch.counts_last_page;
  const uint64_t kv_len = has_length  ? length.low
                          : units > 0 ? uint64_t{units - 1} * unit + length.low
                                      : 0;
  const Request request{int(q_end.low - q_begin.low), int(kv_len), index, int(q_begin.low),
                        batch.sums_kv_lens ? 0 : int(begin.low)};
  // Without short circuits, whose branches would make the loads wait for each other.
  const bool is_valid = ((q_begin.high | q_end.high | begin.high | end.high | length.high) == 0) &
                        (q_begin.low <= q_end.low) & (q_end.low <= uint32_t(params.q_len)) &
                        (begin.low <= end.low) & (end.low <= uint32_t(batch.most_kv_end)) &
                        (kv_len <= uint64_t{units} * unit) &
                        (kv_len <= uint32_t(params.kv_capacity));
  return is_valid && (!kMayHaveMask || !batch.mask_element_bits || mask_covers(params, request))
             ? request
             : Request{kBadRequest};
}

// The tokens before the first request (side 0) or after the last, as a request without keys.
FIL_HOST_DEVICE Request padding_tokens(const BatchParams& params, int side, int edge) {
  return {side ? params.q_len - edge : edge, 0, params.batch.size, side * edge};
}

// Whether any of these keys is padding. They lie within the request's length.
FIL_HOST_DEVICE bool holds_padding(const Batch& batch, Request request, KeyRange keys) {
  Indices counts = batch.pad_counts;
  counts.data += request.index * batch.pad_row_stride;
  return counts.at_or(request.kv_start + keys.begin, 0).low !=
         counts.at_or(request.kv_start + keys.end, 0).low;
}

FIL_HOST_DEVICE int rows_of(const AttentionParams& params, Request request) {
  return request.q_len * params.group.value();
}

// The rest of this file overloads the last functions of work.h for batches.

// Padding tokens belong to no request, and get no sink.
FIL_HOST_DEVICE bool takes_sinks(const BatchParams& params, const Work& work) {
  return work.tile.split == 0 && work.request.index < params.batch.size;
}

FIL_HOST_DEVICE bool needs_combining(const Batch& batch, int splits) {
  return splits + batch.is_shared_level > 1;
}

FIL_HOST_DEVICE bool is_partial(const BatchParams& params, const Work& work) {
  return needs_combining(params.batch, work.splits);
}

FIL_HOST_DEVICE int destination(const BatchParams& params, const Work& work, int row) {
  return is_partial(params, work) ? work.first_state + row * work.splits + work.tile.split
                                  : output_row(params, work.request, work.tile.query(params, row));
}

template <bool kTail = false>
FIL_HOST_DEVICE const char* query_address(const BatchParams& params, Request request,
                                          QueryRow row) {
  const Batch& batch = params.batch;
  return (kTail ? batch.q_tail : params.q).row(request.q_start + row.token, row.head) +
         request.index * (kTail ? batch.q_tail_gap : batch.q_gap);
}

FIL_HOST_DEVICE RequestMask mask_of(const BatchParams& params, Request request) {
  const Batch& batch = params.batch;
  const CustomMask& mask = params.mask;
  if (!batch.mask_element_bits)
    return mask_of(static_cast<const AttentionParams&>(params), request);
  if (batch.mask_indptr) {
    const int64_t start = batch.mask_indptr.at_or(request.index, 0);
    return {start * batch.mask_element_bits * mask.key_stride,
            request.kv_len * mask.key_stride,
            {0, request.kv_len}};
  }
  const int first_key = request.position(0);
  return {request.q_start * mask.token_stride + request.index * batch.mask_gap -
              first_key * mask.key_stride,
          mask.token_stride,
          {first_key, request.kv_len}};
}

}  // namespace flashinfer_lite
