// Attention on warp MMAs, for sm80 and later: decode everywhere, and prefill where no kernel of the
// GPU's own serves. core/warp_tiling.h describes a block.
#include "device/cluster_merge.cuh"
#include "device/logits.cuh"
#include "kernels/export.cuh"
#include "kernels/warp_kv_stream.cuh"
#include "kernels/warp_products.cuh"

namespace flashinfer_lite {
namespace {

constexpr VariantKey kKey = FLASHINFER_LITE_VARIANT;
constexpr AttentionVariant kVariant = variant_of<AttentionVariant>(kKey);
constexpr WarpTiling kTiling = warp_tiling(kVariant);

using Products = WarpProducts<kKey>;
using Stream = WarpKvStream<kKey>;

constexpr DType kQ = kVariant.q;
constexpr bool kRope = kVariant.rope, kRescalesQueries = kTiling.rescales_queries;
constexpr int kQueryBytes = 2 * kVariant.qk_dim(), kValueDim = kVariant.v_dim();
constexpr int kThreads = kTiling.threads(), kTeams = kTiling.teams, kTeamWarps = kTiling.team_warps;
constexpr int kRows = kTiling.rows(), kRowGroups = kTiling.row_groups;
constexpr int kQkColumns = kTiling.qk_columns, kValueColumns = kTiling.value_columns;
constexpr int kTeamBytes = kTiling.team_bytes(), kStatePitch = kTiling.state_pitch();
constexpr int kQueries = kTiling.queries_offset(), kRopeTable = kTiling.rope_offset();
constexpr int kQueryScales = kTiling.query_scales_offset(), kInbox = kTiling.inbox_offset();
constexpr int kRowVectors = kValueColumns / kMergeWidth;
constexpr int kTileKeys = kTiling.tile_keys;

constexpr bool kMayCluster = kHopperOrLater && kTeams > 1;
using Cluster = ClusterMerge<kTiling.inbox_states()>;

// The next kernel starts this many tiles before the end, so that its prefetch keeps memory busy
// through the merge without displacing what this one still needs.
constexpr int kTriggerLead = 2;

// Two blocks an SM, where that leaves enough registers for a lane's output and rotations.
constexpr int kLaneState = kRowGroups * kValueColumns / 4 + (kRope ? kQkColumns / 8 : 0);
constexpr int kBlocksPerSm = kThreads <= 128 || (kLaneState <= 64 && !kVariant.modifiers) ? 2 : 1;

FIL_DEVICE void prefetch(const AttentionParams& params, const RowTile& tile, KeyRange keys) {
  if (threadIdx.x < tile.rows) {
    const QueryRow row = tile.query(params, threadIdx.x);
    prefetch_l2<kQueryBytes>(params.q.row(row.token, row.head));
  }
  keys.end = min_of(keys.end, keys.begin + params.schedule.prefetch_keys);
  Stream::prefetch(params, tile.kv_head, keys);
}

// The addresses are worked out before the wait for the previous kernel, and the copies start after.
class QueryRequest {
  using Copy = TileCopy<kRows, 2 * kQkColumns, kQueryBytes, kRope, kThreads>;

 public:
  FIL_DEVICE QueryRequest(const AttentionParams& params, const RowTile& tile, uint32_t shared)
      : shared_(pinned(shared + kQueries + Copy::first_offset(threadIdx.x))),
        rows_left_(pinned(tile.rows - int(Copy::first_row(threadIdx.x)))) {
    FIL_UNROLL
    for (int pass = 0; pass < Copy::kPasses; ++pass) {
      const QueryRow row =
          tile.query(params, Copy::first_row(threadIdx.x) + pass * Copy::kPassRows);
      sources_[pass] = pinned(params.q.row(row.token, row.head) + Copy::first_byte(threadIdx.x));
    }
  }

  FIL_DEVICE void start() const {
    FIL_UNROLL
    for (int pass = 0; pass < Copy::kPasses; ++pass) {
      Copy::start(threadIdx.x, pass, shared_, sources_[pass], pass * Copy::kPassRows < rows_left_);
    }
    commit_copies();
  }

