#include "base/tensor_view.h"

#include <algorithm>
#include <climits>
#include <string>

namespace flashinfer_lite {
namespace {

constexpr std::string_view kDTypeNames[] = {"float16",     "bfloat16", "float32", "float8_e4m3fn",
                                            "float8_e5m2", "int32",    "int64",   "bool",
                                            "uint8",       "uint64",   "float64"};

std::string device_name(int device) {
  return device == kCpu ? "cpu" : "cuda:" + std::to_string(device);
}

// Bytes from the first element to the end of the last. With a period, addresses are taken modulo
// it, so axes that step by whole periods add nothing.
int64_t byte_span(const TensorView& tensor, int64_t period = 0) {
  const int64_t element = bytes_of(tensor.dtype);
  int64_t span = element;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const int64_t stride = tensor.strides[axis] * element;
    if (period == 0 || stride % period != 0) span += (tensor.sizes[axis] - 1) * stride;
  }
  return span;
}

// Never misses an overlap, and tells apart slices that interleave, as those of a fused tensor do.
bool may_overlap(const TensorView& a, int64_t a_span, const TensorView& b) {
  const int64_t distance = intptr_t(b.data) - intptr_t(a.data);
  if (distance >= a_span || -distance >= byte_span(b) || b.elements() == 0) return false;
  for (const TensorView* tensor : {&a, &b}) {
    for (int axis = 0; axis < tensor->rank(); ++axis) {
      const int64_t period = tensor->stride(axis) * bytes_of(tensor->dtype);
      if (period == 0) continue;
      const int64_t phase = (distance % period + period) % period;
      if (phase >= byte_span(a, period) && phase + byte_span(b, period) <= period) return false;
    }
  }
  return true;
}

// False when every axis steps over all that the axes with smaller strides cover.
bool may_overlap_itself(const TensorView& tensor) {
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.sizes[axis] == 1) continue;
    int64_t covered = 0;
    for (int inner = 0; inner < tensor.rank(); ++inner) {
      if (inner != axis && tensor.strides[inner] <= tensor.strides[axis]) {
        covered += (tensor.sizes[inner] - 1) * tensor.strides[inner];
      }
    }
    if (tensor.strides[axis] <= covered) return true;
  }
  return false;
}

}  // namespace

std::string_view name_of(DType type) { return kDTypeNames[int(type)]; }

DType dtype_named(std::string_view name) {
  const auto found = std::ranges::find(kDTypeNames, name);
  if (found == std::end(kDTypeNames)) fail("no kernel takes the dtype '", name, "'");
  return DType(found - kDTypeNames);
}

std::ostream& operator<<(std::ostream& stream, DType type) { return stream << name_of(type); }

std::ostream& operator<<(std::ostream& stream, Shape shape) {
  stream << '[';
  for (size_t axis = 0; axis < shape.size(); ++axis) stream << (axis ? ", " : "") << shape[axis];
  return stream << ']';
}

void fail_for_dtype(const TensorView& tensor, std::initializer_list<DType> accepted) {
  std::string names;
  for (DType type : accepted) {
    names.append(names.empty() ? "" : " or ").append(name_of(type));
  }
  fail<TypeError>(tensor.name, " has dtype ",
                  tensor.dtype == DType::kOther ? tensor.other_dtype_name : name_of(tensor.dtype),
                  "; expected ", names);
}

void check_contiguous(const TensorView& tensor) {
  int64_t dense = 1;
  for (int axis = tensor.rank() - 1; axis >= 0; dense *= tensor.sizes[axis--]) {
    if (tensor.sizes[axis] > 1 && tensor.strides[axis] != dense && tensor.elements() > 0) {
      fail(tensor.name, " has strides ", tensor.strides, "; expected a contiguous tensor");
    }
  }
}

void check_same_device(Tensors tensors) {
  const TensorView& first = *tensors[0];
  for (const TensorView* other : tensors) {
    if (other->device != first.device) {
      fail(other->name, " is on ", device_name(other->device), "; expected the device of ",
           first.name, ", ", device_name(first.device));
    }
  }
}

