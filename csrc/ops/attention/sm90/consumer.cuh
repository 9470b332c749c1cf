// The main loop. For each tile j of an item's keys, a consumer warpgroup computes
//
//   S_j = Q K_j^T          [64, kTileKeys]   fp32, in registers
//   P_j = exp2(S_j - m)    [64, kTileKeys]   16-bit, in registers; l += the row sums of P_j
//   O  += P_j V_j          [64, kVDim]       fp32, in registers
//
// and after the last tile it stores O / l. The loop is software-pipelined: S_{j+1} and P_j V_j are
// issued together, and the softmax of S_{j+1} starts while P_j V_j still runs. Between items,
// the last P V of one is issued with the first S of the next, and O is stored while that S runs.
//
// m is not the exact row maximum: it only has to keep P within 16 bits. An item's first tile sets
// it. Later tiles reuse it, which saves the reduction and the rescaling of O. If the row sums show
// that P has overflowed, m is raised and P is computed again from S, which is still intact.
//
// One warp's latency through the softmax bounds the speed, so every instruction and branch there
// counts. A wgmma under a branch, or any function call, makes ptxas serialise all wgmmas.
#pragma once

#include "ops/attention/common/epilogue.cuh"
#include "ops/attention/common/logits.cuh"
#include "ops/attention/sm90/block.cuh"
#include "ops/attention/sm90/gemms.cuh"
#include "ops/attention/sm90/tile_walk.cuh"

namespace flashinfer_lite {

// One warp of a consumer warpgroup. It has 16 rows, and each lane has a part of two of them.
class Consumer {
 public:
  FIL_DEVICE Consumer(const Params& params, int warp, uint32_t shared)
      : params_(params),
        blocks_(Worker(params.schedule).blocks),
        warp_(warp),
        shared_(shared),
        k_(k_ring_of(shared)),
        v_(v_ring_of(shared)) {}

  FIL_DEVICE void run() {
    o_ = {};
    fence_registers(o_);
    begin_item();
    if (kBatched && is_last_) return;
    compute_first_s();
    for (bool is_first_tile = true;;) {
      float row_sums[2] = {};
      compute_p(is_first_tile, row_sums);  // P = exp2(S - m)
      const bool is_last_tile = tiles_left_ == 0;
      is_first_tile = is_last_tile;  // For the next iteration.
      const bool overflowed = softmax_.overflowed(row_sums);
      if (__builtin_expect(overflowed | is_last_tile, false)) {  // One branch for both rare cases.
        if (overflowed) raise_max_and_recompute_p(row_sums);
        if (is_last_tile) {
          add_to_l(row_sums);
          if (!switch_item()) return;
          continue;
        }
      }
      add_to_l(row_sums);
      start_qk();  // S = Q K^T, for the next tile
      start_pv();  // O += P V
      tiles_.load_mask(params_, rules_);
      wgmma_wait<2>(s_);  // S is ready, while both commit groups of P V may still run.
    }
  }

 private:
  using Rules = LogitRules<kPvType, 2, kTileKeys, kVariant.modifiers, kVariant.hides_padding()>;
  // A step of P V covers 16 keys. The early steps are a commit group of their own.
  static constexpr int kSteps = kTileKeys / 16, kEarlySteps = kSteps * 3 / 8;

  // How to store this lane's two rows of O.
  struct Epilogue {
    int rows[2];  // As in WorkDescriptor::destinations.
    bool is_partial;
    float factors[2];
  };

  FIL_DEVICE int warpgroup() const { return warp_ / 4; }
  FIL_DEVICE WorkDescriptor& descriptor() const { return descriptor_of(warpgroup(), shared_); }

  FIL_DEVICE void start_qk() {
    issue_qk<kQkType, kHopperRows, kTileKeys, kQkDataBytes>(s_, q_tile_, k_.tile());
  }

