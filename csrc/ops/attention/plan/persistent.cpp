// The two schedules whose persistent blocks divide a batch's work by its true lengths.
#include "ops/attention/plan/plan.h"
#include "ops/attention/plan/tuning.h"
#include "ops/attention/sm80/tiling.h"
#include "ops/attention/sm90/tiling.h"

namespace flashinfer_lite {
namespace {

// The device divides the combine kernel's blocks by small_quotient().
constexpr int kMostLevelItems = 1 << 19;

// Half of a warp loads a tile's boxes, and the other half prefetches.
bool can_prefetch(const Schedule& schedule, int tile_keys) {
  return schedule.box_keys * (kWarpSize / 2) >= tile_keys;
}

// What stream-K must know of a kernel's blocks. The last five are in keys.
struct StreamKBlocks {
  int tile_rows, slices, blocks_per_sm;
  int granule, start_cost, lone_start_cost, shortest_range, longest_uncut;
};

// `rows` is what a request is expected to have. Returns the schedule of `stream_k_tasks` blocks.
Schedule plan_ranges(const Planner& planner, const StreamKBlocks& blocks, int rows,
                     BatchParams& params) {
  const Gpu& gpu = planner.gpu;
  StreamKParams& stream_k = params.batch.stream_k;
  const int most_row_tiles = max_of(gpu.sm_count / blocks.slices / params.kv_heads, 1);
  const int row_tiles = clamp_to(ceil_div(rows, blocks.tile_rows), 1, most_row_tiles);
  const int range_blocks = row_tiles * params.kv_heads, pass_rows = row_tiles * blocks.tile_rows;
  stream_k.row_tiles = FastDivisor(row_tiles);
  stream_k.range_blocks = FastDivisor(range_blocks);
  stream_k.pass_rows = FastDivisor(pass_rows);

  // The granule grows until the cost of any batch of these shapes fits the device's integers.
  const int full_passes = rows_of(params, {params.q_len}) / pass_rows;
  const auto in_granules = [&](int keys) { return ((keys - 1) >> stream_k.granule_log2) + 1; };
  const auto most_cost = [&] {
    return (int64_t{params.batch.size} + full_passes) *
           (in_granules(blocks.start_cost) + in_granules(params.kv_capacity));
  };
  stream_k.granule_log2 = bit_width(blocks.granule - 1);
  while (most_cost() >= kMaxExtent) ++stream_k.granule_log2;
  stream_k.start_cost = in_granules(blocks.start_cost);
  stream_k.longest_uncut = in_granules(blocks.longest_uncut);
  stream_k.shortest_range_log2 = bit_width(in_granules(blocks.shortest_range) - 1);

  const int64_t fewest_passes = max_of(params.batch.size, full_passes);
  const bool are_many =
      fewest_passes * range_blocks * blocks.slices > kTwoBlockItemsPerSm * gpu.sm_count;
  const int resident = gpu.sm_count * (are_many ? blocks.blocks_per_sm : 1) / blocks.slices;
  stream_k.ranges = int(clamp_to<int64_t>(
      min_of<int64_t>(resident / range_blocks, most_cost() >> stream_k.shortest_range_log2), 1,
      kMostRanges));
  // With few requests, the whole cost of their starts would make the ranges' keys uneven. A part of
  // it still keeps short requests in ranges of their own.
  if (2 * fewest_passes <= stream_k.ranges)
    stream_k.start_cost = in_granules(blocks.lone_start_cost);
  params.batch.stream_k_tasks = stream_k.ranges * range_blocks;
  return {.tile_rows = blocks.tile_rows,
          .prefetch_keys = kPrefetchBytes / key_bytes(planner.workload.variant) /
                           (stream_k.ranges * params.kv_heads),
          .fewer_stages = fills_most_sms(params.batch.stream_k_tasks * blocks.slices, gpu)};
}

Launch plan_warp_ranges(const Planner& planner, const Kernel& kernel, int rows, BatchParams& params,
                        Schedule& schedule) {
  const Gpu& gpu = planner.gpu;
  const Sm80Tiling tiling = sm80_tiling(kernel.variant);
  const int step_keys = tiling.kv_warps * tiling.tile_keys, slices = value_slices(kernel.variant);
  schedule = plan_ranges(planner,
                         {.tile_rows = tiling.rows(),
                          .slices = slices,
                          .blocks_per_sm = tiling.resident_blocks(gpu.shared_memory),
                          .granule = tiling.tile_keys,
                          .start_cost = 3 * step_keys,
                          .lone_start_cost = step_keys,
                          .shortest_range = step_keys,
                          .longest_uncut = 3 * step_keys},
                         rows, params);
  const int blocks = params.batch.stream_k_tasks;
  const bool takes_own_sm =
      gpu.has_pdl() && blocks * slices <= gpu.sm_count && !planner.workload.has_shared_level;
  return {
      .library = kernel.library(),
      .grid = {blocks, slices},
      .block = {tiling.threads(), 1},
      .shared_bytes = max_of(tiling.shared_bytes(false), takes_own_sm ? over_half_an_sm(gpu) : 0)};
}

Launch plan_mla_ranges(const Planner& planner, BatchParams& params) {
  const Workload& workload = planner.workload;
  const int tokens = workload.knows_most_tokens ? workload.most_tokens
                                                : params.q_len / max_of(workload.requests, 1);
  // A full tile's queries and partial states are larger than a tile of keys, so with many rows it
  // costs more both to start on a request and to cut one.
  const int rows = rows_of(params, {max_of(tokens, 1)}), many = rows >= kConsumerRows;
  params.schedule = plan_ranges(planner,
                                {.tile_rows = kConsumerRows,
                                 .slices = 1,
                                 .blocks_per_sm = 1,
                                 .granule = kMlaTileKeys,
                                 .start_cost = (2 + many) * kMlaTileKeys,
                                 .lone_start_cost = 0,
                                 .shortest_range = (1 + many) * kMlaTileKeys,
                                 .longest_uncut = (4 + 6 * many) * kMlaTileKeys},
                                rows, params);
  params.schedule.prefetch_keys =
      2 * workload.requests <= params.batch.stream_k.ranges ? kMlaTileKeys : 0;
  params.schedule.box_keys = workload.box_keys(kMlaTileKeys);
  params.schedule.prefetches_next_tile = can_prefetch(params.schedule, kMlaTileKeys);
  return {.library = planner.choice.kernel.library(),
          .grid = {params.batch.stream_k_tasks, 1},
          .block = {kMlaThreads, 1},
          .shared_bytes = kHopperSharedMemory};
}

}  // namespace

void Planner::stream_k(BatchParams& params) const {
  params.batch.stream_k.most_rows = kMaxExtent;
  params.batch.overlaps_list = workload.has_shared_level && !choice.kernel.has_prepass();
  // Two tiles of rows can read a request's keys side by side. Any more take further passes.
  const int rows = workload.most_rows() <= 2 * kFewRows ? workload.most_rows() : kFewRows;
  plan.attend = choice.kernel.is_warp()
                    ? plan_warp_ranges(*this, choice.kernel, rows, params, params.schedule)
                    : plan_mla_ranges(*this, params);
}

void Planner::work_list(BatchParams& params) const {
  Batch& batch = params.batch;
  const Kernel& kernel = choice.kernel;
  params.schedule = {.tile_rows = choice.tile_rows};
  plan.attend.library = kernel.library();
  int workers;
  if (kernel.is_warp()) {
    const Sm80Tiling tiling = sm80_tiling(kernel.variant);
    plan.attend.grid[1] = value_slices(kernel.variant);
    plan.attend.block[0] = tiling.threads();
    plan.attend.shared_bytes = tiling.shared_bytes(false);
    workers =
        ceil_div(gpu.sm_count * tiling.resident_blocks(gpu.shared_memory), plan.attend.grid[1]);
  } else {
    const HopperTiling tiling = hopper_tiling(kernel.variant);
    const int cluster = ceil_div(choice.tile_rows, kHopperRows),
              own_keys = tiling.tile_keys / cluster;
    // What the prepass writes is dense, and is not there yet to be prefetched.
    params.schedule.box_keys = kernel.has_prepass() ? own_keys : workload.box_keys(own_keys);
    params.schedule.prefetch_keys = kernel.has_prepass() ? 0 : tiling.tile_keys;
    // With more tiles of rows, most find their keys in L2, where another has brought them.
    params.schedule.prefetches_next_tile =
        can_prefetch(params.schedule, own_keys) && choice.tile_rows > kConsumerRows &&
        (workload.is_shared_level || workload.most_rows() <= 2 * choice.tile_rows);
    batch.work_list.is_made_by_each_block = tiling.has_room_to_list(batch.size);
    plan.attend.block[0] = tiling.threads();
    plan.attend.shared_bytes = batch.work_list.is_made_by_each_block
                                   ? tiling.list_offset() + list_bytes(batch.size)
                                   : tiling.shared_bytes();
    plan.attend.cluster = cluster;
    workers = gpu.sm_count / cluster;
  }

  const bool may_split = workload.may_split();
  const int64_t most_tiles =
      rows_of(params, {params.q_len}) / choice.tile_rows + min_of(batch.size, params.q_len);
  const int64_t most_items = most_tiles * params.kv_heads;
  if (!may_split) workers = int(clamp_to<int64_t>(most_items, 1, workers));
  plan.attend.grid[0] = workers * plan.attend.cluster;
  batch.list_tasks = may_split ? kListWaves * workers : 0;
  if (batch.is_shared_level) {
    if (most_items >= kMostLevelItems) {
      fail("a shared level has ", batch.size, " groups of ", params.q_len,
           " tokens; expected under 2^19 tiles of rows");
    }
    batch.list_tasks += int(most_items);
    batch.work_list.other_cost /= plan.attend.cluster;
  }
  batch.work_list.workers = workers;
  batch.work_list.key_bytes = key_bytes(kernel.variant);
  batch.work_list.l2_bytes = gpu.l2_bytes;

  if (!batch.work_list.is_made_by_each_block) {
    plan.list = {.library = {&kWorkListSource}, .grid = {1, 1}, .block = {kListThreads, 1}};
    plan.scratch.work_list = plan.scratch.reserve(list_bytes(batch.size));
  }
  // Where the combine kernel reports bad metadata, that may meanwhile give more items than this.
  if (most_items > workers || may_split || choice.separates_decodes || !plan.list.is_empty()) {
    plan.scratch.item_counter = plan.scratch.reserve(sizeof(ItemCounter));
  }
  if (choice.separates_decodes) {
    const Kernel few_rows = warp_kernel(workload.variant, params.group.value(), gpu);
    batch.stream_k.most_rows = sm80_tiling(few_rows.variant).rows();
    batch.overlaps_list = true;
    plan.attend_decodes =
        plan_warp_ranges(*this, few_rows, params.group.value(), params, plan.decode_schedule);
  }
}

}  // namespace flashinfer_lite
