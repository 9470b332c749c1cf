// The arguments of a projection. The public function documents them.
#pragma once

#include "base/signature.h"

namespace flashinfer_lite {

// clang-format off

FIL_OPERATOR(linear, LinearArguments,
             (Input, input),
             (Weight, weight),
             (Weight, bias, {}),
             (Weight, norm_weight, {}),
             (Float, eps, 1e-6),
             (Text, activation, {}),
             (Input, residual, {}),
             (InPlaceOutput, out, {}),
             (Bool, enable_pdl, true),
             (Bool, constant_weight, false));

// clang-format on

FIL_LIBRARIES(linear);

}  // namespace flashinfer_lite
