// A projection of few rows, with the RMSNorm before it and the gate or residual after it. Its time
// is that of reading the weight. Each SM has one block, whose warps divide the depth and stream
// their columns through pipelines of their own. At the end of a tile they add up their sums.
//
// The next kernel may start once this one has asked for all of its weight, and then asks for its
// own. So memory stays busy from one projection to the next.
#include "base/export.cuh"
#include "base/squares.cuh"
#include "ops/linear/epilogue.cuh"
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

// One warp's products for a tile. A sum over the depth does not depend on the order of its terms,
// so a lane reads 8 adjacent columns of each operand, and lets them stand for those of two MMAs.
template <int kRowGroups, int kTileRows>
class TileSums {
  static constexpr int kGroups = kTileRows / 8;
  // An MMA waits for the last one on the same sums, so a small tile keeps several sets of them.
  static constexpr int kSets = max_of(4 / kGroups, 1);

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
        const auto* elements = reinterpret_cast<const Packed<kType, kWidth>*>(
            x + column * (kAligned ? 1 : params_.input.column_stride));
        squares = add_squares(squares, unpack_floats<kType, kWidth>(*elements));
      }
      factors[row] = norm_factor(params_, sum_over_lanes(squares, kWarpSize));
    }
    __syncthreads();
    FIL_UNROLL
    for (int group = 0; group < kRowGroups; ++group) factors_[group] = factors[row_of(group)];
  }

  FIL_DEVICE void add(uint32_t stage) {
    Octet x[2][round_up(kRowGroups, 2)] = {};
    const uint32_t input = stage + kTileRows * kStageRowBytes;
    FIL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto read = [&](int row) {
        return shared_at<Octet>(input + stage_offset(row, 4 * half + lane_id() % 4));
      };
      FIL_UNROLL
      for (int group = 0; group < kRowGroups; ++group) {
        Octet& own = x[half][group] = read(row_of(group));
        if (kScalesSums)
          squares_[group] = add_squares(squares_[group], unpack_floats<kType, 8>(own));
        if (kVariant.normalises) own = normalised(own, read(params_.rows), factors_[group]);
      }
    }
    FIL_UNROLL
    for (int half = 0; half < 2; ++half) {
      Octet w[kGroups];
      FIL_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        w[group] = shared_at<Octet>(stage + stage_offset(fragment_row(), 4 * half + lane_id() % 4) +
                                    group * 8 * kStageRowBytes);
      }
      FIL_UNROLL
      for (int i = 0; i < 4; i += 2) {
        auto& sums = sums_[(2 * half + i / 2) % kSets].at;
        FIL_UNROLL
        for (int top = 0; top < kRowGroups; top += 2) {
          const Octet &upper = x[half][top], &lower = x[half][top + 1];
          FIL_UNROLL
          for (int group = 0; group < kGroups; ++group) {
            mma<kType>(sums[top][group], sums[top + 1][group],
                       {upper[i], lower[i], upper[i + 1], lower[i + 1]},
                       {w[group][i], w[group][i + 1]});
          }
        }
      }
    }
  }

  // Leaves the sums for the epilogue, and starts again.
  FIL_DEVICE void hand_over(uint32_t stage) {
    using Layout = SumsLayout<kTileRows>;
    __syncwarp();
    FIL_UNROLL
    for (int r = 0; r < kRowGroups; ++r) {
      const float squares = kScalesSums ? sum_over_lanes(squares_[r], 4) : 0;
      squares_[r] = 0;
      if (8 * r + fragment_row() >= params_.rows) continue;
      const uint32_t row = stage + (8 * r + fragment_row()) * Layout::kPitch;
      FIL_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        float2 pair = {};
        for (const auto& set : sums_) pair.x += set.at[r][group][0], pair.y += set.at[r][group][1];
        shared_at<float2>(row + (8 * group + fragment_column()) * sizeof(float)) = pair;
      }
      if (kScalesSums && fragment_column() == 0) shared_at<float>(row + Layout::kSquares) = squares;
    }
    for (auto& set : sums_) set = {};
  }

 private:
  // Rows past the last repeat it. Their sums are never used, nor are those of a tile's spare rows.
  FIL_DEVICE int row_of(int group) const {
    return min_of(8 * group + fragment_row(), params_.rows - 1);
  }

  const LinearParams& params_;
  Fragment<round_up(kRowGroups, 2), kGroups> sums_[kSets] = {};
  float squares_[kRowGroups] = {}, factors_[kRowGroups];
};

}  // namespace

