// What is fixed when a kernel library is compiled. The eight bytes of a variant are its key.
#pragma once

#include <bit>

#include "core/common.h"

namespace flashinfer_lite {

enum class Family : uint8_t {  // Attention comes first.
  kWarpRows8,  // Warp-MMA attention, by the most packed query rows that a block takes.
  kWarpRows16,
  kWarpRows64,
  kWarpRows128,
  kHopper,
  kConvert,
  kNorm,
  kMergeStates,
};

struct AttentionVariant {
  Family family;
  DType q, kv;
  uint8_t qk_octets, v_octets;  // Head dims over 8.
  bool rope;
  bool modifiers;  // A soft cap, ALiBi or a custom mask, told apart at run time.
  bool compact;    // Tiled for 99 KiB of shared memory.

  FIL_HOST_DEVICE constexpr int qk_dim() const { return 8 * qk_octets; }
  FIL_HOST_DEVICE constexpr int v_dim() const { return 8 * v_octets; }
};

enum class NormForm : uint8_t { kRms, kFusedAdd, kLayer };

struct NormVariant {
  Family family = Family::kNorm;
  NormForm form;
  DType input, weight, out;
  uint8_t unused[3] = {};
};

struct MergeVariant {
  Family family = Family::kMergeStates;
  DType values;
  uint8_t unused[6] = {};
};

using VariantKey = uint64_t;

template <class Variant>
constexpr VariantKey key_of(Variant variant) {
  return std::bit_cast<VariantKey>(variant);
}

template <class Variant>
constexpr Variant variant_of(VariantKey key) {
  return std::bit_cast<Variant>(key);
}

// The kernels of a library, in the order of its export. All that a longer cache can ask of a
// decode, or more rows of a norm, is in one library, so neither stops a running server to compile.
enum AttentionKernel { kAttend, kMergeSplits };
enum NormKernel { kRowInRegisters, kRowInCluster, kVectorLoop, kScalarLoop };
enum MergeKernel { kMergeVectors, kMergeScalars };

}  // namespace flashinfer_lite