  FIL_DEVICE void start_pv() {
    const SharedOperand v = v_operand<kTileKeys>(v_.tile());
    v_.wait_for_tile();
    fence_registers(o_);
    wgmma_fence();
    FIL_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      issue_pv_step<kPvType, kTileKeys>(o_, p_[step], v, step);
      if (step + 1 == kEarlySteps || step + 1 == kSteps) wgmma_commit();
    }
  }

  // The two warpgroups ping-pong, so that the softmax of each runs under the other's MMAs. Starting
  // the second one late is enough, since they then stay out of phase without further barriers.
  FIL_DEVICE void compute_first_s() {
    k_.wait_for_tile();
    const NamedBarrier ping_pong{kPingPongBarrier,
                                 active_consumers(params_.schedule) * kWarpgroupSize};
    if (warpgroup() == 1) ping_pong.sync();
    start_qk();
    if (warpgroup() == 0) ping_pong.arrive();
    wgmma_wait<0>(s_);
  }

  // The previous tile's P V is still reading p_, and ptxas does not protect a running wgmma's
  // operands. So each part of p_ is overwritten only after the wait for its commit group.
  FIL_DEVICE void compute_p(bool is_first_tile, float (&row_sums)[2]) {
    k_.release(blocks_);
    if (--tiles_left_ == 0 && kQBuffers == 1) mbarrier_at(descriptor().q_empty).arrive();
    if (__builtin_expect(
            is_first_tile | tiles_.is_masked() | !rules_.is_noop(tiles_.first_key(), softmax_),
            false)) {
      rules_.apply(params_, s_, tiles_.first_key(), softmax_);  // Masks, soft cap and ALiBi.
      tiles_.apply_mask(s_);
      if (is_first_tile) softmax_.raise_max(s_, [](const auto&) {});
    }
    tiles_.advance();
    wgmma_wait<1>(s_);  // The early steps of P V are done, so their part of p_ is free.
    exp2_steps(0, kEarlySteps, row_sums);
    pin_early_exp2(row_sums);
    wait_for_next_k();
    wgmma_wait<0>(o_);
    if (!is_first_tile) v_.release(blocks_);
    exp2_steps(kEarlySteps, kSteps, row_sums);
  }

  FIL_DEVICE void raise_max_and_recompute_p(float (&row_sums)[2]) {
    softmax_.raise_max(s_, [&](const auto& factors) { o_.scale_rows(factors); }, row_sums);
    row_sums[0] = row_sums[1] = 0;
    exp2_steps(0, kSteps, row_sums);
  }

  FIL_DEVICE void exp2_steps(int begin, int end, float (&row_sums)[2]) {
    FIL_UNROLL
    for (int step = begin; step < end; ++step) softmax_.exp2_to_p(s_, 2 * step, p_[step], row_sums);
  }

  FIL_DEVICE void add_to_l(const float (&row_sums)[2]) {
    for (int r : {0, 1}) softmax_.sum[r] += row_sums[r];
  }

  // ptxas sinks results below a wgmma wait unless something uses them first, which would end their
  // overlap with P V. This store uses them, and does not happen, because no sum is negative.
  FIL_DEVICE void pin_early_exp2(const float (&row_sums)[2]) const {
    const uint32_t signs = __float_as_uint(row_sums[0]) | __float_as_uint(row_sums[1]);
    if (int(signs) < 0) descriptor().never_read = 0;
  }

  // Within a basic block, ptxas hoists a wgmma wait above the exponentials, so this branch stands
  // between them. A batch always has a next K stage, and no_hoist() hides that to keep the branch.
  FIL_DEVICE void wait_for_next_k() const {
    if (tiles_left_ > 0 || (kBatched ? no_hoist(1) : !is_last_)) k_.wait_for_tile();
  }

