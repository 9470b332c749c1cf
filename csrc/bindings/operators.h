// The operators: unpack and check, then allocate and launch on the tensors' device and stream.
#pragma once

#include "bindings/arguments.h"
#include "plan/attention_plan.h"
#include "plan/merge.h"
#include "plan/norm.h"

#if FLASHINFER_LITE_WITH_CUDA
#include <ATen/EmptyTensor.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "runtime/runtime.h"
#endif

namespace flashinfer_lite {

namespace py = pybind11;

// What tests make the planner believe and prefer, on their own thread.
struct PlanOverride {
  PlanWishes wishes;
  int sm_count = 0, shared_memory = 0;
};
inline constinit thread_local PlanOverride plan_override;

// Each operator returns a null object for CPU tensors, which then go to the reference.
#if FLASHINFER_LITE_WITH_CUDA

class GpuCall {
 public:
  GpuCall(int device, bool pdl)
      : queue{device, c10::cuda::getCurrentCUDAStream(c10::DeviceIndex(device)).stream(), pdl},
        gpu(gpu_of(device)) {
    if (c10::cuda::current_device() != device) guard_.emplace(c10::DeviceIndex(device));
    if (plan_override.sm_count > 0) gpu.sm_count = plan_override.sm_count;
    if (plan_override.shared_memory > 0) {
      gpu.shared_memory = min_of(gpu.shared_memory, plan_override.shared_memory);
    }
  }

  // Straight from the allocator: the dispatcher would add most of a microsecond.
  py::object allocate(Shape shape, DType type, TensorView& view) const {
    const at::TensorBase tensor = at::detail::empty_generic(
        {shape.data(), shape.size()}, c10::cuda::CUDACachingAllocator::get(),
        c10::DispatchKeySet(c10::DispatchKey::CUDA), kTorchTypes[int(type)], std::nullopt);
    view = view_of(tensor, "result");
    PyObject* object = THPVariable_Wrap(tensor);
    if (!object) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(object);
  }

  Queue queue;
  Gpu gpu;

