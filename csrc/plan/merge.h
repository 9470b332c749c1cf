// Checks and launch shape for merging finished attention results.
#pragma once

#include "core/merge_params.h"
#include "plan/launch.h"
#include "plan/tensor_view.h"

namespace flashinfer_lite {

struct StateViews {
  TensorView values, lse;
};

struct MergeArguments {
  StateViews first;  // Without `second`, it holds all parts, along axis 1.
  StateViews second;
  TensorView mask;
  bool in_place = false;  // `first` receives the result.
};

void check_merge(const MergeArguments& arguments);

struct MergePlan {
  MergeParams params;
  Launch launch;
};

MergePlan plan_merge(const MergeArguments& arguments, const StateViews& out);

VariantKey merge_variant(DType values);

}  // namespace flashinfer_lite
