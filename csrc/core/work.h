// Which keys a query sees, and which rows and keys a work item takes.
#pragma once

#include "core/attention_params.h"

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

  FIL_HOST_DEVICE int position(int token) const { return token + kv_len - q_len; }
};

// Both ends never decrease with the token.
FIL_HOST_DEVICE KeyRange visible_keys(const AttentionParams& params, Request request, int token) {
  const int position = request.position(token);
  return {params.window_left >= 0 ? max_of(position - params.window_left, 0) : 0,
          params.causal ? position + 1 : request.kv_len};
}

// Near-equal parts that start a whole number of granules after keys.begin.
FIL_HOST_DEVICE KeyRange split_of(KeyRange keys, int split, FastDivisor splits, int granule) {
  const auto [each, longer] = splits.divide(ceil_div(keys.size(), granule));
  const int begin = keys.begin + (split * each + min_of(split, longer)) * granule;
  return {begin, min_of(begin + (each + (split < longer)) * granule, keys.end)};
}

struct QueryRow {
  int token, head;
};

// The part of a work item that follows from shapes alone.
struct RowTile {
  int kv_head, split;
  int first_row, rows;

  // Rows past the last repeat it, so that padding rows compute on valid addresses.
  FIL_HOST_DEVICE QueryRow query(const AttentionParams& params, int row) const {
    const auto [token, member] = params.group.divide(first_row + min_of(row, rows - 1));
    return {token, kv_head * params.group.value() + member};
  }
};

// Under a causal mask the last rows take longest. The last section of heads starts with them, and
// the sections before it alternate, so that lengths never jump and the shortest items come last.
FIL_HOST_DEVICE RowTile row_tile(const AttentionParams& params, int item) {
  const Schedule& schedule = params.schedule;
  const auto [unsplit, split] = schedule.splits.divide(item);
  const auto [tile_of_call, head_of_section] = schedule.section_heads.divide(unsplit);
  const auto [section, place] = schedule.row_tiles.divide(tile_of_call);
  const bool descends = (section ^ schedule.last_section) % 2 == 0;
  const int first_row =
      (descends ? schedule.row_tiles.value() - 1 - place : place) * schedule.tile_rows;
  return {section * schedule.section_heads.value() + head_of_section, split, first_row,
          min_of(schedule.tile_rows, params.q_len * params.group.value() - first_row)};
}

struct TileKeys {
  KeyRange any;    // Seen by some row of the tile: these are loaded.
  KeyRange every;  // Seen by all of its rows: these need no mask.
};

FIL_HOST_DEVICE TileKeys tile_keys(const AttentionParams& params, Request request,
                                   const RowTile& tile, int granule) {
  const KeyRange first = visible_keys(params, request, tile.query(params, 0).token);
  const KeyRange last = visible_keys(params, request, tile.query(params, tile.rows).token);
  const KeyRange any =
      split_of({first.begin, last.end}, tile.split, params.schedule.splits, granule);
  return {any, any & first & last};
}

}  // namespace flashinfer_lite