  // Waits for the next item's Q, and copies its work descriptor into registers.
  FIL_DEVICE void begin_item() {
    // Unless ptxas can prove a wgmma descriptor uniform, it puts an R2UR between the MMAs.
    q_tile_ = warp_uniform(shared_ + q_offset(warpgroup(), round_));
    mbarrier_at(descriptor().full).wait(round_++ % 2);
    const WorkDescriptor::Item item = descriptor().item;
    rules_.request = kBatched ? item.request : Request{params_.q_len, item.request.kv_len};
    rules_.keys = item.keys;
    tiles_left_ = warp_uniform(item.tiles.count);
    is_last_ = warp_uniform(item.is_last);
    if (kBatched && is_last_) return;
    tiles_.start(params_, item);
    epilogue_.is_partial =
        kBatched ? item.is_partial : params_.schedule.merge == SplitMerge::kKernel;
    float scales[2], sinks[2];
    FIL_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int index = warp_ % 4 * 16 + 8 * r + fragment_row();
      const WorkDescriptor::Row row = descriptor().rows[index];
      rules_.set_row(params_, r, {row.token, row.head});
      rules_.load_slope(params_, r, row.head);
      scales[r] = row.scale;
      sinks[r] = row.sink;
      epilogue_.rows[r] = descriptor().destinations[index];
      epilogue_.factors[r] = item.value_scale;
    }
    softmax_.start(scales, sinks);
    tiles_.load_mask(params_, rules_);
    mbarrier_at(descriptor().empty).arrive();
  }

  // Issues this item's last P V and the next item's first Q K^T, and stores O while the latter
  // runs. Returns whether there is a next item.
  FIL_DEVICE bool switch_item() {
    start_pv();
    const Epilogue epilogue = finish_softmax();
    const bool single_has_ended = !kBatched && is_last_;
    if (!single_has_ended) begin_item();
    const bool has_ended = kBatched ? is_last_ : single_has_ended;
    start_qk();  // After the last item its S is unused, but a wgmma must not be under a branch.
    wgmma_wait<1>(o_);
    v_.release(blocks_);
    store_o(epilogue);
    wgmma_wait<0>(s_);
    if (has_ended) return false;
    o_ = {};
    return true;
  }

  // Stores the log-sum-exp and puts 1 / l into the factors. A split stores its m and l instead.
  FIL_DEVICE Epilogue finish_softmax() {
    softmax_.reduce_row_sums();
    Epilogue epilogue = epilogue_;
    FIL_UNROLL
    for (int r = 0; r < 2; ++r) {
      const bool is_leader = epilogue.rows[r] >= 0 && fragment_column() == 0;
      epilogue.factors[r] *=
          writer(epilogue, r).write_stats(softmax_.max[r], softmax_.sum[r], is_leader);
    }
    return epilogue;
  }

  FIL_DEVICE void store_o(const Epilogue& epilogue) {
    FIL_UNROLL
    for (int r = 0; r < 2; ++r) {
      writer(epilogue, r)
          .write_fragment_row(o_.at[r], 0, epilogue.factors[r], epilogue.rows[r] >= 0);
    }
  }

  FIL_DEVICE RowWriter<kVDim> writer(const Epilogue& epilogue, int r) const {
    return {params_, epilogue.rows[r], epilogue.is_partial};
  }

  const Params& params_;
  const int blocks_, warp_;
  const uint32_t shared_;
  KRing k_;
  VRing v_;
  int round_ = 0, tiles_left_;
  std::conditional_t<kSkipsTiles, ListedTileWalk, DenseTileWalk> tiles_;
  uint32_t q_tile_;
  bool is_last_;  // In a batch: past the last item. See WorkDescriptor::Item.
  Epilogue epilogue_;
  Rules rules_;
  Rules::Softmax softmax_;  // Its max is m, and its sum is l.
  PFragment<2> p_[kSteps];
  Fragment<2, kTileKeys / 8> s_;
  Fragment<2, kVRowBytes / 2 / 8> o_;
};

}  // namespace flashinfer_lite
