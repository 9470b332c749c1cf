// What every plan for a batch must satisfy, and the work that its blocks then find on the device.
#include <map>

#include "batches.h"
#include "ops/attention/prepass.h"
#include "ops/attention/sm80/tiling.h"
#include "ops/attention/sm90/tiling.h"
#include "plans.h"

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

bool has_fixed_grid(const SortedPlan& plan) {
  return plan.attend_unlisted.kernel == kAttendFixedGrid;
}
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
  for (const Launch& launch :
       {plan.prepass, plan.list, plan.attend_list, plan.attend_unlisted, plan.combine}) {
    if (launch.is_empty()) continue;
    check_launch(launch, gpu);
    CHECK(is_diverted || std::ranges::count(listed, launch.library) > 0);
  }
  const bool lists = !plan.attend_list.is_empty(),
             lists_itself = batch.work_list.is_made_by_each_block;
  CHECK(plan.list.is_empty() == (!lists || lists_itself));
  CHECK(batch.overlaps_list == (lists && !plan.attend_unlisted.is_empty()));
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
  // Converted keys begin at the first that is visible.
  CHECK(params.batch.pages.table || first_key == keys.begin);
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
    if (!plan_.attend_unlisted.is_empty())
      has_fixed_grid(plan_) ? take_fixed_grid() : take_stream_k();
    for (Request request : requests_) {
      const bool is_left_to_combine =
          !has_fixed_grid(plan_) && goes_to_stream_k(params_, request) && request.kv_len == 0;
      coverage_.check(request, !is_left_to_combine);
    }
  }

 private:
  void take(const BatchParams& params, const Work& work, const Launch& launch) {
    coverage_.add(work, params.schedule.tile_rows);
    if (!is_from(launch, kWarpSource)) {
      check_key_tiles(params, work, tile_keys_of(launch));
    }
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

  void take_ragged_grid() {
    const BatchParams params = unlisted_params(params_, plan_);
    const Request last = requests_.back();
    const Request padding[] = {padding_tokens(params, 0, requests_[0].q_start),
                               padding_tokens(params, 1, last.q_start + last.q_len)};
    std::vector<Request> parts = requests_;
    parts.insert(parts.end(), std::begin(padding), std::end(padding));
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
    for (Request part : padding) coverage_.check(part, true);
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
      if (splits > 1) slots += work.blocks * splits;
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

// All but the numbers of requests, tokens and keys.
BatchShape any_shape(int head_bits) {
  BatchShape shape{any_variant(), any_form()};
  if (between(0, 1)) shape.variant.rope = shape.variant.modifiers = false;
  shape.kv_heads = any_magnitude(head_bits);
  shape.group = any_magnitude(head_bits + 2);
  shape.has_q_indptr = between(0, 2);
  shape.causal = between(0, 1);
  shape.window = one_of({-1, -1, any_magnitude(12) - 1});
  shape.window_right = one_of({-1, -1, any_magnitude(8) - 1});
  if (between(0, 5) == 0) {
    shape.variant = mla_variant(DType::kBFloat16);
    shape.form = one_of({kTable, kList});
    shape.group *= std::exchange(shape.kv_heads, 1);
    shape.window = shape.window_right = -1;
  }
  if (is_paged(shape.form)) shape.page_size = one_of({1, 16, any_magnitude(8), 8 * between(1, 50)});
  if (between(0, 1)) shape.max_q_len = any_magnitude(8) - 1;  // Right or wrong.
  return shape;
}

// Valid, with gaps around the queries and between the keys. Sets the sizes that go with it.
Metadata any_metadata(BatchShape& shape) {
  shape.requests = any_magnitude(6) - 1;
  const int token_bits = one_of({1, 3, shape.requests < 8 ? 8 : 4}), key_bits = between(1, 15);
  const int each = any_magnitude(token_bits), same_keys = one_of({0, 0, any_magnitude(key_bits)});
  shape.common_kv_len = shape.requests > 0 ? same_keys : 0;
  const int gap = shape.has_q_indptr ? between(0, 2) : 0;
  const bool fills_room =
      shape.form == kListByLastPage || shape.form == kRagged || shape.form == kPadded;
  Metadata values{{gap}, {between(0, 3)}};
  shape.extent = values.begins[0];
  for (int index = 0; index < shape.requests; ++index) {
    const int tokens = shape.has_q_indptr ? one_of({0, 1, each, any_magnitude(token_bits)}) : each;
    const int keys =
        same_keys || shape.form == kFullTable ? same_keys : any_magnitude(key_bits) - 1;
    const int room = ceil_div(keys, shape.page_size) + (fills_room ? 0 : between(0, 2));
    values.q_indptr.push_back(values.q_indptr.back() + tokens);
    values.ends.push_back(values.begins.back() + room);
    values.begins.push_back(has_kv_indptr(shape.form) ? values.ends.back() : between(0, 9));
    values.lengths.push_back(shape.form == kListByLastPage ? (keys - 1) % shape.page_size + 1
                                                           : keys);
    shape.extent = max_of<int>(shape.extent, values.ends.back());
  }
  for (int index = 0; shape.form == kTableBySums && index < shape.requests; ++index) {
    values.begins[index + 1] = values.begins[index] + values.lengths[index];
  }
  shape.tokens = values.q_indptr.back() + gap;
  return values;
}

// Up to the limits of check_batch().
void choose_huge_sizes(BatchShape& shape) {
  const int most_tokens = (kMaxExtent - 1) / (shape.kv_heads * shape.group);
  shape.requests = one_of({1 << 24, any_magnitude(24), any_magnitude(8)});
  shape.tokens = min_of(one_of({most_tokens, any_magnitude(30)}), most_tokens);
  shape.extent = one_of({kMaxExtent - 1, any_magnitude(30), any_magnitude(12) - 1});
  shape.common_kv_len = between(0, shape.extent);
  if (shape.has_q_indptr) return;
  shape.requests = min_of(shape.requests, shape.tokens);
  shape.tokens -= shape.tokens % shape.requests;
}

SortedPlan checked_plan(int trial, const BatchShape& shape, BatchProblem& problem,
                        PlanOverrides overrides) {
  Gpu gpu = often_hopper();
  gpu.l2_bytes >>= between(0, 10);  // So that small problems have several sections.
  const AttentionVariant variant = shape.variant;
  CASE(trial, int(shape.form), shape.requests, shape.tokens, shape.kv_heads, shape.group,
       shape.page_size, shape.extent, shape.has_q_indptr, shape.max_q_len.value_or(-1),
       shape.causal, shape.window, shape.window_right, variant.qk_dim(), int(variant.q),
       int(variant.kv), variant.rope, variant.modifiers, gpu.capability, gpu.sm_count,
       gpu.shared_memory, int(overrides.kernel), overrides.splits, int(overrides.merge));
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

int main() {
  check_levels_of_a_cascade();
  check_launch_counts();
  check_padded_queries();
  check_memory_of_gathering();
  for (int trial = 0; trial < 30000; ++trial) {
    BatchShape shape = any_shape(3);
    const Metadata values = any_metadata(shape);
    FakeBatch batch(shape, values);
    const SortedPlan plan = checked_plan(trial, shape, batch.problem, any_overrides());
    Walk(batch.problem.params, plan).run();
  }
  for (int trial = 0; trial < 100000; ++trial) {
    BatchShape shape = any_shape(7);
    choose_huge_sizes(shape);
    // Padded keys take real memory for each request.
    if (shape.form >= kPadded) shape.extent = min_of(shape.extent, INT32_MAX / shape.requests);
    FakeBatch batch(shape, {});
    checked_plan(trial, shape, batch.problem, {});
  }
}
