// One call of packbits or segment_packbits, as the kernels receive it.
#pragma once

#include "base/fault.h"
#include "base/indptr.h"

namespace flashinfer_lite {

struct PackbitsParams {
  const uint8_t* x = nullptr;
  int64_t elements = 0, byte_stride = 1;
  DType type = DType::kBool;
  bool is_big_endian = true;
  uint8_t* y = nullptr;
  int64_t bytes = 0;
  Indptr indptr, new_indptr;  // Only for segments.
  IndexOutput new_offsets;    // The memory of new_indptr.
  Fault* fault = nullptr;

  FIL_HOST_DEVICE bool has_dense_bytes() const { return byte_stride == 1; }
};

inline constexpr int kPackThreads = 256, kPackedBytesAThread = 4, kOffsetThreads = 1024;

// In the order of the library's export.
enum PackbitsKernel { kPackKernel, kPackAlignedKernel, kPackedOffsetsKernel };

}  // namespace flashinfer_lite
