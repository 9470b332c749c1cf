// The device's element types, vectors of them, and their conversions to and from fp32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "base/common.h"

namespace flashinfer_lite {

// Aligned so that it loads and stores in one instruction, or in several of 16 bytes.
template <class T, int kCount>
struct alignas(min_of<int>(sizeof(T) * kCount, kVectorBytes)) Vector {
  T items[kCount];

  FIL_DEVICE T& operator[](int i) { return items[i]; }
  FIL_DEVICE const T& operator[](int i) const { return items[i]; }
};

// The C++ type of a DType. An fp8 element is a plain byte.
template <DType kType>
using Element = std::conditional_t<
    kType == DType::kFloat16, __half,
    std::conditional_t<kType == DType::kBFloat16, __nv_bfloat16,
                       std::conditional_t<kType == DType::kFloat32, float, uint8_t>>>;

// kCount elements as whole words where they fill one. A conditional load of 16-bit elements would
// be followed by instructions that merge them, and so wait for it.
template <DType kType, int kCount, int kBytes = kCount * bytes_of(kType)>
using Packed = std::conditional_t<kBytes % 4 == 0, Vector<uint32_t, kBytes / 4>,
                                  Vector<Element<kType>, kCount>>;

// Two 16-bit elements in one register, the first in its low half.
template <DType kType>
using Pair = std::conditional_t<kType == DType::kFloat16, __half2, __nv_bfloat162>;

template <class To, class From>
FIL_DEVICE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <DType kType>
FIL_DEVICE uint32_t pack(float first, float second) {
  if constexpr (kType == DType::kFloat16) {
    return bits_as<uint32_t>(__floats2half2_rn(first, second));
  } else {
    return bits_as<uint32_t>(__floats2bfloat162_rn(first, second));
  }
}

template <DType kType>
FIL_DEVICE float2 unpack(uint32_t pair) {
  if constexpr (kType == DType::kFloat16) {
    return __half22float2(bits_as<__half2>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
}

// Converts four fp8 bytes exactly to two fp16 pairs. These hold bytes (0, 1) and (2, 3) or, with
// kInterleaved, (0, 2) and (1, 3).
template <DType kType, bool kInterleaved>
FIL_DEVICE Vector<uint32_t, 2> widen_fp8(uint32_t bytes) {
#if __CUDA_ARCH__ >= 890
  if constexpr (kType == DType::kE4M3) {
    Vector<uint32_t, 2> pairs;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
        "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs[0]), "=r"(pairs[1])
        : "r"(kInterleaved ? __byte_perm(bytes, 0, 0x3120) : bytes));
    return pairs;
  }
#endif
  // An e5m2 is the high byte of an fp16.
  Vector<uint32_t, 2> pairs{__byte_perm(bytes, 0, kInterleaved ? 0x2404 : 0x1404),
                            __byte_perm(bytes, 0, kInterleaved ? 0x3414 : 0x3424)};
  if constexpr (kType == DType::kE4M3) {
    // Align the exponent, set its top bit for NaN alone, and correct the bias by 2^8.
    for (uint32_t& pair : pairs.items) {
      const uint32_t magnitude = (pair & 0x7f007f00) >> 1;
      const uint32_t nan = (magnitude + 0x00800080) & 0x40004000;
      pair = bits_as<uint32_t>(
          __hmul2(bits_as<__half2>((pair & 0x80008000) | magnitude | nan), __float2half2_rn(256)));
    }
  }
  return pairs;
}

// 16-bit elements convert in pairs, here and in from_floats(), which halves the instructions.
template <DType kType, int kCount>
FIL_DEVICE Vector<float, kCount> to_floats(const Vector<Element<kType>, kCount>& elements) {
  Vector<float, kCount> floats;
  if constexpr (is_16_bit(kType) && kCount > 1) {
    const auto pairs = bits_as<Vector<uint32_t, kCount / 2>>(elements);
    FIL_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      const float2 pair = unpack<kType>(pairs[i]);
      floats[2 * i] = pair.x;
      floats[2 * i + 1] = pair.y;
    }
  } else {
    FIL_UNROLL
    for (int i = 0; i < kCount; ++i) floats[i] = float(elements[i]);
  }
  return floats;
}

template <DType kType, int kCount>
FIL_DEVICE Vector<float, kCount> unpack_floats(const Packed<kType, kCount>& packed) {
  return to_floats<kType>(bits_as<Vector<Element<kType>, kCount>>(packed));
}

template <DType kType, int kCount>
FIL_DEVICE Vector<Element<kType>, kCount> from_floats(const Vector<float, kCount>& floats) {
  static_assert(!is_fp8(kType));
  if constexpr (is_16_bit(kType) && kCount > 1) {
    Vector<uint32_t, kCount / 2> pairs;
    FIL_UNROLL
    for (int i = 0; i < kCount / 2; ++i) pairs[i] = pack<kType>(floats[2 * i], floats[2 * i + 1]);
    return bits_as<Vector<Element<kType>, kCount>>(pairs);
  } else {
    Vector<Element<kType>, kCount> elements;
    FIL_UNROLL
    for (int i = 0; i < kCount; ++i) elements[i] = Element<kType>(floats[i]);
    return elements;
  }
}

}  // namespace flashinfer_lite
