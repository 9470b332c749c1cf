// How an operator's arguments are declared, once, in its folder's signature.h.
//
//   FIL_OPERATOR(softmax, SoftmaxArguments,
//                (Input, logits),            // A kind and a name: the argument is required.
//                (Float, temperature, 1),    // With a default it is optional, and None means that.
//                (Output, out, {}));
//
// This defines the struct SoftmaxArguments, and a table from which the binding fills it in. The
// first argument must be a tensor, and all others must be on its device. Python reads the same
// text for the torch schema (flashinfer_lite/_signatures.py), so no other macro may wrap it.
//
// An optional Output is a result: it is allocated if it was not given, and it is returned. A Bool
// named `return_x` makes both depend on itself for the result x or x_out. One named `enable_pdl`
// turns programmatic dependent launch off.
#pragma once

#include <cstddef>
#include <optional>

#include "base/operator.h"

namespace flashinfer_lite {

template <Kind kWhich, class Value>
struct KindOf {
  using Type = Value;
  static constexpr Kind kKind = kWhich;
  static Parameters parameters() { return {}; }
};

// The kinds. A signature is one too, and stands for all of its arguments.
using Input = KindOf<Kind::kInput, TensorView>;    // An activation, which may not require grad.
using Weight = KindOf<Kind::kWeight, TensorView>;  // Any other tensor that is only read.
using Output = KindOf<Kind::kOutput, TensorView>;  // Written. It may overlap no other argument.
using InOut = KindOf<Kind::kInOut, TensorView>;    // An Output that is read first.
// An Output that may also be the very same view as the last Input that is declared.
using InPlaceOutput = KindOf<Kind::kInPlaceOutput, TensorView>;
using Scale = KindOf<Kind::kScale, ScaleArgument>;  // A float, or a tensor that the kernel reads.
using IntOrTensor = KindOf<Kind::kIntOrTensor, IntOrTensorArgument>;
using Generator = KindOf<Kind::kGenerator, const TorchGenerator*>;
using Float = KindOf<Kind::kFloat, double>;
using Int = KindOf<Kind::kInt, int64_t>;
using OptionalInt = KindOf<Kind::kOptionalInt, std::optional<int64_t>>;
using Bool = KindOf<Kind::kBool, bool>;
using Text = KindOf<Kind::kText, std::string_view>;
using OutputType = KindOf<Kind::kOutputType, std::optional<DType>>;  // float16 or bfloat16.

// Arguments that several operators share.
#define FIL_SIGNATURE(Name, ...)                                                  \
  struct Name {                                                                   \
    FIL_FOR_EACH(FIL_MEMBER, __VA_ARGS__)                                         \
    using Type = Name;                                                            \
    static constexpr Kind kKind = Kind::kSignature;                               \
    static Parameters parameters() {                                              \
      static constexpr Parameter kAll[] = {FIL_FOR_EACH(FIL_ENTRY, __VA_ARGS__)}; \
      return kAll;                                                                \
    }                                                                             \
  }

// The folder's op.cpp defines `void operators::name(const Arguments&, Call&)`.
#define FIL_OPERATOR(name, Arguments, ...) FIL_CALLABLE(true, name, Arguments, __VA_ARGS__)

// Likewise for a function that launches nothing. Torch does not hear of its calls, and its tensors
// may be on any devices.
#define FIL_HOST_FUNCTION(name, Arguments, ...) FIL_CALLABLE(false, name, Arguments, __VA_ARGS__)

// A name for `python -m flashinfer_lite build --operators` and warm_up(). The folder's op.cpp
// defines `std::vector<Library> libraries::name(const BuildOptions&, const Gpu&)`.
#define FIL_LIBRARIES(name)                                   \
  namespace libraries {                                       \
  std::vector<Library> name(const BuildOptions&, const Gpu&); \
  }                                                           \
  inline const LibraryList name##_library_list { #name, libraries::name }

// The rest is the machinery of the macros above.

#define FIL_CALLABLE(launches, name, Arguments, ...)                                     \
  FIL_SIGNATURE(Arguments, __VA_ARGS__);                                                 \
  namespace operators {                                                                  \
  void name(const Arguments&, Call&);                                                    \
  }                                                                                      \
  inline const Operator name##_operator {                                                \
    #name, launches, Arguments::parameters(), parse_and_call<Arguments, operators::name> \
  }

template <class Arguments, void (*kOperator)(const Arguments&, Call&)>
void parse_and_call(Call& call) {
  Arguments arguments;
  call.parse(&arguments);
  kOperator(arguments, call);
}

#define FIL_MEMBER(kind, name, ...) kind::Type name __VA_OPT__(= __VA_ARGS__);
#define FIL_ENTRY(kind, name, ...) \
  {#name, kind::kKind, false __VA_OPT__(|| true), offsetof(Type, name), kind::parameters},

// Applies `macro` to each parenthesised entry. Each rescan expands one more, up to 64.
#define FIL_FOR_EACH(macro, ...) FIL_RESCAN_64(FIL_FOR_FIRST(macro, __VA_ARGS__))
#define FIL_FOR_FIRST(macro, entry, ...) \
  macro entry __VA_OPT__(FIL_FOR_REST FIL_PARENTHESES(macro, __VA_ARGS__))
#define FIL_FOR_REST() FIL_FOR_FIRST
#define FIL_PARENTHESES ()
#define FIL_RESCAN_64(...) FIL_RESCAN_16(FIL_RESCAN_16(FIL_RESCAN_16(FIL_RESCAN_16(__VA_ARGS__))))
#define FIL_RESCAN_16(...) FIL_RESCAN_4(FIL_RESCAN_4(FIL_RESCAN_4(FIL_RESCAN_4(__VA_ARGS__))))
#define FIL_RESCAN_4(...) FIL_RESCAN(FIL_RESCAN(FIL_RESCAN(FIL_RESCAN(__VA_ARGS__))))
#define FIL_RESCAN(...) __VA_ARGS__

}  // namespace flashinfer_lite
