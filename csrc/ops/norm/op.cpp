#include "ops/norm/op.h"

#include <algorithm>
#include <climits>

#include "ops/norm/signature.h"

namespace flashinfer_lite {
namespace {

constexpr int kMaxWidth = 1 << 30;
constexpr int kSmallBlock = 128, kNormCluster = 8;

std::string library_name(VariantKey key) {
  constexpr const char* kForms[] = {"norm_rms", "norm_fused_add", "norm_layer"};
  const auto variant = variant_of<NormVariant>(key);
  return kForms[int(variant.form)] + name_suffix(variant.input) +
         (variant.weight != variant.input ? "_weight" + name_suffix(variant.weight) : "") +
         (variant.out != variant.input ? "_to" + name_suffix(variant.out) : "");
}

const KernelSource kSource{"ops/norm/kernel.cu", library_name};

bool is_aligned(const NormArguments& in, int vector) {
  for (const TensorView* tensor : {&in.input, &in.residual, &in.weight, &in.bias, &in.out}) {
    const int bytes = min_of(vector * bytes_of(tensor->dtype), kVectorBytes);
    if (*tensor && !tensor->has_aligned_rows(bytes)) return false;
  }
  return true;
}

// Up to a warp, a power of two, so that several rows can share one.
int threads_for(int pieces) {
  return pieces <= kWarpSize ? int(std::bit_ceil(unsigned(pieces)))
                             : min_of(round_up(pieces, kWarpSize), kMostNormThreads);
}

Launch divide_rows(const NormArguments& in, NormParams& params, const Gpu& gpu) {
  const auto in_blocks = [&](NormKernel kernel, int threads) {
    const int block_rows = threads <= kWarpSize ? kSmallBlock / threads : 1;
    return Launch{.kernel = kernel,
                  .grid = {int(ceil_div<int64_t>(params.rows, block_rows)), 1},
                  .block = {threads, block_rows}};
  };
  const int vector = kVectorBytes / bytes_of(in.input.dtype), vectors = params.width / vector;
  const int scalar_threads = threads_for(ceil_div(params.width, 4));
  if (params.width % vector != 0) return in_blocks(kScalarLoop, scalar_threads);
  const int threads = params.summing_threads = threads_for(ceil_div(vectors, kHeldVectors));
  if (!is_aligned(in, vector)) return in_blocks(kUnalignedLoop, scalar_threads);
  if (vectors > kHeldVectors * threads) return in_blocks(kVectorLoop, threads);
  // A few wide rows are faster spread over a cluster each, despite the reduction across its blocks.
  const int cluster = int(std::bit_floor(
      unsigned(std::min({gpu.sm_count / params.rows, kNormCluster, gpu.cluster_limit}))));
  if (!gpu.has_clusters() || threads <= 2 * kSmallBlock || cluster < 2)
    return in_blocks(kRowInRegisters, threads);
  return {.kernel = kRowInCluster,
          .grid = {cluster, params.rows},
          .block = {round_up(ceil_div(threads, cluster), kWarpSize), 1},
          .cluster = cluster};
}

void normalise(const NormArguments& in, Call& call) {
  check_norm(in);
  const DType out_type = in.scale ? in.out.dtype : in.input.dtype;
  call.run({{in.out, in.input.sizes, out_type}}, [&](GpuStream& stream) {
    const NormPlan plan = plan_norm(in, stream.gpu);
    stream.launch(plan.launch, &plan.params);
  });
}

void quantise(const TensorView& input, const TensorView& residual, const TensorView& weight,
              const TensorView& bias, const QuantArguments& quant, Call& call) {
  normalise({input, weight, quant.out, quant.eps, false, residual, bias, &quant.scale}, call);
}

}  // namespace

void check_norm(const NormArguments& in) {
  const TensorView& input = in.input;
  check_dtype(input, {DType::kFloat16, DType::kBFloat16, DType::kFloat32});
  if (input.rank() == 0) fail("input has shape []; expected [..., width]");
  const int64_t width = input.sizes.back();
  if (width > kMaxWidth || input.elements() > INT_MAX * width) {
    fail("input has shape ", input.sizes, "; expected under 2^31 rows, at most 2^30 wide");
  }
  check_dtype(in.weight, {input.dtype, DType::kFloat32});
  check_shape(in.weight, {width});
  if (in.bias) {
    check_dtype(in.bias, {in.weight.dtype});
    check_shape(in.bias, {width});
  }
  check_eps(in.eps);
  if (in.scale) check_quant_scale(*in.scale);
  if (in.residual) {
    check_dtype(in.residual, {input.dtype});
    check_shape(in.residual, input.sizes);
  }
  if (in.scale) check_dtype(in.out, {DType::kE4M3, DType::kE5M2});
}

NormPlan plan_norm(const NormArguments& in, const Gpu& gpu) {
  NormPlan plan;
  if (in.input.elements() == 0) return plan;
  NormParams& params = plan.params;
  params.width = int(in.input.sizes.back());
  params.rows = int(in.input.elements() / params.width);
  params.inverse_width = 1.0f / float(params.width);
  params.eps = float(in.eps);
  params.weight_offset = in.is_gemma ? 1 : 0;
  params.weight = {in.weight.data, in.weight.strides[0]};
  if (in.bias) params.bias = {in.bias.data, in.bias.strides[0]};
  if (in.scale) multiply_by(params.quant_scale, *in.scale);
  params.axes = describe_rows({{&in.input, &params.input},
                               {in.residual ? &in.residual : &in.input, &params.residual},
                               {&in.out, &params.out}});

  plan.launch = divide_rows(in, params, gpu);
  const NormForm form = in.bias       ? NormForm::kLayer
                        : in.residual ? NormForm::kFusedAdd
                                      : NormForm::kRms;
  plan.launch.library = {&kSource,
                         key_of(NormVariant{form, in.input.dtype, in.weight.dtype, in.out.dtype})};
  return plan;
}

void operators::rmsnorm(const RmsnormArguments& in, Call& call) {
  normalise({in.input, in.weight, in.out, in.eps, in.is_gemma}, call);
}

void operators::fused_add_rmsnorm(const FusedAddRmsnormArguments& in, Call& call) {
  normalise({in.input, in.weight, in.input, in.eps, in.is_gemma, in.residual}, call);
}

void operators::layernorm(const LayernormArguments& in, Call& call) {
  normalise({.input = in.input, .weight = in.gemma, .out = in.out, .eps = in.eps, .bias = in.beta},
            call);
}

void operators::rmsnorm_quant(const RmsnormQuantArguments& in, Call& call) {
  quantise(in.input, kNoTensor, in.weight, kNoTensor, in.quant, call);
}

void operators::fused_add_rmsnorm_quant(const FusedAddRmsnormQuantArguments& in, Call& call) {
  quantise(in.input, in.residual, in.weight, kNoTensor, in.quant, call);
}

void operators::layernorm_quant(const LayernormQuantArguments& in, Call& call) {
  quantise(in.input, kNoTensor, in.gemma, in.beta, in.quant, call);
}

std::vector<Library> libraries::norm(const BuildOptions& options, const Gpu&) {
  const DType input = options.dtype, weight = options.weight_dtype, out = options.norm_out_dtype;
  if (!is_16_bit(input) && input != DType::kFloat32) return {};
  if ((weight != input && weight != DType::kFloat32) || (out != input && !is_fp8(out))) {
    fail("no norm takes ", input, " with ", weight, " weights to ", out);
  }
  std::vector<Library> all;
  for (NormForm form : {NormForm::kRms, NormForm::kFusedAdd, NormForm::kLayer}) {
    all.push_back({&kSource, key_of(NormVariant{form, input, weight, out})});
  }
  return all;
}

}  // namespace flashinfer_lite
