// The epilogue of every attention kernel. It writes a row's normalised O and log-sum-exp or, under
// split-KV, its partial state to scratch memory. The merging of those states is here too.
#pragma once

#include "base/elements.cuh"
#include "ops/attention/common/softmax.cuh"
#include "ops/attention/common/work.h"
#include "ptx/compiler_hints.cuh"
#include "ptx/pdl.cuh"
#include "ptx/reduce.cuh"

namespace flashinfer_lite {

// The state of kMergeWidth adjacent columns of one row, which are called an output vector.
using MergeState = SoftmaxState<kMergeWidth>;

// O lies within the range of V, but P is rounded for P V and not for its row sum, which can carry O
// past fp16's largest number by a relative 2^-11. Returns `factor`, reduced so that such a value
// stays finite. A value that is any larger has really overflowed.
template <DType kType>
FIL_DEVICE float avoid_overflow(float factor, float largest_value) {
  constexpr float kLargest = 65504, kLargestByRounding = kLargest * (1 + 0x1p-10f);
  if constexpr (kType != DType::kFloat16) return factor;
  const float largest = fabsf(largest_value * factor);
  if (__builtin_expect(largest > kLargest && largest <= kLargestByRounding, false)) {
    factor *= kLargest * fast_reciprocal(largest);
  }
  return factor;
}

// Writes one query row: to the output or, if `is_partial`, as one split's state in fp32 scratch.
template <int kValueDim>
class RowWriter {
 public:
  // `index` is as destination() gives it.
  FIL_DEVICE RowWriter(const AttentionParams& params, int index, bool is_partial)
      : params_(params), is_partial_(is_partial), index_(index) {}

  // Writes the log-sum-exp, or a partial state's max and sum, from the one thread of the row that
  // passes `is_leader`. Returns the factor for O, which is 1 / sum unless the state is partial.
  // The extras are the transposed log-sum-exp and row_stats. MLA has no registers for them, and
  // the threads that join a shared level are still reading row_stats.
  template <bool kHasExtras = true>
  FIL_DEVICE float write_stats(float max, float sum, bool is_leader) const {
    if (is_partial_) {
      if (is_leader) reinterpret_cast<float2*>(params_.partial_stats)[index_] = {max, sum};
      return 1;
    }
    if (is_leader && params_.lse) {
      write_lse(log_sum_exp(max, sum), kHasExtras && params_.has_natural_transposed_lse);
    }
    if (kHasExtras && is_leader && params_.row_stats) {
      reinterpret_cast<float2*>(params_.row_stats)[index_] = {max, sum};
    }
    return normaliser(sum);
  }

  template <bool kHasExtras = true>
  FIL_DEVICE void write(int column, const MergeState& state) const {
    float factor = write_stats<kHasExtras>(state.max, state.sum, column == 0);
    const auto& [a, b, c, d] = state.values;
    if (kValueDim % 32 != 0 && column >= kValueDim) return;
    with_destination([&]<DType kType>(Element<kType>* row) {
      factor = avoid_overflow<kType>(factor,
                                     fmaxf(fmaxf(fabsf(a), fabsf(b)), fmaxf(fabsf(c), fabsf(d))));
      store<kType, 4>(row + column, {a * factor, b * factor, c * factor, d * factor});
    });
  }

  // Writes factor * O from one row group of an accumulator, from `first_column` on, in the lanes
  // that pass `is_row`. With kFp8Order a lane holds four adjacent columns of each 16: see
  // sm80/gemms.cuh. The whole warp must call it.
  template <bool kFp8Order = false, int kGroups>
  FIL_DEVICE void write_fragment_row(const float (&values)[kGroups][2], int first_column,
                                     float factor, bool is_row) const {
    const unsigned quad_lane = lane_id() % 4, is_odd = lane_id() % 2;
    with_destination([&]<DType kType>(Element<kType>* row) {
      float largest = 0;
      FIL_UNROLL
      for (int c = 0; c < min_of(kGroups, kValueDim / 8); ++c) {
        largest = fmaxf(fmaxf(largest, fabsf(values[c][0])), fabsf(values[c][1]));
      }
      factor = avoid_overflow<kType>(factor, largest);
      // Neighbouring lanes trade a pair, so that each stores four adjacent columns.
      row += first_column + (kFp8Order ? 4 * quad_lane : 8 * is_odd + quad_lane / 2 * 4);
      asm("" : "+l"(row));  // Otherwise ptxas computes the address again for each store.
      FIL_UNROLL
      for (int c = 0; c < min_of(kGroups, kValueDim / 8); c += 2) {
        const Vector<float, 2> left{values[c][0] * factor, values[c][1] * factor};
        const Vector<float, 2> right{values[c + 1][0] * factor, values[c + 1][1] * factor};
        [[maybe_unused]] const bool has_right = c + 1 < kValueDim / 8;
        if constexpr (kFp8Order) {
          if (is_row) store<kType, 4>(row + 8 * c, {left[0], right[0], left[1], right[1]});
        } else {
          using Pair = std::conditional_t<is_16_bit(kType), uint32_t, unsigned long long>;
          const Pair a = bits_as<Pair>(from_floats<kType>(left)),
                     b = bits_as<Pair>(from_floats<kType>(right));
          const Pair traded = __shfl_xor_sync(kAllLanes, is_odd ? a : b, 1);
          if (is_row && (has_right || !is_odd)) {
            store_bits(row + 8 * c, Vector<Pair, 2>{is_odd ? traded : a, is_odd ? b : traded});
          }
        }
      }
    });
  }

