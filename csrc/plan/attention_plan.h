// The choice of kernel, grid and key splits for a checked attention problem.
#pragma once

#include <vector>

#include "plan/attention_arguments.h"
#include "plan/launch.h"

namespace flashinfer_lite {

enum class KernelChoice { kAny, kWarp, kHopper };

// For tests and tuning. The planner follows them as far as is possible; zeros leave it free.
struct PlanWishes {
  KernelChoice kernel = KernelChoice::kAny;
  int splits = 0;
  SplitMerge merge = SplitMerge::kNone;
  int tune[8] = {};
};

struct AttentionPlan {
  Launch attend, merge_splits;
  int64_t partial_states = 0;  // Output rows times splits, when they meet in scratch memory.
  int64_t scratch_bytes = 0;
};

// Depends on shapes alone, never on device memory. Completes `problem`.
AttentionPlan plan_attention(AttentionProblem& problem, const Gpu& gpu,
                             const PlanWishes& wishes = {});

// Every key that plan_attention can choose for problems of this variant.
std::vector<VariantKey> attention_variants(AttentionVariant variant, const Gpu& gpu);

}  // namespace flashinfer_lite
