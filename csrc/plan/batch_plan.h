// The kernels and grids for a checked batch. How the work is cut is decided on the device.
#pragma once

#include "core/work_list.h"
#include "plan/attention_kernels.h"
#include "plan/batch_arguments.h"

namespace flashinfer_lite {

// Launched in this order. A batch that is known to have only short or only long queries lacks the
// list's two launches, or that of the shares. Under a fixed grid, attend_shares takes every request
// as a single one is taken, and finish is empty or merges its splits.
struct BatchPlan {
  ConvertPlan convert;
  bool converts_for_shares = false;  // Or for the list alone.
  Launch list, attend_list, attend_shares, finish;
  Schedule list_schedule, share_schedule;
  int key_bytes = 0, l2_bytes = 0;
  ScratchLayout scratch;
  int64_t list_at = 0, merges_at = 0;
};

// Depends on shapes alone, never on device memory.
BatchPlan plan_attention(BatchProblem& problem, const Gpu& gpu, const PlanWishes& wishes = {});

// Every key that plan_attention can choose for batches of this variant.
std::vector<VariantKey> batch_variants(AttentionVariant variant, const Gpu& gpu);

}  // namespace flashinfer_lite
