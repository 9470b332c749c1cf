// Stream-K, for requests with few rows, whose time is that of reading their keys. The requests are
// laid end to end, each as a fixed cost for starting on it and then its keys, and that line is cut
// into equal ranges. The blocks of one range differ in KV head and tile of rows, so they read the
// same pages at the same time. A request with more rows than they hold lies on the line several
// times, once for each pass.
#pragma once

#include "base/approximate.h"
#include "ops/attention/common/batch.h"

namespace flashinfer_lite {

inline constexpr int kMostRanges = 1024;

// Of one request or of many. Costs are counted in granules of keys, which the planner makes so
// large that their sum stays below kMaxExtent.
struct StreamKCost {
  uint32_t passes = 0, total = 0;
};

FIL_HOST_DEVICE bool goes_to_stream_k(const BatchParams& params, Request request) {
  return request.q_len > 0 && rows_of(params, request) <= params.batch.stream_k.most_rows;
}

FIL_HOST_DEVICE uint32_t pass_cost(const BatchParams& params, Request request) {
  const StreamKParams& stream_k = params.batch.stream_k;
  return stream_k.start_cost +
         ((request_keys(params, request).size() - 1) >> stream_k.granule_log2) + 1;
}

// A request without keys costs nothing, since the combine kernel writes its rows.
FIL_HOST_DEVICE StreamKCost stream_k_cost(const BatchParams& params, Request request) {
  if (!goes_to_stream_k(params, request) || request.kv_len == 0) return {};
  const uint32_t passes =
      params.batch.stream_k.pass_rows.divide(rows_of(params, request) - 1).quotient + 1;
  return {passes, passes * pass_cost(params, request)};
}

// Range r of `count` begins at r * total / count, rounded down.
class RangeCuts {
 public:
  RangeCuts() = default;

  FIL_HOST_DEVICE RangeCuts(const StreamKParams& stream_k, StreamKCost cost) : total_(cost.total) {
    const uint32_t most =
        clamp_to<uint32_t>(total_ >> stream_k.shortest_range_log2, 1, stream_k.ranges);
    // If all passes are equally long, `even` ranges cut each of them alike or cut none, which is
    // worth leaving a sixteenth of the blocks idle.
    const uint32_t passes = clamp_to(cost.passes, 1u, 1u << 19);
    const uint32_t each = small_quotient(passes + most - 1, most);
    const uint32_t even =
        each == 1 ? small_quotient(most, passes) * passes : small_quotient(passes + each - 1, each);
    count_ = 16 * even >= 15 * most ? even : most;
    whole_ = total_ / count_;
    rest_ = total_ - whole_ * count_;
  }

  FIL_HOST_DEVICE uint32_t count() const { return count_; }
  FIL_HOST_DEVICE uint32_t length() const { return whole_; }

  // Ranges past the last are empty.
  FIL_HOST_DEVICE uint32_t begin(uint32_t range) const {
    range = min_of(range, count_);
    return range * whole_ + small_quotient(range * rest_, count_);
  }

  FIL_HOST_DEVICE uint32_t range_at(uint32_t position) const {
    const uint32_t guess = position * fast_reciprocal(total_) * count_;  // Off by one at most.
    return guess - (begin(guess) > position) + (begin(guess + 1) <= position);
  }

 private:
  uint32_t total_, count_, whole_, rest_;
};

struct StreamKBlock {
  int range;
  int member;  // Among the blocks of that range. It stands for a KV head and a tile of rows.
};

FIL_HOST_DEVICE StreamKBlock stream_k_block(const StreamKParams& stream_k, int block) {
  const auto [range, member] = stream_k.range_blocks.divide(block);
  return {range, member};
}

// Returns the block's work in the pass that `position` lies in, and moves `position` past that
// pass. The request begins at `request_begin` on the line. A tile without rows means no work.
FIL_HOST_DEVICE Work stream_k_work(const BatchParams& params, const RangeCuts& cuts,
                                   StreamKBlock block, Request request, uint32_t request_begin,
                                   uint32_t& position) {
  const StreamKParams& stream_k = params.batch.stream_k;
  const uint32_t cost = pass_cost(params, request), done = position - request_begin;
  const uint32_t pass = done < cost ? 0 : done / cost;
  const uint32_t pass_end = request_begin + (pass + 1) * cost;
  const uint32_t keys_begin = pass_end - cost + stream_k.start_cost;
  uint32_t begin = max_of(position, keys_begin),
           end = min_of(pass_end, cuts.begin(block.range + 1));
  // A short pass goes uncut to the range that has its middle, unless ranges are shorter still.
  const bool is_uncut =
      params.is_batch_invariant ||
      (cost - stream_k.start_cost <= uint32_t(stream_k.longest_uncut) && cost <= 2 * cuts.length());
  if (is_uncut) {
    const uint32_t middle = pass_end - 1 - cost / 2;
    end = position <= middle && middle < end ? pass_end : 0;
    begin = keys_begin;
  }
  position = pass_end;

  const int tile_rows = params.schedule.tile_rows;
  const auto [kv_head, row_tile] = stream_k.row_tiles.divide(block.member);
  const int first_row = pass * stream_k.pass_rows.value() + row_tile * tile_rows;
  const int rows = min_of(tile_rows, rows_of(params, request) - first_row);
  if (begin >= end || rows <= 0) return {};

  const int first_range = is_uncut ? block.range : cuts.range_at(keys_begin);
  const int last_range = is_uncut ? block.range : cuts.range_at(pass_end - 1);
  const QTile tile{kv_head, block.range - first_range, first_row, rows};
  const auto key_at = [&](uint32_t cut) {
    return request_keys(params, request).begin + int((cut - keys_begin) << stream_k.granule_log2);
  };
  const auto cut = [&](KeyRange keys) { return keys & KeyRange{key_at(begin), key_at(end)}; };
  // At most one cut pass begins in each range, and it has at most twice as many splits as it has
  // ranges to itself, so these slots for partial states never overlap. A block posts a combine task
  // only for its first work, which the first split is not if the pass begins inside its range.
  return {request,
          tile,
          tile_keys(params, request, tile, cut),
          last_range - first_range + 1,
          2 * (block.member * stream_k.ranges + first_range) * tile_rows,
          cuts.begin(first_range) < pass_end - cost};
}

// In shared memory: what a block knows of the batch, and how far it has come in its range.
template <int kRequests>
struct StreamKState {
  StreamKCost chunks[kWarpSize];  // Of equally many requests each.
  Request requests[kRequests];    // If the batch has no more than these.
  RangeCuts cuts;
  uint32_t position, end;
  int first_request;     // Of the 32 requests that were looked at last.
  uint32_t first_begin;  // Where that request begins on the line.
};

// That state for the warp kernel, with the block's next works.
struct StreamKWorks {
  StreamKState<256> state;
  Work works[kWarpSize];
  int count;
};

}  // namespace flashinfer_lite
