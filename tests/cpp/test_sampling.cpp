// The random numbers, and what every sampling plan must satisfy, however the planner is tuned.
#include "base/philox.h"
#include "check.h"
#include "ops/sampling/plan.h"

using namespace flashinfer_lite;

// The known answers for Philox4x32-10 that its authors publish with their Random123 library.
void check_philox() {
  const auto gives = [](RandomBits bits, uint64_t first, uint64_t second) {
    return bits.first == first && bits.second == second;
  };
  CHECK(gives(philox(0, 0, 0), 0xe169c58d'6627e8d5, 0x9b00dbd8'bc57ac4c));
  CHECK(
      gives(philox(UINT64_MAX, UINT64_MAX, UINT64_MAX), 0x41c83b0e'408f276d, 0x6d5451fd'a20bc7c6));
  CHECK(gives(philox(0x299f31d0'a4093822, 0x85a308d3'243f6a88, 0x03707344'13198a2e),
              0x94fdcceb'd16cfe09, 0x24126ea1'5001e420));
}

void check_plan() {
  using enum SamplingTask;
  const Gpu gpu = any_gpu();
  SamplingProblem problem{{one_of({kDraw, kWriteRow, kVerifyChain}), DType::kFloat32, false}};
  const SamplingParams& params = problem.params;
  problem.params.vocabulary = one_of({1 << 30, any_magnitude(30), between(1, 1 << 20)});
  const int rows = problem.output_rows = one_of({1, 1 << 26, any_magnitude(26), between(1, 300)});
  problem.is_aligned = between(0, 1);
  CASE(params.vocabulary, rows, problem.is_aligned, gpu.capability, gpu.sm_count);
  const auto [launch, scratch_bytes] = plan_sampling(problem, gpu);
  check_launch(launch, gpu);

  const int blocks = 1 << params.log2_blocks;
  CHECK(launch.cluster == blocks && blocks <= kMostSamplingBlocks);
  CHECK(launch.grid[0] == int64_t{rows} * blocks);
  CHECK(params.chunks == (params.vocabulary - 1) / kChunkTokens + 1);
  CHECK(params.block_chunks % 4 == 0 && blocks * params.block_chunks >= params.chunks);
  CHECK(problem.is_aligned || launch.kernel == kStridedRows);
  const int64_t summary_bytes = int64_t{blocks} * params.block_chunks * kSummaryBytes;
  if (scratch_bytes > 0) {
    CHECK(blocks == 1 && launch.kernel == kStridedRows && scratch_bytes >= rows * summary_bytes);
  } else {
    // The kernel's own arrays need room too.
    CHECK(launch.shared_bytes >= summary_bytes);
    CHECK(launch.shared_bytes + 20 * 1024 <= gpu.shared_memory);
  }
}

int main() {
  check_philox();
  for (int trial = 0; trial < 100000; ++trial) check_plan();
  SamplingProblem empty{{SamplingTask::kDraw, DType::kFloat32, false}};
  CHECK(plan_sampling(empty, any_gpu()).launch.is_empty());
}
