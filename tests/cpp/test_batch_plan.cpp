// What every plan for a batch must satisfy, and the work that its blocks then find on the device.
#include <map>

#include "ops/attention/mask/tile_lists.h"
#include "ops/attention/prepass.h"
#include "ops/attention/schedule/cluster_grid.h"
#include "ops/attention/shared_prefix/level.h"
#include "ops/attention/sm80/tiling.h"
#include "ops/attention/sm90/tiling.h"
#include "random_batches.h"

using namespace flashinfer_lite;

// A plan, with its attention launches named after their schedules.
struct SortedPlan : AttentionPlan {
  SortedPlan(BatchProblem& problem, const Gpu& gpu, PlanOverrides overrides = {})
      : AttentionPlan(plan_attention(problem, gpu, overrides)) {
    const BatchParams& params = problem.params;
    if (params.batch.work_list.workers > 0) {
      attend_list = attend, list_schedule = params.schedule;
      attend_unlisted = attend_decodes, unlisted_schedule = decode_schedule;
    } else {
      attend_unlisted = attend, unlisted_schedule = params.schedule;
    }
  }

  Launch attend_list, attend_unlisted;  // The second has a fixed grid or stream-K.
  Schedule list_schedule, unlisted_schedule;
};

// How often the random trials met what only some plans have.
struct {
  int mixed_splits, mask_lists, level_items, invariant_items;
} seen;

// A cluster grid counts as one, since it runs the same kernel.
bool has_fixed_grid(const SortedPlan& plan) {
  return plan.attend_unlisted.kernel == kAttendFixedGrid;
}
bool has_cluster_grid(const SortedPlan& plan) { return plan.unlisted_schedule.largest_share > 0; }
bool gathers(const SortedPlan& plan) {
  return plan.prepass_block_ends[2] > plan.prepass_block_ends[0];
}

int tile_keys_of(const Launch& launch) {
  const AttentionVariant kernel = kernel_of(launch);
  return is_from(launch, kMlaSource)      ? kMlaTileKeys
         : is_from(launch, kHopperSource) ? hopper_tiling(kernel).tile_keys
                                          : sm80_tiling(kernel).tile_keys;
}

void check_attend(const Launch& launch, const Schedule& schedule, const Gpu& gpu) {
  const AttentionVariant kernel = kernel_of(launch);
  CHECK(kernel.batched);
  if (is_from(launch, kWarpSource)) {
    const Sm80Tiling tiling = sm80_tiling(kernel);
    CHECK(schedule.tile_rows == tiling.rows() && !is_fp8(kernel.q));
    CHECK(launch.shared_bytes >= tiling.shared_bytes(launch.cluster > 1));
    CHECK(launch.grid[1] == value_slices(kernel) && launch.grid[1] <= 2);
    return;
  }
  CHECK(gpu.capability == 90 && !kernel.rope && launch.cluster <= 2 && launch.grid[1] == 1);
  const bool is_half_block = schedule.tile_rows == kConsumerRows && launch.cluster == 1;
  CHECK(is_half_block || schedule.tile_rows == launch.cluster * kHopperRows);
  // A lane has one box at most.
  const int box = schedule.box_keys, own_keys = tile_keys_of(launch) / launch.cluster;
  CHECK(box == 0 ||
        (box % kCoreMatrixSize == 0 && own_keys % box == 0 && own_keys / box <= kWarpSize));
}

