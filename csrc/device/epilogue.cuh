// Where a softmax state ends up: in the output, or in scratch memory for the merge kernel.
#pragma once

#include "core/work.h"
#include "device/softmax.cuh"

namespace flashinfer_lite {

using MergeState = SoftmaxState<kMergeWidth>;

FIL_DEVICE int output_row(const AttentionParams& params, QueryRow row) {
  return row.token * params.query_heads + row.head;
}

// The destination of one query row's state over one split.
template <int kValueDim>
class RowWriter {
 public:
  FIL_DEVICE RowWriter(const AttentionParams& params, int row, int split, bool is_partial)
      : params_(params),
        is_partial_(is_partial),
        index_(is_partial ? int64_t{row} * params.schedule.splits.value() + split : row) {}

  // Returns what to multiply the values by. One thread of the row passes `is_leader`.
  FIL_DEVICE float write_stats(float max, float sum, bool is_leader) const {
    if (is_partial_) {
      if (is_leader) reinterpret_cast<float2*>(params_.partial_stats)[index_] = {max, sum};
      return 1;
    }
    if (is_leader && params_.lse) params_.lse[index_] = log_sum_exp(max, sum);
    return normaliser(sum);
  }

  template <int kCount>
  FIL_DEVICE void write_values(int column, Vector<float, kCount> values, float factor) const {
    if (kValueDim % 64 != 0 && column >= kValueDim) return;
    for (float& value : values.items) value *= factor;
    if (is_partial_) {
      store(params_.partial_values, column, values);
    } else if (params_.out_type == DType::kFloat16) {
      store(params_.out, column, from_floats<DType::kFloat16>(values));
    } else {
      store(params_.out, column, from_floats<DType::kBFloat16>(values));
    }
  }

  FIL_DEVICE void write(int column, const MergeState& state) const {
    const auto& [a, b, c, d] = state.values;
    write_values<4>(column, {a, b, c, d}, write_stats(state.max, state.sum, column == 0));
  }

  // One row of a fragment. The whole warp calls it.
  template <int kGroups>
  FIL_DEVICE void write_fragment_row(const float (&values)[kGroups][2], float factor,
                                     bool is_row) const {
    if (is_partial_) {
      FIL_UNROLL
      for (int c = 0; c < kValueDim / 8; ++c) {
        const Vector<float, 2> pair{values[c][0] * factor, values[c][1] * factor};
        if (is_row) store(params_.partial_values, 8 * c + fragment_column(), pair);
      }
    } else if (params_.out_type == DType::kFloat16) {
      store_sectors<DType::kFloat16>(values, factor, is_row);
    } else {
      store_sectors<DType::kBFloat16>(values, factor, is_row);
    }
  }

 private:
  // Neighbouring lanes trade a pair, so that a quad's store fills a whole 32-byte sector.
  template <DType kType, int kGroups>
  FIL_DEVICE void store_sectors(const float (&values)[kGroups][2], float factor,
                                bool is_row) const {
    const bool is_odd = lane_id() % 2;
    const int own_column = lane_id() % 2 * 8 + lane_id() / 2 % 2 * 4;
    FIL_UNROLL
    for (int c = 0; c < kValueDim / 8; c += 2) {
      const uint32_t left = pack<kType>(values[c][0] * factor, values[c][1] * factor);
      const uint32_t right = pack<kType>(values[c + 1][0] * factor, values[c + 1][1] * factor);
      const uint32_t traded = __shfl_xor_sync(kAllLanes, is_odd ? left : right, 1);
      const Vector<uint32_t, 2> four{is_odd ? traded : left, is_odd ? right : traded};
      if (is_row && !(is_odd && c + 1 == kValueDim / 8)) {
        store(params_.out, 8 * c + own_column, bits_as<Vector<Element<kType>, 4>>(four));
      }
    }
  }

  template <class T, int kCount>
  FIL_DEVICE void store(void* base, int column, const Vector<T, kCount>& values) const {
    *reinterpret_cast<Vector<T, kCount>*>(static_cast<T*>(base) + index_ * kValueDim + column) =
        values;
  }

  const AttentionParams& params_;
  bool is_partial_;
  int64_t index_;
};

// Merges the states of aligned groups of `lanes` lanes, which all get the result.
FIL_DEVICE MergeState merge_lanes(MergeState state, int lanes) {
  state.rebase(max_over_lanes(state.max, lanes));
  FIL_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
    state.sum += __shfl_xor_sync(kAllLanes, state.sum, distance);
    for (float& value : state.values) value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return state;
}

// Merges load(first), load(first + stride), ... below `count`, with kBatch loads in flight.
template <int kBatch, class Load>
FIL_DEVICE auto merge_parts(int first, int stride, int count, Load load) {
  const auto merge_batch = [&] {
    decltype(load(0)) parts[kBatch];
    FIL_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * stride < count) parts[i] = load(first + i * stride);
    }
    return merge(parts);
  };
  auto total = merge_batch();
#pragma unroll 1
  while ((first += kBatch * stride) < count) total = merge({total, merge_batch()});
  return total;
}

FIL_DEVICE MergeState state_from(float2 stats, float4 values) {
  return {stats.x, stats.y, {values.x, values.y, values.z, values.w}};
}

// The second kernel of a call whose splits meet in scratch memory.
template <int kValueDim>
__global__ void __launch_bounds__(kMergeThreads)
    merge_splits(const __grid_constant__ AttentionParams params) {
  // The first kernel has waited for all earlier ones, so the next may start at once.
  let_next_kernel_start();
  const int lanes_log2 = params.schedule.merge_lanes_log2, splits = params.schedule.splits.value();
  const int lanes = 1 << lanes_log2, lane = threadIdx.x & lanes - 1;
  const uint64_t vector = uint64_t{blockIdx.x} * kMergeThreads + threadIdx.x >> lanes_log2;
  const int row = vector / (kValueDim / kMergeWidth);
  const int column = pinned(vector % (kValueDim / kMergeWidth) * kMergeWidth);
  const int parts = pinned(row < params.q_len * params.query_heads ? splits : 0);
  const int64_t first = int64_t{row} * splits;
  const auto* stats = pinned(reinterpret_cast<const float2*>(params.partial_stats) + first);
  const float* values = pinned(params.partial_values + first * kValueDim + column);
  const RowWriter<kValueDim> writer(params, pinned(row), 0, false);
  wait_for_previous_kernel();
  const MergeState share = merge_parts<kMergeBatch>(lane, lanes, parts, [&](unsigned split) {
    return state_from(
        __ldcg(stats + split),
        __ldcg(reinterpret_cast<const float4*>(values + uint64_t{split} * kValueDim)));
  });
  const MergeState state = merge_lanes(share, lanes);
  if (parts > 0 && lane == 0) writer.write(column, state);
}

}  // namespace flashinfer_lite
