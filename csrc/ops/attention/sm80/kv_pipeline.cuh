// A multistage cp.async pipeline. Its ring of stages takes tiles in the order K0, V0, K1, V1, ...
#pragma once

#include "ops/attention/sm80/kv_rows.cuh"
#include "ptx/compiler_hints.cuh"
#include "ptx/cp_async.cuh"

namespace flashinfer_lite {

// Where each warp has a pipeline of its own, the warps take KV tiles round-robin, so that the block
// reads one contiguous stretch of keys. Every tile is one commit group, even past the last key.
template <VariantKey kKey>
class KvPipeline {
  static constexpr AttentionVariant kVariant = variant_of<AttentionVariant>(kKey);
  static constexpr Sm80Tiling kTiling = sm80_tiling(kVariant);
  static constexpr int kStages = kTiling.stages, kStageBytes = kTiling.stage_bytes();
  // The depth under Schedule::fewer_stages. It has the parity of kStages, so that loads of K and of
  // V are issued at the same points of the main loop at either depth.
  static constexpr int kShortStages = kStages >= 5 ? kStages - 2 : kStages;
  static constexpr int kKeys = kTiling.tile_keys, kTileStride = kTiling.kv_warps * kKeys;
  using Copies = KvCopies<kKey>;
  using KeyCopy = Copies::Key;
  using ValueCopy = Copies::Value;
  static constexpr int kThreads = Copies::kThreads;
  static constexpr bool kSameLayout =
      KeyCopy::kWidth == ValueCopy::kWidth && KeyCopy::kRowLanes == ValueCopy::kRowLanes;
  using Params = ParamsFor<kVariant.batched>;

 public:
  FIL_DEVICE KvPipeline(const Params& params, uint32_t ring)
      : params_(params),
        ring_(ring),
        key_offset_(compute_now(KeyCopy::first_offset(thread()))),
        value_offset_(kSameLayout ? key_offset_ : compute_now(ValueCopy::first_offset(thread()))),
        own_row_(compute_now(KeyCopy::first_row(thread()))) {}

  // Prepares for a work item. It reads neither K nor V, so it may come before the PDL wait.
  FIL_DEVICE void seek(const Work& work, KeyRange keys, int kv_warp) {
    stage_ = ring_;
    free_stage_ = last_stage();
    if (may_be_invariant(kVariant) && params_.is_batch_invariant) keys.begin &= -kKeys;
    first_key_ = keys.begin + kv_warp * kKeys;
    keys_left_ = keys.end - first_key_;
    tiles_ = ceil_div<unsigned>(max_of(keys_left_, 0), kTileStride);
    rows_.seek(params_, work, first_key_);
  }

  // start() for a work item that is still speculative, right after the PDL wait. While the loads
  // are in flight it verifies the first tile's page number, which seek() read before the PDL wait.
  // Returns whether that has changed or any page number was bad, in this lane. If so in any lane,
  // the caller must drain the loads, and seek() and start() again with the verified work item.
  FIL_DEVICE bool start_speculatively(const Work& work) {
    const Index speculative_page = rows_.next_page();
    bool is_bad = false;
    fill([&] { is_bad |= rows_.replace_bad_page(params_.batch.pages); });
    PagedKvRows<kKey> verified;
    verified.seek(params_, work, first_key_);
    return is_bad || verified.next_page() != speculative_page;
  }

  // Prefetches the next work item's first tile into L2, so that DRAM stays busy in the epilogue.
  FIL_DEVICE void prefetch(const Work& next, int kv_warp) const {
    rows_.prefetch(params_, next, next.keys.any.begin + kv_warp * kKeys);
  }

  FIL_DEVICE int tiles() const { return tiles_; }
  FIL_DEVICE int first_key(int tile) const { return first_key_ + tile * kTileStride; }

  FIL_DEVICE void start() {
    fill([] {});
  }

