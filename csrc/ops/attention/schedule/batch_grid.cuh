// How a block finds its one work item of a batch, under a fixed grid or a cluster grid.
#pragma once

#include "ops/attention/common/stop.cuh"
#include "ops/attention/schedule/cluster_grid.h"
#include "ptx/reduce.cuh"

namespace flashinfer_lite {

// Where the place of a request's blocks depends on device metadata, each lane reads one request,
// and the two lanes after those stand for the padding tokens at both ends. Otherwise every lane
// reads the block's own request. The first read is speculative. Whole warps call these.
template <int kTileRows, int kTileKeys, bool kMayHaveMask, bool kMayCluster>
class BatchGrid {
 public:
  FIL_DEVICE explicit BatchGrid(const BatchParams& params) : params_(params), own_(load()) {}

  // The work item has no rows if the grid is larger than the batch needs.
  FIL_DEVICE Work find() const {
    const ItemGrid& grid = params_.schedule.grid;
    Item item{.splits = grid.splits};
    if (is_cluster_grid()) {
      item = find_in_cluster_grid();
    } else if (params_.batch.q_indptr) {
      item.tile = q_tile(params_, blockIdx.x);
      const int rows = round_up<unsigned>(own_rows(), kTileRows), end = prefix_sum(rows);
      const int lane = first_lane_where(end > item.tile.first_row);
      take_from(lane, item.tile.first_row - __shfl_sync(kAllLanes, end - rows, lane), item);
    } else {
      const auto [index, place] = params_.batch.request_items.divide(blockIdx.x);
      const int tokens = params_.batch.request_tokens;
      item.request = {tokens, int(warp_uniform(own_.kv_len)), index, index * tokens, own_.kv_start};
      item.tile = q_tile(params_, grid, tokens, place);
    }
    return split_work(params_, item.request, item.tile, item.splits, kTileKeys);
  }

  // After the PDL wait. Returns whether this lane's request has changed.
  FIL_DEVICE bool reload() {
    const Request speculated = own_;
    own_ = load();
    check(__all_sync(kAllLanes, own_.q_len != kBadRequest), params_);
    return own_ != speculated;
  }

 private:
  struct Item {
    Request request;
    QTile tile;
    FastDivisor splits;
  };

  FIL_DEVICE bool is_cluster_grid() const {
    return kMayCluster && params_.schedule.largest_share > 0;
  }
  FIL_DEVICE int own_rows() const { return max_of(rows_of(params_, own_), 0); }

  FIL_DEVICE Request load() const {
    const Batch& batch = params_.batch;
    const bool by_lanes = is_cluster_grid() || batch.q_indptr;
    const Request request = load_request<kMayHaveMask>(
        params_, by_lanes ? lane_id() : batch.request_items.divide(blockIdx.x).quotient);
    if (!batch.q_indptr) return request;
    const int side = lane_id() - batch.size, begin = warp_uniform(request.q_start);
    const int end =
        __shfl_sync(kAllLanes, request.q_start + max_of(request.q_len, 0), batch.size - 1);
    return unsigned(side) < 2 ? padding_tokens(params_, side, side ? end : begin) : request;
  }

  // Gives the item the request of `lane`, if that is not -1, and its tile from `first_row` on.
  FIL_DEVICE void take_from(int lane, int first_row, Item& item) const {
    const auto theirs = [&](int value) { return __shfl_sync(kAllLanes, value, lane); };
    item.request = {theirs(own_.q_len), theirs(own_.kv_len), theirs(own_.index),
                    theirs(own_.q_start), theirs(own_.kv_start)};
    item.tile.first_row = first_row;
    item.tile.rows = lane < 0 ? 0 : min_of(kTileRows, rows_of(params_, item.request) - first_row);
  }

  FIL_DEVICE Item find_in_cluster_grid() const {
    const int tiles = ceil_div<unsigned>(own_rows(), kTileRows) * params_.kv_heads;
    const int keys = request_keys(params_, own_).size();
    const float all_keys = sum_over_lanes(__fmul_rn(tiles, keys), kWarpSize);
    const int own_log2 = cluster_splits_log2(params_.schedule, keys, all_keys);
    const uint64_t own = in_class(own_log2, tiles << own_log2), through_own = prefix_sum(own);
    const uint64_t all = __shfl_sync(kAllLanes, through_own, kWarpSize - 1);
    const unsigned own_place = blockIdx.x - first_block(own_log2, through_own - own, all);

    const int lane = first_lane_where(own_place < tiles << own_log2);
    const int place = __shfl_sync(kAllLanes, own_place, lane);
    const int splits_log2 = __shfl_sync(kAllLanes, own_log2, lane);
    const auto [row_tile, kv_head] =
        params_.schedule.grid.section_heads.divide(place >> splits_log2);
    Item item{.tile = {kv_head, place & (1 << splits_log2) - 1},
              .splits = FastDivisor(1 << splits_log2)};
    take_from(lane, row_tile * kTileRows, item);
    return item;
  }

  const BatchParams& params_;
  Request own_;
};

}  // namespace flashinfer_lite
