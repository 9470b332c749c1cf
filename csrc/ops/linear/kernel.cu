// A projection of few rows, with the RMSNorm before it and the gate or residual after it. Its time
// is that of reading the weight. Each SM has one block, whose warps divide the depth and stream
// their columns through pipelines of their own. At the end of a tile they add up their sums.
//
// A block leaves half of its SM to the next kernel, which starts once this one has asked for all of
// its weight. So memory stays busy from one projection to the next.
#include "base/export.cuh"
#include "ops/linear/loader.cuh"
#include "ptx/mma.cuh"
#include "ptx/reduce.cuh"

namespace flashinfer_lite {
namespace {

constexpr LinearVariant kVariant = variant_of<LinearVariant>(FLASHINFER_LITE_VARIANT);
constexpr DType kType = kVariant.type;
// The norm's factor can multiply the sums, which saves a pass over the input. But the product of
// the input and the norm's weight is then rounded without it, and could leave fp16's range.
constexpr bool kScalesSums = kVariant.normalises && kType == DType::kBFloat16;
constexpr bool kScalesInput = kVariant.normalises && !kScalesSums;

using Scalar = Element<kType>;
using Octet = Packed<kType, 8>;

FIL_DEVICE float add_squares(float sum, const Octet& octet) {
  for (float value : unpack_floats<kType, 8>(octet).items) sum = fmaf(value, value, sum);
  return sum;
}

FIL_DEVICE float norm_factor(const LinearParams& params, float squares) {
  return rsqrtf(__fdividef(squares, params.depth) + params.eps);
}

FIL_DEVICE Octet normalised(const Octet& input, const Octet& gains, float factor) {
  Octet result;
  FIL_UNROLL
  for (int i = 0; i < 4; ++i) {
    const float2 x = unpack<kType>(input[i]), gain = unpack<kType>(gains[i]);
    result[i] = kScalesInput ? pack<kType>(x.x * factor * gain.x, x.y * factor * gain.y)
                             : bits_as<uint32_t>(__hmul2(bits_as<Pair<kType>>(input[i]),
                                                         bits_as<Pair<kType>>(gains[i])));
  }
  return result;
}

FIL_DEVICE float activated(Activation activation, float x) {
  using enum Activation;
  return activation == kSilu   ? activate<kSilu>(x)
         : activation == kGelu ? activate<kGelu>(x)
                               : activate<kGeluTanh>(x);
}

// One element of the result. A thread finds its first of a tile, and loads what is added to it,
// before the tile's products.
class Output {
 public:
  FIL_DEVICE Output(const LinearParams& params, const StageCursor& tile, int index) {
    const auto [row, column] = params.tile_outputs.divide(index);
    if (row >= params.rows || column >= tile.outputs(params)) return;
    const int output = tile.first_output + column;
    const auto element = [&](const StridedRows& tensor) {
      return static_cast<Scalar*>(tensor.data) + params.axes.offset(tensor, row) +
             output * tensor.column_stride;
    };
    is_second_ = (column << params.is_gated) % 2;
    pair_offset_ = no_hoist(row * sums_pitch(params) + (column << params.is_gated) / 2 * 8);
    squares_offset_ = no_hoist(row * sums_pitch(params) + 4 * params.tile_rows);
    out_ = pinned(element(params.out));
    if (params.residual.data) sources_[kResidual] = element(params.residual);
    if (const auto* bias = static_cast<const Scalar*>(params.bias.data)) {
      sources_[0] = bias + output * params.bias.stride;
      if (params.is_gated) sources_[1] = sources_[0] + params.width * params.bias.stride;
    }
  }

  // A warp leaves its sums in a stage, as a row of floats for each row of the input. After those
  // comes the sum of that row's squares, in padding that also avoids bank conflicts.
  static FIL_DEVICE int sums_pitch(const LinearParams& params) {
    return 4 * (params.tile_rows + 8);
  }

  FIL_DEVICE void load_addends() {
    FIL_UNROLL
    for (int i = 0; i < 3; ++i) {
      if (sources_[i]) addends_[i] = __ldca(reinterpret_cast<const uint16_t*>(sources_[i]));
    }
  }

