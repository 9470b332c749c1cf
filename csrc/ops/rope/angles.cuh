// Where a lane's rotations come from. Each source is made before the PDL wait, and if it
// kSpeculates, from positions that may be stale. After it, read_position() asks for the true one,
// and load() waits for that.
#pragma once

#include "base/rotation.cuh"
#include "base/stop.cuh"
#include "ops/rope/params.h"
#include "ptx/compiler_hints.cuh"
#include "ptx/pdl.cuh"

namespace flashinfer_lite {

// The pairs that a lane rotates: one, or two runs of four consecutive ones.
template <int kPairs>
struct PairRuns {
  static constexpr int kLength = max_of(kPairs / 2, 1), kRuns = kPairs / kLength;
  int first, distance;  // To the second run.

  FIL_DEVICE int operator[](int i) const { return first + i / kLength * distance + i % kLength; }
};

struct NoAngles {
  FIL_DEVICE NoAngles(const RopeParams&, int, bool) {}
  FIL_DEVICE void read_position() {}
};

// With kShared, the block works out each frequency once, in shared memory.
template <int kPairs, bool kShared, bool kSpeculates>
class ComputedAngles {
 public:
  // The whole block calls this.
  FIL_DEVICE ComputedAngles(const RopeParams& params, int token, bool)
      : params_(params), token_(token) {
    const Indptr& indptr = params.indptr;
    if (indptr.offsets) request_ = indptr.guess(token, params.tokens);
    if (kSpeculates && indptr.offsets) {
      prefetch_entries(indptr.offsets, indptr.segments + 1);
      prefetch_entries(params.positions, indptr.segments);
    } else if (kSpeculates && lane_id() == 0) {
      prefetch_entry(params.positions, token);
    }
    if constexpr (kShared) {
      for (int pair = threadIdx.x; 2 * pair < params.operands[1].rotary_dim; pair += kRopeThreads) {
        shared_frequencies()[pair] = frequency(pair);
      }
      __syncthreads();
    }
    if (kSpeculates && indptr.segments > 1) {
      request_ = indptr.find<true>(token, request_, params.positions).index;
    }
  }

  FIL_DEVICE void read_position() {
    if (!params_.indptr.offsets) position_ = params_.positions.at_or<false>(token_, 0);
  }

  FIL_DEVICE void choose(PairRuns<kPairs> pairs) { pairs_ = pairs; }

  // Returns false for a token outside every request, which is not rotated.
  FIL_DEVICE bool load(Vector<float2, kPairs>& rotations) const {
    int64_t position = params_.positions.with_sign(position_);
    if (params_.indptr.offsets) {
      const Segment request = find_request();
      if (request.index < 0) return false;
      position = request.value + (token_ - request.begin);
    }
    FIL_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      rotations[i] =
          rotation_at(kShared ? shared_frequencies()[pairs_[i]] : frequency(pairs_[i]), position);
    }
    return true;
  }

 private:
  static FIL_DEVICE uint64_t* shared_frequencies() {
    __shared__ uint64_t frequencies[kWarpSize * kPairs];
    return frequencies;
  }

  FIL_DEVICE uint64_t frequency(int pair) const {
    constexpr double kTurnsPerRadian = 0.15915494309189535;
    const RopeFrequencies& all = params_.frequencies;
    const double turns = exp2(pair * all.log2_ratio) * kTurnsPerRadian;
    const double spared = fmin(fmax((turns - all.ramp_start) * all.ramp_slope, 0.0), 1.0);
    return fixed_point_turns(turns * (spared + (1 - spared) * all.inverse_scale));
  }

  FIL_DEVICE Segment find_request() const {
    return params_.indptr.find(token_, request_, params_.positions);
  }

  const RopeParams& params_;
  int token_, request_ = 0;
  PairRuns<kPairs> pairs_;
  Index position_;
};

template <int kPairs, DType kType, bool kSpeculates>
class TableAngles {
 public:
  // One group of each token `prefetches` its row.
  FIL_DEVICE TableAngles(const RopeParams& params, int token, bool prefetches)
      : params_(params), token_(token) {
    if (!kSpeculates) return;
    position_ = params.positions.at_or(token, 0);
    guess_ = uint64_t{position_} < uint64_t(params.table.rows) ? uint64_t{position_} : 0;
    constexpr int kLine = kCacheLine / sizeof(Element<kType>);
    const int column = threadIdx.x % (1 << params.log2_lanes) * kLine;
    if (prefetches && column < params.operands[1].rotary_dim) {
      prefetch_l2(row(guess_) + column);
    }
  }

  FIL_DEVICE void read_position() { position_ = params_.positions.at_or<false>(token_, 0); }

  FIL_DEVICE void choose(PairRuns<kPairs> pairs) {
    pairs_ = {pairs.first, no_hoist(pairs.distance)};
    if (kSpeculates) guessed_cosines_ = pinned(row(guess_) + pairs.first * column_stride());
  }

  // The guessed row is loaded while the true position is still on its way.
  FIL_DEVICE bool load(Vector<float2, kPairs>& rotations) const {
    constexpr int kLength = PairRuns<kPairs>::kLength, kRuns = PairRuns<kPairs>::kRuns;
    using Run = Packed<kType, kLength>;
    const RopeTable& table = params_.table;
    Run cos[kRuns], sin[kRuns];
    const auto load_from = [&](const Element<kType>* cosines) {
      const Element<kType>* sines =
          cosines + (params_.operands[1].rotary_dim >> 1) * column_stride();
      FIL_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        cos[run] = *reinterpret_cast<const Run*>(cosines + run * pairs_.distance);
        sin[run] = *reinterpret_cast<const Run*>(sines + run * pairs_.distance);
      }
    };
    if (kSpeculates) load_from(guessed_cosines_);
    const int64_t position = params_.positions.with_sign(position_);
    if (!kSpeculates || position != guess_) {
      if (uint64_t(position) >= uint64_t(table.rows)) {
        stop(params_.fault, {IndexArgument::kPositions, 0, token_, position, 0, table.rows - 1});
      }
      load_from(row(position) + pairs_.first * column_stride());
    }
    FIL_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      rotations[i] = {unpack_floats<kType, kLength>(cos[i / kLength])[i % kLength],
                      unpack_floats<kType, kLength>(sin[i / kLength])[i % kLength]};
    }
    return true;
  }

 private:
  FIL_DEVICE int64_t column_stride() const { return kPairs == 1 ? params_.table.column_stride : 1; }

  FIL_DEVICE const Element<kType>* row(int64_t position) const {
    return static_cast<const Element<kType>*>(params_.table.data) +
           position * params_.table.row_stride;
  }

  const RopeParams& params_;
  int token_;
  int64_t guess_;
  PairRuns<kPairs> pairs_;
  const Element<kType>* guessed_cosines_;
  Index position_;
};

}  // namespace flashinfer_lite
