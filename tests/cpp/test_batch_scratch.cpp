// A batch's scratch memory has one bound, which grows with its shapes and ignores a table's width.
#include "ops/attention/shared_prefix/level.h"
#include "random_batches.h"

using namespace flashinfer_lite;

int64_t state_bytes(const BatchShape& shape) { return 4 * (shape.variant.v_dim() + 2); }
int64_t rows_of(const BatchShape& shape) {
  return int64_t{shape.tokens} * shape.kv_heads * shape.group;
}

// Partial states, the prepass's copies, and the work list.
int64_t scratch_bound(const BatchShape& shape, const Gpu& gpu) {
  const int64_t states = 600 * gpu.sm_count + 32 * shape.kv_heads;
  const int64_t copied_row_bytes = 2 * (2 * shape.variant.qk_dim() + shape.variant.v_dim());
  return states * state_bytes(shape) + rows_of(shape) * copied_row_bytes + 80 * shape.requests +
         4096;
}

// A bit for each of the mask's, and for every 64 rows of a KV head a list of KV tiles.
int64_t mask_bound(const BatchShape& shape, int64_t capacity) {
  const int64_t bits = int64_t{shape.mask_columns} * (shape.mask_type == DType::kBool ? 1 : 8);
  const int64_t lists = int64_t{shape.tokens} * shape.group / 64 + shape.requests;
  return bits / 8 + lists * (min_of(capacity, bits) / 12 + 16);
}

// A shared level is a second batch, all of whose tiles of up to 256 rows leave partial states.
int64_t level_bound(const BatchShape& shape, const Gpu& gpu) {
  const int64_t groups = max_of(shape.level_groups, 1);
  return scratch_bound(shape, gpu) +
         (rows_of(shape) + 256 * groups * shape.kv_heads) * (state_bytes(shape) + 1);
}

AttentionPlan bounded_plan(int trial, const BatchShape& shape, const Gpu& gpu) {
  name_case(trial, shape, gpu);
  FakeBatch batch(shape, {});
  BatchProblem& problem = batch.problem;
  const AttentionPlan plan = plan_attention(problem, gpu);
  const int64_t for_mask =
      plan.mask_tiles.is_empty() ? 0 : mask_bound(shape, problem.params.kv_capacity);
  CHECK(plan.scratch.bytes <= scratch_bound(shape, gpu) + for_mask);
  if (problem.has_shared_level()) {
    BatchProblem level = shared_level_of(problem);
    CHECK(plan_attention(level, gpu).scratch.bytes <= level_bound(shape, gpu));
  }
  return plan;
}

BatchShape any_usual_batch() {
  const bool shares = between(0, 3) == 0;
  BatchShape shape = shares ? any_sharing_shape(4) : any_shape(4);
  choose_usual_sizes(shape);
  if (shares) {
    shape.has_shared_prefix_len = between(0, 1);
    shape.level_groups = shape.has_shared_prefix_len ? 0 : any_magnitude(6);
    shape.level_pages = any_magnitude(14);
    return shape;
  }
  shape.is_invariant = between(0, 5) == 0;
  if (!shape.variant.is_mla() && between(0, 3) == 0) {
    shape.mask_type = one_of({DType::kBool, DType::kUInt8});
    shape.mask_columns = any_magnitude(28);
  }
  return shape;
}

// The planner reads a table's width as the most keys that a request might have, so the kernel may
// still change with it.
void check_table_widths(int trial, BatchShape shape, const Gpu& gpu) {
  for (const int keys : {2048, 2048 + any_magnitude(14), 40960, 2048 + any_magnitude(20)}) {
    shape.extent = ceil_div(keys, shape.page_size);
    const AttentionPlan plan = bounded_plan(trial, shape, gpu);
    CHECK(plan.prepass_block_ends[2] == plan.prepass_block_ends[0]);  // No key is copied.
    // The warp kernel has fp8 queries converted, and the Hopper kernel does not.
    CHECK(plan.prepass.is_empty() || is_fp8(shape.variant.q));
  }
}

int main() {
  for (int trial = 0; trial < 100000; ++trial) {
    const BatchShape shape = any_usual_batch();
    const Gpu gpu = often_hopper();
    bounded_plan(trial, shape, gpu);
    if (shape.form == kTable) check_table_widths(trial, shape, gpu);
  }
  for (int trial = 0; trial < 50000; ++trial) {
    BatchShape shape = any_shape(7);
    choose_huge_sizes(shape);
    bounded_plan(trial, shape, often_hopper());
  }
}
