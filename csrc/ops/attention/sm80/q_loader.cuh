// Loads a Q tile into shared memory, and there applies RoPE or converts it to fp16 if need be.
#pragma once

#include "ops/attention/common/batch.h"
#include "ops/attention/sm80/gemms.cuh"
#include "ptx/compiler_hints.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/reduce.cuh"
#include "ptx/shared_memory.cuh"

namespace flashinfer_lite {

template <VariantKey kKey>
class QLoader {
  static constexpr AttentionVariant kVariant = variant_of<AttentionVariant>(kKey);
  static constexpr Sm80Tiling kTiling = sm80_tiling(kVariant);
  static constexpr DType kQ = kVariant.q, kMma = WarpGemms<kKey>::kMma;
  static constexpr bool kRope = kVariant.rope, kRescalesQueries = kTiling.rescales_queries;
  static constexpr int kRows = kTiling.rows(), kThreads = kTiling.threads();
  static constexpr int kQkColumns = kTiling.qk_columns, kTailBytes = 2 * kVariant.tail_dim();
  static constexpr int kBytes = 2 * kVariant.qk_dim() - kTailBytes;
  static constexpr int kQOffset = kTiling.queries_offset();
  static constexpr int kScalesOffset = kTiling.query_scales_offset();
  using QueryTile = WarpGemms<kKey>::QueryTile;
  using Copy = TileCopy<kRows, 2 * kQkColumns - kTailBytes, kBytes, kRope, kThreads>;
  using TailCopy = TileCopy<kRows, kTailBytes, kTailBytes, false, kThreads>;

 public:
  // Only computes addresses, so it may come before the PDL wait.
  FIL_DEVICE QLoader(const ParamsFor<kVariant.batched>& params, const Work& work, uint32_t shared)
      : shared_(compute_now(shared + kQOffset + Copy::first_offset(no_hoist(threadIdx.x)))),
        rows_left_(compute_now(work.tile.rows - int(Copy::first_row(threadIdx.x)))) {
    const unsigned byte = Copy::first_byte(threadIdx.x);
    FIL_UNROLL
    for (int pass = 0; pass < Copy::kPasses; ++pass) {
      const QueryRow row =
          work.tile.query(params, Copy::first_row(threadIdx.x) + pass * Copy::kPassRows);
      sources_[pass] = compute_now(query_address(params, work.request, row) + byte);
      if constexpr (kTailBytes > 0)
        tails_[pass] = query_address<true>(params, work.request, row) + byte;
    }
  }

  // Issues the copies as one cp.async commit group, after the PDL wait.
  FIL_DEVICE void start() const {
    FIL_UNROLL
    for (int pass = 0; pass < Copy::kPasses; ++pass) {
      const bool is_row = pass * Copy::kPassRows < rows_left_;
      Copy::start(threadIdx.x, pass, shared_, sources_[pass], is_row);
      if constexpr (kTailBytes > 0) {
        TailCopy::start(threadIdx.x, pass, shared_ + kRows * kBytes, tails_[pass], is_row);
      }
    }
    cp_async_commit();
  }

  static FIL_DEVICE bool needs_preparing(const AttentionParams& params, const Work& work) {
    return kRescalesQueries || rotates(params, work);
  }

  // The position from which RoPE counts, for both queries and keys. Taking the tile's first token
  // saves a decode from rotating its query, but makes a row's rounding depend on its tile.
  static FIL_DEVICE int rope_origin(const AttentionParams& params, const Work& work) {
    return is_invariant(params) ? 0 : work.request.position(work.tile.query(params, 0).token);
  }

  // Rewrites Q in place. RoPE rotates each row by its distance from rope_origin(). Each row is also
  // divided by a power of two so that it fits the MMA's type, and the softmax multiplies scale_of()
  // back in.
  static FIL_DEVICE void prepare(const AttentionParams& params, const Work& work, uint32_t shared) {
    const QTile& tile = work.tile;
    // 16 lanes share a row. Each half of it has kWords 32-bit words of two columns.
    constexpr int kRowLanes = 16, kWords = kQkColumns / 4;
    constexpr int kLaneWords = ceil_div(kWords, kRowLanes);
    for (int row = threadIdx.x / kRowLanes; row < kRows; row += kThreads / kRowLanes) {
      const int position =
          work.request.position(tile.query(params, row).token) - rope_origin(params, work);
      const auto word = [&](int n, int half) -> uint32_t& {
        const int byte = 4 * (n * kRowLanes + threadIdx.x % kRowLanes) + half * kQkColumns;
        return shared_at<uint32_t>(shared + kQOffset + QueryTile::offset(row, byte));
      };
      float2 low[kLaneWords], high[kLaneWords];
      float largest = 0;
      FIL_UNROLL
      for (int n = 0; n < kLaneWords; ++n) {
        const int pair = 2 * (n * kRowLanes + threadIdx.x % kRowLanes);
        if (pair >= 2 * kWords) break;
        low[n] = unpack<kQ>(word(n, 0));
        high[n] = unpack<kQ>(word(n, 1));
        if (rotates(params, work)) {
          rotate(low[n].x, high[n].x, rotation_at(rope_frequency(params.rope, pair), position));
          rotate(low[n].y, high[n].y, rotation_at(rope_frequency(params.rope, pair + 1), position));
        }
        for (float value : {low[n].x, low[n].y, high[n].x, high[n].y})
          largest = fmaxf(largest, fabsf(value));
      }
      // From bf16, the row's largest element lands in [2^14, 2^15). With RoPE alone the row is
      // halved, since a rotation can enlarge an element by up to sqrt(2).
      const int exponent =
          kRescalesQueries ? clamp_to(ilogbf(max_over_lanes(largest, kRowLanes)), -100, 127) - 14
                           : 1;
      const float factor = __int_as_float(127 - exponent << 23);
      shared_at<float>(shared + kScalesOffset + 4 * row) = __int_as_float(127 + exponent << 23);
      FIL_UNROLL
      for (int n = 0; n < kLaneWords; ++n) {
        if (n * kRowLanes + threadIdx.x % kRowLanes >= kWords) break;
        word(n, 0) = pack<kMma>(low[n].x * factor, low[n].y * factor);
        word(n, 1) = pack<kMma>(high[n].x * factor, high[n].y * factor);
      }
    }
  }

  // The power of two by which prepare() divided a row.
  static FIL_DEVICE float scale_of(int row, uint32_t shared) {
    return shared_at<float>(shared + kScalesOffset + 4 * row);
  }

 private:
  static FIL_DEVICE bool is_invariant(const AttentionParams& params) {
    return may_be_invariant(kVariant) && params.is_batch_invariant;
  }
  static FIL_DEVICE bool rotates(const AttentionParams& params, const Work& work) {
    return kRope && (work.request.q_len > 1 || is_invariant(params));
  }

  uint32_t shared_;
  int rows_left_;
  const char *sources_[Copy::kPasses], *tails_[Copy::kPasses];
};

}  // namespace flashinfer_lite
