// Packs eight elements into each byte, and works out where each segment's bytes begin.
#include "base/export.cuh"
#include "base/stop.cuh"
#include "ops/packbits/params.h"
#include "ptx/pdl.cuh"
#include "ptx/reduce.cuh"

namespace flashinfer_lite {
namespace {

FIL_DEVICE bool is_set(const PackbitsParams& params, int64_t index) {
  const void* element = params.x + index * params.byte_stride;
  // The sign of a float is ignored, so that -0 is not set.
  const unsigned sign_bits = is_float(params.type);
  switch (bytes_of(params.type)) {
    case 1:
      return uint8_t(*static_cast<const uint8_t*>(element) << sign_bits);
    case 2:
      return uint16_t(*static_cast<const uint16_t*>(element) << sign_bits);
    case 4:
      return *static_cast<const uint32_t*>(element) << sign_bits;
    default:
      return *static_cast<const uint64_t*>(element);
  }
}

// Bit i is whether byte i is not 0.
FIL_DEVICE uint32_t bits_of_bytes(uint64_t bytes) {
  constexpr uint64_t kLow7 = 0x7f7f7f7f7f7f7f7f, kGather = 0x0102040810204080;
  return ((((bytes & kLow7) + kLow7 | bytes) & ~kLow7) >> 7) * kGather >> 56;
}

FIL_DEVICE uint8_t in_order(const PackbitsParams& params, uint32_t bits) {
  return params.is_big_endian ? __brev(bits) >> 24 : bits;
}

// The elements that one output byte holds: up to 8, from `first` on.
struct ByteSource {
  int64_t first = 0;
  int count = 0;
};

}  // namespace

static __global__ void __launch_bounds__(kPackThreads, 4)
    packbits(const __grid_constant__ PackbitsParams params) {
  const auto byte_at = [](int i) {
    return (int64_t{blockIdx.x} * kPackedBytesAThread + i) * kPackThreads + threadIdx.x;
  };
  const bool is_dense = params.has_dense_bytes();
  if (is_dense && threadIdx.x % 16 == 0) {
    FIL_UNROLL
    for (int i = 0; i < kPackedBytesAThread; ++i) {
      if (8 * byte_at(i) < params.elements) prefetch_l2(params.x + 8 * byte_at(i));
    }
  }
  pdl_wait();
  pdl_launch_dependents();

  ByteSource sources[kPackedBytesAThread];
  Segment segment{0, 0, params.bytes, 0};
  int64_t end = params.elements;
  FIL_UNROLL
  for (int i = 0; i < kPackedBytesAThread; ++i) {
    const int64_t byte = byte_at(i);
    if (params.indptr.offsets && (i == 0 || byte >= segment.end)) {
      const int guess = params.indptr.guess(byte, params.bytes);
      segment = params.new_indptr.find(byte, guess, params.indptr.offsets);
      end = params.indptr.offsets.signed_at(segment.index + 1);
    }
    const int64_t first = segment.value + 8 * (byte - segment.begin);
    if (segment.index >= 0) sources[i] = {first, int(clamp_to<int64_t>(end - first, 0, 8))};
  }

  // A segment may start at any address, so its bytes lie in two aligned words. Near the ends of x
  // those would reach outside it.
  uint64_t words[kPackedBytesAThread][2] = {};
  bool is_in_words[kPackedBytesAThread];
  const auto misalignment = [&](int i) { return int(uintptr_t(params.x + sources[i].first) % 8); };
  FIL_UNROLL
  for (int i = 0; i < kPackedBytesAThread; ++i) {
    const int64_t aligned = sources[i].first - misalignment(i);
    is_in_words[i] = is_dense && aligned >= 0 && aligned + 16 <= params.elements;
    const auto* word = reinterpret_cast<const uint64_t*>(params.x + aligned);
    if (is_in_words[i]) words[i][0] = word[0];
    if (is_in_words[i] && misalignment(i) > 0) words[i][1] = word[1];
  }
  FIL_UNROLL
  for (int i = 0; i < kPackedBytesAThread; ++i) {
    const int shift = 8 * misalignment(i);
    uint32_t bits = bits_of_bytes(words[i][0] >> shift | words[i][1] << 1 << (63 - shift));
    if (!is_in_words[i]) {
      for (int bit = 0; bit < sources[i].count; ++bit) {
        bits |= is_set(params, sources[i].first + bit) << bit;
      }
    }
    bits &= (1 << sources[i].count) - 1;
    if (byte_at(i) < params.bytes) {
      params.y[byte_at(i)] = in_order(params, bits);
    }
  }
}

// One segment of bytes that starts at a vector. A thread packs vectors of 16 into two bytes each.
static __global__ void __launch_bounds__(kPackThreads)
    packbits_aligned(const __grid_constant__ PackbitsParams params) {
  constexpr int kVectors = kPackedBytesAThread / 2;
  const auto first_at = [](int i) {
    return ((int64_t{blockIdx.x} * kVectors + i) * kPackThreads + threadIdx.x) * kVectorBytes;
  };
  FIL_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    if (threadIdx.x % 8 == 0 && first_at(i) < params.elements) prefetch_l2(params.x + first_at(i));
  }
  pdl_wait();
  pdl_launch_dependents();
  ulonglong2 words[kVectors] = {};
  FIL_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    const uint8_t* x = params.x + first_at(i);
    const int64_t left = params.elements - first_at(i);
    if (left >= kVectorBytes) {
      words[i] = *reinterpret_cast<const ulonglong2*>(x);
    } else if (left > 0) {
      FIL_UNROLL
      for (int byte = 0; byte < kVectorBytes - 1; ++byte) {
        (byte < 8 ? words[i].x : words[i].y) |= uint64_t{byte < left ? x[byte] : uint8_t{}}
                                                << byte % 8 * 8;
      }
    }
  }
  FIL_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    const int64_t byte = first_at(i) / 8;
    if (byte < params.bytes) params.y[byte] = in_order(params, bits_of_bytes(words[i].x));
    if (byte + 1 < params.bytes) params.y[byte + 1] = in_order(params, bits_of_bytes(words[i].y));
  }
}

