// Prefill on Hopper. A persistent block has one warpgroup that drives the copy engine and two that
// take turns on the tensor cores, so that each one's softmax runs under the other's MMAs.
#include "device/epilogue.cuh"
#include "device/logits.cuh"
#include "device/shared_tile.cuh"
#include "device/wgmma.cuh"
#include "kernels/export.cuh"
#include "kernels/hopper_ring.cuh"

namespace flashinfer_lite {
namespace {

constexpr AttentionVariant kVariant = variant_of<AttentionVariant>(FLASHINFER_LITE_VARIANT);
constexpr HopperTiling kTiling = hopper_tiling(kVariant);
constexpr DType kQk = kVariant.q, kValue = is_fp8(kQk) ? DType::kFloat16 : kQk;
constexpr int kQkBytes = kTiling.qk_bytes, kQkData = kVariant.qk_dim() * bytes_of(kQk);
constexpr int kValueDim = kVariant.v_dim(), kValueColumns = kTiling.value_bytes / 2;
constexpr int kTileKeys = kTiling.tile_keys;
constexpr int kQkSteps = ceil_div(kQkData, 32), kValueSteps = kTileKeys / 16;
constexpr bool kHoldsQueries = kTiling.holds_queries;
constexpr int kWarpRows = 16;
constexpr int kQueryLead = 3;  // Tiles, which give the next item's queries time to land.

using KeyRing = TileRing<kTiling.stages, kTileKeys, kQkBytes, bytes_of(kQk)>;
using ValueRing = TileRing<kTiling.stages, kTileKeys, kTiling.value_bytes, 2>;
using QueryCopy = TileCopy<kHopperRows, kQkBytes, kQkData, false, kWarpSize>;
using Scores = Fragment<2, kTileKeys / 8>;
using Output = Fragment<2, kValueColumns / 8>;
using Operand = Vector<uint32_t, 4>;

// The blocks of a cluster, one or two, work on the same items with different rows.
struct Worker {
  int blocks, rank, index, count;

  FIL_DEVICE explicit Worker(const Schedule& schedule) {
    const int pairs = schedule.tile_rows > kHopperRows;
    blocks = 1 + pairs;
    rank = blockIdx.x & pairs;
    index = blockIdx.x >> pairs;
    count = gridDim.x >> pairs;
  }

  FIL_DEVICE int item(int round) const { return item_of(index, count, round); }
};

template <class Ring>
FIL_DEVICE void produce(const AttentionParams& params, const TensorMap& map, Ring ring) {
  const Worker worker(params.schedule);
  wait_for_previous_kernel();
  // An assert is a function call, and with one in the kernel ptxas serialises every wgmma.
  const int64_t kv_len = load_kv_len(params);
  if (!is_valid_length(params, kv_len)) __trap();
  const Request request{params.q_len, int(uniform(kv_len))};
  for (int round = 0; worker.item(round) < params.schedule.items; ++round) {
    const RowTile tile = row_tile(params, worker.item(round));
    const KeyRange keys = tile_keys(params, request, tile, kTileKeys).any;
    const auto [first_key, count] = key_tiles(params, request, keys, kTileKeys);
#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      ring.load(map, tile.kv_head, first_key + index * kTileKeys, worker.rank, worker.blocks);
    }
  }
  if (worker.blocks > 1) ring.wait_until_drained();
}

// One MMA is at most 128 columns wide. issue(first column, its width as a type)
template <int kColumns, class Issue>
FIL_DEVICE void for_each_mma(Issue issue) {
  issue(0, std::integral_constant<int, min_of(kColumns, 128)>{});
  if constexpr (kColumns > 128) issue(128, std::integral_constant<int, kColumns - 128>{});
}

// One warp's 16 rows, through all of its block's items. Its steps form one pipeline: Q K^T of each
// tile is issued with P V of the tile before, also where that one was the last of its item.
class Consumer {
 public:
  FIL_DEVICE Consumer(const AttentionParams& params, uint32_t shared, KeyRing keys,
                      ValueRing values)
      : params_(params),
        worker_(params.schedule),
        warp_(uniform(threadIdx.x / kWarpSize) - kWarpgroupSize / kWarpSize),
        shared_(shared),
        keys_(keys),
        values_(values) {}

  FIL_DEVICE void run() {
    if (warpgroup() == 1) pass_turn();
    wait_for_previous_kernel();
    request_queries(0);
    let_next_kernel_start();
    rules_.request = {params_.q_len, int(uniform(guess_request(params_).kv_len))};
    begin_item();
    step<false>();
    pack_weights();
    output_ = {};
    while (true) {
      while (tiles_left_ > 0) {
        step<true>();
        output_.scale_rows_if_needed(softmax_.rescale);
        pack_weights();
      }
      const Result result = end_item();
      if (!has_item(++round_)) {
        start_values();
        finish_values();
        write(result);
        return;
      }
      begin_item();
      step<true>();
      pack_weights();
      write(result);
      output_ = {};
    }
  }

