// What a block of the sm80 kernel does with one work item: prologue, main loop and epilogue. It is
// written for the one variant that is being compiled, whose shapes are in tiling.h.
#pragma once

#include "ops/attention/common/logits.cuh"
#include "ops/attention/common/prefetch.cuh"
#include "ops/attention/sm80/cluster_merge.cuh"
#include "ops/attention/sm80/kv_pipeline.cuh"
#include "ops/attention/sm80/q_loader.cuh"
#include "ptx/compiler_hints.cuh"
#include "ptx/pdl.cuh"
#include "ptx/shared_memory.cuh"

namespace flashinfer_lite {
namespace {

constexpr VariantKey kKey = FLASHINFER_LITE_VARIANT;
constexpr AttentionVariant kVariant = variant_of<AttentionVariant>(kKey);
constexpr Sm80Tiling kTiling = sm80_tiling(kVariant);

constexpr bool kBatched = kVariant.batched;
constexpr int kValueDim = kVariant.v_dim(), kValueColumns = kTiling.value_columns;
constexpr int kThreads = kTiling.threads(), kKvWarps = kTiling.kv_warps, kQWarps = kTiling.q_warps;
constexpr int kTileRows = kTiling.rows(), kTileKeys = kTiling.tile_keys;
constexpr int kRowGroups = kTiling.row_groups, kPipelineBytes = kTiling.pipeline_bytes();
constexpr int kQOffset = kTiling.queries_offset(), kRopeOffset = kTiling.rope_offset();
constexpr int kExtraOffset = kTiling.extra_offset();
[[maybe_unused]] constexpr int kStatePitch = kTiling.state_pitch();
[[maybe_unused]] constexpr int kRowVectors = kValueColumns / kMergeWidth;

using Params = ParamsFor<kBatched>;
using Gemms = WarpGemms<kKey>;
using Queries = QLoader<kKey>;
using Rules =
    LogitRules<Gemms::kMma, kRowGroups, kTileKeys, kVariant.modifiers, kVariant.hides_padding()>;
using Cluster = ClusterMerge<kTiling.cluster_states()>;
using Prefetcher = Prefetch<kKey, kThreads>;

// With few rows, the next kernel may start this many KV tiles before the last. Its prefetch then
// keeps DRAM busy through the epilogue, yet comes too late to evict what this kernel still needs.
constexpr int kTriggerLead = 2;

FIL_DEVICE int first_row_of(int warp) {
  return kQWarps > 1 ? warp * kRowGroups * kCoreMatrixSize : 0;
}

FIL_DEVICE int first_column() { return kValueDim > kValueColumns ? blockIdx.y * kValueColumns : 0; }

// For each work item, call set_keys() and set_rows(), which may be speculative (see ptx/pdl.cuh).
// After the PDL wait, call load_q(), start the pipeline kv(), and call attend().
//
// Layout picks the overloads of destination() and is_partial(). A batch under a fixed grid passes
// AttentionParams, because its partial states are laid out and merged like a single request's.
template <class Layout = Params>
class Block {
  static constexpr bool kStreamK = std::is_same_v<Layout, BatchParams> && kKvWarps > 1;

 public:
  FIL_DEVICE Block(const Params& params, uint32_t shared)
      : params_(params),
        shared_(shared),
        warp_(warp_uniform(threadIdx.x / kWarpSize)),
        kv_(params, shared + kv_warp() * kPipelineBytes),
        gemms_(shared + kQOffset + first_row_of(warp_) * Gemms::QueryTile::kPanelBytes) {}

  FIL_DEVICE KvPipeline<kKey>& kv() { return kv_; }

  FIL_DEVICE void fill_rope_table() {
    if constexpr (kVariant.rope) {
      rope_.fill_table(params_.rope, shared_ + kRopeOffset, kKvWarps * kQWarps);
    }
  }

  FIL_DEVICE void set_keys(const Work& work) {
    rules_.request = work.request;
    rules_.keys =
        kBatched ? TileKeys{warp_uniform(work.keys.any), warp_uniform(work.keys.every)} : work.keys;
    kv_.seek(work, rules_.keys.any, kv_warp());
  }

  FIL_DEVICE void set_rows(const Work& work) {
    FIL_UNROLL
    for (int r = 0; r < kRowGroups; ++r) {
      const QueryRow row = work.tile.query(params_, row_in_tile(r));
      rules_.set_row(params_, r, {compute_now(row.token), heads_[r] = compute_now(row.head)});
    }
    load_scales(work);
  }

