// The arguments of the functions that prepare a cache write. The public functions document them.
#pragma once

#include "base/signature.h"

namespace flashinfer_lite {

// clang-format off

FIL_OPERATOR(get_batch_indices_positions, BatchIndicesArguments,
             (Weight, append_indptr),
             (Weight, seq_lens),
             (Int, nnz),
             (Output, batch_indices, {}),
             (Output, positions, {}));

FIL_OPERATOR(get_seq_lens, SeqLensArguments,
             (Weight, kv_indptr),
             (Weight, kv_last_page_len),
             (Int, page_size),
             (Output, seq_lens, {}));

// clang-format on

FIL_LIBRARIES(page);

}  // namespace flashinfer_lite