 private:
  // What an item's output still needs once its last P V is done.
  struct Result {
    int rows[2];  // Of the output; -1 for padding.
    int split;
    float factors[2];
  };

  FIL_DEVICE int warpgroup() const { return warp_ / 4; }
  FIL_DEVICE int first_row() const { return worker_.rank * kHopperRows + warp_ * kWarpRows; }
  FIL_DEVICE int own_row(int r) const { return first_row() + 8 * r + fragment_row(); }
  FIL_DEVICE uint32_t own_queries() const { return shared_ + warp_ * kWarpRows * kPanelBytes; }
  FIL_DEVICE bool has_item(int round) const { return worker_.item(round) < params_.schedule.items; }
  FIL_DEVICE RowTile tile_of(int round) const { return row_tile(params_, worker_.item(round)); }

  FIL_DEVICE void wait_for_turn() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup()), "n"(2 * kWarpgroupSize) : "memory");
  }
  FIL_DEVICE void pass_turn() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - warpgroup()), "n"(2 * kWarpgroupSize) : "memory");
  }

  // A warp copies its own rows, so any group of heads packs and no barrier guards them.
  FIL_DEVICE void request_queries(int round) const {
    if (!has_item(round)) return;
    const RowTile tile = tile_of(round);
    const unsigned lane = lane_id();
#pragma unroll 2
    for (int pass = 0; pass < kWarpRows / QueryCopy::kPassRows; ++pass) {
      const int index = first_row() + pass * QueryCopy::kPassRows + QueryCopy::first_row(lane);
      const QueryRow row = tile.query(params_, index);
      QueryCopy::start(lane, pass, own_queries() + QueryCopy::first_offset(lane),
                       params_.q.row(row.token, row.head) + QueryCopy::first_byte(lane),
                       index < tile.rows);
    }
    commit_copies();
  }

  FIL_DEVICE void begin_item() {
    const RowTile tile = tile_of(round_);
    rules_.keys = tile_keys(params_, rules_.request, tile, kTileKeys);
    const KeyTiles tiles = key_tiles(params_, rules_.request, rules_.keys.any, kTileKeys);
    first_key_ = tiles.first_key;
    tiles_left_ = tiles.count;
    owes_request_ = true;
    FIL_UNROLL
    for (int r = 0; r < 2; ++r) {
      const QueryRow row = tile.query(params_, own_row(r));
      rules_.set_row(params_, r, row);
      rules_.load_row(params_, tile.kv_head, r, row.head, tile.split == 0, softmax_);
    }
    wait_for_copies<0>();
    if constexpr (kHoldsQueries) {
      __syncwarp();
      const uint32_t own =
          own_queries() + QueryCopy::Tile::offset(lane_id() % 16, lane_id() / 16 * 16);
      FIL_UNROLL
      for (int step = 0; step < kQkSteps; ++step) {
        queries_[step] = load_matrices<4, false>(QueryCopy::Tile::shift(own, 32 * step));
      }
    } else {
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
  }

  // Leaves the next tile's softmax weights in scores_.
  template <bool kWithValues>
  FIL_DEVICE void step() {
    const uint32_t keys = keys_.acquire();
    wait_for_turn();
    start_scores(keys);
    if constexpr (kWithValues) start_values();
    pass_turn();
    rules_.load_mask(params_, first_key_);
    wait_for_wgmma<kWithValues>(scores_);
    keys_.release(worker_.blocks);
    if (!kHoldsQueries && tiles_left_ == 1) request_queries(round_ + 1);
    rules_.apply(params_, scores_, first_key_, softmax_);
    fence_registers(scores_);
    // Held queries have long left their place. Standing here, the branch also keeps ptxas from
    // moving the wait for P V above the exponentials.
    if (kHoldsQueries && owes_request_ && tiles_left_ <= kQueryLead) {
      request_queries(round_ + 1);
      owes_request_ = false;
    }
    if constexpr (kWithValues) finish_values();
    first_key_ += kTileKeys;
    --tiles_left_;
  }

  FIL_DEVICE void start_scores(uint32_t key_tile) {
    const SharedOperand keys(key_tile), queries(shared_ + warpgroup() * 64 * kPanelBytes);
    const auto offset = [](int step, int rows) {
      return step / 4 * rows * kPanelBytes + step % 4 * 32;
    };
    const auto issue = [&](int step, auto accumulate) {
      for_each_mma<kTileKeys>([&](int key, auto width) {
        const uint64_t b = keys.descriptor(offset(step, kTileKeys) + key * kPanelBytes);
        if constexpr (kHoldsQueries) {
          wgmma<kQk, width.value, false, accumulate.value>(scores_, key / 8, queries_[step], b);
        } else {
          wgmma<kQk, width.value, false, accumulate.value>(
              scores_, key / 8, queries.descriptor(offset(step, kHopperRows)), b);
        }
      });
    };
    begin_wgmma();
    issue(0, std::false_type{});
    FIL_UNROLL
    for (int step = 1; step < kQkSteps; ++step) issue(step, std::true_type{});
    commit_wgmma();
  }

  FIL_DEVICE void start_values() {
    constexpr int kPanelStride = kTileKeys * kPanelBytes;
    const SharedOperand values(values_.acquire(), kPanelStride);
    fence_registers(output_);
    begin_wgmma();
    FIL_UNROLL
    for (int step = 0; step < kValueSteps; ++step) {
      for_each_mma<kValueColumns>([&](int column, auto width) {
        wgmma<kValue, width.value, true, true>(
            output_, column / 8, weights_[step],
            values.descriptor(step * 16 * kPanelBytes + column / 64 * kPanelStride));
      });
    }
    commit_wgmma();
  }

  FIL_DEVICE void finish_values() {
    wait_for_wgmma<0>(output_);
    values_.release(worker_.blocks);
  }

  FIL_DEVICE void pack_weights() {
    FIL_UNROLL
    for (int n = 0; n < 4 * kValueSteps; ++n) {
      weights_[n / 4][n % 4] = scores_.packed<kValue>(n % 2, n / 2);
    }
  }

  FIL_DEVICE RowWriter<kValueDim> writer(const Result& result, int r) const {
    return {params_, result.rows[r], result.split, params_.schedule.merge == SplitMerge::kKernel};
  }

  FIL_DEVICE Result end_item() {
    const RowTile tile = tile_of(round_);
    const float value_scale = params_.value_scale.at(0, tile.kv_head);
    softmax_.gather_sums();
    Result result;
    result.split = tile.split;
    FIL_UNROLL
    for (int r = 0; r < 2; ++r) {
      const bool is_row = own_row(r) < tile.rows;
      result.rows[r] = is_row ? output_row(params_, tile.query(params_, own_row(r))) : -1;
      result.factors[r] =
          value_scale * writer(result, r).write_stats(softmax_.max[r], softmax_.sum[r],
                                                      is_row && fragment_column() == 0);
    }
    return result;
  }

  FIL_DEVICE void write(const Result& result) const {
    FIL_UNROLL
    for (int r = 0; r < 2; ++r) {
      writer(result, r).write_fragment_row(output_.at[r], result.factors[r], result.rows[r] >= 0);
    }
  }

  const AttentionParams& params_;
  const Worker worker_;
  const int warp_;
  const uint32_t shared_;
  KeyRing keys_;
  ValueRing values_;
  int round_ = 0, first_key_, tiles_left_;
  bool owes_request_;  // For the next item's queries.
  LogitRules<2, kTileKeys, kVariant.modifiers> rules_;
  OnlineSoftmax<2> softmax_;
  Operand queries_[kQkSteps], weights_[kValueSteps];
  Scores scores_;
  Output output_;
};

