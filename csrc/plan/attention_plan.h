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
  SplitMerge merge = SplitMerge::kNone;  // On the Hopper kernel, kCluster asks for pairs of blocks.
};

struct AttentionPlan {
  Launch convert, attend, merge_splits;  // In this order; the first and last are mostly empty.
  int convert_block_ends[3] = {};
  // Where each part of the scratch memory starts: converted Q, K and V, and the splits' states.
  int64_t converted_at[3] = {}, partial_values_at = 0, partial_stats_at = 0;
  int64_t scratch_bytes = 0;
};

// Depends on shapes alone, never on device memory. Fills in the problem's schedule.
AttentionPlan plan_attention(AttentionProblem& problem, const Gpu& gpu,
                             const PlanWishes& wishes = {});

// Every key that plan_attention can choose for problems of this variant.
std::vector<VariantKey> attention_variants(AttentionVariant variant, const Gpu& gpu);

}  // namespace flashinfer_lite
