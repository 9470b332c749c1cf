// What the operators and the binding know of each other. Neither side names the other's code.
#pragma once

#include <utility>
#include <vector>

#include "base/launch.h"
#include "base/tensor_view.h"

namespace flashinfer_lite {

// base/signature.h explains them.
enum class Kind : uint8_t {
  kInput,
  kWeight,
  kOutput,
  kInOut,
  kInPlaceOutput,
  kScale,
  kIntOrTensor,
  kGenerator,
  kFloat,
  kInt,
  kOptionalInt,
  kBool,
  kText,
  kOutputType,
  kSignature,
};

struct Parameter {
  const char* name;
  Kind kind;
  bool is_optional;
  size_t offset;                            // In the struct of arguments.
  std::span<const Parameter> (*members)();  // If the kind is a signature.
};
using Parameters = std::span<const Parameter>;

// The form of an output. One that was given must have it, and one that was not is allocated so.
struct Result {
  const TensorView& tensor;  // The member of the struct of arguments.
  Shape shape;
  DType dtype;
};

// One call of an operator.
class Call {
 public:
  // Fills in the struct of arguments, and checks what their kinds imply for each of them.
  virtual void parse(void* arguments) = 0;

  // An operator's last step, after its own checks. It checks the outputs, allocates the missing
  // results, and calls `launch(GpuStream&)`. For CPU tensors the reference runs in its place.
  template <class Launcher>
  void run(std::initializer_list<Result> results, const Launcher& launch) {
    run(results, &launch, [](const void* launcher, GpuStream& stream) {
      (*static_cast<const Launcher*>(launcher))(stream);
    });
  }

  // Likewise, for a call that no one kernel serves. On any device, the operator's function in
  // `_dispatch.COMPOSITES` writes the results with other operators, torch's or ours.
  virtual void run_composite(std::initializer_list<Result> results) = 0;

 protected:
  virtual void run(std::initializer_list<Result> results, const void* launcher,
                   void (*launch)(const void* launcher, GpuStream&)) = 0;
  ~Call() = default;
};

// Each static instance of `Entry` joins a list, which starts at `first`.
template <class Entry>
struct Registered {
  static inline const Entry* first = nullptr;
  const Entry* const next = std::exchange(first, static_cast<const Entry*>(this));
};

struct Operator : Registered<Operator> {
  Operator(const char* name, bool launches, Parameters parameters, void (*invoke)(Call&))
      : name(name), launches(launches), parameters(parameters), invoke(invoke) {}

  const char* name;
  bool launches;  // False for a host function.
  Parameters parameters;
  void (*invoke)(Call&);
};

// One combination of the fields of flashinfer_lite.jit.prebuild.Selection.
struct BuildOptions {
  DType dtype, kv_dtype, weight_dtype, norm_out_dtype;
  int qk_dim, v_dim;
  bool rope, modifiers;
};

struct LibraryList : Registered<LibraryList> {
  // All that calls within the options may ask for, or none if no kernel takes their `dtype`.
  using Lister = std::vector<Library> (*)(const BuildOptions&, const Gpu&);

  LibraryList(const char* name, Lister list) : name(name), list(list) {}

  const char* name;
  Lister list;
};

}  // namespace flashinfer_lite