void check_launches(const BatchProblem& problem, const SortedPlan& plan, const Gpu& gpu,
                    PlanOverrides overrides) {
  const Batch& batch = problem.params.batch;
  // On Hopper, only an override takes MLA to the warp kernel, which is not built ahead.
  const bool is_diverted =
      problem.variant.tail_dim() > 0 && overrides.kernel == KernelChoice::kWarp;
  const std::vector<Library> listed = batch_libraries(problem.variant, gpu);
  for (const Launch& launch : {plan.mask_tiles, plan.prepass, plan.list, plan.attend_list,
                               plan.attend_unlisted, plan.combine}) {
    if (launch.is_empty()) continue;
    check_launch(launch, gpu);
    CHECK(is_diverted || std::ranges::count(listed, launch.library) > 0);
  }
  const bool lists = !plan.attend_list.is_empty(),
             lists_itself = batch.work_list.is_made_by_each_block;
  CHECK(plan.list.is_empty() == (!lists || lists_itself));
  // Only stream-K skips its PDL wait, and only right behind the attention over a list.
  const bool follows_list = lists || (problem.has_shared_level() && !is_fp8(problem.variant.q));
  CHECK(batch.overlaps_list ==
        (follows_list && !plan.attend_unlisted.is_empty() && !has_fixed_grid(plan)));
  CHECK(plan.mask_tiles.is_empty() != kernel_of(plan.attend).skips_tiles);
  // Its block b checks request b.
  CHECK(plan.mask_tiles.is_empty() || (lists && plan.mask_tiles.grid[0] >= batch.size));
  CHECK(!batch.is_shared_level || (plan.attend_unlisted.is_empty() && plan.combine.kernel == 1));
  if (lists_itself) {
    const HopperTiling tiling = hopper_tiling(kernel_of(plan.attend_list));
    CHECK(is_from(plan.attend_list, kHopperSource) && batch.size <= kMostBlockListRequests);
    CHECK(plan.attend_list.shared_bytes >= tiling.list_offset() + list_bytes(batch.size));
    CHECK(tiling.list_offset() % alignof(WorkList) == 0);
  }
  if (lists) {
    CHECK(plan.attend_list.grid[0] == batch.work_list.workers * plan.attend_list.cluster);
    CHECK(plan.combine.is_empty() || plan.scratch.item_counter);
    check_attend(plan.attend_list, plan.list_schedule, gpu);
    CHECK(plan.list_schedule.tile_rows > kFewRows);
  }
  if (!plan.attend_unlisted.is_empty())
    check_attend(plan.attend_unlisted, plan.unlisted_schedule, gpu);
  if (has_cluster_grid(plan)) {
    CHECK(has_fixed_grid(plan) && plan.combine.is_empty() && plan.attend.cluster > 1);
    CHECK(batch.size <= (batch.q_indptr ? kMostRaggedGridRequests : kWarpSize));
    CHECK(plan.attend.grid[0] <= kMostClusterGridBlocks);
    CHECK(sm80_tiling(kernel_of(plan.attend)).kv_warps > 1);
    return;
  }
  if (has_fixed_grid(plan)) {
    CHECK(batch.q_indptr
              ? batch.size <= kMostRaggedGridRequests
              : plan.attend_unlisted.grid[0] == batch.size * batch.request_items.value());
    CHECK(plan.combine.is_empty() == (plan.unlisted_schedule.merge != SplitMerge::kKernel));
    return;
  }
  CHECK(lists == (batch.stream_k.most_rows != kMaxExtent));
  CHECK(plan.attend_unlisted.is_empty() == (batch.stream_k.most_rows == 0));
  if (!plan.attend_unlisted.is_empty()) {
    // Its schedule is in shared memory, which has room for one only beside several kv_warps.
    CHECK(is_from(plan.attend_unlisted, kMlaSource) ||
          sm80_tiling(kernel_of(plan.attend_unlisted)).kv_warps > 1);
  }
  CHECK(plan.attend_unlisted.grid[0] == batch.stream_k_tasks &&
        batch.stream_k.ranges <= kMostRanges);
  CHECK(batch.has_combine_kernel == !plan.combine.is_empty());
  const int tasks = batch.stream_k_tasks + batch.list_tasks;
  CHECK(batch.has_combine_kernel ? plan.combine.grid[0] > tasks : lists_itself && tasks == 0);
}

// A tile is read whole from the mask's last bit on, and a lane starts up to six columns into it.
int64_t mask_words(const BatchParams& params) {
  return (packed_bits(params) + 5) / kWordBits + kMostMaskTileKeys / kWordBits + 1;
}