// One block takes the prefix sum of the segments' lengths in bytes.
static __global__ void __launch_bounds__(kOffsetThreads)
    packed_offsets(const __grid_constant__ PackbitsParams params) {
  __shared__ uint32_t warp_sums[kOffsetThreads / kWarpSize];
  const Indices& offsets = params.indptr.offsets;
  pdl_wait();
  pdl_launch_dependents();
  uint32_t total = 0;
  for (int64_t start = 0; start <= params.indptr.segments; start += kOffsetThreads) {
    const int64_t entry = start + threadIdx.x;
    const bool exists = entry <= params.indptr.segments;
    uint32_t bytes = 0;  // Of the segment that ends at this entry.
    if (exists) {
      const Index previous = offsets.at_or(max_of<int64_t>(entry - 1, 0), 0);
      const int64_t end = offsets.signed_at(entry), begin = offsets.with_sign(previous);
      // If `begin` is out of range too, the thread before this one reports it.
      const int64_t low = entry > 0 && begin <= params.elements ? max_of<int64_t>(begin, 0) : 0;
      if (end < low || end > params.elements) {
        stop(params.fault, {IndexArgument::kIndptr, 0, int(entry), end, low, params.elements});
      }
      bytes = ceil_div<int64_t>(end - begin, 8);
    }
    const uint32_t within_warp = prefix_sum(bytes);
    if (lane_id() == kWarpSize - 1) warp_sums[threadIdx.x / kWarpSize] = within_warp;
    __syncthreads();
    const uint32_t sum = warp_sums[lane_id()], through = prefix_sum(sum);
    __syncthreads();
    const uint32_t before = __shfl_sync(kAllLanes, through - sum, threadIdx.x / kWarpSize);
    if (exists) params.new_offsets.store(entry, total + before + within_warp);
    total += __shfl_sync(kAllLanes, through, kWarpSize - 1);
  }
}

FIL_EXPORT_KERNELS(packbits, packbits_aligned, packed_offsets)

}  // namespace flashinfer_lite