template <int kMostRows, int kTileRows, bool kAligned = true>
static __global__ void __launch_bounds__(kLinearThreads, kMostRows <= 16 ? 2 : 1)
    linear(const __grid_constant__ LinearParams params) {
  // Shared memory is [stage][warp][row][column].
  extern __shared__ __align__(128) char shared_memory[];
  const uint32_t warp_offset = no_hoist(linear_warp() * params.stage_bytes);
  const uint32_t step = kLinearWarps * params.stage_bytes;
  const uint32_t first_stage = no_hoist(shared_address(shared_memory) + warp_offset);
  const uint32_t end_of_stages = first_stage + params.stages * step;
  const StageLoader<kMostRows, kTileRows, kAligned> loader(params);
  Epilogue<kType, kMostRows, kTileRows, kScalesSums> epilogue(params);
  StageCursor computing(params), loading = computing;
  const auto for_first_stages = [&](auto visit) {
    loading = computing;
    FIL_ROLLED
    for (uint32_t stage = first_stage; stage < end_of_stages; stage += step) {
      visit(stage);
      loading.advance(params);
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
  // Once all of its weight is on the way, this block leaves memory idle. The next kernel can then
  // fetch its own, even while the kernel before this one still runs.
  if (params.has_constant_weight && loading.is_at_end()) pdl_launch_dependents();
  pdl_wait();
  const auto load = [&](uint32_t stage, bool with_weight) {
    loader.template load_input<kVariant.normalises>(stage, loading);
    if (with_weight) loader.load_weight(stage, loading);
    cp_async_commit();
  };
  for_first_stages([&](uint32_t stage) { load(stage, !params.has_constant_weight); });
  if (loading.is_at_end()) pdl_launch_dependents();
  epilogue.prepare(computing);
  TileSums<kMostRows / 8, kTileRows> sums(params);
  if constexpr (kScalesInput) sums.template find_norm_factors<kAligned>();

  const auto next = [&](uint32_t stage) {
    return stage + step < end_of_stages ? stage + step : first_stage;
  };
  const auto finish_tile = [&](uint32_t stage) {
    sums.hand_over(stage);
    __syncthreads();
    epilogue.write(stage - warp_offset);
  };
  // Each stage that has been used is filled again, for as long as there is more to load.
  uint32_t stage = first_stage;
  FIL_ROLLED
  for (; !loading.is_at_end(); stage = next(stage)) {
    wait_for_stage(params.stages);
    sums.add(stage);
    const bool ends_tile = computing.advance(params);
    if (ends_tile) finish_tile(stage);
    ends_tile ? __syncthreads() : __syncwarp();
    load(stage, true);
    if (loading.advance(params) && loading.is_at_end()) pdl_launch_dependents();
    if (ends_tile) epilogue.prepare(computing);
  }
  // A small weight has only this part, whose time is the latency of its instructions.
  cp_async_wait<0>();
  __syncwarp();
  FIL_ROLLED
  for (;; stage = next(stage)) {
    sums.add(stage);
    if (!computing.advance(params)) continue;
    finish_tile(stage);
    if (computing.is_at_end()) return;
    epilogue.prepare(computing);
  }
}

// By kLinearRows, then by kLinearTiles. The last reads operands that are not aligned.
#define FIL_FOR_TILES(rows) \
  linear<rows, 8>, linear<rows, 16>, linear<rows, 32>, linear<rows, 48>, linear<rows, 64>
FIL_EXPORT_KERNELS(FIL_FOR_TILES(8), FIL_FOR_TILES(16), FIL_FOR_TILES(32),
                   linear<kMostLinearRows, kStridedTileRows, false>)

}  // namespace flashinfer_lite
