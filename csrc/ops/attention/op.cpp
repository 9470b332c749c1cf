// The attention operators: each checks its arguments, and hands the problem to the planner.
#include "ops/attention/host_metadata.h"
#include "ops/attention/launch.h"

namespace flashinfer_lite {
namespace {

constinit thread_local PlanOverrides plan_overrides;

template <class Problem>
void attend(Problem problem, const TensorView& q, const CommonArguments& in, Call& call) {
  const OutputShape shape(q, problem.variant.v_dim());
  OutputShape lse_shape = shape;
  if (problem.params.has_natural_transposed_lse) lse_shape.swap_tokens_and_heads();
  const Result out{in.out, shape.of_out(), problem.params.out_type};
  const Result lse{in.lse, lse_shape.of_lse(), DType::kFloat32};
  call.run({out, lse}, [&](GpuStream& stream) {
    problem.params.out = in.out.data;
    problem.params.lse = static_cast<float*>(in.lse.data);
    launch_attention(problem, stream, plan_overrides);
  });
}

// The enumerator 0 leaves the choice to the planner, and 1 and 2 have the names given here.
template <class Choice>
Choice choice_named(const char* name, std::string_view text, const char* one, const char* two) {
  if (text.empty()) return Choice(0);
  if (text != one && text != two) {
    fail(name, " is '", text, "'; expected None, '", one, "' or '", two, "'");
  }
  return Choice(text == one ? 1 : 2);
}

bool has_queries_of(DType type) { return is_16_bit(type) || is_fp8(type); }

AttentionVariant variant_for(const BuildOptions& options) {
  const DType kv = is_fp8(options.dtype) ? options.dtype : options.kv_dtype;
  return attention_variant(options.dtype, kv, options.qk_dim, options.v_dim, options.rope,
                           options.modifiers);
}

}  // namespace

void operators::decode(const DecodeArguments& in, Call& call) {
  attend(check_decode(in), in.single.q, in.single.common, call);
}

void operators::prefill(const PrefillArguments& in, Call& call) {
  attend(check_prefill(in), in.single.q, in.single.common, call);
}

void operators::batch_attention(const BatchAttentionArguments& in, Call& call) {
  attend(check_batch(in), in.q, in.common, call);
}

void operators::mla_attention(const MlaArguments& in, Call& call) {
  attend(check_mla(in), in.q_nope, in.common, call);
}

void operators::check_host_metadata(const MetadataArguments& in, Call&) { check_host_values(in); }

void operators::override_plan(const OverrideArguments& in, Call&) {
  plan_overrides = {
      .kernel = choice_named<KernelChoice>("kernel", in.kernel, "warp", "hopper"),
      .splits = int(in.splits),
      .merge = choice_named<SplitMerge>("merge", in.merge, "cluster", "kernel"),
      .pairs = in.pairs,
      .schedule = choice_named<ScheduleChoice>("schedule", in.schedule, "grid", "stream_k")};
  gpu_override = {int(in.sm_count), int(in.shared_memory)};
}

std::vector<Library> libraries::attention(const BuildOptions& options, const Gpu& gpu) {
  if (!has_queries_of(options.dtype)) return {};
  const AttentionVariant variant = variant_for(options);
  std::vector<Library> libraries = attention_libraries(variant, gpu);
  if (variant.modifiers && hopper_can_serve(variant, gpu)) {  // A masked prefill runs as a batch.
    for (const Library& library : batch_libraries(variant, gpu)) libraries.push_back(library);
  }
  return libraries;
}

std::vector<Library> libraries::batch(const BuildOptions& options, const Gpu& gpu) {
  if (!has_queries_of(options.dtype)) return {};
  return batch_libraries(variant_for(options), gpu);
}

std::vector<Library> libraries::mla(const BuildOptions& options, const Gpu& gpu) {
  if (!is_16_bit(options.dtype)) return {};
  return batch_libraries(mla_variant(options.dtype), gpu);
}

}  // namespace flashinfer_lite
