// What every norm and merge plan must satisfy, however the planner is tuned.
#include <algorithm>

#include "check.h"
#include "ops/merge/params.h"
#include "ops/merge/signature.h"
#include "ops/norm/op.h"
#include "ops/norm/signature.h"

using namespace flashinfer_lite;

constexpr uintptr_t kFarApart = uintptr_t{1} << 56;

DType any_float() { return one_of({DType::kFloat16, DType::kBFloat16, DType::kFloat32}); }

// The threads that bring terms to a row's sum, as each kernel counts them.
int summing_threads(const NormPlan& plan) {
  const bool is_told = plan.launch.kernel == kRowInCluster || plan.launch.kernel == kUnalignedLoop;
  return is_told ? plan.params.summing_threads : plan.launch.block[0];
}

NormParams check_norm_plan(const FakeTensor& input, const FakeTensor& out) {
  const DType type = any_float(), weight_type = one_of({type, DType::kFloat32});
  const DType out_type = one_of({type, DType::kE4M3, DType::kE5M2});
  const int width = int(input.sizes.back()), offset = one_of({0, 0, between(1, 8)});
  const FakeTensor weight({width});
  const Gpu gpu = any_gpu();
  const TensorView input_view = input.view("input", type, kFarApart + offset * bytes_of(type)),
                   weight_view = weight.view("weight", weight_type, 2 * kFarApart),
                   out_view = out.view("out", out_type, 3 * kFarApart),
                   residual = out.view("residual", type, 4 * kFarApart),
                   bias = weight.view("bias", weight_type, 5 * kFarApart);
  const ScaleArgument scale{};
  const int form = between(0, 2);
  const NormArguments in{.input = input_view,
                         .weight = weight_view,
                         .out = out_view,
                         .eps = 1e-6,
                         .residual = form == 1 ? residual : kNoTensor,
                         .bias = form == 2 ? bias : kNoTensor,
                         .scale = is_fp8(out_type) ? &scale : nullptr};
  const int64_t rows = in.input.elements() / width;
  CASE(rows, width, offset, int(type), int(weight_type), int(out_type), gpu.sm_count);
  check_norm(in);
  const NormPlan plan = plan_norm(in, gpu);
  const auto& [params, launch] = plan;

  check_launch(launch, gpu);
  const BuildOptions options{
      .dtype = type, .weight_dtype = weight_type, .norm_out_dtype = out_type};
  CHECK(std::ranges::count(libraries::norm(options, gpu), launch.library) == 1);
  const bool in_cluster = launch.kernel == kRowInCluster;
  CHECK(launch.cluster == (in_cluster ? launch.grid[0] : 1));
  CHECK(params.rows == rows && int64_t{launch.grid[in_cluster]} * launch.block[1] >= rows);
  const int vector = kVectorBytes / bytes_of(type);
  CHECK((launch.kernel == kScalarLoop) == (width % vector != 0));
  if (launch.kernel != kScalarLoop && launch.kernel != kUnalignedLoop) {
    CHECK(offset % vector == 0 && input.strides.back() == 1);
    for (int axis = 0; axis + 1 < in.input.rank(); ++axis) {
      CHECK(in.input.stride(axis) % vector == 0 && in.out.stride(axis) % vector == 0);
    }
  }
  const int row_threads = launch.block[0] * launch.cluster;
  CHECK(summing_threads(plan) <= row_threads);
  if (launch.kernel == kRowInRegisters || in_cluster) {
    CHECK(summing_threads(plan) * kHeldVectors * vector >= width);
  }
  // The order of the sums is that of one dense row on an H100.
  const TensorView row = weight.view("row", type, kFarApart);
  CHECK(summing_threads(plan) == summing_threads(plan_norm({row, row, row, 1e-6}, Gpu{})));
  CHECK(row_threads * launch.block[1] <= kMostNormThreads);
  return params;
}

// A slice of a larger tensor, whose axes may also be out of order.
FakeTensor any_layout(const std::vector<int64_t>& sizes) {
  FakeTensor tensor(sizes);
  std::vector<size_t> inner_first;
  for (size_t axis = sizes.size(); axis-- > 0;) inner_first.push_back(axis);
  if (between(0, 3) == 0) std::ranges::shuffle(inner_first, generator);
  int64_t stride = 1;
  for (size_t axis : inner_first) {
    tensor.strides[axis] = stride;
    stride *= sizes[axis] + one_of({0, 0, 1, 8});
  }
  return tensor;
}

void check_addresses(const NormParams& params, const StridedRows& rows, const FakeTensor& tensor) {
  const std::vector<int64_t> expected = tensor.offsets();
  for (size_t i = 0; i < expected.size(); ++i) {
    const int row = int(i) / params.width, column = int(i) % params.width;
    CHECK(params.axes.offset(rows, row) + column * rows.column_stride == expected[i]);
  }
}

// Keeps what a merge would launch.
struct RecordedMerge final : Call, GpuStream {
  void parse(void*) override {}
  void run(std::initializer_list<Result>, const void* launcher,
           void (*launch)(const void*, GpuStream&)) override {
    launch(launcher, *this);
  }
  void launch(const Launch& given, const void* argument) override {
    shape = given;
    params = *static_cast<const MergeParams*>(argument);
  }
  void run_composite(std::initializer_list<Result>) override { CHECK(false); }
  void* allocate_scratch(int64_t) override { return nullptr; }
  TensorMap encode_tensor_map(const TensorMapShape&) override { return {}; }
  Fault* fault_report() override { return nullptr; }

  Launch shape;
  MergeParams params;
};

void check_merge_plan(int tokens, int parts, int heads, int width) {
  CASE(tokens, parts, heads, width);
  const DType type = any_float();
  const FakeTensor v({tokens, parts, heads, width}), s({tokens, parts, heads});
  const FakeTensor out({tokens, heads, width}), lse({tokens, heads});
  RecordedMerge call;
  operators::merge_states({.v = v.view("v", type, kFarApart),
                           .s = s.view("s", DType::kFloat32, 2 * kFarApart),
                           .out = out.view("out", type, 3 * kFarApart),
                           .lse = lse.view("lse", DType::kFloat32, 4 * kFarApart)},
                          call);
  const Launch& launch = call.shape;
  const MergeParams& params = call.params;
  check_launch(launch, any_gpu());
  CHECK(libraries::merge({.dtype = type}, Gpu{}) == std::vector{launch.library});
  CHECK(params.rows == tokens * heads && launch.grid[0] * launch.block[1] >= params.rows);
}

int main() {
  for (int width = 1; width <= 40000; ++width) {
    for (int rows : {1, any_magnitude(31)}) {
      const FakeTensor dense({rows, width});
      check_norm_plan(dense, dense);
    }
  }
  for (int trial = 0; trial < 30000; ++trial) {
    std::vector<int64_t> sizes(between(0, kMaxRowAxes));
    std::ranges::generate(sizes, [] { return between(1, 4); });
    sizes.push_back(one_of({1, 3, 8, 16}));
    const FakeTensor input = any_layout(sizes), out = any_layout(sizes);
    const NormParams params = check_norm_plan(input, out);
    check_addresses(params, params.input, input);
    check_addresses(params, params.out, out);
    check_merge_plan(any_magnitude(16), any_magnitude(6), any_magnitude(7), any_magnitude(9));
  }
}
