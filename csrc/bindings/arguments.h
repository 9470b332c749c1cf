// Python objects to an operator's plain arguments. Nothing here allocates unless it fails.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/autograd/python_variable.h>

#include "base/tensor_view.h"

namespace flashinfer_lite {

namespace py = pybind11;

inline constexpr c10::ScalarType kTorchTypes[] = {
    c10::kHalf, c10::kBFloat16, c10::kFloat, c10::kFloat8_e4m3fn, c10::kFloat8_e5m2, c10::kInt,
    c10::kLong, c10::kBool,     c10::kByte,  c10::kUInt64,        c10::kDouble};

inline DType dtype_of(c10::ScalarType type) {
  int index = 0;
  while (index < int(DType::kOther) && kTorchTypes[index] != type) ++index;
  return DType(index);
}

struct TorchGenerator : THPGenerator {};

// Thrown for a tensor with a __torch_dispatch__, such as a fake one, which has to see the call.
struct NeedsDispatcher {};

// Thrown when a tensor's storage has moved, since the arguments read before it may view that too.
struct StorageMoved {};

// The storage of a tensor with one of these keys does not hold its values.
inline constexpr c10::DispatchKeySet kIndirectKeys{
    c10::DispatchKey::Python, c10::DispatchKey::Fake, c10::DispatchKey::Functionalize,
    c10::DispatchKey::Negative, c10::DispatchKey::ZeroTensor};

inline void describe(const at::TensorBase& tensor, const char* name, TensorView& view) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (!impl.unsafe_storage() || impl.is_nested() || impl.key_set().has_any(kIndirectKeys)) {
    // Where the key is excluded, the dispatcher would only bring the same tensor back here.
    if (impl.is_python_dispatch() && !impl.is_nested() &&
        !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::Python)) {
      throw NeedsDispatcher();
    }
    fail<TypeError>(name, " is sparse, nested, lazily negated, lazily zero or a wrapper; ",
                    "expected a plain tensor");
  }
  const c10::Device device = impl.device();
  if (!device.is_cuda() && !device.is_cpu()) {
    fail(name, " is on ", device.str(), "; expected a CUDA device or the CPU");
  }
  if (impl.numel() > 0 && impl.storage().nbytes() == 0) {
    fail(name, " has had its storage freed; expected a tensor with data");
  }
  const c10::IntArrayRef sizes = impl.sizes();
  const c10::ScalarType type = tensor.scalar_type();
  view.name = name;
  view.data = const_cast<void*>(impl.data());
  view.dtype = dtype_of(type);
  view.device = device.is_cuda() ? device.index() : kCpu;
  view.sizes = {sizes.data(), sizes.size()};
  view.strides = {impl.strides().data(), sizes.size()};
  if (view.dtype == DType::kOther) view.other_dtype_name = torch::getTHPDtype(type)->name;
}

// Of a call into Python's C API that returns a new reference.
inline py::object result_of(PyObject* object) {
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

inline bool is_tensor(PyObject* object) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPVariableClass));
}

// Asking torch for a tangent takes a lock, so this rules most tensors out first. A view may have
// its base's tangent.
inline bool may_have_tangent(const at::TensorBase& tensor) {
  using namespace torch::autograd;
  const auto* meta = static_cast<AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
  if (!meta) return false;
  if (meta->fw_grad_) return true;
  if (!meta->is_view_) return false;
  const auto* view = static_cast<const DifferentiableViewMeta*>(meta);
  return view->has_fw_view() && may_have_tangent(view->get_forward_view().base_);
}

// So that autograd notices if it had saved a tensor that a kernel has overwritten.
inline void mark_written(PyObject* tensor) {
  c10::TensorImpl* impl = THPVariable_Unpack(tensor).unsafeGetTensorImpl();
  if (!impl->is_inference()) impl->bump_version();
}

// Weights and scales may be parameters that require grad, but no gradient flows to activations.
enum class Access { kWeight, kActivation, kWritten };

// One argument, under the name that the user knows it by.
class Argument {
 public:
  Argument(PyObject* object, const char* name) : object_(object), name_(name) {}

  bool is_tensor() const {
    return !PyFloat_CheckExact(object_) && flashinfer_lite::is_tensor(object_);
  }

