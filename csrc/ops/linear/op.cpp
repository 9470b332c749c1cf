#include <climits>

#include "ops/linear/params.h"
#include "ops/linear/signature.h"

namespace flashinfer_lite {
namespace {

std::string library_name(VariantKey key) {
  const auto variant = variant_of<LinearVariant>(key);
  return (variant.normalises ? "norm_linear" : "linear") + name_suffix(variant.type);
}

const KernelSource kSource{"ops/linear/kernel.cu", library_name, true};

// Returns the shape of the result.
RowShape check_projection(const LinearArguments& in) {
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

bool allows_vectors(const LinearArguments& in) {
  return in.input.sizes.back() % 8 == 0 && in.input.has_aligned_rows(kVectorBytes) &&
         in.weight.has_aligned_rows(kVectorBytes) &&
         (!in.norm_weight || in.norm_weight.has_aligned_rows(kVectorBytes));
}

// The place of the first entry that is `least` or more.
int first_from(std::span<const int> sizes, int least) {
  return int(std::ranges::lower_bound(sizes, least) - sizes.begin());
}

// Gives each SM a run of the outputs, and cuts that into the largest tiles that leave room for two
// stages, since larger tiles read the input less often. Returns the kernel.
int divide_work(LinearParams& params, bool is_aligned, const Gpu& gpu) {
  constexpr int kTileSizes = std::size(kLinearTiles);
  const int gated = params.is_gated, input_rows = params.rows + 1;  // With the norm's weight.
  params.block_outputs = max_of(ceil_div(params.width, gpu.sm_count), kLinearTiles[0] >> gated);
  const int room = (gpu.shared_memory - 1024) / (kLinearWarps * kStageRowBytes);  // In rows.
  const int largest =
      is_aligned ? kLinearTiles[max_of(first_from(kLinearTiles, room / 2 - input_rows + 1) - 1, 0)]
                 : kStridedTileRows;
  const int tiles = ceil_div(params.block_outputs, largest >> gated);
  params.tile_outputs = ceil_div(params.block_outputs, tiles);
  const int tile = first_from(kLinearTiles, params.tile_outputs << gated);
  const int stage_rows = kLinearTiles[tile] + input_rows;
  params.stage_bytes = stage_rows * kStageRowBytes;
  const int64_t steps = int64_t{tiles} * ceil_div(params.depth, kLinearWarps * kStageDepth);
  params.stages = int(std::min<int64_t>({room / stage_rows, kMostLinearStages, steps}));
  return is_aligned ? first_from(kLinearRows, params.rows) * kTileSizes + tile
                    : int(std::size(kLinearRows)) * kTileSizes;
}

void launch(const LinearArguments& in, Activation activation, GpuStream& stream) {
  const TensorView& out = in.out;
  if (out.elements() == 0) return;
  LinearParams params{.depth = int(in.input.sizes.back()),
                      .width = int(out.sizes.back()),
                      .is_gated = in.activation.data() != nullptr,
                      .has_constant_weight = in.constant_weight,
                      .activation = activation,
                      .eps = float(in.eps),
                      .weight = in.weight.data,
                      .weight_row_stride = in.weight.stride(0),
                      .weight_column_stride = in.weight.strides[1]};
  params.rows = int(out.elements() / params.width);
  if (in.norm_weight) params.norm_weight = {in.norm_weight.data, in.norm_weight.strides[0]};
  if (in.bias) params.bias = {in.bias.data, in.bias.strides[0]};
  params.axes = describe_rows({{&in.input, &params.input},
                               {in.residual ? &in.residual : &out, &params.residual},
                               {&out, &params.out}});
  if (!in.residual) params.residual.data = nullptr;

  params.weight_step = (4 >> params.is_gated) * params.weight_row_stride;
  const int kernel = divide_work(params, allows_vectors(in), stream.gpu);
  stream.launch({.library = {&kSource, key_of(LinearVariant{in.input.dtype, bool(in.norm_weight)})},
                 .kernel = kernel,
                 .grid = {ceil_div(params.width, params.block_outputs), 1},
                 .block = {kLinearThreads, 1},
                 .shared_bytes = params.stages * kLinearWarps * params.stage_bytes},
                &params);
}

}  // namespace

void operators::linear(const LinearArguments& in, Call& call) {
  const TensorView& input = in.input;
  const Activation activation =
      in.activation.data() ? check_activation(in.activation) : Activation{};
  const RowShape shape = check_projection(in);
  const Result result{in.out, shape, input.dtype};
  if (input.elements() > kMostLinearRows * input.sizes.back()) return call.run_composite({result});
  call.run({result}, [&](GpuStream& stream) { launch(in, activation, stream); });
}

std::vector<Library> libraries::linear(const BuildOptions& options, const Gpu&) {
  if (!is_16_bit(options.dtype)) return {};
  return {{&kSource, key_of(LinearVariant{options.dtype, false})},
          {&kSource, key_of(LinearVariant{options.dtype, true})}};
}

}  // namespace flashinfer_lite