 private:
  FIL_DEVICE void write_lse(float lse, bool is_natural_and_transposed) const {
    if (__builtin_expect(is_natural_and_transposed, false)) {
      params_.lse[params_.transposed_lse.place_of(index_)] = lse * (1 / kLog2E);
    } else {
      params_.lse[index_] = lse;
    }
  }

  // Calls write<the destination's DType>(a pointer to the row's first element).
  template <class Write>
  FIL_DEVICE void with_destination(Write write) const {
    const auto as = [&]<DType kType>(void* base) {
      write.template operator()<kType>(static_cast<Element<kType>*>(base) + index_ * kValueDim);
    };
    if (is_partial_) {
      as.template operator()<DType::kFloat32>(params_.partial_values);
    } else if (params_.out_type == DType::kFloat16) {
      as.template operator()<DType::kFloat16>(params_.out);
    } else {
      as.template operator()<DType::kBFloat16>(params_.out);
    }
  }

  template <DType kType, int kCount>
  static FIL_DEVICE void store(Element<kType>* to, const Vector<float, kCount>& values) {
    store_bits(to, from_floats<kType>(values));
  }

  template <class T>
  static FIL_DEVICE void store_bits(void* to, const T& value) {
    using Bits = std::conditional_t<sizeof(T) == 8, uint2, uint4>;
    __stwb(static_cast<Bits*>(to), bits_as<Bits>(value));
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

FIL_DEVICE MergeState state_from(float2 stats, float4 values) {
  return {stats.x, stats.y, {values.x, values.y, values.z, values.w}};
}

// The partial states of one output vector, in scratch memory. Construct it before the PDL wait, to
// take the address arithmetic off the critical path.
template <int kValueDim>
class PartialStates {
 public:
  FIL_DEVICE PartialStates(const AttentionParams& params, int64_t first, int column)
      : stats_(compute_now(reinterpret_cast<const float2*>(params.partial_stats) + first)),
        values_(compute_now(params.partial_values + first * kValueDim + column)) {}

  // Merges `count` splits. Each aligned group of `lanes` lanes shares one output vector and divides
  // its splits among them. The whole warp must call it.
  FIL_DEVICE MergeState merge(int count, int lanes) const {
    const auto load = [&](unsigned split) {
      return state_from(
          __ldcg(stats_ + split),
          __ldcg(reinterpret_cast<const float4*>(values_ + uint64_t{split} * kValueDim)));
    };
    return merge_lanes(merge_parts<kMergeBatch>(threadIdx.x & lanes - 1, lanes, count, load),
                       lanes);
  }

 private:
  const float2* stats_;
  const float* values_;
};

// The split-KV combine kernel of a single request, and of a batch under a fixed grid.
template <int kValueDim>
__global__ void __launch_bounds__(kMergeThreads)
    combine_splits(const __grid_constant__ AttentionParams params) {
  // The attention kernel has passed its PDL wait, so the next kernel need not wait for this one's.
  pdl_launch_dependents();
  const int lanes_log2 = params.schedule.merge_lanes_log2, lanes = 1 << lanes_log2;
  const int splits = params.schedule.grid.splits.value();
  const uint64_t vector = uint64_t{blockIdx.x} * kMergeThreads + threadIdx.x >> lanes_log2;
  const int row = vector / (kValueDim / kMergeWidth);
  const int column = compute_now(vector % (kValueDim / kMergeWidth) * kMergeWidth);
  const int parts = compute_now(row < params.q_len * params.query_heads ? splits : 0);
  const PartialStates<kValueDim> states(params, int64_t{row} * splits, column);
  const RowWriter<kValueDim> writer(params, compute_now(row), false);
  pdl_wait();
  const MergeState state = states.merge(parts, lanes);
  if (parts > 0 && (threadIdx.x & lanes - 1) == 0) writer.write(column, state);
}

}  // namespace flashinfer_lite
