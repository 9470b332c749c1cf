// The activation functions. Each is x times a distribution function of x, which is evaluated so
// that its relative error stays small far into the negative tail.
#pragma once

#include <string_view>

#include "base/approximate.h"

namespace flashinfer_lite {

enum class Activation : uint8_t { kSilu, kGelu, kGeluTanh };
inline constexpr std::string_view kActivationNames[] = {"silu", "gelu", "gelu_tanh"};

// 1 / (1 + 2^-x)
FIL_HOST_DEVICE float base_2_sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-x)); }

// The tail beyond |x| is t * 2^(p(t) - x^2 / ln 4) with t = 1 / (1 + 0.3 |x|). p is a Chebyshev
// fit, good to 3e-7 until the tail underflows.
FIL_HOST_DEVICE float normal_cdf(float x) {
  constexpr float kFit[] = {-0.217733646f, 0.834878086f, -0.985003117f, 0.176973827f, 0.0512666831f,
                            0.14683432f,   0.616279056f, 1.43900733f,   -3.06250282f};
  const float t = fast_reciprocal(fmaf(fabsf(x), 0.3f, 1));
  float p = kFit[0];
  FIL_UNROLL
  for (int i = 1; i < 9; ++i) p = fmaf(p, t, kFit[i]);
  const float tail = t * fast_exp2(fmaf(x * (-kLog2E / 2), x, p));
  return x < 0 ? tail : 1 - tail;
}

template <Activation kWhich>
FIL_HOST_DEVICE float activate(float x) {
  // Every function is 0 long before this, and -inf times 0 would be NaN.
  constexpr float kLowest = -1e4f;
  x = x < kLowest ? kLowest : x;
  if constexpr (kWhich == Activation::kSilu) {
    return x * base_2_sigmoid(x * kLog2E);
  } else if constexpr (kWhich == Activation::kGelu) {
    return x * normal_cdf(x);
  } else {
    // (1 + tanh(u)) / 2 is the sigmoid of 2u, where u = sqrt(2 / pi) * (x + 0.044715 x^3).
    constexpr float kLinear = 2 * 0.7978845608028654 * kLog2E, kCubic = 0.044715 * kLinear;
    return x * base_2_sigmoid(x * fmaf(x * x, kCubic, kLinear));
  }
}

}  // namespace flashinfer_lite