  // `stage` is the first warp's. The warps' sums are always added in the same order.
  FIL_DEVICE void write(const LinearParams& params, uint32_t stage) const {
    if (!out_) return;
    float sums[2] = {}, squares = 0;
    FIL_UNROLL
    for (int warp = 0; warp < kLinearWarps; ++warp, stage += params.stage_bytes) {
      const float2 pair = shared_at<float2>(stage + pair_offset_);
      sums[0] += pair.x, sums[1] += pair.y;
      if (kScalesSums) squares += shared_at<float>(stage + squares_offset_);
    }
    const auto addend = [&](int i) { return float(bits_as<Scalar>(addends_[i])); };
    const float factor = kScalesSums ? norm_factor(params, squares) : 1;
    float value = fmaf(is_second_ ? sums[1] : sums[0], factor, addend(0));
    if (params.is_gated)
      value = activated(params.activation, value) * fmaf(sums[1], factor, addend(1));
    *out_ = Scalar(value + addend(kResidual));
  }

 private:
  static constexpr int kResidual = 2;      // After the two biases.
  uint32_t pair_offset_, squares_offset_;  // A pair of sums is a gate and what it multiplies.
  bool is_second_;                         // Of the pair, if there is no gate.
  Scalar* out_ = nullptr;                  // Null if there is no such element.
  const Scalar* sources_[3] = {};
  uint16_t addends_[3] = {};
};

// One warp's products for a tile. A sum over the depth does not depend on the order of its terms,
// so a lane reads 8 adjacent columns of each operand, and lets them stand for those of two MMAs.
template <int kRowGroups>
class TileSums {
 public:
  FIL_DEVICE explicit TileSums(const LinearParams& params) : params_(params) {}

  // By a pass over the input, in which each warp takes whole rows.
  template <bool kAligned>
  FIL_DEVICE void find_norm_factors() {
    __shared__ float factors[kMostLinearRows];
    for (int row = linear_warp(); row < params_.rows; row += kLinearWarps) {
      const Scalar* x =
          static_cast<Scalar*>(params_.input.data) + params_.axes.offset(params_.input, row);
      constexpr int kWidth = kAligned ? 8 : 1;
      float squares = 0;
#pragma unroll 8
      for (int column = lane_id() * kWidth; column < params_.depth; column += kWarpSize * kWidth) {
        const float value = kAligned ? 0 : float(x[column * params_.input.column_stride]);
        squares = kAligned ? add_squares(squares, *reinterpret_cast<const Octet*>(x + column))
                           : fmaf(value, value, squares);
      }
      factors[row] = norm_factor(params_, sum_over_lanes(squares, kWarpSize));
    }
    __syncthreads();
    FIL_UNROLL
    for (int group = 0; group < kRowGroups; ++group) factors_[group] = factors[row_of(group)];
  }

  FIL_DEVICE void add(uint32_t stage) {
    Octet x[2][round_up(kRowGroups, 2)] = {};
    const uint32_t input = stage + params_.tile_rows * kStageRowBytes;
    FIL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto read = [&](int row) {
        return shared_at<Octet>(input + stage_offset(row, 4 * half + lane_id() % 4));
      };
      FIL_UNROLL
      for (int group = 0; group < kRowGroups; ++group) {
        Octet& own = x[half][group] = read(row_of(group));
        if (kScalesSums) squares_[group] = add_squares(squares_[group], own);
        if (kVariant.normalises) own = normalised(own, read(params_.rows), factors_[group]);
      }
    }
    for_weight_groups([&](int group) {
      FIL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const auto w =
            shared_at<Octet>(stage + stage_offset(fragment_row(), 4 * half + lane_id() % 4) +
                             group * 8 * kStageRowBytes);
        FIL_UNROLL
        for (int top = 0; top < kRowGroups; top += 2) {
          const Octet &upper = x[half][top], &lower = x[half][top + 1];
          FIL_UNROLL
          for (int i = 0; i < 4; i += 2) {
            mma<kType>(sums_.at[top][group], sums_.at[top + 1][group],
                       {upper[i], lower[i], upper[i + 1], lower[i + 1]}, {w[i], w[i + 1]});
          }
        }
      }
    });
  }

  // Leaves the sums where Output expects them, and starts again.
  FIL_DEVICE void hand_over(uint32_t stage) {
    FIL_UNROLL
    for (int r = 0; r < kRowGroups; ++r) {
      const float squares = kScalesSums ? sum_over_lanes(squares_[r], 4) : 0;
      squares_[r] = 0;
      if (8 * r + fragment_row() >= params_.rows) continue;
      const uint32_t row = stage + (8 * r + fragment_row()) * Output::sums_pitch(params_);
      for_weight_groups([&](int group) {
        shared_at<float2>(row + 4 * (8 * group + fragment_column())) = {sums_.at[r][group][0],
                                                                        sums_.at[r][group][1]};
      });
      if (kScalesSums && fragment_column() == 0)
        shared_at<float>(row + 4 * params_.tile_rows) = squares;
    }
    sums_ = {};
  }

