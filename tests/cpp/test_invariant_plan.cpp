// A batch-invariant call rounds alike in any company: only its variant decides how it computes.
// test_batch_plan.cpp walks through such plans' work, which is unsplit and in aligned KV tiles.
#include "ops/attention/sm80/tiling.h"
#include "ops/attention/sm90/tiling.h"
#include "random_batches.h"

using namespace flashinfer_lite;

// The kernel's variant fixes the size of its KV tiles and the order of its sums.
Library invariant_kernel(BatchProblem problem, const Gpu& gpu) {
  const AttentionPlan plan = plan_attention(problem, gpu);
  const AttentionVariant kernel = kernel_of(plan.attend);
  CHECK(plan.attend.kernel == kAttend && plan.attend_decodes.is_empty());
  CHECK(problem.params.batch.list_tasks == 0 && !problem.has_shared_level());
  // It copies only the keys within a window, and a tile may start before that.
  CHECK(plan.prepass_block_ends[2] == plan.prepass_block_ends[0]);
  if (is_from(plan.attend, kWarpSource)) {
    // It aligns its tiles with a bit mask, and would otherwise deal them out to several warps.
    const Sm80Tiling tiling = sm80_tiling(kernel);
    CHECK(may_be_invariant(kernel) && tiling.kv_warps == 1);
    CHECK(std::has_single_bit(unsigned(tiling.tile_keys)));
  }
  return plan.attend.library;
}

int main() {
  for (int trial = 0; trial < 5000; ++trial) {
    const AttentionVariant variant = any_shape(3).variant;
    const DType mask = variant.is_mla() || between(0, 2) ? DType::kOther : DType::kBool;
    const Gpu model = often_hopper();
    std::optional<Library> first;
    for (int company = 0; company < 10; ++company) {
      BatchShape shape;
      do shape = any_shape(3);
      while (shape.variant.is_mla() != variant.is_mla());
      choose_usual_sizes(shape);
      shape.variant = variant, shape.is_invariant = true;
      shape.mask_type = mask, shape.mask_columns = any_magnitude(24);
      shape.has_shared_prefix_len = is_paged(shape.form) && between(0, 1);
      Gpu gpu = any_gpu();
      gpu.capability = model.capability, gpu.shared_memory = model.shared_memory;
      name_case(trial, shape, gpu);
      const FakeBatch batch(shape, {});
      const Library kernel = invariant_kernel(batch.problem, gpu);
      CHECK(kernel == first.value_or(kernel));
      first = kernel;

      if (shape.form != kRagged || shape.requests > 1) continue;
      // These are the parameters of a single request too.
      const AttentionProblem single{batch.problem.variant, batch.problem.params};
      CHECK(runs_as_batch(single, gpu) && invariant_kernel(as_batch(single), gpu) == kernel);
    }
  }
}
