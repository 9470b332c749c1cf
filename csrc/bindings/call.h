// One call of any operator: parse, check, allocate, and launch or run the reference.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>

#include "bindings/function.h"

#if FLASHINFER_LITE_WITH_CUDA
#include "bindings/gpu_call.h"
#endif

namespace flashinfer_lite {

inline py::object python_side(const char* name) {
  return py::module_::import("flashinfer_lite._dispatch").attr(name);
}

class PythonCall final : public Call {
 public:
  PythonCall(const Function& function, GivenArguments& given)
      : function_(function), given_(given) {}

  // Returns None, the one result, or a tuple of them.
  py::object invoke() {
    function_.op.invoke(*this);
    for (int index = 0; index < result_count_; ++index) {
      auto& [position, allocated, object] = results_[index];
      if (!allocated.defined()) continue;
      object = result_of(THPVariable_Wrap(std::move(allocated)));
      given_.add(position, object.ptr());
    }
    if (python_runner_) run_in_python();

    const auto result = [&](int index) {
      return py::reinterpret_borrow<py::object>(given_.objects[results_[index].position]);
    };
    if (result_count_ < 2) return result_count_ == 0 ? py::none() : result(0);
    py::tuple all(result_count_);
    for (int index = 0; index < result_count_; ++index) all[index] = result(index);
    return all;
  }

  // It visits only the arguments that were given or are required, so a None costs nothing.
  void parse(void* arguments) override {
    arguments_ = static_cast<char*>(arguments);
    for (ParameterSet rest = given_.positions | function_.required; rest; rest &= rest - 1) {
      const int position = std::countr_zero(rest);
      const Parameter& parameter = function_.parameters[position];
      parse(parameter, {given_.has(position) ? given_.objects[position] : Py_None, parameter.name});
    }
    if (function_.op.launches) check_same_device(tensors());
  }

 private:
  template <class Value>
  Value& value_of(const Parameter& parameter) const {
    return *reinterpret_cast<Value*>(arguments_ + parameter.offset);
  }

  bool is_on(const Parameter* flag) const { return !flag || value_of<bool>(*flag); }

  Tensors tensors() const { return {tensors_, tensor_count_}; }

  void parse_tensor(const Argument& argument, Access access, TensorView& view) {
    argument.tensor(access, view);
    tensors_[tensor_count_++] = &view;
  }

  void parse(const Parameter& parameter, const Argument& argument) {
    switch (parameter.kind) {
      case Kind::kInput:
        return parse_tensor(argument, Access::kActivation, value_of<TensorView>(parameter));
      case Kind::kWeight:
        return parse_tensor(argument, Access::kWeight, value_of<TensorView>(parameter));
      case Kind::kOutput:
      case Kind::kInOut:
      case Kind::kInPlaceOutput:
        return parse_tensor(argument, Access::kWritten, value_of<TensorView>(parameter));
      case Kind::kScale: {
        auto& scale = value_of<ScaleArgument>(parameter);
        scale.name = parameter.name;
        if (argument.is_tensor()) return parse_tensor(argument, Access::kWeight, scale.tensor);
        scale.value = argument.number("a float or a float32 tensor");
        return;
      }
      case Kind::kIntOrTensor: {
        auto& integer = value_of<IntOrTensorArgument>(parameter);
        integer.name = parameter.name;
        if (argument.is_tensor()) return parse_tensor(argument, Access::kWeight, integer.tensor);
        integer.value = argument.bits();
        return;
      }
      case Kind::kGenerator:
        value_of<const TorchGenerator*>(parameter) = argument.generator(*tensors_[0]);
        return;
      case Kind::kFloat:
        value_of<double>(parameter) = argument.number();
        return;
      case Kind::kInt:
        value_of<int64_t>(parameter) = argument.integer();
        return;
      case Kind::kOptionalInt:
        value_of<std::optional<int64_t>>(parameter) = argument.integer();
        return;
      case Kind::kBool:
        value_of<bool>(parameter) = argument.flag();
        return;
      case Kind::kText:
        value_of<std::string_view>(parameter) = argument.text();
        return;
      case Kind::kOutputType:
        value_of<std::optional<DType>>(parameter) = argument.output_dtype();
        return;
      case Kind::kSignature:  // Function has replaced these by their members.
        return;
    }
  }

