// Each token's request and position, and each request's length.
#include "base/export.cuh"
#include "ops/page/params.h"
#include "ptx/pdl.cuh"

namespace flashinfer_lite {

static __global__ void batch_indices_positions(const __grid_constant__ BatchIndicesParams params) {
  const unsigned token = blockIdx.x * kPageThreads + threadIdx.x;
  if (token >= params.tokens) return;
  // A search before the PDL wait usually leaves one trip to memory for after it.
  const Indptr& indptr = params.append_indptr;
  const int guess =
      indptr.find<true>(token, indptr.guess(token, params.tokens), params.seq_lens).index;
  pdl_wait();
  pdl_launch_dependents();
  const Segment request = indptr.find(token, guess, params.seq_lens);
  params.batch_indices.store(token, request.index);
  params.positions.store(token, request.index < 0 ? 0 : request.value - (request.end - token));
}

static __global__ void seq_lens(const __grid_constant__ SeqLensParams params) {
  const unsigned request = blockIdx.x * kPageThreads + threadIdx.x;
  if (request >= params.kv_indptr.segments) return;
  pdl_wait();
  pdl_launch_dependents();
  const Indices& offsets = params.kv_indptr.offsets;
  const Index begin = offsets.at_or(request, 0), end = offsets.at_or(request + 1, 0);
  const int64_t last = params.last_page_len.signed_at(request);
  const int64_t pages = offsets.with_sign(end) - offsets.with_sign(begin);
  params.seq_lens.store(request, max_of<int64_t>(pages - 1, 0) * params.page_size + last);
}

FIL_EXPORT_KERNELS(batch_indices_positions, seq_lens)

}  // namespace flashinfer_lite
