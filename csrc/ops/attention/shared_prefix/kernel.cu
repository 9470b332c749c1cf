// See shared_prefix/division.h. It is one block.
#include "base/export.cuh"
#include "ops/attention/common/stop.cuh"
#include "ops/attention/shared_prefix/division.h"
#include "ptx/pdl.cuh"

namespace flashinfer_lite {
namespace {

__global__ void __launch_bounds__(kDivisionThreads)
    attention_divide_at_prefix(const __grid_constant__ PrefixDivision division) {
  const BatchParams& params = division.whole;
  const Batch& batch = params.batch;
  pdl_wait();
  pdl_launch_dependents();
  const int64_t asked = division.shared_prefix_len.signed_at(0);
  const int first_len = load_request<false>(params, 0).kv_len;
  Request request = load_request<false>(params, threadIdx.x);
  const int pages = batch.pages.size.divide(clamp_to<int64_t>(asked, 0, first_len)).quotient;
  const int keys = pages * batch.pages.size.value();
  for (int token = threadIdx.x; token < params.q_len; token += kDivisionThreads) {
    division.token_joins[token] = false;
  }
  __syncthreads();

  for (int index = threadIdx.x; index < batch.size;
       request = load_request<false>(params, index += kDivisionThreads)) {
    check(request.q_len != kBadRequest, params);
    // A causal mask could hide some of the shared keys from any other request.
    const bool joins = request.position(0) >= keys;
    division.own_begins[index] = request.kv_start + joins * pages;
    division.own_lens[index] = request.kv_len - joins * keys;
    for (int token = 0; joins && token < request.q_len; ++token) {
      division.token_joins[request.q_start + token] = true;
    }
  }
  if (threadIdx.x > 0) return;
  *division.shared_keys = keys;
  division.own_begins[batch.size] = batch.kv_extent;
}

}  // namespace

FIL_EXPORT_KERNELS(attention_divide_at_prefix)

}  // namespace flashinfer_lite