void check_output(const TensorView& output, Tensors tensors, const TensorView* in_place) {
  if (output.elements() == 0) return;
  if (may_overlap_itself(output)) {
    fail(output.name, " is written, but with shape ", output.sizes, " and strides ", output.strides,
         " its elements may overlap; expected each at its own address");
  }
  const int64_t span = byte_span(output);
  for (const TensorView* other : tensors) {
    if (other == in_place && is_same_view(output, *other)) continue;
    if (other != &output && may_overlap(output, span, *other)) {
      fail(output.name, " is written, but overlaps ", other->name, "; expected separate memory");
    }
  }
}

bool is_same_view(const TensorView& a, const TensorView& b) {
  if (a.data != b.data || a.dtype != b.dtype || !is_same_shape(a.sizes, b.sizes)) return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.stride(axis) != b.stride(axis)) return false;
  }
  return true;
}

int check_per_head(const TensorView& tensor, int heads) {
  check_shape(tensor, {heads});
  if (tensor.stride(0) * heads > INT_MAX) {
    fail(tensor.name, " has stride ", tensor.stride(0),
         "; expected it to span under 2^31 elements");
  }
  return int(tensor.stride(0));
}

KvAxes check_layout(std::string_view layout) {
  if (layout == "NHD") return {-3, -2};
  if (layout == "HND") return {-2, -3};
  fail("kv_layout is '", layout, "'; expected 'NHD' or 'HND'");
}

Indices check_indices(const TensorView& tensor) {
  check_dtype(tensor, {DType::kInt32, DType::kInt64});
  if (tensor.elements() == 0) return {};
  const int64_t stride = tensor.rank() > 0 ? tensor.byte_stride(tensor.rank() - 1) : 0;
  if (stride > INT32_MAX) {
    fail(tensor.name, " has strides ", tensor.strides, "; expected the last under 2^31 bytes");
  }
  return {static_cast<const char*>(tensor.data), int(stride), tensor.dtype == DType::kInt64};
}

Indices check_indices(const TensorView& tensor, int64_t count) {
  if (!tensor) return {};
  const Indices indices = check_indices(tensor);
  check_shape(tensor, {count});
  return indices;
}

Indptr check_indptr(const TensorView& tensor) {
  const Indices offsets = check_indices(tensor);
  if (tensor.rank() != 1 || tensor.sizes[0] == 0 || tensor.sizes[0] > INT_MAX) {
    fail(tensor.name, " has shape ", tensor.sizes, "; expected [requests + 1]");
  }
  return {offsets, int(tensor.sizes[0] - 1)};
}

DeviceFactor check_device_factor(const TensorView& tensor, int query_heads, int kv_heads) {
  check_dtype(tensor, {DType::kFloat32});
  DeviceFactor factor{static_cast<const float*>(tensor.data)};
  if (tensor.elements() == 1) return factor;
  if (query_heads > 0) {
    factor.query_head_stride = check_per_head(tensor, query_heads);
  } else if (kv_heads > 0) {
    factor.kv_head_stride = check_per_head(tensor, kv_heads);
  } else {
    fail(tensor.name, " has shape ", tensor.sizes, "; expected one element");
  }
  return factor;
}

void check_quant_scale(const ScaleArgument& scale, int kv_heads) {
  if (scale.tensor) {
    check_device_factor(scale.tensor, 0, kv_heads);
  } else if (scale && check_finite(scale.name, scale.value) == 0) {
    fail(scale.name, " is ", scale.value, "; expected a float that is not 0");
  }
}

Activation check_activation(std::string_view name) {
  const auto found = std::ranges::find(kActivationNames, name);
  if (found == std::end(kActivationNames)) {
    fail("activation is '", name, "'; expected 'silu', 'gelu' or 'gelu_tanh'");
  }
  return Activation(found - kActivationNames);
}

float check_eps(double eps) {
  if (check_finite("eps", eps) < 0) fail("eps is ", eps, "; expected 0 or more");
  return float(eps);
}

}  // namespace flashinfer_lite
