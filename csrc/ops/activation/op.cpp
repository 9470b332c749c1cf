#include <climits>

#include "ops/activation/params.h"
#include "ops/activation/signature.h"

namespace flashinfer_lite {
namespace {

constexpr int kWidestRow = 1 << 30, kSliceVectors = 1 << 30;

std::string library_name(VariantKey key) {
  const auto variant = variant_of<ActivationVariant>(key);
  return std::string(kActivationNames[int(variant.activation)]) + "_and_mul" +
         name_suffix(variant.type);
}

const KernelSource kSource{"ops/activation/kernel.cu", library_name};

// The first kernel whose vectors the rows allow. While there are few, latency is all that counts,
// and the first kernel's short vectors have the least.
int choose_kernel(const ActivationArguments& in, const Gpu& gpu) {
  constexpr int64_t kFewElementsPerSm = 1024;
  for (int kernel = in.out.elements() > gpu.sm_count * kFewElementsPerSm;; ++kernel) {
    const int width = kActivationKernels[kernel].width;
    const int bytes = min_of(width * bytes_of(in.input.dtype), kVectorBytes);
    if (width == 1 || (in.out.sizes.back() % width == 0 && in.input.has_aligned_rows(bytes) &&
                       in.out.has_aligned_rows(bytes))) {
      return kernel;
    }
  }
}

void launch(const ActivationArguments& in, Activation activation, GpuStream& stream) {
  if (in.out.elements() == 0) return;
  ActivationParams params;
  params.width = int(in.out.sizes.back());
  params.rows = int(in.out.elements() / params.width);
  params.axes = describe_rows({{&in.input, &params.input}, {&in.out, &params.out}});
  const int kernel = choose_kernel(in, stream.gpu);
  const auto [width, vectors] = kActivationKernels[kernel];
  const int row_vectors = params.width / width;
  params.row_vectors = FastDivisor(row_vectors);
  params.slice_rows = min_of(params.rows, kSliceVectors / row_vectors);
  stream.launch({.library = {&kSource, key_of(ActivationVariant{activation, in.input.dtype})},
                 .kernel = kernel,
                 .grid = {ceil_div(params.slice_rows * row_vectors, kActivationThreads * vectors),
                          int(ceil_div<int64_t>(params.rows, params.slice_rows))},
                 .block = {kActivationThreads, 1}},
                &params);
}

}  // namespace

void operators::activation_and_mul(const ActivationArguments& in, Call& call) {
  const TensorView& input = in.input;
  check_dtype(input, {DType::kFloat16, DType::kBFloat16, DType::kFloat32});
  if (input.rank() == 0 || input.sizes.back() % 2 != 0) {
    fail("input has shape ", input.sizes, "; expected [..., 2 * width]");
  }
  if (input.sizes.back() > kWidestRow || input.elements() > INT_MAX * input.sizes.back()) {
    fail("input has shape ", input.sizes, "; expected under 2^31 rows, at most 2^30 wide");
  }
  const Activation activation = check_activation(in.activation);
  const RowShape shape(input, input.sizes.back() / 2);
  call.run({{in.out, shape, input.dtype}},
           [&](GpuStream& stream) { launch(in, activation, stream); });
}

std::vector<Library> libraries::activation(const BuildOptions& options, const Gpu&) {
  if (!is_16_bit(options.dtype) && options.dtype != DType::kFloat32) return {};
  std::vector<Library> all;
  for (Activation activation : {Activation::kSilu, Activation::kGelu, Activation::kGeluTanh}) {
    all.push_back({&kSource, key_of(ActivationVariant{activation, options.dtype})});
  }
  return all;
}

}  // namespace flashinfer_lite
