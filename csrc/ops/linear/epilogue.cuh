// The end of a tile: the warps' sums are added up, finished and written.
#pragma once

#include "base/elements.cuh"
#include "ops/linear/loader.cuh"

namespace flashinfer_lite {

FIL_DEVICE float norm_factor(const LinearParams& params, float squares) {
  return rsqrtf(__fdividef(squares, params.depth) + params.eps);
}

// A warp leaves its sums in a stage, as a row of floats for each row of the input. After those
// comes the sum of that row's squares, in padding that also avoids bank conflicts.
template <int kTileRows>
struct SumsLayout {
  static constexpr int kSquares = kTileRows * sizeof(float), kPitch = kSquares + 32;
};

// A thread keeps to one row of the input, and takes pairs of a tile's sums. A pair is two outputs,
// or a gate and what it multiplies.
template <DType kType, int kMostRows, int kTileRows, bool kScalesSums>
class Epilogue {
  using Scalar = Element<kType>;
  using Layout = SumsLayout<kTileRows>;
  static constexpr int kRowThreads = kLinearThreads / kMostRows;
  static constexpr int kPairs = ceil_div(kTileRows / 2, kRowThreads);

 public:
  // This reads nothing, so it may come before the PDL wait.
  FIL_DEVICE explicit Epilogue(const LinearParams& params) : params_(params) {
    const int row = threadIdx.x / kRowThreads;
    const auto start = [&](const StridedRows& tensor) {
      return pinned(static_cast<Scalar*>(tensor.data) + params.axes.offset(tensor, row));
    };
    has_row_ = row < params.rows;
    out_ = start(params.out), residual_ = start(params.residual);
  }

  // Loads the biases and the residual, ahead of the tile's products.
  FIL_DEVICE void prepare(const StageCursor& tile) {
    first_output_ = tile.first_output, outputs_ = has_row_ ? tile.outputs(params_) : 0;
    const auto* bias = static_cast<const Scalar*>(params_.bias.data);
    const auto bits_at = [](const Scalar* element) {
      return __ldca(reinterpret_cast<const uint16_t*>(element));
    };
    FIL_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) {
      biases_[i] = residuals_[i] = 0;
      const int output = first_output_ + output_of(i);
      if (output_of(i) >= outputs_) continue;
      if (bias)
        biases_[i] =
            bits_at(bias + (output + (i & params_.is_gated) * params_.width) * params_.bias.stride);
      if (params_.residual.data)
        residuals_[i] = bits_at(residual_ + output * params_.residual.column_stride);
    }
  }

  // `stage` is the first warp's. The warps' sums are always added in the same order.
  FIL_DEVICE void write(uint32_t stage) const {
    if (output_of(0) >= outputs_) return;
    float sums[2 * kPairs] = {}, squares = 0;
    stage += threadIdx.x / kRowThreads * Layout::kPitch;
    FIL_UNROLL
    for (int warp = 0; warp < kLinearWarps; ++warp, stage += params_.stage_bytes) {
      if (kScalesSums) squares += shared_at<float>(stage + Layout::kSquares);
      FIL_UNROLL
      for (int i = 0; i < 2 * kPairs; i += 2) {
        const float2 pair =
            shared_at<float2>(stage + min_of(tile_row_of(i), kTileRows) * sizeof(float));
        sums[i] += pair.x, sums[i + 1] += pair.y;
      }
    }
    const float factor = kScalesSums ? norm_factor(params_, squares) : 1;
    const auto widened = [](uint16_t bits) { return float(bits_as<Scalar>(bits)); };
    const auto store = [&](int i, float value) {
      if (output_of(i) >= outputs_) return;
      out_[(first_output_ + output_of(i)) * params_.out.column_stride] =
          Scalar(value + widened(residuals_[i]));
    };
    FIL_UNROLL
    for (int i = 0; i < 2 * kPairs; i += 2) {
      const float first = fmaf(sums[i], factor, widened(biases_[i]));
      const float second = fmaf(sums[i + 1], factor, widened(biases_[i + 1]));
      store(i, params_.is_gated ? activated(first) * second : first);
      if (!params_.is_gated) store(i + 1, second);
    }
  }

 private:
  // Of this thread's sum number i, within the tile.
  static FIL_DEVICE int tile_row_of(int i) {
    return 2 * (i / 2 * kRowThreads + threadIdx.x % kRowThreads) + i % 2;
  }
  FIL_DEVICE int output_of(int i) const { return tile_row_of(i) >> params_.is_gated; }

  FIL_DEVICE float activated(float x) const {
    using enum Activation;
    return params_.activation == kSilu   ? activate<kSilu>(x)
           : params_.activation == kGelu ? activate<kGelu>(x)
                                         : activate<kGeluTanh>(x);
  }

  const LinearParams& params_;
  bool has_row_;
  Scalar *out_, *residual_;
  int first_output_, outputs_;
  uint16_t biases_[2 * kPairs], residuals_[2 * kPairs];
};

}  // namespace flashinfer_lite
