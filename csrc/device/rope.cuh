// Rotary position embedding. Angles are fractions of a turn in fixed point, so that a position
// times a frequency wraps exactly; an fp32 angle is off by 0.003 at position 65536.
#pragma once

#include "core/attention_params.h"
#include "device/convert.cuh"

namespace flashinfer_lite {

// A turn of the plane, as the point that it takes (1, 0) to.
struct alignas(8) Rotation {
  float cos, sin;

  FIL_DEVICE Rotation operator*(Rotation other) const {
    return {cos * other.cos - sin * other.sin, sin * other.cos + cos * other.sin};
  }
};

// How far a pair of dimensions turns per position, in 2^-64 turns.
FIL_DEVICE uint64_t rope_frequency(const RopeTurns& rope, int pair) {
  double turns = rope.first, power = rope.ratio;
  FIL_UNROLL
  for (int bit = 1; bit < 256; bit *= 2) {
    if (pair & bit) turns *= power;
    power *= power;
  }
  return __double2ull_rz((turns - floor(turns)) * 0x1p64);
}

// In [-1, 1].
FIL_DEVICE float half_turns(uint64_t frequency, int position) {
  return float(int32_t(frequency * uint64_t(int64_t{position}) >> 32)) * 0x1p-31f;
}

// Good to 2^-21.
FIL_DEVICE Rotation rotation_at(uint64_t frequency, int position) {
  const float angle = half_turns(frequency, position) * 3.14159265358979f;
  return {__cosf(angle), __sinf(angle)};
}

// Rotates the keys of an MMA's B operand, 8 at a time, with no sine in the loop: a lane keeps the
// rotation of its key for each pair that it holds, and advances it by a fixed step of keys.
template <DType kMma, int kPairs, bool kFp8Order>
class KeyRotator {
 public:
  // Keys shrink so that turning the largest fp16 cannot overflow. The logit scale undoes it.
  static constexpr float kKeyScale = 0.5f;
  // Rounding drifts by 2^-24 a step, so the rotations are seeded afresh this often.
  static constexpr int kTilesPerSeed = 64;

  struct Table {
    uint64_t frequency[kPairs];
    Vector<Rotation, 2> step[kPairs / 2];

    FIL_DEVICE void fill(const RopeTurns& rope, int step_keys, int threads) {
      for (int pair = threadIdx.x; pair < kPairs; pair += threads) {
        frequency[pair] = rope_frequency(rope, pair);
        Rotation& rotation = step[pair / 2][pair % 2];
        sincospif(half_turns(frequency[pair], step_keys), &rotation.sin, &rotation.cos);
      }
    }
  };

  FIL_DEVICE void seed(const Table& table, int position) {
    FIL_UNROLL
    for (int n = 0; n < kPairs / 4; ++n) {
      const int step = n / 4, reg = n / 2 % 2, i = n % 2;
      const Rotation exact = rotation_at(table.frequency[first_pair(step, reg) + i], position);
      current_[step][reg][i] = {exact.cos * kKeyScale, exact.sin * kKeyScale};
    }
  }

  // `low` and `high` hold pairs 16 step to 16 step + 15, from the two halves of each key group.
  template <int kGroups>
  FIL_DEVICE void rotate(const Table& table, int step, Vector<uint32_t, 2> (&low)[kGroups],
                         Vector<uint32_t, 2> (&high)[kGroups]) {
    FIL_UNROLL
    for (int reg = 0; reg < 2; ++reg) {
      const Vector<Rotation, 2> advance = table.step[first_pair(step, reg) / 2];
      auto& [first, second] = current_[step][reg];
      FIL_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        const auto cos = bits_as<Pair<kMma>>(pack<kMma>(first.cos, second.cos));
        const auto sin = bits_as<Pair<kMma>>(pack<kMma>(first.sin, second.sin));
        const auto x = bits_as<Pair<kMma>>(low[group][reg]);
        const auto y = bits_as<Pair<kMma>>(high[group][reg]);
        low[group][reg] = bits_as<uint32_t>(__hfma2(x, cos, __hneg2(__hmul2(y, sin))));
        high[group][reg] = bits_as<uint32_t>(__hfma2(y, cos, __hmul2(x, sin)));
        first = first * advance[0];
        second = second * advance[1];
      }
    }
  }

 private:
  // An operand register holds this pair and the next.
  static FIL_DEVICE int first_pair(int step, int reg) {
    const int quad_lane = lane_id() % 4;
    return 16 * step + (kFp8Order ? 4 * quad_lane + 2 * reg : 2 * quad_lane + 8 * reg);
  }

  Rotation current_[kPairs / 16][2][2];
};

}  // namespace flashinfer_lite