  // In a block's last work item, this also arranges for pdl_launch_dependents().
  FIL_DEVICE void load_q(const Queries& queries, bool is_last) {
    trigger_tile_ = !is_last ? INT32_MAX : kKvWarps > 1 ? kv_.tiles() - 1 - kTriggerLead : -1;
    if (trigger_tile_ <= 0) pdl_launch_dependents();
    queries.start();
  }

  // Only the fixed grid passes a `cluster`. `next` is a work item to prefetch, if any.
  FIL_DEVICE void attend(const Work& work, const Cluster* cluster, const Work* next = nullptr) {
    if constexpr (kStreamK) {
      const Layout& params = params_;
      if (next) Prefetcher::queries(params, *next), Prefetcher::page_table(params, *next);
    }
    // Scales on the device may have been read speculatively, so they are read again.
    if (params_.has_device_scales()) load_scales(work);
    FIL_UNROLL
    for (int r = 0; r < kRowGroups; ++r) rules_.load_slope(params_, r, heads_[r]);
    if (kVariant.hides_padding() && has_padding(params_, work)) rules_.keys.every.end = kHasPadding;
    wait_for_q(work);

    const int rope_origin = Queries::rope_origin(params_, work);
    gemms_.load_q_registers();
    Gemms::O o = {};
    // The main loop. Each warp has its own S, P and O, for its rows or for its KV tiles.
    for (int tile = 0; tile < kv_.tiles(); ++tile) {
      if (kKvWarps > 1 && tile == trigger_tile_) pdl_launch_dependents();
      const int first_key = kv_.first_key(tile);
      rules_.load_mask(params_, first_key);

      // S = mask(Q K^T), of [rows, kTileKeys]
      Gemms::S s = gemms_.gemm_qk(kv_.next_k(), first_key - rope_origin, rope_);
      rules_.apply(params_, s, first_key, softmax_);

      // Only if P would overflow: raise max, and multiply sum and O by 2^(old max - max). A first
      // tile nearly always needs it, so with few rows, where latency counts, it skips the test.
      if ((kKvWarps > 1 && tile == 0) || softmax_.would_overflow(s)) {
        softmax_.raise_max(s, [&](const auto& factors) { Gemms::scale_rows(o, factors); });
      }

      // P = 2^(scale * S - max), and sum += rowsum(P)
      Gemms::P p;
      FIL_UNROLL
      for (int n = 0; n < kTileKeys / 16; ++n) softmax_.exp2_to_p(s, 2 * n, p[n], softmax_.sum);

      // O += P V, of [rows, kValueColumns]
      gemms_.gemm_pv(o, p, kv_.next_v());
    }

    if constexpr (kStreamK) {
      if (next) kv_.prefetch(*next, kv_warp());
    }
    softmax_.reduce_row_sums();
    if (kKvWarps > 1 || kBatched) kv_.drain();
    if constexpr (kKvWarps > 1) {
      store_warp_state(work.tile, o);
      merge_and_write(work, cluster);
    } else {
      // A single request's Q tile is computed again, to free its registers during the main loop.
      write_rows(kBatched ? work : Work{{}, q_tile(params_, no_hoist(blockIdx.x)), {}, work.splits},
                 o);
    }
  }

 private:
  FIL_DEVICE void wait_for_q(const Work& work) {
    kv_.wait_for_oldest();
    __syncthreads();
    if (Queries::needs_preparing(params_, work)) {
      Queries::prepare(params_, work, shared_);
      __syncthreads();
      FIL_UNROLL
      for (int r = 0; r < kRowGroups; ++r) {
        softmax_.adjust_scale(r, Queries::scale_of(row_in_tile(r), shared_));
      }
    }
  }

  FIL_DEVICE int kv_warp() const { return kKvWarps > 1 ? warp_ : 0; }
  FIL_DEVICE int row_in_tile(int r) const {
    return first_row_of(warp_) + r * kCoreMatrixSize + fragment_row();
  }

  // Also resets the softmax. Only one of the warps that share a row takes its sink.
  FIL_DEVICE void load_scales(const Work& work) {
    const QTile& tile = work.tile;
    float scales[kRowGroups], sinks[kRowGroups];
    FIL_UNROLL
    for (int r = 0; r < kRowGroups; ++r) {
      scales[r] = load_logit_scale(params_, heads_[r], tile.kv_head);
      sinks[r] = load_sink(params_, heads_[r], takes_sinks(params_, work) && kv_warp() == 0);
    }
    softmax_.start(scales, sinks);
    // With many rows, write_rows() loads it: registers are scarce, and its latency matters little.
    if constexpr (kKvWarps > 1) value_scale_ = params_.value_scale.at(0, tile.kv_head);
  }

