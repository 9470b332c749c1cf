// RMSNorm, its fused add and LayerNorm, each with or without fp8 output.
#include <cuda_fp8.h>

#include "core/norm_params.h"
#include "device/fragment.cuh"
#include "kernels/export.cuh"

namespace flashinfer_lite {
namespace {

constexpr NormVariant kVariant = variant_of<NormVariant>(FLASHINFER_LITE_VARIANT);
constexpr DType kInput = kVariant.input, kWeight = kVariant.weight, kOut = kVariant.out;
constexpr bool kFusedAdd = kVariant.form == NormForm::kFusedAdd;
constexpr bool kLayer = kVariant.form == NormForm::kLayer;
constexpr int kVectorWidth = kVectorBytes / bytes_of(kInput);

template <int kWidth>
FIL_DEVICE Vector<Element<kOut>, kWidth> round_to_output(const Vector<float, kWidth>& values) {
  if constexpr (is_fp8(kOut)) {
    constexpr auto kFormat = kOut == DType::kE4M3 ? __NV_E4M3 : __NV_E5M2;
    if constexpr (kWidth == 1) {
      return {Element<kOut>(__nv_cvt_float_to_fp8(values[0], __NV_SATFINITE, kFormat))};
    } else {
      Vector<uint16_t, kWidth / 2> pairs;
      FIL_UNROLL
      for (int i = 0; i < kWidth / 2; ++i) {
        pairs[i] =
            __nv_cvt_float2_to_fp8x2({values[2 * i], values[2 * i + 1]}, __NV_SATFINITE, kFormat);
      }
      return bits_as<Vector<Element<kOut>, kWidth>>(pairs);
    }
  } else {
    return from_floats<kOut>(values);
  }
}

// One row of a tensor, in pieces of kWidth elements. Only single elements may be strided.
template <DType kType, int kWidth>
struct Row {
  using Piece = Vector<Element<kType>, kWidth>;
  Piece* data;
  int64_t stride;

  FIL_DEVICE Row(const NormVector& vector)
      : data(static_cast<Piece*>(const_cast<void*>(vector.data))), stride(vector.stride) {}
  FIL_DEVICE Row(const NormParams& params, const NormRows& rows, int row)
      : Row({static_cast<Element<kType>*>(rows.data) + params.row_offset(rows, row),
             rows.column_stride}) {}

