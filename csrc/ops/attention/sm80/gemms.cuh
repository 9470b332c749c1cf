// A warp's two GEMMs, S = Q K^T and O += P V, by mma.sync on tiles in shared memory.
#pragma once

#include "ops/attention/common/rope.cuh"
#include "ops/attention/common/shared_tile.cuh"
#include "ops/attention/common/softmax.cuh"
#include "ops/attention/sm80/tiling.h"
#include "ptx/compiler_hints.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared_memory.cuh"

namespace flashinfer_lite {

// An MMA's A operand has 16 rows, and a warp with only 8 avoids wasting half of them. In Q K^T, the
// lower 8 rows of A take the second half of the head dim. P V is computed as O^T += V^T P^T, so in
// each 8 x 8 matrix of O a lane holds two rows of one column.
//
// ldmatrix reads fp8 tiles as if they were 16-bit, and they are converted in registers. That leaves
// a lane with four adjacent columns of each 16, the "fp8 order". Q is read in that order too, and O
// comes out in it.
template <VariantKey kKey>
struct WarpGemms {
  static constexpr AttentionVariant kVariant = variant_of<AttentionVariant>(kKey);
  static constexpr Sm80Tiling kTiling = sm80_tiling(kVariant);
  static constexpr DType kKv = kVariant.kv;
  static constexpr bool kFp8 = is_fp8(kKv), kRope = kVariant.rope;
  static constexpr DType kMma = kFp8 ? DType::kFloat16 : kKv;
  static constexpr int kRowGroups = kTiling.row_groups;
  static constexpr int kKeyGroups = kTiling.tile_keys / kCoreMatrixSize;
  static constexpr int kValueGroups = kTiling.value_columns / kCoreMatrixSize;
  static constexpr int kHalfSteps = kTiling.qk_columns / 32;  // An MMA step is 16 columns.
  static constexpr int kStepBytes = 16 * kTiling.kv_bytes;

  using QueryTile = SharedTile<kTiling.rows(), 2 * kTiling.qk_columns>;
  using KeyTile = SharedTile<kTiling.tile_keys, kTiling.kv_bytes * kTiling.qk_columns>;
  using ValueTile = SharedTile<kTiling.tile_keys, kTiling.kv_bytes * kTiling.value_columns>;
  using S = Fragment<kRowGroups, kKeyGroups>;       // [the warp's rows, tile_keys], fp32
  using P = PFragment<kRowGroups>[kKeyGroups / 2];  // [the warp's rows, tile_keys], kMma
  using O = Fragment<kRowGroups, kValueGroups>;     // [the warp's rows, value_columns], fp32
  using Rope = OperandRope<kMma, kHalfSteps, kFp8>;
  using Operand = Vector<uint32_t, 2>;  // An MMA's B operand, of [16, 8].

  // `queries` is the shared address of the warp's first row of Q.
  FIL_DEVICE explicit WarpGemms(uint32_t queries) {
    const unsigned lane = lane_id();
    queries_ =
        compute_now(queries + (kFp8             ? QueryTile::offset(lane / 4, lane % 4 * 8)
                               : kRowGroups > 1 ? QueryTile::offset(lane % 16, lane / 16 * 16)
                                                : QueryTile::offset(lane % 8, lane / 16 * 16)));
    key_offset_ = compute_now(kFp8 ? KeyTile::offset(lane % 16, 0)
                                   : KeyTile::offset(lane % 8 + lane / 16 * 8, lane / 8 % 2 * 16));
    value_offset_ =
        compute_now(kFp8           ? ValueTile::offset(lane % 16, 0)
                    : kTransposesO ? ValueTile::offset(lane % 8 + lane / 16 * 8, lane / 8 % 2 * 16)
                                   : ValueTile::offset(lane % 16, lane / 16 * 16));
  }

  // Call this once Q is in shared memory. It moves Q into registers, if there are enough of them.
  FIL_DEVICE void load_q_registers() {
    FIL_UNROLL
    for (int step = 0; kQInRegisters && step < kHalfSteps; ++step)
      q_registers_[step] = load_q(0, step);
  }

  // S = Q K^T. For RoPE, `position` is the first key's, counted from QLoader::rope_origin().
  FIL_DEVICE S gemm_qk(uint32_t keys, int position, const Rope& rope) const {
    S s = {};
    keys += key_offset_;
    if constexpr (kRope || kRowGroups == 1) {
      FIL_UNROLL
      for (int g = 0; g < kKeyGroups; g += 2) {
        add_by_halves(s, g, keys, position + g * kCoreMatrixSize, rope);
      }
    } else {
      FIL_UNROLL
      for (int step = 0; step < 2 * kHalfSteps; ++step) add_step(s, keys, step);
    }
    return s;
  }