 private:
  uint32_t shared_;
  int rows_left_;
  const char* sources_[Copy::kPasses];
};

// In place: rotates each row by its distance from the tile's first token, which is the origin of
// the keys' positions too, and moves it to fp16 with a power of two that fits it there.
FIL_DEVICE void prepare_queries(const AttentionParams& params, const RowTile& tile,
                                uint32_t shared) {
  constexpr int kRowLanes = 16, kWords = kQkColumns / 4;  // Words of two columns in half a row.
  constexpr int kLaneWords = ceil_div(kWords, kRowLanes);
  for (int row = threadIdx.x / kRowLanes; row < kRows; row += kThreads / kRowLanes) {
    const int position = tile.query(params, row).token - tile.query(params, 0).token;
    const auto word = [&](int n, int half) -> uint32_t& {
      const int byte = 4 * (n * kRowLanes + threadIdx.x % kRowLanes) + half * kQkColumns;
      return shared_at<uint32_t>(shared + kQueries + Products::QueryTile::offset(row, byte));
    };
    float2 low[kLaneWords], high[kLaneWords];
    float largest = 0;
    FIL_UNROLL
    for (int n = 0; n < kLaneWords; ++n) {
      const int pair = 2 * (n * kRowLanes + threadIdx.x % kRowLanes);
      if (pair >= 2 * kWords) break;
      low[n] = unpack<kQ>(word(n, 0));
      high[n] = unpack<kQ>(word(n, 1));
      if (kRope && params.q_len > 1) {
        rotate(low[n].x, high[n].x, rotation_at(rope_frequency(params.rope, pair), position));
        rotate(low[n].y, high[n].y, rotation_at(rope_frequency(params.rope, pair + 1), position));
      }
      for (float value : {low[n].x, low[n].y, high[n].x, high[n].y})
        largest = fmaxf(largest, fabsf(value));
    }
    // The largest element lands in [2^14, 2^15). Rotation alone only needs room to grow.
    const int exponent =
        kRescalesQueries ? clamp_to(ilogbf(max_over_lanes(largest, kRowLanes)), -100, 127) - 14 : 1;
    const float factor = __int_as_float(127 - exponent << 23);
    shared_at<float>(shared + kQueryScales + 4 * row) = __int_as_float(127 + exponent << 23);
    FIL_UNROLL
    for (int n = 0; n < kLaneWords; ++n) {
      if (n * kRowLanes + threadIdx.x % kRowLanes >= kWords) break;
      word(n, 0) = pack<Products::kMma>(low[n].x * factor, low[n].y * factor);
      word(n, 1) = pack<Products::kMma>(high[n].x * factor, high[n].y * factor);
    }
  }
}

FIL_DEVICE int first_row_of(int warp) {
  return kTeamWarps > 1 ? warp * kRowGroups * kGroupSize : 0;
}

FIL_DEVICE int first_column() { return kValueDim > kValueColumns ? blockIdx.y * kValueColumns : 0; }

FIL_DEVICE RowWriter<kValueDim> writer_for(const AttentionParams& params, const RowTile& tile,
                                           int row) {
  return {params, output_row(params, tile.query(params, row)), tile.split,
          params.schedule.merge == SplitMerge::kKernel};
}

// Each team has left its state in its ring. Merges them, then the cluster's blocks if there is one.
FIL_DEVICE void merge_teams(const AttentionParams& params, const RowTile& tile, uint32_t shared,
                            const Cluster& cluster, bool in_cluster) {
  constexpr int kPasses = ceil_div(kTiling.inbox_states(), kThreads);
  const auto column_of = [](unsigned vector) {
    return first_column() + vector % kRowVectors * kMergeWidth;
  };
  __syncthreads();
  FIL_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const unsigned vector = threadIdx.x + pass * kThreads;
    if (vector >= tile.rows * kRowVectors) break;
    const auto writer = writer_for(params, tile, vector / kRowVectors);
    const MergeState state = merge_parts<kTeams>(0, 1, kTeams, [&](int team) {
      const uint32_t row = shared + team * kTeamBytes + vector / kRowVectors * kStatePitch;
      return state_from(shared_at<float2>(row + 4 * kValueColumns),
                        shared_at<float4>(row + vector % kRowVectors * sizeof(float4)));
    });
    in_cluster ? cluster.submit(vector, state) : writer.write(column_of(vector), state);
  }
  if (!in_cluster) return;
  FIL_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const unsigned slot = threadIdx.x + pass * kThreads;
    if (!__any_sync(kAllLanes, cluster.is_used(slot))) break;
    const unsigned vector = cluster.vector_of(slot);
    const RowWriter<kValueDim> writer(
        params, pinned(output_row(params, tile.query(params, vector / kRowVectors))), 0, false);
    const MergeState state = cluster.receive(slot);
    if (cluster.writes(slot)) writer.write(column_of(vector), state);
  }
}