  FIL_DEVICE Piece& operator[](int piece) const {
    return data[kWidth == 1 ? piece * stride : piece];
  }
};

// A row has a power of two of lanes in one warp, or the whole block. `round` tells apart sums that
// follow each other.
FIL_DEVICE float sum_over_row(float value, int round) {
  if (blockDim.x <= kWarpSize) return sum_over_lanes(value, blockDim.x);
  __shared__ Vector<float, 4> warp_sums[2][kWarpSize / 4];
  const int warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
  float* sums = warp_sums[round][0].items;
  value = sum_over_lanes(value, kWarpSize);
  if (lane_id() == 0) sums[warp] = value;
  if (threadIdx.x >= warps && threadIdx.x < kWarpSize) sums[threadIdx.x] = 0;
  __syncthreads();
  const auto [a, b, c, d] = warp_sums[round][lane_id() % 8].items;
  return sum_over_lanes((a + b) + (c + d), 8);
}

// With kHeld pieces a thread, the row is read once and stays in registers. With 0, each pass loops
// over it in memory, which serves any width.
template <int kWidth, int kHeld>
__global__ void __launch_bounds__(most_norm_threads(kHeld))
    norm(const __grid_constant__ NormParams params) {
  using Floats = Vector<float, kWidth>;
  const unsigned own_row = blockIdx.x * blockDim.y + threadIdx.y;
  const int row = min_of<unsigned>(own_row, params.rows - 1);
  const int pieces = own_row < params.rows ? params.width / kWidth : 0;
  const Row<kInput, kWidth> input(params, params.input, row),
      residual(params, params.residual, row);
  const Row<kOut, kWidth> out(params, params.out, row);
  const Row<kWeight, kWidth> weight(params.weight), bias(params.bias);

  // visit(piece, its place among the held ones)
  const auto for_each_piece = [&](auto visit) {
    if constexpr (kHeld > 0) {
      FIL_UNROLL
      for (int held = 0; held < kHeld; ++held) {
        const int piece = threadIdx.x + held * blockDim.x;
        if (piece < pieces) visit(piece, held);
      }
    } else {
#pragma unroll 2
      for (int piece = threadIdx.x; piece < pieces; piece += blockDim.x) visit(piece, 0);
    }
  };

  if (kHeld > 0 && blockIdx.x < params.prefetch_blocks) {
    for_each_piece([&](int piece, int) {
      prefetch_l2(&input[piece]);
      if (kFusedAdd) prefetch_l2(&residual[piece]);
      if (blockIdx.x == 0) prefetch_l2(&weight[piece]);
      if (blockIdx.x == 0 && kLayer) prefetch_l2(&bias[piece]);
    });
  }
  wait_for_previous_kernel();
  let_next_kernel_start();

  struct {
    typename Row<kInput, kWidth>::Piece input, residual;
    typename Row<kWeight, kWidth>::Piece weight, bias;
  } held_pieces[max_of(kHeld, 1)];
  const auto load = [&](int piece, int held) {
    held_pieces[held].input = input[piece];
    if constexpr (kFusedAdd) held_pieces[held].residual = residual[piece];
    held_pieces[held].weight = weight[piece];
    if constexpr (kLayer) held_pieces[held].bias = bias[piece];
  };
  const auto value_of = [&](int piece, int held) {
    if constexpr (kHeld == 0) load(piece, held);
    Floats x = to_floats<kInput>(held_pieces[held].input);
    if constexpr (kFusedAdd) {
      const Floats addend = to_floats<kInput>(held_pieces[held].residual);
      FIL_UNROLL
      for (int i = 0; i < kWidth; ++i) x[i] += addend[i];
    }
    return x;
  };
  const auto row_mean = [&](int round, auto term) {
    float sums[2] = {};
    for_each_piece([&](int piece, int held) {
      const Floats x = value_of(piece, held);
      FIL_UNROLL
      for (int i = 0; i < kWidth; ++i) sums[i % 2] += term(x[i]);
    });
    return sum_over_row(sums[0] + sums[1], round) * params.inverse_width;
  };

  if constexpr (kHeld > 0) for_each_piece(load);
  const float inverse_scale = is_fp8(kOut) ? 1 / params.quant_scale.at(0, 0) : 1;
  const float mean = kLayer ? row_mean(0, [](float x) { return x; }) : 0;
  const float variance = row_mean(1, [&](float x) { return (x - mean) * (x - mean); });
  const float factor = rsqrtf(variance + params.eps);

  for_each_piece([&](int piece, int held) {
    Floats x = value_of(piece, held);
    if constexpr (kFusedAdd) residual[piece] = from_floats<kInput>(x);
    const Floats weights = to_floats<kWeight>(held_pieces[held].weight);
    FIL_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      x[i] = (x[i] - mean) * factor * (weights[i] + params.weight_offset);
      if constexpr (kLayer) x[i] += to_floats<kWeight>(held_pieces[held].bias)[i];
      x[i] *= inverse_scale;
    }
    out[piece] = round_to_output(x);
  });
}

template <int kHeld>
constexpr auto vector_norm = norm<kVectorWidth, kHeld>;

}  // namespace
}  // namespace flashinfer_lite

using flashinfer_lite::vector_norm;
FIL_EXPORT_KERNELS(vector_norm<1>, vector_norm<2>, vector_norm<4>, vector_norm<0>,
                   flashinfer_lite::norm<1, 0>)
