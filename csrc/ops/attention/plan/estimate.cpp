#include "ops/attention/plan/estimate.h"

#include "ops/attention/plan/cluster_grid.h"
#include "ops/attention/plan/tuning.h"
#include "ops/attention/sm80/tiling.h"
#include "ops/attention/sm90/tiling.h"

namespace flashinfer_lite {
namespace {

using enum ScheduleKind;

// The keys that a block of the few-row kernel takes in one step.
constexpr int kFewRowsStepKeys = 128;

// Without SSE4, std::ceil is a call into libm.
float round_up(float x) { return float(int64_t(x + 0.999f)); }

KernelCost cost_at_dim_128(const Choice& choice) {
  if (!choice.kernel.is_warp()) {
    return choice.tile_rows == kConsumerRows ? kHopper64RowsCost
           : choice.tile_rows == kHopperRows ? kHopper128RowsCost
                                             : kHopperPairCost;
  }
  if (choice.schedule == kStreamK) return kStreamKCost;
  if (choice.tile_rows <= kFewRows) return kFewRowsCost;
  KernelCost cost = kWarp64RowsCost;
  cost.key_ns *= choice.tile_rows / 64.0f;
  if (choice.kernel.variant.rope || is_fp8(choice.kernel.variant.kv))
    cost.key_ns *= kWideningSlowdown;
  return cost;
}

}  // namespace

// What follows from a candidate whatever the lengths are.
struct Estimator::Machine {
  KernelCost cost;
  float workers;         // SMs, or pairs of them.
  float blocks_per_sm;   // Whose latencies overlap.
  float items_per_tile;  // One for each KV head and slice of V's columns.
  float fixed_splits;    // Of a fixed grid, or the most of a cluster grid.
  float prepass_bytes;   // Read and written, for each key.
};

Estimator::Estimator(const Workload& workload, const Gpu& gpu) : workload_(workload), gpu_(gpu) {
  const float all_tokens = workload.tokens, most_keys = workload.most_keys;
  const float requests = max_of(workload.requests, 1), others = requests - 1;
  // A ragged K or a page list tells the sum of the lengths, unless the list is so long that it must
  // be a graph's buffer for any step. A block table says next to nothing.
  float context = workload.has_kv_indptr
                      ? max_of(workload.kv_capacity - all_tokens, 0.0f) / requests
                      : most_keys;
  if (workload.page_size > 0 && (!workload.has_kv_indptr || context > kLongContextKeys)) {
    context = kUsualContextKeys;
  }
  const auto fill = [&](Scenario& scenario, float tokens, float first_keys, float other_context) {
    const float other_tokens = min_of((all_tokens - tokens) / max_of(others, 1.0f), tokens);
    scenario[0] = {1, tokens, min_of(first_keys, most_keys)};
    scenario[1] = {others, other_tokens, min_of(other_tokens + other_context, most_keys)};
  };
  const float most_tokens = max_of(workload.most_tokens, 1);
  const float even_tokens =
      workload.knows_most_tokens ? most_tokens : max_of(round_up(all_tokens / requests), 1.0f);
  fill(even_, even_tokens, even_tokens + context, context);
  // Requests that pad a batch, or its decodes, must not make its prompts look short.
  if (workload.knows_most_tokens && most_tokens > 1 && all_tokens > most_tokens + others) {
    const float full = min_of((all_tokens - requests) / (most_tokens - 1), requests);
    even_[0].count = full;
    even_[1] = {requests - full, 1, min_of(1 + context, most_keys)};
  }
  const float longest_keys = workload.page_size > 0 ? most_tokens + kLongContextKeys : most_keys;
  fill(skewed_, most_tokens, longest_keys, 0);
}

std::optional<float> Estimator::cost_of(const Choice& choice) const {
  const Kernel& kernel = choice.kernel;
  const AttentionVariant given = workload_.variant;
  const int slices = kernel.is_warp() ? value_slices(given) : 1;
  Machine machine{
      .cost = cost_at_dim_128(choice),
      .workers = float(choice.tile_rows > kHopperRows ? gpu_.sm_count / 2 : gpu_.sm_count),
      .blocks_per_sm = kernel.is_warp() ? float(sm80_tiling(kernel.variant).blocks_per_sm()) : 1,
      .items_per_tile = float(workload_.kv_heads * slices)};
  KernelCost& cost = machine.cost;
  cost.key_ns *= (given.qk_dim() + given.v_dim() / slices) / 256.0f;
  if (!kernel.is_warp() && !kernel.copies_v && workload_.box_keys(kCoreMatrixSize) == 0) {
    cost.key_ns *= kShortPagesSlowdown;
  }
  if (kernel.variant.widens && !is_fp8(given.q)) cost.key_ns *= kHopperWideningSlowdown;
  if (workload_.may_list_tiles && kernel.is_warp() && choice.tile_rows > kFewRows)
    cost.key_ns *= kMaskSlowdown;
  cost.start_us += (kernel.has_prepass() + kernel.variant.skips_tiles) * kPrepassUs;
  const int copied_columns = kernel.copies_k * given.qk_dim() + kernel.copies_v * given.v_dim();
  machine.prepass_bytes = float(copied_columns * (bytes_of(given.kv) + 2));

  bool combines = choice.schedule == kStreamK || workload_.may_split();
  if (choice.schedule == kFixedGrid) {
    const std::optional<UnsplitWork> work = workload_.grid_work(kernel, choice.tile_rows);
    if (!work) return {};
    const bool has_few_rows = choice.tile_rows <= kFewRows;
    const int most_splits =
        work->longest_keys / (has_few_rows ? kFewRowsStepKeys : kFewestSplitKeys);
    machine.fixed_splits =
        float(max_of(min_of(int(machine.workers) / work->blocks, most_splits), 1));
    combines = machine.fixed_splits > 1 && (!has_few_rows || work->longest_keys > kOneLaunchKeys);
  } else if (choice.schedule == kClusterGrid) {
    const std::optional<ClusterGrid> grid = cluster_grid(workload_, kernel, gpu_);
    if (!grid) return {};
    machine.fixed_splits = float(grid->cluster);
    combines = false;
  }
  cost.start_us += combines * kCombineUs;
  if (!workload_.is_batch()) return microseconds(choice, machine, skewed_);
  cost.start_us += choice.schedule == kWorkList ? kWorkListUs : kMetadataUs;
  if (choice.schedule == kWorkList && kernel.is_warp()) cost.start_us += kListKernelUs;
  if (choice.separates_decodes) cost.start_us += kSecondKernelUs;
  // Where no candidate can split one long request, that would only favour the smallest tile.
  if (workload_.is_invariant) return microseconds(choice, machine, even_);
  return microseconds(choice, machine, even_) *
         std::pow(microseconds(choice, machine, skewed_), kSkewWeight);
}

// The time is that of the SMs or that of DRAM, whichever is longer. The SMs take as long as their
// part of all items does, or as the longest item.
float Estimator::microseconds(const Choice& choice, const Machine& machine,
                              const Scenario& batch) const {
  const KernelCost& cost = machine.cost;
  const float group = workload_.group, tile_tokens = choice.tile_rows / group;
  // Tiles with few rows wait on memory, also where another tile has the same keys in flight.
  // Stream-K runs two of them side by side, and reads the keys again for any more.
  const bool takes_passes = choice.schedule == kStreamK && workload_.most_rows() > 2 * kFewRows;
  const float reread_share = takes_passes ? 1
                             : choice.schedule != kStreamK && choice.tile_rows <= kFewRows
                                 ? kRereadShare
                                 : 0;
  float items = 0, keys_us = 0, longest_keys = 1, bytes = 0, prepass_bytes = 0;
  for (const auto [count, tokens, keys] : batch) {
    // The keys that the request's first and last tiles see.
    const float span = min_of(tokens, tile_tokens);
    const float window = workload_.window_left >= 0 ? workload_.window_left : kInfinity;
    const float reach = min_of(span + workload_.window_right, tokens);
    const float last = min_of(keys, window + reach);
    const float first = clamp_to(keys - (tokens - reach), 0.0f, last);
    const bool is_separate = choice.separates_decodes && tokens * group <= kFewRows;
    const float own_items = count * round_up(tokens / tile_tokens) * machine.items_per_tile;
    const float read_keys = count * workload_.kv_heads * min_of(keys, window + tokens);
    items += own_items;
    keys_us += own_items * (first + last) / 2 * (is_separate ? kStreamKCost : cost).key_ns * 1e-3f;
    if (count > 0) longest_keys = max_of(longest_keys, last);
    const float reread_keys = max_of(own_items * (first + last) / 2 - read_keys, 0.0f);
    bytes += (read_keys + reread_share * reread_keys) * key_bytes(choice.kernel.variant);
    if (!is_separate) prepass_bytes += read_keys * machine.prepass_bytes;
  }

  const float longest_us = longest_keys * cost.key_ns * 1e-3f;
  float splits = machine.fixed_splits;
  if (choice.schedule == kFixedGrid) {
    items *= splits;
  } else if (choice.schedule == kClusterGrid) {
    splits = clamp_to(longest_keys / kFewRowsStepKeys, 1.0f, splits);
  } else if (choice.schedule == kStreamK) {
    splits = max_of(longest_keys / kFewRowsStepKeys, 1.0f);
  } else {
    const bool may_split = workload_.may_split() && keys_us > 0;
    splits = may_split ? max_of(min_of(longest_keys / kFewestSplitKeys,
                                       machine.workers * longest_us / keys_us),
                                1.0f)
                       : 1;
  }
  // Whole items run in waves, unless the schedule cuts them to fill the last one.
  const bool runs_in_waves =
      choice.schedule == kFixedGrid || (choice.schedule == kWorkList && splits == 1);
  const auto whole = [&](float x) { return runs_in_waves ? round_up(x) : x; };
  const float waves = whole(items / machine.workers);
  const float all_items_us =
      waves * keys_us / items + whole(waves / machine.blocks_per_sm) * cost.item_us;
  const float sm_us = max_of(all_items_us, longest_us / splits + cost.item_us);
  const float dram_us = bytes * (1 / kBytesPerUs);
  return cost.start_us + prepass_bytes * (1 / kBytesPerUs) + max_of(sm_us, dram_us) +
         kUnhiddenShare * min_of(sm_us, dram_us);
}

}  // namespace flashinfer_lite