void check_scratch(const BatchProblem& problem, const SortedPlan& plan) {
  const BatchParams& params = problem.params;
  const Batch& batch = params.batch;
  const int v_dim = problem.variant.v_dim();
  const int64_t rows = int64_t{params.q_len} * params.query_heads;
  const int64_t states = !has_fixed_grid(plan) ? batch.states
                         : plan.combine.is_empty()
                             ? 0
                             : rows * plan.unlisted_schedule.grid.splits.value();
  std::vector<ScratchPart> parts = {
      {plan.scratch.partial_values, states * v_dim * 4},
      {plan.scratch.partial_stats, states * 2 * 4},
      {plan.scratch.combine_tasks,
       int64_t(sizeof(CombineTask)) * (batch.stream_k_tasks + batch.list_tasks)}};
  if (!plan.list.is_empty()) {
    CHECK(plan.scratch.work_list % alignof(WorkList) == 0);
    parts.push_back({plan.scratch.work_list, list_bytes(batch.size)});
  }
  if (const int64_t lists = plan.mask_tiles.grid[0]; !plan.mask_tiles.is_empty()) {
    parts.push_back({plan.scratch.mask_bits, mask_words(params) * 4});
    parts.push_back({plan.scratch.mask_lists, lists * batch.mask_tiles.list_pitch * 4});
  }
  if (plan.scratch.item_counter) parts.push_back({*plan.scratch.item_counter, sizeof(ItemCounter)});
  for (int i = 0, first_block = 0; i < 3; first_block = plan.prepass_block_ends[i++]) {
    const int blocks = plan.prepass_block_ends[i] - first_block;
    if (blocks == 0) continue;
    CHECK(blocks > 0 && blocks % batch.size == 0);
    int64_t vectors = rows;
    if (i > 0) {
      const KvPages pages = gathered_pages(batch);
      CHECK(int64_t{pages.count} * pages.size.value() < kMaxExtent);
      vectors = int64_t{pages.count} * pages.size.value() * params.kv_heads;
    }
    parts.push_back(
        {plan.scratch.copies[i], vectors * (i == 2 ? v_dim : problem.variant.qk_dim()) * 2});
  }
  check_parts(parts, plan.scratch);
}

// The Hopper kernels read whole tiles.
void check_key_tiles(const BatchParams& params, const Work& work, int tile_keys) {
  const KeyRange keys = work.keys.any;
  const auto [first_key, count] = key_tiles(params, work, tile_keys);
  CHECK(count >= 1 && first_key >= 0 && first_key <= keys.begin);
  CHECK(first_key + count * tile_keys >= keys.end);
  // The loader of V replaces the rows before a window, but only in a first tile.
  CHECK(first_key + tile_keys > keys.begin);
  // Converted keys begin at the first that is visible, and an invariant call converts none.
  CHECK(params.is_batch_invariant ? first_key % tile_keys == 0
                                  : params.batch.pages.table || first_key == keys.begin);
  // No box straddles two pages.
  if (const int box = params.schedule.box_keys; params.batch.pages.table && box > 0) {
    CHECK(params.batch.pages.size.value() % box == 0);
    CHECK(first_key % box == 0);
  }
}

// As their kernels receive them.
BatchParams unlisted_params(BatchParams params, const SortedPlan& plan) {
  params.schedule = plan.unlisted_schedule;
  return params;
}

BatchParams list_params(BatchParams params, const SortedPlan& plan) {
  params.schedule = plan.list_schedule;
  if (gathers(plan)) params.batch.pages = gathered_pages(params.batch);
  return params;
}

// Goes through the work of every block, as the schedules in schedule/ do.
class Walk {
 public:
  Walk(const BatchParams& params, const SortedPlan& plan)
      : params_(params), plan_(plan), coverage_(params), is_used_(params.batch.states) {
    for (int index = 0; index < params.batch.size; ++index) {
      requests_.push_back(load_request(params, index));
      CHECK(requests_.back().q_len != kBadRequest);
    }
  }

