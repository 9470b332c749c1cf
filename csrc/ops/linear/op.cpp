#include <climits>

#include "ops/linear/params.h"
#include "ops/linear/signature.h"

namespace flashinfer_lite {
namespace {

std::string library_name(VariantKey key) {
  const auto variant = variant_of<LinearVariant>(key);
  return (variant.normalises ? "norm_linear" : "linear") + name_suffix(variant.type);
}

const KernelSource kSource{"ops/linear/kernel.cu", library_name};

// Returns the shape of the result.
RowShape check_projection(const ProjectionArguments& in) {
  constexpr int64_t kMostSize = 1 << 30;
  const TensorView &input = in.input, &weight = in.weight;
  check_dtype(input, {DType::kFloat16, DType::kBFloat16});
  if (input.rank() == 0 || input.sizes.back() == 0 || input.sizes.back() > kMostSize) {
    fail("input has shape ", input.sizes, "; expected [..., K], with K from 1 to 2^30");
  }
  const int64_t depth = input.sizes.back();
  check_dtype(weight, {input.dtype});
  if (weight.rank() != 2 || weight.sizes[1] != depth || weight.sizes[0] > kMostSize) {
    fail("weight has shape ", weight.sizes, "; expected [N, ", depth, "], with N up to 2^30");
  }
  const bool is_gated = in.activation.data();
  if (is_gated) check_activation(in.activation);
  if (is_gated && weight.sizes[0] % 2 != 0) {
    fail("weight has shape ", weight.sizes,
         "; expected an even number of rows, with an activation");
  }
  const RowShape shape(input, weight.sizes[0] >> is_gated);
  const auto check_if_given = [&](const TensorView& tensor, Shape expected) {
    if (!tensor) return;
    check_dtype(tensor, {input.dtype});
    check_shape(tensor, expected);
  };
  check_if_given(in.bias, Shape(&weight.sizes[0], 1));
  check_if_given(in.norm_weight, Shape(&depth, 1));
  check_if_given(in.residual, shape);
  check_eps(in.eps);
  return shape;
}

bool allows_vectors(const ProjectionArguments& in) {
  return in.input.sizes.back() % 8 == 0 && in.input.has_aligned_rows(kVectorBytes) &&
         in.weight.has_aligned_rows(kVectorBytes) &&
         (!in.norm_weight || in.norm_weight.has_aligned_rows(kVectorBytes));
}

int choose_kernel(const LinearParams& params, bool is_aligned, const Gpu& gpu) {
  if (!is_aligned) return 18;
  const int base = params.rows <= 8 ? 0 : params.rows <= 16 ? 6 : 12;
  const int groups = (params.width << params.is_gated) / 8 * 10 / (gpu.sm_count * 9);
  const int own = groups >= 16 && base             ? 3
                  : groups >= 4                    ? 2
                  : groups >= 2 || params.is_gated ? 1
                                                   : 0;
  const int tuned = TUNE(params.is_gated           ? "T_GATED"
                         : params.norm_weight.data ? "T_NORMED"
                                                   : "T_PLAIN",
                         own);
  return base + tuned;
}

void launch(const ProjectionArguments& in, const TensorView& out, GpuStream& stream) {
  if (out.elements() == 0) return;
  LinearParams params{.depth = int(in.input.sizes.back()),
                      .width = int(out.sizes.back()),
                      .is_gated = in.activation.data() != nullptr,
                      .eps = float(in.eps),
                      .weight = in.weight.data,
                      .weight_row_stride = in.weight.stride(0),
                      .weight_column_stride = in.weight.strides[1]};
  params.rows = int(out.elements() / params.width);
  if (params.is_gated) params.activation = check_activation(in.activation);
  if (in.norm_weight) params.norm_weight = {in.norm_weight.data, in.norm_weight.strides[0]};
  if (in.bias) params.bias = {in.bias.data, in.bias.strides[0]};
  params.axes = describe_rows({{&in.input, &params.input},
                               {in.residual ? &in.residual : &out, &params.residual},
                               {&out, &params.out}});
  if (!in.residual) params.residual.data = nullptr;

  const Gpu& gpu = stream.gpu;
  const int kernel = choose_kernel(params, allows_vectors(in), gpu);
  const LinearShape shape = kLinearShapes[kernel];
  const int columns = 8 * shape.weight_groups;
  const int blocks = ceil_div(params.width, columns >> params.is_gated);
  const int64_t budget = int64_t{TUNE("T_BUDGET", 13)} << 20;
  const int64_t weight_bytes = in.weight.elements() * 2;
  params.prefetch_blocks = weight_bytes <= budget ? blocks : min_of(blocks, 2 * gpu.sm_count);
  const int64_t column_bytes = int64_t{2} * columns * params.prefetch_blocks;
  params.prefetch_depth = int(min_of<int64_t>(
      params.depth, (weight_bytes <= budget ? budget * 2 : int64_t{TUNE("T_PART", 8)} << 20) /
                        column_bytes / 64 * 64));
  const int64_t lead = (int64_t{TUNE("T_LEAD", 6)} << 20) / column_bytes;
  params.release_depth = weight_bytes <= budget && TUNE("T_EARLY", 1)
                             ? 0
                             : int(max_of<int64_t>(params.depth - lead, 1));
  params.hold = TUNE("T_BULK", 0);
  const int rows = 8 * shape.row_groups;
  stream.launch({.library = {&kSource, key_of(LinearVariant{in.input.dtype, bool(in.norm_weight)})},
                 .kernel = kernel,
                 .grid = {blocks, 1},
                 .block = {shape.threads(), 1},
                 .shared_bytes = int(shape.warps * rows * (columns + 9) * sizeof(float))},
                &params);
}

}  // namespace

void operators::linear(const LinearArguments& in, Call& call) {
  const TensorView& input = in.projection.input;
  const RowShape shape = check_projection(in.projection);
  if (input.elements() > kMostLinearRows * input.sizes.back()) {
    fail("input has shape ", input.sizes, "; expected at most ", kMostLinearRows, " rows");
  }
  call.run({{in.out, shape, input.dtype}},
           [&](GpuStream& stream) { launch(in.projection, in.out, stream); });
}

void operators::check_linear(const CheckLinearArguments& in, Call&) {
  const ProjectionArguments& given = in.projection;
  const RowShape shape = check_projection(given);
  std::vector<const TensorView*> tensors;
  for (const TensorView* tensor :
       {&given.input, &given.weight, &given.bias, &given.norm_weight, &given.residual, &in.out}) {
    if (*tensor) tensors.push_back(tensor);
  }
  check_same_device(tensors);
  if (!in.out) return;
  check_dtype(in.out, {given.input.dtype});
  check_shape(in.out, shape);
  check_output(in.out, tensors, &given.residual);
}

std::vector<Library> libraries::linear(const BuildOptions& options, const Gpu&) {
  if (!is_16_bit(options.dtype)) return {};
  return {{&kSource, key_of(LinearVariant{options.dtype, false})},
          {&kSource, key_of(LinearVariant{options.dtype, true})}};
}

}  // namespace flashinfer_lite
