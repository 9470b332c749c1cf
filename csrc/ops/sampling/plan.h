// From a checked sampling call to its launch.
#pragma once

#include "base/launch.h"
#include "ops/sampling/params.h"

namespace flashinfer_lite {

// The operators fill in all but the division of the work.
struct SamplingProblem {
  SamplingVariant variant;
  SamplingParams params;
  int output_rows = 0;
  float reread_share = 0;   // Roughly how much of a row its later passes read.
  bool is_aligned = false;  // Every row is whole vectors.
};

struct SamplingPlan {
  Launch launch;
  int64_t scratch_bytes = 0;
};

Library sampling_library(SamplingVariant variant);

// Completes `problem.params`, but for the address of the scratch memory.
SamplingPlan plan_sampling(SamplingProblem& problem, const Gpu& gpu);

}  // namespace flashinfer_lite