  void run() {
    if (!plan_.attend_list.is_empty()) take_list();
    if (has_cluster_grid(plan_)) {
      take_cluster_grid();
    } else if (!plan_.attend_unlisted.is_empty()) {
      has_fixed_grid(plan_) ? take_fixed_grid() : take_stream_k();
    }
    for (Request request : requests_) {
      const bool is_left_to_combine =
          !has_fixed_grid(plan_) && request.kv_len == 0 &&
          (goes_to_stream_k(params_, request) || params_.batch.is_shared_level);
      coverage_.check(request, !is_left_to_combine);
    }
  }

 private:
  void take(const BatchParams& params, const Work& work, const Launch& launch) {
    coverage_.add(work, params.schedule.tile_rows);
    if (!is_from(launch, kWarpSource)) {
      check_key_tiles(params, work, tile_keys_of(launch));
    }
    if (kernel_of(launch).skips_tiles) take_tile_list(params, work, tile_keys_of(launch));
    CHECK(!params.is_batch_invariant || work.splits == 1);
    CHECK(!params.batch.is_shared_level || is_partial(params, work));
    seen.invariant_items += params.is_batch_invariant;
    seen.level_items += params.batch.is_shared_level;
    if (!is_partial(params, work)) return;
    CHECK(work.first_combiner == 0 || work.first_combiner == 1);
    for (int row = 0; row < work.tile.rows; ++row) {
      const int state = destination(params, work, row);
      CHECK(state >= 0 && state < params.batch.states && !is_used_[state]++);
    }
    // The combine kernel starts from the task of any split.
    Work& first = first_splits_[output_row(params, work.request, work.tile.query(params, 0))];
    if (work.tile.split == 0) first = work;
    CHECK(work.first_state == first.first_state && work.first_combiner == first.first_combiner);
  }

  // Each Q tile has a list of its own, with room for every KV tile that it could see.
  void take_tile_list(const BatchParams& params, const Work& work, int tile_keys) {
    const MaskTiles& mask = params.batch.mask_tiles;
    const Request request = work.request;
    const int list = first_list(params, request.index, request.q_start) +
                     work.tile.first_row / params.schedule.tile_rows;
    CHECK(list >= 0 && list < plan_.mask_tiles.grid[0]);
    // The mask's kernel takes a list for the last request whose lists start at or before it.
    CHECK(list < first_list(params, request.index + 1, request.q_start + request.q_len));
    const std::pair owner{request.index, work.tile.first_row};
    CHECK(list_owners_.emplace(list, owner).first->second == owner);

    CHECK(mask.tile_keys == tile_keys && tile_keys <= kMostMaskTileKeys);
    const KeyRange keys = unsplit_keys(params, work).any;
    const int tiles = max_of(ceil_div(max_of(keys.end, 0), tile_keys) - keys.begin / tile_keys, 1);
    CHECK(1 + tiles + kListLookahead <= mask.list_pitch);
    CHECK(packed_origin(params, request) + int64_t{request.q_len} * packed_pitch(params, request) <=
          packed_bits(params));

    const int first_key = between(0, tiles - 1) * tile_keys, run = between(1, kWarpSize);
    const bool is_partial = between(0, 1);
    const ListedTile entry = ListedTile::of(first_key, run, is_partial);
    CHECK(entry.first_key() == first_key && entry.is_partial() == is_partial);
    CHECK(entry.run() == min_of(run, ListedTile::kLongestRun));
    ++seen.mask_lists;
  }

  // What a warp's lanes hold under a grid: the requests, and then any padding tokens at both ends.
  std::vector<Request> lanes() const {
    std::vector<Request> parts = requests_;
    if (!params_.batch.q_indptr) return parts;
    const Request last = requests_.back();
    parts.push_back(padding_tokens(params_, 0, requests_[0].q_start));
    parts.push_back(padding_tokens(params_, 1, last.q_start + last.q_len));
    return parts;
  }

  void check_padding_tokens() const {
    for (Request part : lanes()) {
      if (part.index == params_.batch.size) coverage_.check(part);
    }
  }