  void run(std::initializer_list<Result> results, const void* launcher,
           void (*launch)(const void*, GpuStream&)) override {
    for (const auto& [tensor, shape, dtype] : results) {
      if (!tensor) continue;
      check_dtype(tensor, {dtype});
      check_shape(tensor, shape);
    }
    prepare_outputs();
    const int device = tensors_[0]->device;
    if (device == kCpu) {
      python_runner_ = "run_reference";
      return allocate(results, c10::DispatchKey::CPU, c10::GetCPUAllocator);
    }
#if FLASHINFER_LITE_WITH_CUDA
    GpuCall call(device, is_on(function_.enable_pdl));
    allocate(results, c10::DispatchKey::CUDA, [&] { return call.allocator(); });
    launch(launcher, call);
#else
    fail("a tensor is on a CUDA device, but torch was built without CUDA");
#endif
  }

  void run_composite(std::initializer_list<Result> results) override {
    Call::run(results, [](GpuStream&) {});
    python_runner_ = "run_composite";
  }

  void prepare_outputs() const {
    const ParameterSet outputs = given_.positions & function_.written;
    for (ParameterSet rest = outputs; rest; rest &= rest - 1) {
      const Parameter& parameter = function_.parameters[std::countr_zero(rest)];
      const TensorView& output = value_of<TensorView>(parameter);
      const Parameter* input = function_.last_input;
      const bool may_be_input = parameter.kind == Kind::kInPlaceOutput;
      check_output(output, tensors(), may_be_input ? &value_of<TensorView>(*input) : nullptr);
    }
    for (ParameterSet rest = outputs; rest; rest &= rest - 1) {
      mark_written(given_.objects[std::countr_zero(rest)]);
    }
  }

  // Straight from the allocator: the dispatcher would add most of a microsecond.
  template <class GetAllocator>
  void allocate(std::initializer_list<Result> results, c10::DispatchKey key,
                GetAllocator allocator) {
    for (const auto& [position, is_returned] : function_.results) {
      if (!is_on(is_returned)) continue;
      Returned& returned = results_[result_count_++];
      returned.position = position;
      if (given_.has(position)) continue;
      const Parameter& parameter = function_.parameters[position];
      const Result& result = result_for(parameter, results);
      returned.allocated =
          at::detail::empty_generic({result.shape.data(), result.shape.size()}, allocator(),
                                    c10::DispatchKeySet(key), kTorchTypes[int(result.dtype)], {});
      describe(returned.allocated, parameter.name, value_of<TensorView>(parameter));
    }
  }

  const Result& result_for(const Parameter& parameter, std::initializer_list<Result> all) const {
    for (const Result& result : all) {
      if (&result.tensor == &value_of<TensorView>(parameter)) return result;
    }
    fail<std::logic_error>(function_.op.name, " gives no shape for its result ", parameter.name);
  }

  // A reference or a composite stands in for a kernel, so it is as blind as one to autograd, to
  // autocast, and to __torch_function__ modes such as the default device.
  [[gnu::cold]] void run_in_python() const {
    using TorchFunction = at::impl::PythonTorchFunctionTLS;
    const c10::impl::ExcludeDispatchKeyGuard guard(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
    const auto restore = c10::make_scope_exit([state = TorchFunction::get_disabled_state()] {
      TorchFunction::set_disabled_state(state);
    });
    TorchFunction::set_disabled_state(at::impl::ALL_DISABLED);
    py::dict arguments;
    for (int position = 0; position < function_.count(); ++position) {
      if (!given_.has(position)) continue;
      arguments[function_.names[position]] = py::handle(given_.objects[position]);
    }
    python_side(python_runner_)(function_.op.name, arguments);
  }

  struct Returned {
    int position;
    at::TensorBase allocated;  // Unless it was given.
    py::object object;         // Of the allocated tensor.
  };

  const Function& function_;
  GivenArguments& given_;
  char* arguments_;
  size_t tensor_count_ = 0;
  int result_count_ = 0;
  const char* python_runner_ = nullptr;  // In _dispatch, unless a kernel has been launched.
  Returned results_[kMostResults];
  const TensorView* tensors_[kMostParameters];
};

// Whether a tracer, a dispatch mode or a transform has to see this thread's operations. Each of
// them turns its key off before it runs an operator's kernel, which may therefore call the binding.
inline bool is_intercepted() {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kKeys{Key::Tracer,        Key::Python,
                                      Key::PreDispatch,   Key::Fake,
                                      Key::Functionalize, Key::FuncTorchDynamicLayerFrontMode};
  const c10::impl::LocalDispatchKeySet local = c10::impl::tls_local_dispatch_key_set();
  return (local.included_ - local.excluded_).has_any(kKeys);
}

// A direct launch is invisible to torch. If the call must be seen, this returns a null object.
inline py::object call_directly(const Function& function, GivenArguments& given) {
  if (function.op.launches && is_intercepted()) return {};
  try {
    return PythonCall(function, given).invoke();
  } catch (const StorageMoved&) {
    return call_directly(function, given);
  } catch (const NeedsDispatcher&) {
    return {};
  }
}

}  // namespace flashinfer_lite
