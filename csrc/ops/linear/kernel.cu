// A projection of few rows, with the RMSNorm before it and the gate or residual after it. Its time
// is that of reading the weight, which goes straight from memory into the MMAs' registers.
//
// A sum over the depth does not depend on the order of its terms. So a lane loads 8 adjacent
// columns of one row of each operand, and lets them stand for the columns that two MMAs expect of
// it.
#include "base/export.cuh"
#include "ops/linear/params.h"
#include "ptx/compiler_hints.cuh"
#include "ptx/global_memory.cuh"
#include "ptx/mma.cuh"
#include "ptx/pdl.cuh"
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

// Eight columns of a row, with zeros past its end. Weights are read once, and so kStream past L1
// and are the first to leave L2, which keeps what the next kernel has prefetched.
template <bool kAligned, bool kStream = false>
FIL_DEVICE Octet load_octet(const Scalar* row, int64_t stride, int column, int depth) {
  if constexpr (kAligned) {
    const auto* address = reinterpret_cast<const uint4*>(row + column);
    uint4 loaded{};
    if (column < depth) loaded = kStream ? load_streaming(address) : *address;
    return bits_as<Octet>(loaded);
  } else {
    Vector<Scalar, 8> loaded;
    FIL_UNROLL
    for (int i = 0; i < 8; ++i)
      loaded[i] = column + i < depth ? row[(column + i) * stride] : Scalar(0.f);
    return bits_as<Octet>(loaded);
  }
}

