// The arguments of the gated activations. The public functions document them.
#pragma once

#include "base/signature.h"

namespace flashinfer_lite {

// clang-format off

FIL_OPERATOR(activation_and_mul, ActivationArguments,
             (Input, input),
             (Text, activation),
             (Output, out, {}),
             (Bool, enable_pdl, true));

// clang-format on

FIL_LIBRARIES(activation);

}  // namespace flashinfer_lite
