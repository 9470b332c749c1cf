// out = activation(gate) * up, where a row of the input holds the gate and then `up`.
#include "base/elements.cuh"
#include "base/export.cuh"
#include "ops/activation/params.h"
#include "ptx/compiler_hints.cuh"
#include "ptx/pdl.cuh"

namespace flashinfer_lite {
namespace {

constexpr ActivationVariant kVariant = variant_of<ActivationVariant>(FLASHINFER_LITE_VARIANT);
constexpr DType kType = kVariant.type;

}  // namespace

template <int kShape>
static __global__ void __launch_bounds__(kActivationThreads)
    activation_and_mul(const __grid_constant__ ActivationParams params) {
  constexpr int kWidth = kActivationKernels[kShape].width;
  constexpr int kVectors = kActivationKernels[kShape].vectors;
  using Elements = Packed<kType, kWidth>;
  const auto address = [&](const StridedRows& tensor, int row, int column) {
    return pinned(reinterpret_cast<Elements*>(static_cast<Element<kType>*>(tensor.data) +
                                              params.axes.offset(tensor, row) +
                                              column * (kWidth == 1 ? tensor.column_stride : 1)));
  };

  const int first_row = blockIdx.y * params.slice_rows;
  const int rows = min_of(params.slice_rows, params.rows - first_row);
  struct {
    Elements *gate, *up, *out;
    bool exists;
  } places[kVectors];
  FIL_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    const auto [row, vector] =
        params.row_vectors.divide((blockIdx.x * kVectors + i) * blockDim.x + threadIdx.x);
    const int column = vector * kWidth;
    places[i] = {address(params.input, first_row + row, column),
                 address(params.input, first_row + row, params.width + column),
                 address(params.out, first_row + row, column), row < rows};
    // One thread asks for each cache line, since requests for the same one would only queue.
    if (places[i].exists && vector % (kCacheLine / sizeof(Elements)) == 0) {
      prefetch_l2(places[i].gate);
      prefetch_l2(places[i].up);
    }
  }
  pdl_wait();
  pdl_launch_dependents();

  Elements gates[kVectors], ups[kVectors];
  FIL_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    if (places[i].exists) gates[i] = *places[i].gate, ups[i] = *places[i].up;
  }
  FIL_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    auto x = unpack_floats<kType, kWidth>(gates[i]);
    const auto up = unpack_floats<kType, kWidth>(ups[i]);
    FIL_UNROLL
    for (int j = 0; j < kWidth; ++j) x[j] = activate<kVariant.activation>(x[j]) * up[j];
    if (places[i].exists) *places[i].out = bits_as<Elements>(from_floats<kType>(x));
  }
}

FIL_EXPORT_KERNELS(activation_and_mul<0>, activation_and_mul<1>, activation_and_mul<2>,
                   activation_and_mul<3>, activation_and_mul<4>)

}  // namespace flashinfer_lite
