#include "ops/sampling/plan.h"

#include <algorithm>

namespace flashinfer_lite {
namespace {

constexpr int kBlocksPerSm = 2, kL1BytesABlock = 96 * 1024;
constexpr int kMostSharedSummaries = 64 * 1024;  // In bytes.

std::string library_name(VariantKey key) {
  constexpr const char* kTasks[] = {"sample", "filter", "verify"};
  const auto variant = variant_of<SamplingVariant>(key);
  return kTasks[int(variant.task)] + std::string(variant.has_logits ? "_logits" : "_probs") +
         name_suffix(variant.input);
}

const KernelSource kSource{"ops/sampling/kernel.cu", library_name};

// How many blocks share a row. No result depends on it.
int blocks_for_a_row(const SamplingProblem& problem, const Gpu& gpu) {
  if (!gpu.has_clusters()) return 1;
  const int rows = problem.output_rows, chunks = problem.params.chunks;
  // More blocks than the GPU holds at once repeat the steps after the first pass for nothing,
  // unless they make a row's parts small enough to stay in L1 for the next pass.
  const int64_t row_bytes = int64_t{chunks} * kChunkTokens * bytes_of(problem.variant.input);
  const int to_fit_l1 =
      int(std::bit_ceil(uint64_t(row_bytes * problem.reread_share / kL1BytesABlock) + 1));
  const int wanted = max_of(kBlocksPerSm * gpu.sm_count / rows, to_fit_l1);
  // Only some GPCs have room for the largest clusters.
  const int largest = rows * kMostSamplingBlocks <= gpu.sm_count / 2 ? kMostSamplingBlocks : 8;
  const int useful = chunks / kSamplingWarps;  // A chunk for each warp.
  return int(std::bit_floor(
      unsigned(max_of(std::min({wanted, useful, largest, gpu.largest_cluster()}), 1))));
}

}  // namespace

Library sampling_library(SamplingVariant variant) { return {&kSource, key_of(variant)}; }

SamplingPlan plan_sampling(SamplingProblem& problem, const Gpu& gpu) {
  if (problem.output_rows == 0) return {};
  SamplingParams& params = problem.params;
  params.chunks = ceil_div(params.vocabulary, kChunkTokens);
  const bool is_in_scratch = params.chunks * kSummaryBytes > kMostSharedSummaries;
  const int blocks = is_in_scratch ? 1 : blocks_for_a_row(problem, gpu);
  params.log2_blocks = bit_width(blocks - 1);
  params.block_chunks = round_up(ceil_div(params.chunks, blocks), 4);
  const int summary_bytes = blocks * params.block_chunks * kSummaryBytes;
  return {{.library = sampling_library(problem.variant),
           .kernel = problem.is_aligned && !is_in_scratch ? kAlignedRows : kStridedRows,
           .grid = {problem.output_rows * blocks, 1},
           .block = {kSamplingThreads, 1},
           .shared_bytes = is_in_scratch ? 0 : summary_bytes,
           .cluster = blocks},
          is_in_scratch ? int64_t{problem.output_rows} * summary_bytes : 0};
}

}  // namespace flashinfer_lite
