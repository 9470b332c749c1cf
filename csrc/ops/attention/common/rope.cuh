// Rotary position embedding within attention.
#pragma once

#include "base/elements.cuh"
#include "base/rotation.cuh"
#include "ops/attention/params.h"
#include "ptx/shared_memory.cuh"

namespace flashinfer_lite {

// How far a pair of dimensions turns per position, in 2^-64 turns.
FIL_DEVICE uint64_t rope_frequency(const RopeTurns& rope, int pair) {
  double turns = rope.first, power = rope.ratio;
  FIL_UNROLL
  for (int bit = 1; bit < 256; bit *= 2) {
    if (pair & bit) turns *= power;
    power *= power;
  }
  return fixed_point_turns(turns);
}

// RoPE on the MMA operands of Q K^T, without a sine for each element. Logits depend on distances
// alone, so each span of 16 keys is rotated as if it began at position 0, from a fixed table in
// shared memory, and Q is rotated back by the span's true position. Half of the head dim is kSteps
// MMA steps of 16 columns. kFp8Order is the column order that sm80/gemms.cuh describes.
template <DType kMma, int kSteps, bool kFp8Order>
class OperandRope {
 public:
  static constexpr int kLaneSteps = ceil_div(kSteps, 4);

  // The packed cosines and sines for the two columns of one operand register. apply() takes that
  // register from the low and from the high half of the head dim.
  struct Rotation {
    uint32_t cos, sin;

    FIL_DEVICE void apply(uint32_t& low, uint32_t& high) const {
      const auto c = bits_as<Pair<kMma>>(cos), s = bits_as<Pair<kMma>>(sin);
      const auto x = bits_as<Pair<kMma>>(low), y = bits_as<Pair<kMma>>(high);
      low = bits_as<uint32_t>(__hfma2(x, c, __hneg2(__hmul2(y, s))));
      high = bits_as<uint32_t>(__hfma2(y, c, __hmul2(x, s)));
    }
  };
  using Rotations = Vector<Rotation, 2>;  // For both registers of an MMA step.

  // The rotations of all columns at one position, spread over a warp. Lane 8 s + 4 r + c holds, for
  // steps s, s + 4, ..., the rotation that lane c of each quad needs for its register r.
  struct WarpRotations {
    Rotation own[kLaneSteps];

    FIL_DEVICE Rotations of_step(int step) const {
      Rotations rotations;
      FIL_UNROLL
      for (int reg = 0; reg < 2; ++reg) {
        const int source = step % 4 * 8 + reg * 4 + lane_id() % 4;
        rotations[reg] = {__shfl_sync(kAllLanes, own[step / 4].cos, source),
                          __shfl_sync(kAllLanes, own[step / 4].sin, source)};
      }
      return rotations;
    }
  };

  // The whole block calls this, and must pass a __syncthreads() before of_key().
  FIL_DEVICE void fill_table(const RopeTurns& rope, uint32_t table, int warps) {
    const unsigned lane = lane_id(), reg = lane / 4 % 2, quad_lane = lane % 4;
    table_ = table + lane * sizeof(Rotations);
    FIL_UNROLL
    for (int n = 0; n < kLaneSteps; ++n) {
      const int pair =
          16 * (4 * n + lane / 8) + (kFp8Order ? 4 * quad_lane + 2 * reg : 2 * quad_lane + 8 * reg);
      frequencies_[n][0] = rope_frequency(rope, pair);
      frequencies_[n][1] = rope_frequency(rope, pair + 1);
    }
    FIL_UNROLL
    for (int first = 0; first < 16; first += warps) {
      const unsigned key = first + threadIdx.x / kWarpSize;
      const WarpRotations all = at(key);
      FIL_UNROLL
      for (int n = 0; n < kLaneSteps; ++n) {
        const unsigned step = 4 * n + lane / 8, reader = key % 8 * 4 + quad_lane;
        if (step >= kSteps) break;
        shared_at<Rotations>(table + table_offset(key / 8, step) +
                             reader * sizeof(Rotations))[reg] = all.own[n];
      }
    }
  }

  FIL_DEVICE WarpRotations at(int position) const {
    WarpRotations all;
    FIL_UNROLL
    for (int n = 0; n < kLaneSteps; ++n) {
      const float2 a = rotation_at(frequencies_[n][0], position),
                   b = rotation_at(frequencies_[n][1], position);
      all.own[n] = {pack<kMma>(a.x * kRopeShrink, b.x * kRopeShrink),
                    pack<kMma>(a.y * kRopeShrink, b.y * kRopeShrink)};
    }
    return all;
  }

  // The table's rotations for this lane's key in the span's first or second group of 8 keys.
  FIL_DEVICE Rotations of_key(int group, int step) const {
    return bits_as<Rotations>(shared_at<uint4>(table_ + table_offset(group, step)));
  }

 private:
  static FIL_DEVICE uint32_t table_offset(int group, int step) {
    return (group * kSteps + step) * kWarpSize * sizeof(Rotations);
  }

  uint64_t frequencies_[kLaneSteps][2];
  uint32_t table_;
};

}  // namespace flashinfer_lite