  void tensor(Access access, TensorView& view) const {
    if (!is_tensor()) fail_expecting("a torch.Tensor");
    const at::Tensor& tensor = THPVariable_Unpack(object_);
    describe(tensor, name_, view);
    if (tensor.unsafeGetTensorImpl()->autograd_meta()) check_autograd(tensor, access);
    if (access == Access::kWritten &&
        c10::impl::cow::is_cow_data_ptr(tensor.storage().data_ptr())) {
      // A copy-on-write tensor gets memory of its own, which is allocated on the current device.
      const c10::DeviceGuard guard(tensor.device());
      tensor.storage().mutable_data();
      throw StorageMoved();
    }
  }

  // A tensor is refused here and below: reading its value would wait for the GPU.
  double number(const char* expected = "a float") const {
    if (PyFloat_Check(object_)) return PyFloat_AS_DOUBLE(object_);
    if (is_tensor()) fail_expecting(expected);
    const double value = PyFloat_AsDouble(object_);
    if (PyErr_Occurred()) fail_expecting(expected);
    return value;
  }

  int64_t integer() const {
    if (!PyLong_Check(object_) && is_tensor()) fail_expecting("an int");
    const int64_t value = PyNumber_AsSsize_t(object_, nullptr);  // Saturates.
    if (value == -1 && PyErr_Occurred()) fail_expecting("an int");
    return value;
  }

  // Any int of 64 bits, signed or not.
  uint64_t bits() const {
    constexpr const char* kExpected = "an int of 64 bits or an integer tensor";
    const auto index = py::reinterpret_steal<py::object>(PyNumber_Index(object_));
    if (!index) fail_expecting(kExpected);
    int overflow;
    uint64_t value = PyLong_AsLongLongAndOverflow(index.ptr(), &overflow);
    if (overflow) value = PyLong_AsUnsignedLongLong(index.ptr());
    if (PyErr_Occurred()) fail_expecting(kExpected);
    return value;
  }

  // It must be for the kind of device that `tensor` is on.
  const TorchGenerator* generator(const TensorView& tensor) const {
    if (!THPGenerator_Check(object_)) fail_expecting("a torch.Generator");
    const auto* generator = reinterpret_cast<const TorchGenerator*>(object_);
    const c10::Device device = generator->cdata.device();
    if (tensor.device == kCpu ? !device.is_cpu() : !device.is_cuda()) {
      fail(name_, " is on ", device.str(), "; expected the device of ", tensor.name);
    }
    return generator;
  }

  bool flag() const { return object_ == Py_True || (object_ != Py_False && number("a bool") != 0); }

  std::string_view text() const {
    Py_ssize_t size = 0;
    const char* characters = PyUnicode_AsUTF8AndSize(object_, &size);
    if (!characters) fail_expecting("a str");
    return {characters, size_t(size)};
  }

  DType output_dtype() const {
    const DType type = THPDtype_Check(object_)
                           ? dtype_of(reinterpret_cast<THPDtype*>(object_)->scalar_type)
                           : DType::kOther;
    if (!is_16_bit(type)) fail_expecting("torch.float16 or torch.bfloat16");
    return type;
  }

  [[noreturn, gnu::cold]] void fail_expecting(const char* expected) const {
    PyErr_Clear();
    constexpr size_t kLongestQuote = 60;
    const std::string value = is_tensor() ? "a tensor" : py::repr(object_).cast<std::string>();
    fail<TypeError>(name_, " is ", value.size() <= kLongestQuote ? value : "too long to show", " (",
                    Py_TYPE(object_)->tp_name, "); expected ", expected);
  }

 private:
  void check_autograd(const at::Tensor& tensor, Access access) const {
    if (may_have_tangent(tensor) && tensor._fw_grad(/*level=*/0).defined()) {
      fail(name_, " has a forward-mode tangent, but these kernels are for inference; expected a ",
           "tensor without one");
    }
    if (access != Access::kWeight && tensor.requires_grad() && c10::GradMode::is_enabled()) {
      fail(name_, " requires grad, but these kernels are for inference; expected a call under ",
           "torch.no_grad() or torch.inference_mode()");
    }
  }

  PyObject* object_;
  const char* name_;
};

}  // namespace flashinfer_lite
