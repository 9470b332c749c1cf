// Which keys a query sees, and which rows and keys a work item takes. A row is a (token, query
// head) pair of one KV head, as in packed GQA. A work item is one Q tile against one split of its
// keys.
#pragma once

#include "ops/attention/params.h"

namespace flashinfer_lite {

// [begin, end), which is empty when end <= begin.
struct KeyRange {
  int begin, end;

  FIL_HOST_DEVICE int size() const { return max_of(end - begin, 0); }
  FIL_HOST_DEVICE bool contains(int key) const { return key >= begin && key < end; }
  FIL_HOST_DEVICE KeyRange operator&(KeyRange other) const {
    return {max_of(begin, other.begin), min_of(end, other.end)};
  }
};

// One sequence: its queries are the last q_len positions of its kv_len keys.
struct Request {
  int q_len, kv_len;
  int index = 0, q_start = 0, kv_start = 0;  // Its place in a batch.

  FIL_HOST_DEVICE int position(int token) const { return token + kv_len - q_len; }
  bool operator==(const Request&) const = default;
};

// The causal mask and the sliding window. Neither end decreases from one token to the next.
FIL_HOST_DEVICE KeyRange visible_keys(const AttentionParams& params, Request request, int token) {
  const int position = request.position(token);
  return {params.window_left >= 0 ? max_of(position - params.window_left, 0) : 0,
          min_of(position + params.window_right + 1, request.kv_len)};
}

// The keys that any of the request's queries may see. The others may hold anything, even NaN.
FIL_HOST_DEVICE KeyRange request_keys(const AttentionParams& params, Request request) {
  return {visible_keys(params, request, 0).begin, request.kv_len};
}

// Split-KV: one of `splits` near-equal ranges, which start at multiples of `granule` keys from
// keys.begin.
FIL_HOST_DEVICE KeyRange split_of(KeyRange keys, int split, FastDivisor splits, int granule) {
  const auto [each, longer] = splits.divide(ceil_div(keys.size(), granule));
  const int begin = keys.begin + (split * each + min_of(split, longer)) * granule;
  return {begin, min_of(begin + (each + (split < longer)) * granule, keys.end)};
}

struct QueryRow {
  int token, head;
};

// A work item's Q tile and the number of its split. Neither depends on the KV length.
struct QTile {
  int kv_head, split;
  int first_row, rows;

  bool operator==(const QTile&) const = default;

  // Rows past the last repeat it, so that padding rows compute on valid addresses.
  FIL_HOST_DEVICE QueryRow query(const AttentionParams& params, int row) const {
    const auto [token, member] = params.group.divide(first_row + min_of(row, rows - 1));
    return {token, kv_head * params.group.value() + member};
  }
};

// The Q tile of work item number `item`. KV heads run in sections whose K and V fit L2. Under a
// causal mask the last Q tiles take longest, so the last section runs them first, and the sections
// before it alternate direction. Neighbouring items then take similar times, and the shortest come
// last.
FIL_HOST_DEVICE QTile q_tile(const AttentionParams& params, const ItemGrid& grid, int q_len,
                             int item) {
  const int tile_rows = params.schedule.tile_rows;
  const auto [unsplit, split] = grid.splits.divide(item);
  const auto [tile_of_call, head_of_section] = grid.section_heads.divide(unsplit);
  const auto [section, place] = grid.row_tiles.divide(tile_of_call);
  const bool descends = (section ^ grid.last_section) % 2 == 0;
  const int first_row = (descends ? grid.row_tiles.value() - 1 - place : place) * tile_rows;
  return {section * grid.section_heads.value() + head_of_section, split, first_row,
          min_of(tile_rows, q_len * params.group.value() - first_row)};
}

FIL_HOST_DEVICE QTile q_tile(const AttentionParams& params, int item) {
  return q_tile(params, params.schedule.grid, params.q_len, item);
}

struct TileKeys {
  KeyRange any;    // Seen by some row of the tile: these are loaded.
  KeyRange every;  // Seen by all of its rows: these need no mask.
};

// cut() receives all keys that the Q tile sees, and returns those of this work item's split.
template <class Cut>
FIL_HOST_DEVICE TileKeys tile_keys(const AttentionParams& params, Request request,
                                   const QTile& tile, Cut cut) {
  const KeyRange first = visible_keys(params, request, tile.query(params, 0).token);
  const KeyRange last = visible_keys(params, request, tile.query(params, tile.rows).token);
  const KeyRange any = cut(KeyRange{first.begin, last.end});
  return {any, any & first & last};
}

// A work item.
struct Work {
  Request request;
  QTile tile;
  TileKeys keys;
  int splits;
  // In a batch: the index of the Q tile's first partial state in scratch memory, and the first of
  // its splits that is given a block of the combine kernel.
  int first_state, first_combiner;
};

FIL_HOST_DEVICE Work split_work(const AttentionParams& params, Request request, const QTile& tile,
                                FastDivisor splits, int granule) {
  const auto cut = [&](KeyRange keys) { return split_of(keys, tile.split, splits, granule); };
  return {request, tile, tile_keys(params, request, tile, cut), splits.value()};
}

FIL_HOST_DEVICE int output_row(const AttentionParams& params, Request request, QueryRow row) {
  return (request.q_start + row.token) * params.query_heads + row.head;
}

// ops/attention/common/batch.h overloads the rest of this file for batches.

// The sink must count once in a row's sum, so only its first split takes it.
FIL_HOST_DEVICE bool takes_sinks(const AttentionParams&, const Work& work) {
  return work.tile.split == 0;
}

// Whether the work item writes partial states to scratch memory, for a combine kernel to merge.
FIL_HOST_DEVICE bool is_partial(const AttentionParams& params, const Work&) {
  return params.schedule.merge == SplitMerge::kKernel;
}

// The index of a Q tile's row among the partial states, or else among the output's rows.
FIL_HOST_DEVICE int destination(const AttentionParams& params, const Work& work, int row) {
  const int index = output_row(params, work.request, work.tile.query(params, row));
  return is_partial(params, work) ? index * work.splits + work.tile.split : index;
}

FIL_HOST_DEVICE const char* query_address(const AttentionParams& params, Request, QueryRow row) {
  return params.q.row(row.token, row.head);
}

// A request's custom mask. For a key in `keys`, its bit has the index
// origin + token * token_stride + key * params.mask.key_stride. Earlier keys are always visible.
struct RequestMask {
  int64_t origin, token_stride;
  KeyRange keys;
};

FIL_HOST_DEVICE RequestMask mask_of(const AttentionParams& params, Request) {
  return {0, params.mask.token_stride, {0, params.kv_capacity}};
}

}  // namespace flashinfer_lite
