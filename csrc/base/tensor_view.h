// A tensor argument without torch, and the checks that several operators make on one.
#pragma once

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <iosfwd>
#include <span>
#include <string_view>

#include "base/activation.h"
#include "base/errors.h"
#include "base/indptr.h"
#include "base/scales.h"

namespace flashinfer_lite {

inline constexpr int kCpu = -1;

struct Shape : std::span<const int64_t> {
  using std::span<const int64_t>::span;
};

// Borrows its sizes and strides. The default is an argument that was not given.
struct TensorView {
  const char* name = nullptr;
  void* data = nullptr;
  DType dtype = DType::kOther;
  int device = kCpu;
  Shape sizes, strides;                    // Strides are in elements.
  const char* other_dtype_name = nullptr;  // If dtype is kOther.

  explicit operator bool() const { return name != nullptr; }
  int rank() const { return int(sizes.size()); }
  int64_t elements() const {
    int64_t count = 1;
    for (int64_t size : sizes) count *= size;
    return count;
  }
  // The stride of an axis of size 1 means nothing, so it reads as 0.
  int64_t stride(int axis) const { return sizes[axis] > 1 ? strides[axis] : 0; }
  int64_t byte_stride(int axis) const { return stride(axis) * bytes_of(dtype); }
  // Whether each row is dense and starts on a multiple of `bytes`.
  bool has_aligned_rows(int bytes) const {
    uint64_t offsets = uintptr_t(data);
    for (int axis = 0; axis + 1 < rank(); ++axis) offsets |= stride(axis) * bytes_of(dtype);
    return (offsets & (bytes - 1)) == 0 && (sizes.back() == 1 || strides.back() == 1);
  }
};

// A tensor's shape with another last axis.
class RowShape {
 public:
  RowShape(const TensorView& tensor, int64_t width) : rank_(tensor.rank()) {
    if (rank_ > kMostRank)
      fail(tensor.name, " has ", rank_, " axes; expected ", kMostRank, " at most");
    std::ranges::copy(tensor.sizes, sizes_);
    sizes_[rank_ - 1] = width;
  }

  operator Shape() const { return Shape(sizes_, rank_); }

 private:
  static constexpr int kMostRank = 16;
  int rank_;
  int64_t sizes_[kMostRank];
};

inline constexpr TensorView kNoTensor;
using Tensors = std::span<const TensorView* const>;

// A scale: `value` unless it is a tensor. The default is one that was not given.
struct ScaleArgument {
  const char* name = nullptr;
  double value = 1;
  TensorView tensor;

  explicit operator bool() const { return name != nullptr; }
};

// Likewise for an integer, which is taken modulo 2^64.
struct IntOrTensorArgument {
  const char* name = nullptr;
  uint64_t value = 0;
  TensorView tensor;

  explicit operator bool() const { return name != nullptr; }
};

std::string_view name_of(DType type);  // As torch spells it.
DType dtype_named(std::string_view name);
std::ostream& operator<<(std::ostream& stream, DType type);
std::ostream& operator<<(std::ostream& stream, Shape shape);

// Every call makes dozens of the checks that are inline here.

// With a predicate this is a short loop. Without one it calls memcmp, which takes longer.
inline bool is_same_shape(Shape a, Shape b) {
  return std::ranges::equal(a, b, [](int64_t x, int64_t y) { return x == y; });
}

inline void check_rank(const TensorView& tensor, int rank, const char* axes) {
  if (tensor.rank() != rank) fail(tensor.name, " has shape ", tensor.sizes, "; expected ", axes);
}

inline void check_shape(const TensorView& tensor, Shape expected) {
  if (!is_same_shape(tensor.sizes, expected)) {
    fail(tensor.name, " has shape ", tensor.sizes, "; expected ", expected);
  }
}

inline void check_shape(const TensorView& tensor, std::initializer_list<int64_t> expected) {
  check_shape(tensor, Shape(expected.begin(), expected.size()));
}

[[noreturn, gnu::cold]] void fail_for_dtype(const TensorView& tensor,
                                            std::initializer_list<DType> accepted);

inline void check_dtype(const TensorView& tensor, std::initializer_list<DType> accepted) {
  for (DType type : accepted) {
    if (type == tensor.dtype) return;
  }
  fail_for_dtype(tensor, accepted);
}

inline float check_finite(const char* name, double value) {
  if (!std::isfinite(float(value))) fail(name, " is ", value, "; expected a finite float32");
  return float(value);
}

inline double check_positive(const char* name, double value) {
  if (!(check_finite(name, value) > 0)) fail(name, " is ", value, "; expected more than 0");
  return value;
}

void check_contiguous(const TensorView& tensor);
void check_same_device(Tensors tensors);
// No two elements of `output` share an address, and none shares one with the other `tensors`. It
// may be the very same view as `in_place`.
void check_output(const TensorView& output, Tensors tensors, const TensorView* in_place = nullptr);
bool is_same_view(const TensorView& a, const TensorView& b);
// The stride between the entries of a [heads] tensor.
int check_per_head(const TensorView& tensor, int heads);

// The axes of K and V under a `kv_layout`, counted back from the rank.
struct KvAxes {
  int token, head;
};
KvAxes check_layout(std::string_view layout);

// Along the last axis.
Indices check_indices(const TensorView& tensor);
// Of shape [count], or not given.
Indices check_indices(const TensorView& tensor, int64_t count);
Indptr check_indptr(const TensorView& tensor);

// Of a result of rank 1, which Call::run has checked.
inline IndexOutput index_output(const TensorView& tensor) {
  return {tensor.data, tensor.stride(0), tensor.dtype == DType::kInt64};
}

// A scale has one element. If a count of query heads or of KV heads is given, it may also have one
// for each of those.
DeviceFactor check_device_factor(const TensorView& tensor, int query_heads, int kv_heads);
// A scale that values are divided by.
void check_quant_scale(const ScaleArgument& scale, int kv_heads = 0);
float check_eps(double eps);
Activation check_activation(std::string_view name);

template <int kMostFactors>
void multiply_by(ScaleProduct<kMostFactors>& product, const ScaleArgument& scale,
                 int query_heads = 0, int kv_heads = 0) {
  if (scale.tensor) {
    product.device[product.device_count++] =
        check_device_factor(scale.tensor, query_heads, kv_heads);
  } else if (scale) {
    product.host = check_finite(scale.name, product.host * scale.value);
  }
}

}  // namespace flashinfer_lite