 private:
  std::optional<c10::cuda::CUDAGuard> guard_;
};

inline py::object run(const AttentionArguments& in, AttentionProblem& problem, py::handle given_out,
                      py::handle given_lse, bool return_lse, bool pdl) {
  const GpuCall call(in.q.device, pdl);
  AttentionParams& params = problem.params;
  const int64_t axes[] = {params.q_len, params.query_heads, problem.variant.v_dim()};
  auto out = py::reinterpret_borrow<py::object>(given_out);
  auto lse = py::reinterpret_borrow<py::object>(given_lse);
  TensorView allocated;
  if (!in.out) {
    out = call.allocate({axes + in.decode, axes + 3}, params.out_type, allocated);
    params.out = allocated.data;
  }
  if (!in.lse && return_lse) {
    lse = call.allocate({axes + in.decode, axes + 2}, DType::kFloat32, allocated);
    params.lse = static_cast<float*>(allocated.data);
  }
  const AttentionPlan plan = plan_attention(problem, call.gpu, plan_override.wishes);
  c10::DataPtr scratch;  // Freed at once: the allocator reuses it in stream order alone.
  if (plan.scratch_bytes > 0) {
    scratch = c10::cuda::CUDACachingAllocator::get()->allocate(plan.scratch_bytes);
  }
  run_attention(plan, params, scratch.get(), call.queue);
  if (return_lse) return py::make_tuple(out, lse);
  return out;
}

inline py::object run(NormArguments& in, py::handle given_out, bool pdl) {
  const GpuCall call(in.input.device, pdl);
  const py::object out = in.out ? py::reinterpret_borrow<py::object>(given_out)
                                : call.allocate(in.input.sizes, in.input.dtype, in.out);
  const NormPlan plan = plan_norm(in, call.gpu);
  launch(plan.launch, &plan.params, call.queue);
  if (in.quantises || in.form == NormForm::kFusedAdd) return py::none();
  return out;
}

inline py::object run(const MergeArguments& in) {
  const TensorView& values = in.first.values;
  const GpuCall call(values.device, true);
  StateViews out = in.first;
  py::object result = py::none();
  if (!in.in_place) {
    const int64_t axes[] = {values.sizes[0], in.first.lse.sizes.back(), values.sizes.back()};
    result = py::make_tuple(call.allocate({axes, 3}, values.dtype, out.values),
                            call.allocate({axes, 2}, DType::kFloat32, out.lse));
  }
  const MergePlan plan = plan_merge(in, out);
  launch(plan.launch, &plan.params, call.queue);
  return result;
}

#else

template <class... Arguments>
py::object run(const Arguments&...) {
  fail("a tensor is on a CUDA device, but torch was built without CUDA");
}

#endif

using Arguments = PyObject* const*;

// The paged form ends with two more arguments, page_table and kv_start.
template <bool kPaged>
py::object attention(Arguments objects) {
  constexpr int kDenseArguments = 27;
  const Argument page_table(kPaged ? objects[kDenseArguments] : Py_None, "page_table");
  const Argument kv_start(kPaged ? objects[kDenseArguments + 1] : Py_None, "kv_start");
  const auto next = [&](const char* name) { return Argument(*objects++, name); };
  const auto optional_scale = [](Argument scale) {
    return scale.is_none() ? std::nullopt : std::optional(scale.scale());
  };
  bool return_lse;
  const auto out_after_return_lse = [&] {
    return_lse = next("return_lse").flag();
    return next("out");
  };
  const AttentionArguments in{
      .decode = next("decode").flag(),
      .q = next("q").activation(),
      .k = next("k").activation(),
      .v = next("v").activation(),
      .kv_layout = next("kv_layout").text(),
      .pos_encoding_mode = next("pos_encoding_mode").text(),
      .causal = next("causal").flag(),
      .window_left = next("window_left").integer(),
      .logits_soft_cap = next("logits_soft_cap").number_or(0),
      .sm_scale = optional_scale(next("sm_scale")),
      .q_scale = next("q_scale").scale(),
      .k_scale = next("k_scale").scale(),
      .v_scale = next("v_scale").scale(),
      .scale_q = next("scale_q").scale(),
      .scale_k = next("scale_k").scale(),
      .scale_v = next("scale_v").scale(),
      .rope_scale = next("rope_scale").number_or(1),
      .rope_theta = next("rope_theta").number_or(1e4),
      .custom_mask = next("custom_mask").optional_tensor(),
      .packed_custom_mask = next("packed_custom_mask").optional_tensor(),
      .kv_len = next("kv_len").optional_tensor(),
      .sinks = next("sinks").optional_tensor(),
      .o_dtype = next("o_dtype").output_dtype(),
      .out = out_after_return_lse().optional_activation(),
      .lse = next("lse").optional_activation(),
      .page_table = page_table.optional_tensor(),
      .kv_start = kv_start.optional_tensor(),
  };
  const py::handle out = objects[-2], lse = objects[-1];
  const bool pdl = next("enable_pdl").flag(true);
  AttentionProblem problem = check_attention(in);
  if (kPaged && in.q.device == kCpu)
    fail("q is on cpu; expected a Hopper GPU for paged or ragged k and v");
  if (in.q.device == kCpu) return {};
  mark_written({out, lse});
  return run(in, problem, out, lse, return_lse, pdl);
}

inline py::object norm(Arguments objects) {
  enum Flag { kGemma = 1, kFusedAdd = 2, kQuant = 4, kLayer = 8 };
  const int64_t flags = Argument(objects[0], "form").integer();
  NormArguments in;
  in.form = flags & kLayer      ? NormForm::kLayer
            : flags & kFusedAdd ? NormForm::kFusedAdd
                                : NormForm::kRms;
  in.gemma = flags & kGemma;
  in.quantises = flags & kQuant;
  in.input = Argument(objects[1], "input").activation();
  if (flags & kFusedAdd) in.residual = Argument(objects[2], "residual").activation();
  in.weight = Argument(objects[3], flags & kLayer ? "gemma" : "weight").tensor();
  if (flags & kLayer) in.bias = Argument(objects[4], "beta").tensor();
  in.eps = Argument(objects[6], "eps").number();
  const Argument scale(objects[5], "scale"), out(objects[7], "out");
  if (in.quantises) {
    if (scale.is_none()) scale.fail_expecting("a float or a float32 tensor");
    in.scale = scale.scale();
    in.out = out.activation();
  } else {
    in.out = flags & kFusedAdd ? in.input : out.optional_activation();
  }
  const bool pdl = Argument(objects[8], "enable_pdl").flag(true);
  check_norm(in);
  if (in.input.device == kCpu) return {};
  mark_written(
      {in.residual && !in.quantises ? objects[1] : objects[7], in.residual ? objects[2] : Py_None});
  return run(in, objects[7], pdl);
}

inline StateViews state_of(Arguments objects, const char* values, const char* lse) {
  return {Argument(objects[0], values).activation(), Argument(objects[1], lse).activation()};
}

inline py::object merge(Arguments objects, const MergeArguments& in) {
  check_merge(in);
  if (in.first.values.device == kCpu) return {};
  if (in.in_place) mark_written({objects[0], objects[1]});
  return run(in);
}

inline py::object merge_state(Arguments objects) {
  return merge(objects, {state_of(objects, "v_a", "s_a"), state_of(objects + 2, "v_b", "s_b")});
}

inline py::object merge_state_in_place(Arguments objects) {
  return merge(objects, {state_of(objects, "v", "s"), state_of(objects + 2, "v_other", "s_other"),
                         Argument(objects[4], "mask").optional_tensor(), true});
}

inline py::object merge_states(Arguments objects) {
  return merge(objects, {state_of(objects, "v", "s")});
}

}  // namespace flashinfer_lite
