// The angles of rotary position embedding. They are fractions of a turn in fixed point, so that a
// position times a frequency wraps exactly; an fp32 angle is off by 0.003 at position 65536.
#pragma once

#include "base/common.h"

namespace flashinfer_lite {

// In 2^-64 turns, less any whole ones.
FIL_DEVICE uint64_t fixed_point_turns(double turns) {
  return __double2ull_rz((turns - floor(turns)) * 0x1p64);
}

// (cos, sin), good to 2^-21.
FIL_DEVICE float2 rotation_at(uint64_t frequency, int64_t position) {
  const int32_t phase = frequency * uint64_t(position) >> 32;
  const float angle = float(phase) * (3.14159265358979f * 0x1p-31f);
  return {__cosf(angle), __sinf(angle)};
}

// The fused operations are spelt out, so that every kernel rounds alike.
FIL_DEVICE void rotate(float& x, float& y, float2 rotation) {
  const float rotated = fmaf(x, rotation.x, -y * rotation.y);
  y = fmaf(y, rotation.x, x * rotation.y);
  x = rotated;
}

}  // namespace flashinfer_lite