 private:
  // Rows past the last repeat it. Their sums are never used, nor are those of a tile's spare rows.
  FIL_DEVICE int row_of(int group) const {
    return min_of(8 * group + fragment_row(), params_.rows - 1);
  }

  template <class Visit>
  FIL_DEVICE void for_weight_groups(Visit visit) const {
    FIL_UNROLL
    for (int group = 0; group < kMostTileRows / 8; ++group) {
      if (group > 0 && 8 * group >= params_.tile_rows) break;
      visit(group);
    }
  }

  const LinearParams& params_;
  Fragment<round_up(kRowGroups, 2), kMostTileRows / 8> sums_ = {};
  float squares_[kRowGroups] = {}, factors_[kRowGroups];
};

}  // namespace

template <int kMostRows, bool kAligned>
static __global__ void __launch_bounds__(kLinearThreads, kMostRows <= 16 ? 2 : 1)
    linear(const __grid_constant__ LinearParams params) {
  // Shared memory is [stage][warp][row][column].
  extern __shared__ __align__(128) char shared_memory[];
  const uint32_t shared = no_hoist(shared_address(shared_memory));
  const uint32_t own_offset = no_hoist(linear_warp() * params.stage_bytes);
  const auto stage_at = [&](int stage) {
    return shared + stage * kLinearWarps * params.stage_bytes;
  };
  const StageLoader<kMostRows, kAligned> loader(params);
  StageCursor computing(params), loading = computing;
  const auto for_first_stages = [&](auto visit) {
    loading = computing;
    FIL_ROLLED
    for (int stage = 0; stage < params.stages; ++stage, loading.advance(params)) {
      visit(stage_at(stage) + own_offset);
    }
  };

  if (params.has_constant_weight) {
    for_first_stages([&](uint32_t stage) { loader.load_weight(stage, loading); });
  } else if (kHopperOrLater) {
    for_first_stages([&](uint32_t stage) { loader.template load_weight<true>(stage, loading); });
  }
  if (const int column = threadIdx.x * kStageDepth;
      kVariant.normalises && kAligned && blockIdx.x == 0 && column < params.depth) {
    prefetch_l2(static_cast<const Scalar*>(params.norm_weight.data) + column);
  }
  Output output(params, computing, threadIdx.x);
  if (params.early == 1 && loading.is_at_end()) pdl_launch_dependents();
  pdl_wait();
  if (params.early == 2) pdl_launch_dependents();
  const auto load = [&](uint32_t stage, bool with_weight) {
    loader.template load_input<kVariant.normalises>(stage, loading);
    if (with_weight) loader.load_weight(stage, loading);
    cp_async_commit();
  };
  for_first_stages([&](uint32_t stage) { load(stage, !params.has_constant_weight); });
  output.load_addends();
  TileSums<kMostRows / 8> sums(params);
  if constexpr (kScalesInput) sums.template find_norm_factors<kAligned>();

  FIL_ROLLED
  for (int stage = 0;; stage = stage + 1 < params.stages ? stage + 1 : 0) {
    const bool has_more_to_load = !loading.is_at_end();
    if (!has_more_to_load) pdl_launch_dependents();
    const uint32_t own_stage = stage_at(stage) + own_offset;
    wait_for_stage(params.stages);
    sums.add(own_stage);
    __syncwarp();
    const StageCursor tile = computing;
    const bool ends_tile = computing.advance(params);
    if (ends_tile) {
      sums.hand_over(own_stage);
      __syncthreads();
      output.write(params, stage_at(stage));
      FIL_ROLLED
      for (int index = threadIdx.x + kLinearThreads;
           index < params.rows * params.tile_outputs.value(); index += kLinearThreads) {
        Output further(params, tile, index);
        further.load_addends();
        further.write(params, stage_at(stage));
      }
      if (computing.is_at_end()) return;
      __syncthreads();
    }
    if (has_more_to_load) {
      load(own_stage, true);
      loading.advance(params);
    } else {
      cp_async_commit();
    }
    if (ends_tile) {
      output = Output(params, computing, threadIdx.x);
      output.load_addends();
    }
  }
}

FIL_EXPORT_KERNELS(linear<8, true>, linear<16, true>, linear<32, true>, linear<32, false>)

}  // namespace flashinfer_lite