  void take_cluster_grid() {
    const Schedule& schedule = params_.schedule;
    const std::vector<Request> parts = lanes();
    const auto tiles_of = [&](Request part) {
      return ceil_div(rows_of(params_, part), schedule.tile_rows) * params_.kv_heads;
    };
    const auto keys_of = [&](Request part) { return request_keys(params_, part).size(); };
    float all_keys = 0;
    for (Request part : parts) all_keys += float(tiles_of(part)) * keys_of(part);
    const auto log2_of = [&](Request part) {
      return cluster_splits_log2(schedule, keys_of(part), all_keys);
    };
    const auto in_its_class = [&](Request part) {
      return in_class(log2_of(part), tiles_of(part) << log2_of(part));
    };
    uint64_t all = 0, earlier = 0;
    for (Request part : parts) all += in_its_class(part);

    std::vector<int> is_taken(plan_.attend.grid[0]);
    unsigned split_counts = 0;
    for (Request part : parts) {
      const int splits = 1 << log2_of(part), first = first_block(log2_of(part), earlier, all);
      earlier += in_its_class(part);
      for (int place = 0; place < tiles_of(part) * splits; ++place) {
        const int block = first + place, split = place % splits, cluster = plan_.attend.cluster;
        CHECK(block < plan_.attend.grid[0] && !is_taken[block]++);
        CHECK(cluster % splits == 0 && block % cluster % splits == split);
        const auto [row_tile, kv_head] = schedule.grid.section_heads.divide(place / splits);
        const int first_row = row_tile * schedule.tile_rows;
        const QTile tile{kv_head, split, first_row,
                         min_of(schedule.tile_rows, rows_of(params_, part) - first_row)};
        coverage_.add(
            split_work(params_, part, tile, FastDivisor(splits), tile_keys_of(plan_.attend)),
            schedule.tile_rows);
        split_counts |= splits;
      }
    }
    check_padding_tokens();
    seen.mixed_splits += std::popcount(split_counts) > 2;
  }

  void take_ragged_grid() {
    const BatchParams params = unlisted_params(params_, plan_);
    const std::vector<Request> parts = lanes();
    const int tile_rows = params.schedule.tile_rows;
    std::vector<int> begins = {0};
    for (Request part : parts) {
      begins.push_back(begins.back() + round_up(rows_of(params, part), tile_rows));
    }
    CHECK(begins.back() <= params.schedule.grid.row_tiles.value() * tile_rows);
    for (int block = 0; block < plan_.attend_unlisted.grid[0]; ++block) {
      QTile tile = q_tile(params, block);
      if (tile.first_row >= begins.back()) continue;
      const int at = std::ranges::upper_bound(begins, tile.first_row) - begins.begin() - 1;
      tile.first_row -= begins[at];
      tile.rows = min_of(tile_rows, rows_of(params, parts[at]) - tile.first_row);
      const Work work = split_work(params, parts[at], tile, params.schedule.grid.splits,
                                   tile_keys_of(plan_.attend_unlisted));
      CHECK(takes_sinks(params, work) == (tile.split == 0 && at < params.batch.size));
      coverage_.add(work, tile_rows);
    }
    check_padding_tokens();
  }

  void take_fixed_grid() {
    if (params_.batch.q_indptr) return take_ragged_grid();
    const BatchParams params = unlisted_params(params_, plan_);
    const ItemGrid& grid = params.schedule.grid;
    for (int block = 0; block < plan_.attend_unlisted.grid[0]; ++block) {
      const auto [index, item] = params.batch.request_items.divide(block);
      const Request request = requests_.at(index);
      coverage_.add(split_work(params, request, q_tile(params, grid, request.q_len, item),
                               grid.splits, tile_keys_of(plan_.attend_unlisted)),
                    params.schedule.tile_rows);
    }
  }