FIL_DEVICE float add_squares(float sum, const Octet& octet) {
  for (float value : unpack_floats<kType, 8>(octet).items) sum = fmaf(value, value, sum);
  return sum;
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

FIL_DEVICE float activate(Activation activation, float x) {
  using enum Activation;
  return activation == kSilu   ? flashinfer_lite::activate<kSilu>(x)
         : activation == kGelu ? flashinfer_lite::activate<kGelu>(x)
                               : flashinfer_lite::activate<kGeluTanh>(x);
}

template <int kIndex>
class Projection {
  static constexpr LinearShape kShape = kLinearShapes[kIndex];
  static constexpr int kRowGroups = kShape.row_groups, kWeightGroups = kShape.weight_groups;
  static constexpr int kSteps = kShape.steps, kWarps = kShape.warps, kThreads = kShape.threads();
  static constexpr int kRows = 8 * kRowGroups, kColumns = 8 * kWeightGroups;
  static constexpr int kRoundDepth = kShape.round_depth();
  static constexpr bool kAligned = kShape.is_aligned;
  using Sums = Fragment<round_up(kRowGroups, 2), kWeightGroups>;

 public:
  FIL_DEVICE explicit Projection(const LinearParams& params) : params_(params) {}

  FIL_DEVICE void run() const {
    const Scalar *weights[kWeightGroups], *inputs[kRowGroups];
    FIL_UNROLL
    for (int group = 0; group < kWeightGroups; ++group) {
      weights[group] = pinned(weight_row(8 * group + fragment_row()));
    }
    FIL_UNROLL
    for (int group = 0; group < kRowGroups; ++group) {
      inputs[group] = pinned(row_of(params_.input, 8 * group + fragment_row()));
    }
    Output first_output = output_at(threadIdx.x);
    prefetch();
    if (params_.release_depth == 0) pdl_launch_dependents();
    pdl_wait();
    first_output.load_addends();

    float factors[kRowGroups];
    if constexpr (kScalesInput) find_factors(factors);
    Sums sums = {};
    float squares[kRowGroups] = {};
    FIL_ROLLED
    for (int first = 0; first < params_.depth; first += kRoundDepth) {
      // A warp reads whole cache lines, and the block a contiguous run of each row.
      const auto column = [&](int step) {
        return first + (step / 2 * kWarps + warp()) * 64 + step % 2 * 32 + 4 * fragment_column();
      };
      Octet w[kSteps][kWeightGroups], x[kSteps][kRowGroups], gains[kSteps];
      FIL_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        FIL_UNROLL
        for (int group = 0; group < kWeightGroups; ++group) {
          w[step][group] = load_octet<kAligned, true>(weights[group], params_.weight_column_stride,
                                                      column(step), params_.depth);
        }
      }
      FIL_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        FIL_UNROLL
        for (int group = 0; group < kRowGroups; ++group) {
          x[step][group] = load_octet<kAligned>(inputs[group], params_.input.column_stride,
                                                column(step), params_.depth);
        }
        if (kVariant.normalises) {
          gains[step] =
              load_octet<kAligned>(static_cast<const Scalar*>(params_.norm_weight.data),
                                   params_.norm_weight.stride, column(step), params_.depth);
        }
      }
      if (first + kRoundDepth >= params_.release_depth) pdl_launch_dependents();
      FIL_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        FIL_UNROLL
        for (int group = 0; group < kRowGroups && kVariant.normalises; ++group) {
          if (kScalesSums) squares[group] = add_squares(squares[group], x[step][group]);
          x[step][group] = normalised(x[step][group], gains[step], factors[group]);
        }
        multiply(sums, x[step], w[step]);
      }
    }
    share(sums, squares);
    write(first_output);
    FIL_ROLLED
    for (int index = threadIdx.x + kThreads; index < params_.rows * outputs(); index += kThreads) {
      Output output = output_at(index);
      output.load_addends();
      write(output);
    }
  }

 private:
  struct Shared {
    float sums[kWarps][kRows][kColumns + 8];  // The padding avoids bank conflicts.
    float squares[kWarps][kRows];
  };
  static FIL_DEVICE Shared& shared() {
    extern __shared__ float4 shared_memory[];
    return *reinterpret_cast<Shared*>(shared_memory);
  }

  static FIL_DEVICE int warp() { return threadIdx.x / kWarpSize; }

  // With a gate, the block's first weight rows are gates and the others what they multiply.
  FIL_DEVICE int outputs() const { return kColumns >> params_.is_gated; }
  FIL_DEVICE int block_output() const { return blockIdx.x * outputs(); }
  FIL_DEVICE int weight_index(int column) const {
    const int output = min_of(block_output() + (column & (outputs() - 1)), params_.width - 1);
    return output + (column >= outputs() ? params_.width : 0);
  }
  FIL_DEVICE const Scalar* weight_row(int column) const {
    return static_cast<const Scalar*>(params_.weight) +
           weight_index(column) * params_.weight_row_stride;
  }

  // Rows past the last repeat it.
  FIL_DEVICE Scalar* row_of(const StridedRows& tensor, int row) const {
    return static_cast<Scalar*>(tensor.data) +
           params_.axes.offset(tensor, min_of(row, params_.rows - 1));
  }

  // The weight does not depend on the previous kernel, so memory can stay busy while that ends.
  FIL_DEVICE void prefetch() const {
    constexpr int kLine = kCacheLine / sizeof(Scalar), kRowThreads = kThreads / kColumns;
    if (!kAligned || !kHopperOrLater || blockIdx.x >= params_.prefetch_blocks) return;
    const Scalar* row = weight_row(threadIdx.x / kRowThreads);
    if (params_.hold) {
      if (threadIdx.x % kRowThreads == 0)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row),
                     "r"(2 * params_.prefetch_depth));
    } else
      FIL_ROLLED
    for (int column = threadIdx.x % kRowThreads * kLine; column < params_.prefetch_depth;
         column += kRowThreads * kLine) {
      prefetch_l2(row + column);
    }
    if (kVariant.normalises && blockIdx.x == 0 && threadIdx.x * kLine < params_.depth) {
      prefetch_l2(static_cast<const Scalar*>(params_.norm_weight.data) + threadIdx.x * kLine);
    }
  }

  // One element of the result. A thread finds its first before the PDL wait.
  struct Output {
    int row, column;
    Scalar* out;  // Null if there is no such element.
    const Scalar *residual, *biases[2];
    uint16_t addends[3] = {};

    FIL_DEVICE void load_addends() {
      const Scalar* sources[] = {biases[0], biases[1], residual};
      FIL_UNROLL
      for (int i = 0; i < 3; ++i) {
        if (sources[i]) addends[i] = *reinterpret_cast<const uint16_t*>(sources[i]);
      }
    }

    FIL_DEVICE float addend(int i) const { return float(bits_as<Scalar>(addends[i])); }
  };

  FIL_DEVICE Output output_at(unsigned index) const {
    Output output{int((index << params_.is_gated) / kColumns), int(index & (outputs() - 1))};
    const int column = block_output() + output.column;
    if (output.row >= params_.rows || column >= params_.width) return output;
    const auto element = [&](const StridedRows& tensor) {
      return pinned(row_of(tensor, output.row) + column * tensor.column_stride);
    };
    output.out = element(params_.out);
    if (params_.residual.data) output.residual = element(params_.residual);
    if (const auto* bias = static_cast<const Scalar*>(params_.bias.data)) {
      output.biases[0] = bias + column * params_.bias.stride;
      if (params_.is_gated)
        output.biases[1] = bias + (column + params_.width) * params_.bias.stride;
    }
    return output;
  }

  FIL_DEVICE float norm_factor(int row) const {
    float squares = 0;
    FIL_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) squares += shared().squares[warp][row];
    return rsqrtf(__fdividef(squares, params_.depth) + params_.eps);
  }

  FIL_DEVICE void share_squares(const float (&squares)[kRowGroups]) const {
    FIL_UNROLL
    for (int group = 0; group < kRowGroups; ++group) {
      const float sum = sum_over_lanes(squares[group], 4);
      if (fragment_column() == 0) shared().squares[warp()][8 * group + fragment_row()] = sum;
    }
  }

  // Those of this lane's rows, by a pass over the input.
  FIL_DEVICE void find_factors(float (&factors)[kRowGroups]) const {
    float squares[kRowGroups] = {};
    FIL_UNROLL
    for (int group = 0; group < kRowGroups; ++group) {
      const Scalar* row = row_of(params_.input, 8 * group + fragment_row());
#pragma unroll 4
      for (int first = 0; first < params_.depth; first += 32 * kWarps) {
        const int column = first + 32 * warp() + 4 * fragment_column();
        squares[group] = add_squares(
            squares[group],
            load_octet<kAligned>(row, params_.input.column_stride, column, params_.depth));
      }
    }
    share_squares(squares);
    __syncthreads();
    FIL_UNROLL
    for (int group = 0; group < kRowGroups; ++group)
      factors[group] = norm_factor(8 * group + fragment_row());
  }

  static FIL_DEVICE void multiply(Sums& sums, const Octet (&x)[kRowGroups],
                                  const Octet (&w)[kWeightGroups]) {
    FIL_UNROLL
    for (int top = 0; top < kRowGroups; top += 2) {
      const Octet bottom = kRowGroups > 1 ? x[(top + 1) % kRowGroups] : Octet{};
      FIL_UNROLL
      for (int i = 0; i < 4; i += 2) {
        FIL_UNROLL
        for (int group = 0; group < kWeightGroups; ++group) {
          mma<kType>(sums.at[top][group], sums.at[top + 1][group],
                     {x[top][i], bottom[i], x[top][i + 1], bottom[i + 1]},
                     {w[group][i], w[group][i + 1]});
        }
      }
    }
  }

  FIL_DEVICE void share(const Sums& sums, const float (&squares)[kRowGroups]) const {
    FIL_UNROLL
    for (int r = 0; r < kRowGroups; ++r) {
      FIL_UNROLL
      for (int c = 0; c < kWeightGroups; ++c) {
        float& first = shared().sums[warp()][8 * r + fragment_row()][8 * c + fragment_column()];
        reinterpret_cast<float2&>(first) = {sums.at[r][c][0], sums.at[r][c][1]};
      }
    }
    if (kScalesSums) share_squares(squares);
    __syncthreads();
  }

  // The warps' sums are always added in the same order.
  FIL_DEVICE void write(const Output& output) const {
    if (!output.out) return;
    const float factor = kScalesSums ? norm_factor(output.row) : 1;
    const auto projected = [&](int half) {
      float sum = 0;
      FIL_UNROLL
      for (int warp = 0; warp < kWarps; ++warp) {
        sum += shared().sums[warp][output.row][output.column + half * kColumns / 2];
      }
      return fmaf(sum, factor, output.addend(half));
    };
    float value = projected(0);
    if (params_.is_gated) value = activate(params_.activation, value) * projected(1);
    *output.out = Scalar(value + output.addend(2));
  }

  const LinearParams& params_;
};

}  // namespace

template <int kIndex>
static __global__ void __launch_bounds__(kLinearShapes[kIndex].threads(), 1)
    linear(const __grid_constant__ LinearParams params) {
  Projection<kIndex>(params).run();
}

FIL_EXPORT_KERNELS(linear<0>, linear<1>, linear<2>, linear<3>, linear<4>, linear<5>, linear<6>,
                   linear<7>, linear<8>, linear<9>, linear<10>, linear<11>, linear<12>, linear<13>,
                   linear<14>, linear<15>, linear<16>, linear<17>, linear<18>)

}  // namespace flashinfer_lite
