// Element types and integer helpers for host and device code.
#pragma once

#include <bit>
#include <cstdint>

#ifdef __CUDACC__
#define FIL_HOST_DEVICE __host__ __device__ __forceinline__
#define FIL_DEVICE __device__ __forceinline__
#define FIL_UNROLL _Pragma("unroll")
#define FIL_ROLLED _Pragma("unroll 1")
#else
#define FIL_HOST_DEVICE inline
#define FIL_UNROLL
#define FIL_ROLLED
#endif

namespace flashinfer_lite {

enum class DType : uint8_t {
  kFloat16,
  kBFloat16,
  kFloat32,
  kE4M3,
  kE5M2,
  kInt32,
  kInt64,
  kBool,
  kUInt8,
  kUInt64,
  kFloat64,
  kOther,
};

FIL_HOST_DEVICE constexpr bool is_fp8(DType type) {
  return type == DType::kE4M3 || type == DType::kE5M2;
}

FIL_HOST_DEVICE constexpr bool is_16_bit(DType type) {
  return type == DType::kFloat16 || type == DType::kBFloat16;
}

// The floats that kernels compute on or store.
FIL_HOST_DEVICE constexpr bool is_float(DType type) { return type <= DType::kE5M2; }

FIL_HOST_DEVICE constexpr int bytes_of(DType type) {
  if (type == DType::kInt64 || type == DType::kUInt64 || type == DType::kFloat64) return 8;
  if (type == DType::kFloat32 || type == DType::kInt32) return 4;
  return is_16_bit(type) ? 2 : 1;
}

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupSize = 4 * kWarpSize;
inline constexpr int kVectorBytes = 16;  // The widest load or store of one thread.
inline constexpr float kLog2E = 1.4426950408889634f;
inline constexpr float kInfinity = __builtin_huge_valf();

// By value, unlike std::min, so that device code can pass namespace-scope constants.
template <class T>
FIL_HOST_DEVICE constexpr T min_of(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FIL_HOST_DEVICE constexpr T max_of(T a, T b) {
  return a < b ? b : a;
}

template <class T>
FIL_HOST_DEVICE constexpr T clamp_to(T value, T low, T high) {
  return min_of(max_of(value, low), high);
}

template <class T>
FIL_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
FIL_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

FIL_HOST_DEVICE int bit_width(uint32_t value) {
#ifdef __CUDA_ARCH__
  return 32 - __clz(value);
#else
  return std::bit_width(value);
#endif
}

}  // namespace flashinfer_lite