  void take_stream_k() {
    const BatchParams params = unlisted_params(params_, plan_);
    StreamKCost sum;
    std::vector<uint32_t> begins = {0};
    for (Request request : requests_) {
      const StreamKCost cost = stream_k_cost(params, request);
      sum = {sum.passes + cost.passes, sum.total + cost.total};
      begins.push_back(sum.total);
    }
    const RangeCuts cuts(params.batch.stream_k, sum);
    for (int index = 0; index < plan_.attend_unlisted.grid[0]; ++index) {
      const StreamKBlock block = stream_k_block(params.batch.stream_k, index);
      bool is_first = true;
      for (uint32_t position = cuts.begin(block.range); position < cuts.begin(block.range + 1);) {
        const int at = std::ranges::upper_bound(begins, position) - begins.begin() - 1;
        const Work work = stream_k_work(params, cuts, block, requests_[at], begins[at], position);
        if (work.tile.rows == 0) continue;
        take(params, work, plan_.attend_unlisted);
        // A block posts a combine task for its first work alone.
        CHECK(is_first || work.splits == 1 || work.tile.split < work.first_combiner);
        is_first = false;
      }
    }
  }

  void take_list() {
    const BatchParams params = list_params(params_, plan_);
    std::vector<Request> listed = requests_;
    std::erase_if(listed, [&](Request request) { return !goes_to_list(params, request); });
    int64_t total_cost = 0;
    for (Request request : listed) total_cost += listed_work(params, request).cost();
    int items = 0, slots = 0;
    for (Request request : listed) {
      const UnsplitWork work = listed_work(params, request);
      const int splits = listed_splits(params, work, total_cost);
      const ListEntry entry{items, slots, request, listed_grid(params, work, splits)};
      items += work.blocks * splits;
      if (needs_combining(params.batch, splits)) slots += work.blocks * splits;
      CHECK(slots <= params.batch.list_tasks);
      CHECK(items <= params.batch.work_list.workers || plan_.scratch.item_counter);
      for (int item = entry.first_item; item < items; ++item) {
        take(params, listed_item(params, entry, item, tile_keys_of(plan_.attend_list)),
             plan_.attend_list);
      }
    }
  }

  const BatchParams& params_;
  const SortedPlan& plan_;
  std::vector<Request> requests_;
  Coverage coverage_;
  std::vector<int> is_used_;
  std::map<int, Work> first_splits_;
  std::map<int, std::pair<int, int>> list_owners_;  // The request and first row of each tile list.
};

// Too large to walk through: the costliest requests that fit the shapes, and some of their work.
void check_costliest(const BatchParams& given, const SortedPlan& plan) {
  const Batch& batch = given.batch;
  if (has_fixed_grid(plan) || batch.size == 0) return;
  const int count = batch.q_indptr ? one_of({1, min_of(batch.size, given.q_len)}) : batch.size;
  const int tokens = given.q_len / count;
  const Request last{tokens, given.kv_capacity, count - 1, (count - 1) * tokens};
  if (goes_to_list(given, last)) {
    const BatchParams list = list_params(given, plan);
    const UnsplitWork work = listed_work(list, last);
    const int splits = listed_splits(list, work, work.cost() * count);
    const int items = work.blocks * splits;
    CHECK(splits == 1 || int64_t{items} * count <= batch.list_tasks);
    const ListEntry entry{items * (count - 1), items * (count - 1), last,
                          listed_grid(list, work, splits)};
    for (int item : {entry.first_item, entry.first_item + items - 1}) {
      const Work taken = listed_item(list, entry, item, tile_keys_of(plan.attend_list));
      check_work(given, taken, plan.list_schedule.tile_rows);
      CHECK(splits == 1 || taken.first_state + taken.tile.rows * splits <= batch.states);
    }
  } else if (last.kv_len > 0) {
    const BatchParams params = unlisted_params(given, plan);
    const StreamKCost cost = stream_k_cost(params, last);
    CHECK(uint64_t{cost.passes} * pass_cost(params, last) * count < kMaxExtent);
    const RangeCuts cuts(batch.stream_k, {cost.passes * count, cost.total * count});
    const uint32_t begin = cost.total * (count - 1);
    for (uint32_t position : {begin, begin + between(0, cost.total - 1), begin + cost.total - 1}) {
      const StreamKBlock block{int(cuts.range_at(position)),
                               between(0, batch.stream_k.range_blocks.value() - 1)};
      const Work work = stream_k_work(params, cuts, block, last, begin, position);
      if (work.tile.rows == 0) continue;
      check_work(params, work, params.schedule.tile_rows);
      CHECK(work.splits == 1 ||
            work.first_state + work.tile.rows * work.splits <= batch.first_list_state);
    }
  }
}