  // O += P V.
  FIL_DEVICE void gemm_pv(O& o, const P& p_tile, uint32_t values) const {
    values += value_offset_;
    FIL_UNROLL
    for (int g = 0; g < kKeyGroups; g += 2) {
      const auto& p = p_tile[g / 2];
      FIL_UNROLL
      for (int c = 0; c < kValueGroups; c += 2) {
        Operand v[2];
        load_v(values, g, c / 2, v);
        if constexpr (kTransposesO) {
          mma<kMma>(o.at[0][c], o.at[0][c + 1], {v[0][0], v[1][0], v[0][1], v[1][1]}, {p[0], p[1]});
        } else {
          FIL_UNROLL
          for (int n = 0; n < kRowGroups; ++n) {
            const int r = n / 2 * 2, i = n % 2;
            mma<kMma>(o.at[r][c + i], o.at[r + 1][c + i],
                      {p[r], p[r + 1], p[kRowGroups + r], p[kRowGroups + r + 1]}, v[i]);
          }
        }
      }
    }
  }

  // `factors` are for the rows that this lane holds in S, which are not its rows in a transposed O.
  // The whole warp must call it.
  static FIL_DEVICE void scale_rows(O& o, const float (&factors)[kRowGroups]) {
    if constexpr (kTransposesO) {
      const float own[] = {__shfl_sync(kAllLanes, factors[0], 4 * fragment_column()),
                           __shfl_sync(kAllLanes, factors[0], 4 * fragment_column() + 4)};
      o.for_each([&](float& value, int, int, int i) { value *= own[i]; });
    } else {
      o.scale_rows(factors);
    }
  }

  // Calls visit(row, first column, values) for each run of adjacent columns that this lane holds in
  // the first `rows` rows of O. The warp has at most 16 rows.
  template <class Visit>
  static FIL_DEVICE void for_each_run(const O& o, int rows, Visit visit) {
    FIL_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int row = kTransposesO ? fragment_column() + i : i * kCoreMatrixSize + fragment_row();
      if (row >= rows) break;
      FIL_UNROLL
      for (int c = 0; c < kValueGroups; c += 2) {
        const auto &a = o.at[i % kRowGroups][c], &b = o.at[i % kRowGroups][c + 1];
        if constexpr (kTransposesO && kFp8) {
          visit(row, 8 * c + 2 * fragment_row(), Vector<float, 2>{a[i], b[i]});
        } else if constexpr (kTransposesO) {
          visit(row, 8 * c + fragment_row(), a[i]);
          visit(row, 8 * c + 8 + fragment_row(), b[i]);
        } else if constexpr (kFp8) {
          visit(row, 8 * c + 2 * fragment_column(), Vector<float, 4>{a[0], b[0], a[1], b[1]});
        } else {
          visit(row, 8 * c + fragment_column(), Vector<float, 2>{a[0], a[1]});
          visit(row, 8 * c + 8 + fragment_column(), Vector<float, 2>{b[0], b[1]});
        }
      }
    }
  }

 private:
  static constexpr bool kTransposesO = kRowGroups == 1;
  static_assert(!kTransposesO || kTiling.kv_warps > 1,
                "only for_each_run() can store a transposed O");
  static constexpr bool kQInRegisters =
      kRowGroups == 1 && kHalfSteps <= 8 && (!kVariant.batched || kTiling.blocks_per_sm() == 1);

  // S += Q K^T over one step of the head dim, for all keys of the tile.
  FIL_DEVICE void add_step(S& s, uint32_t keys, int step) const {
    Vector<uint32_t, 4> q[kRowGroups / 2];
    FIL_UNROLL
    for (int r = 0; r < kRowGroups; r += 2) q[r / 2] = load_q(r, step);
    FIL_UNROLL
    for (int g = 0; g < kKeyGroups; g += 2) {
      Operand k[2];
      load_k(keys, g, step, k);
      FIL_UNROLL
      for (int n = 0; n < kRowGroups; ++n) {
        const int r = n / 2 * 2, i = n % 2;
        mma<kMma>(s.at[r][g + i], s.at[r + 1][g + i], q[r / 2], k[i]);
      }
    }
  }