  // Leaves one commit group fewer in flight than there are stages. Right after start(), it thus
  // waits for what was committed earlier, which is Q.
  FIL_DEVICE void wait_for_oldest() const {
    is_short() ? cp_async_wait<kShortStages - 1>() : cp_async_wait<kStages - 1>();
  }

  // Each waits for the next tile and returns its shared address, valid until the other is called.
  FIL_DEVICE uint32_t next_k() { return advance((kStages - 1) % 2); }
  FIL_DEVICE uint32_t next_v() { return advance(kStages % 2); }

  // After this, the stages may be overwritten.
  FIL_DEVICE void drain() const {
    cp_async_wait<0>();
    sync();
  }

 private:
  static FIL_DEVICE unsigned thread() { return Copies::thread(); }
  static FIL_DEVICE void sync() { kThreads == kWarpSize ? __syncwarp() : __syncthreads(); }

  FIL_DEVICE bool is_short() const {
    return kShortStages < kStages && params_.schedule.fewer_stages;
  }
  FIL_DEVICE uint32_t last_stage() const {
    return ring_ + ((is_short() ? kShortStages : kStages) - 1) * kStageBytes;
  }

  // The prologue issues loads into all stages but one.
  template <class BeforeK>
  FIL_DEVICE void fill(BeforeK before_k) {
    FIL_UNROLL
    for (int stage = 0; stage < kStages - 1; ++stage) {
      if (stage == kShortStages - 1 && is_short()) break;
      if (stage % 2 == 0) before_k();
      issue_load(stage % 2, ring_ + stage * kStageBytes);
    }
  }

  // Refills the stage that was consumed last, with V or with K, and returns the next full stage.
  FIL_DEVICE uint32_t advance(bool loads_v) {
    // A warp with its own pipeline refills before it waits, so all of its stages can be in flight.
    // That takes a second barrier, which is cheap only within a warp.
    if constexpr (kThreads == kWarpSize) {
      sync();
      issue_load(loads_v, free_stage_);
      wait_for_oldest();
      sync();
    } else {
      cp_async_wait<kStages - 2>();
      sync();
      issue_load(loads_v, free_stage_);
    }
    free_stage_ = stage_;
    stage_ = stage_ == last_stage() ? ring_ : stage_ + kStageBytes;
    return free_stage_;
  }

  FIL_DEVICE void issue_load(bool is_v, uint32_t stage) {
    if (keys_left_ > 0 && is_v) {
      copy<ValueCopy>(stage + value_offset_, [&](int pass) { return rows_.values(params_, pass); });
      keys_left_ -= kTileStride;
    } else if (keys_left_ > 0) {
      rows_.begin_tile(params_);
      copy<KeyCopy>(stage + key_offset_, [&](int pass) { return rows_.keys(params_, pass); });
      if constexpr (kVariant.tail_dim() > 0) {
        copy<typename Copies::Tail>(stage + key_offset_ + kKeys * Copies::kKeyBytes,
                                    [&](int pass) { return rows_.tails(pass); });
      }
    }
    cp_async_commit();
  }

  // Rows past the last key are filled with zeros, since a P of 0 times a stray NaN in V is NaN.
  template <class Copy, class Source>
  FIL_DEVICE void copy(uint32_t shared, Source source_of_pass) const {
    const unsigned own_row =
        kThreads == kWarpSize && kSameLayout ? own_row_ : Copy::first_row(thread());
    const int own_left = keys_left_ - int(own_row);
    FIL_UNROLL
    for (int pass = 0; pass < Copy::kPasses; ++pass) {
      Copy::start(thread(), pass, shared, source_of_pass(pass), pass * Copy::kPassRows < own_left);
    }
  }

  const Params& params_;
  uint32_t ring_, stage_, free_stage_;
  uint32_t key_offset_, value_offset_;  // Of this thread's first bytes within a stage.
  unsigned own_row_;
  int first_key_, tiles_;
  int keys_left_;  // Counted from the first key of the next tile to load.
  std::conditional_t<kVariant.batched, PagedKvRows<kKey>, DenseKvRows<kKey>> rows_;
};

}  // namespace flashinfer_lite