// The first item's queries and first keys, while the previous kernel still runs.
FIL_DEVICE void prefetch(const AttentionParams& params) {
  const Worker worker(params.schedule);
  const RowTile tile = row_tile(params, worker.item(0));
  const int index = threadIdx.x % kWarpgroupSize;
  if (threadIdx.x < 2 * kWarpgroupSize) {
    const QueryRow row = tile.query(params, worker.rank * kHopperRows + index);
    prefetch_l2<kQkData>(params.q.row(row.token, row.head));
    return;
  }
  const KeyRange keys = tile_keys(params, guess_request(params), tile, kTileKeys).any;
  if (index < min_of(keys.size(), params.schedule.prefetch_keys)) {
    prefetch_l2<kQkData>(params.k.row(keys.begin + index, tile.kv_head));
    prefetch_l2<2 * kValueDim>(params.v.row(keys.begin + index, tile.kv_head));
  }
}

__global__ void __launch_bounds__(kHopperThreads, 1)
    hopper_attention(const __grid_constant__ HopperParams all) {
  extern __shared__ __align__(1024) char shared_memory[];
  const AttentionParams& params = all.attention;
  const uint32_t shared = shared_address(shared_memory),
                 barriers = shared + kTiling.barriers_offset();
  const KeyRing keys(shared + kTiling.keys_offset(), barriers);
  const ValueRing values(shared + kTiling.values_offset(), barriers + KeyRing::kBarrierBytes);
  const int blocks = Worker(params.schedule).blocks, warp = uniform(threadIdx.x / kWarpSize);
  if (threadIdx.x >= kWarpgroupSize) {
    prefetch(params);
  } else if (threadIdx.x == 0) {
    for (const TensorMap* map : {&all.k, &all.v})
      asm volatile("prefetch.tensormap [%0];" ::"l"(map));
    keys.init(blocks);
    values.init(blocks);
    Barrier::publish();
  }
  __syncthreads();
  if (blocks > 1) {
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                     : "memory");
  }

  if (warp < kWarpgroupSize / kWarpSize) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (warp == 0) produce(params, all.k, keys);
    if (warp == 1) produce(params, all.v, values);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    Consumer(params, shared, keys, values).run();
  }
}

}  // namespace

FIL_EXPORT_KERNELS(hopper_attention, merge_splits<kValueDim>)

}  // namespace flashinfer_lite