  // S = Q K^T for 16 keys, stepping through the low and high halves of the head dim together. RoPE
  // needs that because it mixes them, and a warp of 8 rows because A holds both. There, the
  // products of one half of Q with the other half of K are discarded.
  FIL_DEVICE void add_by_halves(S& s, int first_group, uint32_t keys, int position,
                                const Rope& rope) const {
    typename Rope::WarpRotations back;
    if constexpr (kRope) back = rope.at(-position);
    float s_high[2][2] = {}, discarded[2][2][2] = {};
    FIL_UNROLL
    for (int step = 0; step < kHalfSteps; ++step) {
      Operand low[2], high[2];
      load_k(keys, first_group, step, low);
      load_k(keys, first_group, step + kHalfSteps, high);
      typename Rope::Rotations q_rotations;
      if constexpr (kRope) {
        q_rotations = back.of_step(step);
        FIL_UNROLL
        for (int g = 0; g < 2; ++g) {
          const auto k_rotations = rope.of_key(g, step);
          for (int reg : {0, 1}) k_rotations[reg].apply(low[g][reg], high[g][reg]);
        }
      }
      if constexpr (kRowGroups == 1) {
        auto q = kQInRegisters ? q_registers_[step] : load_q(0, step);
        if constexpr (kRope) {
          for (int reg : {0, 1}) q_rotations[reg].apply(q[2 * reg], q[2 * reg + 1]);
        }
        FIL_UNROLL
        for (int g = 0; g < 2; ++g) {
          mma<kMma>(s.at[0][first_group + g], discarded[0][g], q, low[g]);
          mma<kMma>(discarded[1][g], s_high[g], q, high[g]);
        }
      } else {
        FIL_UNROLL
        for (int r = 0; r < kRowGroups; r += 2) {
          auto q_low = load_q(r, step), q_high = load_q(r, step + kHalfSteps);
          if constexpr (kRope) {
            for (int i : {0, 1, 2, 3}) q_rotations[i / 2].apply(q_low[i], q_high[i]);
          }
          FIL_UNROLL
          for (int g = 0; g < 2; ++g) {
            auto &top = s.at[r][first_group + g], &bottom = s.at[r + 1][first_group + g];
            mma<kMma>(top, bottom, q_low, low[g]);
            mma<kMma>(top, bottom, q_high, high[g]);
          }
        }
      }
    }
    if constexpr (kRowGroups == 1) {
      FIL_UNROLL
      for (int g = 0; g < 2; ++g) {
        for (int i : {0, 1}) s.at[0][first_group + g][i] += s_high[g][i];
      }
    }
  }

  // An A operand. Its lower 8 rows are the next row group or, in a warp of 8 rows, the same step of
  // the head dim's high half.
  FIL_DEVICE Vector<uint32_t, 4> load_q(int r, int step) const {
    const uint32_t top =
        QueryTile::shift(kRowGroups > 2 ? no_hoist(queries_) : queries_, 32 * step) +
        r * QueryTile::kGroupBytes;
    const uint32_t bottom = kRowGroups > 1 ? top + QueryTile::kGroupBytes
                                           : QueryTile::shift(queries_, 32 * (step + kHalfSteps));
    if constexpr (kFp8) {
      const auto a = shared_at<Operand>(top), b = shared_at<Operand>(bottom);
      return {a[0], b[0], a[1], b[1]};
    } else {
      return ldmatrix<4, false>(kRowGroups == 1 && lane_id() & 8 ? bottom : top);
    }
  }

  // [16 keys, 16 columns] of K as two operands: keys 0 to 7, and 8 to 15.
  static FIL_DEVICE void load_k(uint32_t keys, int group, int step, Operand (&operands)[2]) {
    const auto m = ldmatrix<kFp8 ? 2 : 4, false>(KeyTile::shift(keys, step * kStepBytes) +
                                                 group * KeyTile::kGroupBytes);
    if constexpr (kFp8) {
      operands[0] = widen_fp8<kKv, false>(m[0]);
      operands[1] = widen_fp8<kKv, false>(m[1]);
    } else {
      operands[0] = {m[0], m[1]};
      operands[1] = {m[2], m[3]};
    }
  }

  // [16 keys, 16 columns] of V as two operands: columns 0 to 7 and 8 to 15 or, from fp8, the even
  // and the odd columns.
  static FIL_DEVICE void load_v(uint32_t values, int group, int step, Operand (&operands)[2]) {
    const auto m = ldmatrix<kFp8 ? 2 : 4, true>(ValueTile::shift(values, step * kStepBytes) +
                                                group * ValueTile::kGroupBytes);
    if constexpr (kFp8) {
      const Operand early = widen_fp8<kKv, true>(m[0]), late = widen_fp8<kKv, true>(m[1]);
      operands[0] = {early[0], late[0]};
      operands[1] = {early[1], late[1]};
    } else {
      operands[0] = {m[0], m[kTransposesO ? 2 : 1]};
      operands[1] = {m[kTransposesO ? 1 : 2], m[3]};
    }
  }

  // This lane's first read: its shared address in Q, and its offsets within a tile of K and of V.
  uint32_t queries_, key_offset_, value_offset_;
  Vector<uint32_t, 4> q_registers_[kHalfSteps];
};

}  // namespace flashinfer_lite