SortedPlan checked_plan(int trial, const BatchShape& shape, BatchProblem& problem,
                        PlanOverrides overrides, Gpu gpu = often_hopper()) {
  gpu.l2_bytes >>= between(0, 10);  // So that small problems have several sections.
  name_case(trial, shape, gpu, overrides);
  const SortedPlan plan(problem, gpu, overrides);
  if (shape.tokens == 0) {
    CHECK(plan.attend_list.is_empty() && plan.attend_unlisted.is_empty() &&
          plan.combine.is_empty());
    return plan;
  }
  check_launches(problem, plan, gpu, overrides);
  check_scratch(problem, plan);
  // TMA cannot describe an empty tensor.
  const bool has_boxes = plan.list_schedule.box_keys > 0 || plan.unlisted_schedule.box_keys > 0;
  CHECK(!has_boxes || (problem.params.kv_capacity > 0 && problem.params.batch.pages.count > 0));
  check_costliest(problem.params, plan);
  return plan;
}

SortedPlan llama_plan(Form form, int requests, int tokens, int extent, int page_size = 16,
                      std::optional<int64_t> max_q_len = {}, bool causal = true) {
  const AttentionVariant variant =
      attention_variant(DType::kBFloat16, DType::kBFloat16, 128, 128, false, false);
  FakeBatch batch({.variant = variant,
                   .form = form,
                   .requests = requests,
                   .tokens = tokens,
                   .kv_heads = 8,
                   .group = 4,
                   .page_size = page_size,
                   .extent = extent,
                   .max_q_len = max_q_len,
                   .causal = causal},
                  {});
  return {batch.problem, Gpu{}};
}

// Tokens that pad q for a graph are no reason to leave long keys to few blocks.
void check_padded_queries() {
  CHECK(!has_fixed_grid(llama_plan(kTable, 1, 16, 8192, 16, 1)));
  CHECK(!llama_plan(kList, 2, 8192, 562, 16, 64).combine.is_empty());
}

void check_memory_of_gathering() {
  CHECK(gathers(llama_plan(kList, 1, 1024, 4096, 1)));
  CHECK(!gathers(llama_plan(kList, 1, 1024, 131072, 1)));
}

// What a call costs the host is mostly its launches.
void check_launch_counts() {
  const auto launches = [](auto... shape) {
    const SortedPlan plan = llama_plan(shape...);
    return !plan.prepass.is_empty() + !plan.list.is_empty() + !plan.attend_list.is_empty() +
           !plan.attend_unlisted.is_empty() + !plan.combine.is_empty();
  };
  CHECK(launches(kRagged, 2, 97, 97, 1) == 1);
  CHECK(launches(kListByLastPage, 4, 400, 64) == 1);
  CHECK(launches(kTable, 100, 20000, 64) == 1);
  CHECK(launches(kTable, 64, 575, 8192) == 2);
  CHECK(launches(kList, 1, 8192, 8192, 1) == 3);
}

// With the hints of the cascade wrapper, for decodes with 256 keys of their own.
void check_levels_of_a_cascade() {
  for (const int requests : {16, 64, 256}) {
    for (const int shared_keys : {2048, 8192, 32768}) {
      CASE(requests, shared_keys);
      const SortedPlan shared =
          llama_plan(kListByLastPage, 1, requests, shared_keys / 16, 16, requests, false);
      // The smallest is too little work to pay for the start of the Hopper kernel.
      const bool is_smallest = requests == 16 && shared_keys == 2048;
      CHECK(is_smallest || shared.attend.library.source == &kHopperSource);
      CHECK(shared.attend_decodes.is_empty());
    }
    const SortedPlan own =
        llama_plan(kListByLastPage, requests, requests, 16 * requests, 16, 1, false);
    CHECK(own.attend_list.is_empty() && own.unlisted_schedule.tile_rows <= kFewRows);
  }
}

