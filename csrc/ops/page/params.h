// The calls that prepare a cache write, as the kernels receive them.
#pragma once

#include "base/indptr.h"

namespace flashinfer_lite {

struct BatchIndicesParams {
  int tokens;
  Indptr append_indptr;
  Indices seq_lens;
  IndexOutput batch_indices, positions;
};

struct SeqLensParams {
  Indptr kv_indptr;
  Indices last_page_len;
  int64_t page_size;
  IndexOutput seq_lens;
};

inline constexpr int kPageThreads = 128;

// In the order of the library's export.
enum PageKernel { kBatchIndicesKernel, kSeqLensKernel };

}  // namespace flashinfer_lite