__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    warp_attention(const __grid_constant__ AttentionParams params) {
  extern __shared__ __align__(128) char shared_memory[];
  const uint32_t shared = uniform(shared_address(shared_memory));
  const int warp = uniform(threadIdx.x / kWarpSize);
  const int team = kTeams > 1 ? warp : 0;
  const int warp_row = first_row_of(warp);
  const auto row_in_tile = [&](int r) { return warp_row + r * kGroupSize + fragment_row(); };

  // All that needs no data is done while the previous kernel still runs.
  const RowTile tile = row_tile(params, blockIdx.x);
  using Rules = LogitRules<kRowGroups, kTileKeys, kVariant.modifiers>;
  Rules rules;
  Stream stream(params, shared + team * kTeamBytes);
  const auto aim = [&](Request request) {
    rules.request = request;
    rules.keys = tile_keys(params, request, tile, kTileKeys);
    stream.aim(tile.kv_head, rules.keys.any, team);
  };
  aim(guess_request(params));
  if (kHopperOrLater && params.schedule.prefetch_keys > 0) prefetch(params, tile, rules.keys.any);

  const bool in_cluster = kMayCluster && params.schedule.merge == SplitMerge::kCluster;
  const Cluster cluster(shared + kInbox, params.schedule.splits.value(), tile.split,
                        tile.rows * kRowVectors);
  if (in_cluster) cluster.open();
  const QueryRequest queries(params, tile, shared);
  Products products(shared + kQueries + warp_row * Products::QueryTile::kPanelBytes);
  int heads[kRowGroups];
  FIL_UNROLL
  for (int r = 0; r < kRowGroups; ++r) {
    const QueryRow row = tile.query(params, row_in_tile(r));
    rules.set_row(params, r, {pinned(row.token), heads[r] = pinned(row.head)});
  }
  Products::Rope rope;
  if constexpr (kRope) {
    rope.fill_table(params.rope, shared + kRopeTable, kTeams * kTeamWarps);
  }
  Rules::Softmax softmax;
  float value_scale;
  const auto load_scales = [&] {
    float scales[kRowGroups], sinks[kRowGroups];
    FIL_UNROLL
    for (int r = 0; r < kRowGroups; ++r) {
      scales[r] = load_logit_scale(params, heads[r], tile.kv_head);
      sinks[r] = load_sink(params, heads[r], tile.split == 0 && team == 0);
    }
    softmax.start(scales, sinks);
    // Many rows have no register to spare for this one, and no need to hide its load.
    if constexpr (kTeams > 1) value_scale = params.value_scale.at(0, tile.kv_head);
  };
  load_scales();
  if (in_cluster) wait_for_open_inboxes();

  // What was read from the device so far may have been stale, but is in L2 now.
  wait_for_previous_kernel();
  const int trigger_tile = kTeams > 1 ? stream.tiles() - 1 - kTriggerLead : -1;
  if (trigger_tile <= 0) let_next_kernel_start();
  queries.start();
  if (params.kv_len) {
    if (const Request request = load_request(params); request.kv_len != rules.request.kv_len)
      aim(request);
  }
  stream.start();
  if (params.has_device_scales()) load_scales();
  stream.wait_for_oldest();
  __syncthreads();
  if (kRescalesQueries || (kRope && params.q_len > 1)) {
    prepare_queries(params, tile, shared);
    __syncthreads();
    FIL_UNROLL
    for (int r = 0; r < kRowGroups; ++r) {
      softmax.adjust_scale(r, shared_at<float>(shared + kQueryScales + 4 * row_in_tile(r)));
    }
  }

  const int origin = rules.request.position(tile.query(params, 0).token);
  products.hold_queries();
  Products::Output output = {};
  for (int index = 0; index < stream.tiles(); ++index) {
    if (kTeams > 1 && index == trigger_tile) let_next_kernel_start();
    const int first_key = stream.first_key(index);
    rules.load_mask(params, first_key);
    Products::Scores scores = products.scores(stream.keys(), first_key - origin, rope);
    rules.apply(params, scores, first_key, softmax);
    if ((kTeams > 1 && index == 0) || softmax.would_overflow(scores)) {
      softmax.raise_max(scores, [&](const auto& factors) { output.scale_rows(factors); });
    }
    Products::TileWeights weights;
    FIL_UNROLL
    for (int n = 0; n < kTileKeys / 16; ++n)
      softmax.weigh<Products::kMma>(scores, 2 * n, weights[n], softmax.sum);
    products.accumulate_values(output, weights, stream.values());
  }
  softmax.gather_sums();
  if constexpr (kTeams > 1) {
    if (value_scale != 1)
      output.for_each([&](float& value, int, int, int) { value *= value_scale; });
    stream.finish();
    FIL_UNROLL
    for (int r = 0; r < kRowGroups; ++r) {
      if (row_in_tile(r) >= tile.rows) break;
      const uint32_t state = shared + team * kTeamBytes + row_in_tile(r) * kStatePitch;
      if (fragment_column() == 0) {
        shared_at<float2>(state + 4 * kValueColumns) = {softmax.max[r], softmax.sum[r]};
      }
      Products::for_each_run(output, r, [&](int column, auto values) {
        shared_at<decltype(values)>(state + 4 * column) = values;
      });
    }
    merge_teams(params, tile, shared, cluster, in_cluster);
  } else {
    // Worked out again, since the loop has no registers to keep the rows in. Before Hopper it has
    // none for the first row either.
    const int first_row = kHopperOrLater
                              ? pinned(row_in_tile(0))
                              : first_row_of(pinned(threadIdx.x) / kWarpSize) + fragment_row();
    value_scale = params.value_scale.at(0, tile.kv_head);
    FIL_UNROLL
    for (int r = 0; r < kRowGroups; ++r) {
      const int row = first_row + r * kGroupSize;
      const bool is_row = row < tile.rows;
      const auto writer = writer_for(params, tile, row);
      const float factor =
          value_scale * writer.write_stats(softmax.max[r], softmax.sum[r],
                                           is_row && fragment_column() == 0 && blockIdx.y == 0);
      writer.write_fragment_row<Products::kFp8>(output.at[r], first_column(), factor, is_row);
    }
  }
}

}  // namespace

FIL_EXPORT_KERNELS(warp_attention, merge_splits<kValueDim>)

}  // namespace flashinfer_lite
