// From a checked call to its launch.
#pragma once

#include "base/launch.h"
#include "ops/rope/params.h"

namespace flashinfer_lite {

// The operators fill in all but the division of the work.
struct RopeProblem {
  RopeVariant variant;
  RopeParams params;
};

Library rope_library(RopeVariant variant);

// Completes `problem.params`.
Launch plan_rope(RopeProblem& problem, const Gpu& gpu);

}  // namespace flashinfer_lite
