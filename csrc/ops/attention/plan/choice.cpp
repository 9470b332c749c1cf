#include "ops/attention/plan/choice.h"

#include <numeric>

#include "ops/attention/plan/estimate.h"
#include "ops/attention/plan/tuning.h"
#include "ops/attention/prepass.h"
#include "ops/attention/sm80/tiling.h"
#include "ops/attention/sm90/tiling.h"

namespace flashinfer_lite {
namespace {

using enum ScheduleKind;

// The prepass needs scratch memory for every key that a batch's metadata could name. That may be no
// more than the queries and the output take, and a block table's width must not matter at all.
bool can_use_hopper(const Workload& workload, const Kernel& kernel) {
  // TMA cannot describe an empty tensor.
  if (workload.kv_capacity == 0 || workload.requests == 0) return false;
  if (!workload.is_batch() || !kernel.has_prepass()) return true;
  const bool has_block_table = workload.page_size > 0 && !workload.has_kv_indptr;
  return !has_block_table && workload.prepass_keys <= workload.tokens * workload.group;
}

// Under a work list, decodes run in tiles that are mostly padding. The Hopper kernel still keeps up
// with memory on those, and overlaps them with the prefills, unless they are very many or would
// first have to be converted.
bool separates_decodes(const Workload& workload, const Kernel& kernel, const Gpu& gpu,
                       const PlanOverrides& overrides) {
  const int requests = workload.requests;
  if (!workload.has_q_indptr || workload.group > kFewRows || kernel.variant.is_mla()) return false;
  if (workload.is_invariant || workload.is_shared_level) return false;
  if (kernel.is_warp()) return true;
  // The warp kernel takes no fp8 queries, and those for the Hopper kernel stay fp8.
  if (is_fp8(workload.variant.q)) return false;
  if (overrides.schedule == ScheduleChoice::kStreamK) return true;
  const bool are_mostly_decodes = workload.tokens < 4LL * requests;
  const bool are_many = requests > kMostBlockListRequests ||
                        (are_mostly_decodes &&
                         int64_t{requests} * workload.kv_heads > kManyItemsPerSm * gpu.sm_count);
  return overrides.kernel == KernelChoice::kAny &&
         (are_many || ((kernel.has_prepass() || kernel.variant.widens) && requests > 1));
}

// Calls consider(choice) with each kernel, tile and schedule that may suit the workload.
template <class Consider>
void for_each_candidate(const Workload& workload, const Gpu& gpu, const PlanOverrides& overrides,
                        Consider consider) {
  const AttentionVariant variant = workload.variant;
  const int rows = workload.most_rows();
  const auto add = [&](const Kernel& kernel, ScheduleKind schedule, int tile_rows = 0) {
    consider(Choice{kernel, schedule,
                    kernel.is_warp() ? sm80_tiling(kernel.variant).rows() : tile_rows,
                    schedule == kWorkList && separates_decodes(workload, kernel, gpu, overrides)});
  };
  if (variant.is_mla()) {
    const bool on_hopper = runs_wgmma(gpu) && overrides.kernel != KernelChoice::kWarp;
    return on_hopper ? add({&kMlaSource, variant}, kStreamK, kConsumerRows)
                     : add(warp_kernel(variant, kConsumerRows, gpu), kWorkList);
  }

  const ScheduleKind persistent = workload.is_batch() ? kWorkList : kFixedGrid;
  const auto add_hopper = [&](const Kernel& kernel) {
    if (!can_use_hopper(workload, kernel)) return;
    add(kernel, persistent, kConsumerRows);
    add(kernel, persistent, kHopperRows);
    // A taller Q tile leaves a mask fewer empty tiles.
    if (gpu.fills_with_pairs() && !kernel.variant.skips_tiles)
      add(kernel, persistent, 2 * kHopperRows);
  };
  const AttentionVariant for_hopper =
      workload.may_list_tiles ? skipping_tiles(variant, workload.has_bias) : variant;

  // The variant alone decides on the kernel, since each rounds in its own way. The prepass for RoPE
  // is not an option under every table.
  if (workload.is_invariant) {
    const Kernel hopper =
        can_widen(variant) ? widening_hopper_kernel(for_hopper) : hopper_kernel(for_hopper);
    const bool on_hopper = hopper_can_serve(variant, gpu) && !variant.rope &&
                           overrides.kernel != KernelChoice::kWarp &&
                           can_use_hopper(workload, hopper);
    return on_hopper ? add_hopper(hopper)
                     : add(warp_kernel(variant, kInvariantWarpRows, gpu), kWorkList);
  }

  // Only a work list can leave all of a shared level as partial states.
  if (!workload.is_shared_level) {
    const Kernel few_rows = warp_kernel(variant, min_of(rows, kFewRows), gpu);
    if (workload.is_batch()) add(few_rows, kStreamK);
    // Only stream-K can run beside a shared level.
    const bool has_few_rows =
        workload.knows_most_tokens ? rows <= 2 * kFewRows : workload.tokens <= workload.requests;
    if (workload.has_shared_level && has_few_rows && overrides == PlanOverrides{}) return;
    add(few_rows, kFixedGrid);
    if (workload.is_batch() && gpu.has_clusters()) add(few_rows, kClusterGrid);
    const int fewest_rows = workload.is_batch() ? kFewRows / 2 : kFewRows;
    if (rows <= fewest_rows && overrides.kernel != KernelChoice::kHopper) return;
    if (workload.is_batch()) add(warp_kernel(variant, kConsumerRows, gpu), kFixedGrid);
  }
  add(warp_kernel(variant, max_of(rows, kConsumerRows), gpu), persistent);
  if (!hopper_can_serve(variant, gpu)) return;

  // With a page table, the prepass copies V along with K.
  const bool is_paged = workload.page_size > 0;
  const Kernel hopper = hopper_kernel(for_hopper, is_paged && variant.rope);
  if (can_widen(variant) && (is_paged || !can_use_hopper(workload, hopper))) {
    return add_hopper(widening_hopper_kernel(for_hopper));
  }
  add_hopper(hopper);
  if (!hopper.has_prepass() && is_paged && workload.box_keys(kCoreMatrixSize) == 0) {
    add_hopper(hopper_kernel(for_hopper, true));
  }
}

// How far a candidate is from what the overrides ask for. The kernel counts most.
int distance(const Choice& choice, const Workload& workload, const PlanOverrides& overrides) {
  const bool is_warp = choice.kernel.is_warp(), is_grid = choice.is_grid();
  const bool has_few_rows = workload.most_rows() <= (workload.is_batch() ? 2 : 1) * kFewRows;
  const bool wants_warp = overrides.kernel == KernelChoice::kWarp;
  const bool wrong_kernel =
      wants_warp ? !is_warp || has_few_rows != (choice.kernel.variant.warp_rows <= kFewRows)
                 : overrides.kernel == KernelChoice::kHopper && is_warp;
  const bool wants_grid =
      overrides.schedule == ScheduleChoice::kGrid || (overrides.splits > 0 && has_few_rows);
  const bool shuns_grid =
      overrides.schedule == ScheduleChoice::kStreamK || (wants_warp && !has_few_rows);
  // A cluster merge without a number of splits asks for the cluster grid.
  const bool is_particular = overrides.splits > 0 || overrides.merge != SplitMerge::kNone;
  const bool wants_clusters = overrides.splits == 0 && overrides.merge == SplitMerge::kCluster;
  const bool wrong_schedule =
      (wants_grid ? !is_grid : shuns_grid && is_grid) ||
      (is_particular && wants_clusters != (choice.schedule == kClusterGrid));
  const bool lacks_pairs = overrides.pairs && !is_warp && choice.tile_rows <= kHopperRows;
  return 4 * wrong_kernel + 2 * wrong_schedule + lacks_pairs;
}

Choice best_candidate(const Workload& workload, const Gpu& gpu, const PlanOverrides& overrides) {
  const Estimator estimator(workload, gpu);
  std::optional<Choice> best;
  std::pair<int, float> least;
  for_each_candidate(workload, gpu, overrides, [&](const Choice& choice) {
    std::optional<float> cost = estimator.cost_of(choice);
    if (!cost) return;
    // If most tokens are padding, a grid that is sized for them leaves long keys to few blocks.
    if (workload.doubts_hint && choice.is_grid()) cost = kInfinity;
    const std::pair rank{distance(choice, workload, overrides), *cost};
    if (!best || rank < least) best = choice, least = rank;
  });
  return *best;
}

}  // namespace

Workload::Workload(AttentionVariant variant, const AttentionParams& params)
    : variant(variant),
      tokens(params.q_len),
      kv_capacity(params.kv_capacity),
      kv_heads(params.kv_heads),
      group(params.group.value()),
      window_left(params.window_left),
      window_right(params.window_right),
      most_tokens(tokens),
      most_keys(kv_capacity),
      prepass_keys(kv_capacity),
      is_invariant(params.is_batch_invariant),
      has_bias(params.soft_cap != 0 || params.alibi_heads != 0) {}

Workload::Workload(const AttentionProblem& problem) : Workload(problem.variant, problem.params) {}

Workload::Workload(const BatchProblem& problem) : Workload(problem.variant, problem.params) {
  const Batch& batch = problem.params.batch;
  variant.batched = true;
  requests = batch.size;
  most_tokens = problem.expected_q_len;
  most_keys = problem.expected_kv_len;
  knows_most_tokens = problem.knows_q_len;
  doubts_hint = problem.doubts_hint;
  has_q_indptr = bool(batch.q_indptr);
  has_kv_indptr = batch.has_kv_indptr;
  page_size = batch.pages.table ? batch.pages.size.value() : 0;
  prepass_keys = nameable_keys(batch);
  // A tree mask covers only a request's last few keys.
  may_list_tiles = problem.params.mask.data && !batch.pad_counts &&
                   (batch.mask_indptr || !batch.mask_element_bits);
  is_shared_level = batch.is_shared_level;
  has_shared_level = problem.has_shared_level();
}

bool Workload::may_split() const {
  return is_shared_level || (!is_invariant && most_keys > kLongestUnsplitKeys);
}

std::optional<UnsplitWork> Workload::grid_work(const Kernel& kernel, int tile_rows) const {
  const int slices = kernel.is_warp() ? value_slices(kernel.variant) : 1;
  const int bytes = key_bytes(kernel.variant);
  AttentionParams params;
  params.kv_heads = kv_heads, params.group = FastDivisor(group);
  params.window_left = window_left, params.window_right = window_right;
  if (!has_q_indptr) {
    return unsplit_work(params, {most_tokens, most_keys}, tile_rows, bytes, slices * requests);
  }
  // The grid has as many tiles as the requests and the padding tokens at both ends could need. The
  // limit on rows is far more than it could pay for, and keeps these products from overflowing.
  constexpr int kMostRows = 1 << 20;
  if (requests == 0 || requests > kMostRaggedGridRequests ||
      tokens * group * kv_heads > kMostRows) {
    return {};
  }
  const int most_padding = (requests + 2) * (tile_rows - std::gcd(tile_rows, group));
  const int tiles =
      min_of((tokens * group + most_padding) / tile_rows, tokens * ceil_div(group, tile_rows));
  const int keys = request_keys(params, {min_of(tile_rows, tokens), most_keys}).size();
  return {{tiles, tiles * kv_heads * slices, keys, 0, bytes}};
}

// TMA writes its swizzle in groups of 8 rows, and a box may not straddle two pages.
int Workload::box_keys(int tile_keys) const {
  const int box = page_size > 0 ? std::gcd(page_size, tile_keys & -tile_keys) : tile_keys;
  return box % kCoreMatrixSize == 0 && kv_capacity > 0 ? box : 0;
}

bool runs_as_batch(const AttentionProblem& problem, const Gpu& gpu) {
  const AttentionParams& params = problem.params;
  return params.is_batch_invariant || (params.mask.data && hopper_can_serve(problem.variant, gpu) &&
                                       rows_of(params, {params.q_len}) > kFewRows);
}

// The layers of a model repeat a few shapes, and estimating would add a tenth to each eager call.
Choice choose(const Workload& workload, const Gpu& gpu, const PlanOverrides& overrides) {
  struct Decision {
    Workload workload;
    Gpu gpu;
    PlanOverrides overrides;
    Choice choice;
  };
  static constinit thread_local struct {
    std::optional<Decision> decisions[4];
    size_t count = 0;
  } recent;
  for (const std::optional<Decision>& known : recent.decisions) {
    if (known && known->workload == workload && known->gpu == gpu &&
        known->overrides == overrides) {
      return known->choice;
    }
  }
  const Choice choice = best_candidate(workload, gpu, overrides);
  recent.decisions[recent.count++ % std::size(recent.decisions)] = {workload, gpu, overrides,
                                                                    choice};
  return choice;
}

}  // namespace flashinfer_lite