  FIL_DEVICE RowWriter<kValueDim> writer_for(const Work& work, int row) const {
    const Layout& layout = params_;
    return {params_, destination(layout, work, row), is_partial(layout, work)};
  }

  // The epilogue for many rows, in which each warp writes its own rows from registers.
  FIL_DEVICE void write_rows(const Work& work, const Gemms::O& o) const {
    // The row indices are computed again, to free their registers during the main loop. Before sm90
    // even the warp's index has to be.
    const int first_row = kHopperOrLater
                              ? compute_now(row_in_tile(0))
                              : first_row_of(compute_now(threadIdx.x) / kWarpSize) + fragment_row();
    const float value_scale = params_.value_scale.at(0, work.tile.kv_head);
    FIL_UNROLL
    for (int r = 0; r < kRowGroups; ++r) {
      const int row = first_row + r * kCoreMatrixSize;
      const bool is_row = row < work.tile.rows;
      const auto writer = writer_for(work, row);
      const float factor =
          value_scale * writer.write_stats(softmax_.max[r], softmax_.sum[r],
                                           is_row && fragment_column() == 0 && blockIdx.y == 0);
      writer.template write_fragment_row<Gemms::kFp8>(o.at[r], first_column(), factor, is_row);
    }
  }

  // The epilogue for few rows begins with each warp storing its O, max and sum over its own stages.
  FIL_DEVICE void store_warp_state(const QTile& tile, Gemms::O& o) const {
    if (value_scale_ != 1) o.for_each([&](float& value, int, int, int) { value *= value_scale_; });
    const auto place = [&](int row, int column) {
      return shared_ + kv_warp() * kPipelineBytes + row * kStatePitch + 4 * column;
    };
    FIL_UNROLL
    for (int r = 0; r < kRowGroups; ++r) {
      if (row_in_tile(r) < tile.rows && fragment_column() == 0) {
        shared_at<float2>(place(row_in_tile(r), kValueColumns)) = {softmax_.max[r],
                                                                   softmax_.sum[r]};
      }
    }
    Gemms::for_each_run(o, tile.rows, [&](int row, int column, auto values) {
      shared_at<decltype(values)>(place(row, column)) = values;
    });
  }

  // Merges the warps' states, an output vector in each thread, and writes the result. In a cluster,
  // it is sent to the vector's owner, which merges the blocks' states and writes that.
  FIL_DEVICE void merge_and_write(const Work& work, const Cluster* cluster) const {
    constexpr int kPasses = ceil_div(kTiling.cluster_states(), kThreads);
    const auto column_of = [](unsigned vector) {
      return first_column() + vector % kRowVectors * kMergeWidth;
    };
    const bool in_cluster = cluster && cluster->has_peers();
    __syncthreads();
    FIL_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const unsigned vector = threadIdx.x + pass * kThreads;
      if (vector >= work.tile.rows * kRowVectors) break;
      const auto writer = writer_for(work, vector / kRowVectors);
      const MergeState state = merge_parts<kKvWarps>(0, 1, kKvWarps, [&](int warp) {
        const uint32_t row = shared_ + warp * kPipelineBytes + vector / kRowVectors * kStatePitch;
        return state_from(shared_at<float2>(row + 4 * kValueColumns),
                          shared_at<float4>(row + vector % kRowVectors * sizeof(float4)));
      });
      in_cluster ? cluster->send(vector, state) : writer.write(column_of(vector), state);
    }
    if (!in_cluster) return;
    FIL_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const unsigned slot = threadIdx.x + pass * kThreads;
      if (!__any_sync(kAllLanes, cluster->is_used(slot))) break;
      const unsigned vector = cluster->vector_of(slot);
      const QueryRow row = work.tile.query(params_, vector / kRowVectors);
      const RowWriter<kValueDim> writer(params_,
                                        compute_now(output_row(params_, work.request, row)), false);
      const MergeState state = cluster->receive(slot);
      if (cluster->writes(slot)) writer.write(column_of(vector), state);
    }
  }

  const Params& params_;
  const uint32_t shared_;
  const int warp_;
  KvPipeline<kKey> kv_;
  Gemms gemms_;
  Gemms::Rope rope_;
  Rules rules_;
  Rules::Softmax softmax_;
  int heads_[kRowGroups];  // The query heads of this lane's rows.
  int trigger_tile_;       // The KV tile at which the block calls pdl_launch_dependents().
  float value_scale_;
};

}  // namespace
}  // namespace flashinfer_lite