void walk(int trial, const BatchShape& shape, const Metadata& values, PlanOverrides overrides,
          Gpu gpu = often_hopper()) {
  FakeBatch batch(shape, values);
  const SortedPlan plan = checked_plan(trial, shape, batch.problem, overrides, gpu);
  Walk(batch.problem.params, plan).run();
}

// Few rows, so that most trials get the grid that they ask for.
void walk_cluster_grid(int trial) {
  BatchShape shape = any_shape(1);
  Metadata values;
  do values = any_metadata(shape);
  while (shape.requests > kWarpSize || shape.tokens > 4 * kWarpSize);
  walk(trial, shape, values, {.merge = SplitMerge::kCluster},
       {.sm_count = one_of({132, between(1, 300)}), .cluster_limit = one_of({16, 16, 2, 8})});
}

// Groups of any tokens, with any number of keys.
void add_level(BatchShape& shape, Metadata& values) {
  shape.level_groups = any_magnitude(4);
  values.level_kv_indptr = {between(0, 3)};
  values.level_q_indptr = {between(0, shape.tokens)};
  for (int group = 0; group < shape.level_groups; ++group) {
    const int pages = ceil_div(any_magnitude(15) - 1, shape.page_size);
    values.level_q_indptr.push_back(one_of({shape.tokens, between(0, shape.tokens)}));
    values.level_kv_indptr.push_back(shape.level_pages = values.level_kv_indptr.back() + pages);
    values.level_last_page_len.push_back(between(1, shape.page_size));
  }
  std::ranges::sort(values.level_q_indptr);
}

void walk_shared_level(int trial) {
  BatchShape shape = any_sharing_shape(3);
  Metadata values = any_metadata(shape);
  shape.has_shared_prefix_len = between(0, 1);
  if (!shape.has_shared_prefix_len) add_level(shape, values);
  FakeBatch batch(shape, values);
  BatchProblem& own = batch.problem;
  const Gpu gpu = often_hopper();
  const PlanOverrides overrides = any_overrides();
  const SortedPlan own_plan = checked_plan(trial, shape, own, overrides, gpu);
  Walk(own.params, own_plan).run();
  if (!own.has_shared_level() || shape.tokens == 0) return;

  BatchProblem level = shared_level_of(own);
  const SortedPlan plan = checked_plan(trial, shape, level, overrides, gpu);
  std::vector<char> scratch(PrefixDivision::bytes(own.params));
  if (own.shared_prefix_len) {
    const PrefixDivision division(own.params, own.shared_prefix_len, scratch.data());
    CHECK(static_cast<void*>(division.token_joins + shape.tokens) == &scratch.back() + 1);
    const int pages = load_request(own.params, 0).kv_len / shape.page_size;
    *division.shared_keys = one_of({pages, between(0, pages)}) * shape.page_size;
    division.describe(level.params.batch, own.params.batch);
  }
  Walk(level.params, plan).run();
}

int main() {
  check_levels_of_a_cascade();
  check_launch_counts();
  check_padded_queries();
  check_memory_of_gathering();
  for (int trial = 0; trial < 30000; ++trial) {
    BatchShape shape = any_shape(3);
    Metadata values = any_metadata(shape);
    if (!shape.variant.is_mla() && between(0, 3) == 0) add_mask(shape, values);
    shape.is_invariant = between(0, 5) == 0;
    walk(trial, shape, values, any_overrides());
  }
  for (int trial = 0; trial < 20000; ++trial) walk_cluster_grid(trial);
  for (int trial = 0; trial < 5000; ++trial) walk_shared_level(trial);
  CASE(seen.mixed_splits, seen.mask_lists, seen.level_items, seen.invariant_items);
  CHECK(std::min({seen.mixed_splits, seen.mask_lists, seen.level_items, seen.invariant_items}) >
        200);
  for (int trial = 0; trial < 100000; ++trial) {
    BatchShape shape = any_shape(7);
    choose_huge_sizes(shape);
    shape.is_invariant = between(0, 5) == 0;
    FakeBatch batch(shape, {});
    checked_plan(trial, shape, batch.problem, {});
  }
}
