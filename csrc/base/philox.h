// Philox4x32-10, the counter-based generator of Salmon et al., "Parallel random numbers: as easy as
// 1, 2, 3" (2011). PyTorch's CUDA generators hold a key and an offset for the same function.
#pragma once

#include "base/common.h"

namespace flashinfer_lite {

struct RandomBits {
  uint64_t first, second;
};

FIL_HOST_DEVICE RandomBits philox(uint64_t key, uint64_t counter_low, uint64_t counter_high) {
  uint32_t k0 = uint32_t(key), k1 = uint32_t(key >> 32);
  uint32_t c0 = uint32_t(counter_low), c1 = uint32_t(counter_low >> 32);
  uint32_t c2 = uint32_t(counter_high), c3 = uint32_t(counter_high >> 32);
  FIL_UNROLL
  for (int round = 0; round < 10; ++round) {
    const uint64_t p0 = uint64_t{0xD2511F53} * c0, p1 = uint64_t{0xCD9E8D57} * c2;
    c0 = uint32_t(p1 >> 32) ^ c1 ^ k0, c1 = uint32_t(p1);
    c2 = uint32_t(p0 >> 32) ^ c3 ^ k1, c3 = uint32_t(p0);
    k0 += 0x9E3779B9, k1 += 0xBB67AE85;
  }
  return {uint64_t{c1} << 32 | c0, uint64_t{c3} << 32 | c2};
}

// A generator's key and offset for one launch. While a graph is being captured they are in device
// memory, which torch updates before each replay, and `offset` adds to what is there.
struct PhiloxState {
  uint64_t seed = 0, offset = 0;
  const int64_t *device_seed = nullptr, *device_offset = nullptr;
};

}  // namespace flashinfer_lite
