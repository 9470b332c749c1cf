// How an attention kernel stops at metadata that points outside its tensor.
#pragma once

#include <cassert>

#include "base/stop.cuh"
#include "ops/attention/common/find_fault.h"

namespace flashinfer_lite {

// check() for kernels that use wgmma. It makes no function call, not even an assert's, since ptxas
// would then serialise every wgmma. `where` is passed on to find_fault().
template <class Params, class... Where>
FIL_DEVICE void trap_unless(bool is_valid, const Params& params, const Where&... where) {
  if (__builtin_expect(is_valid, true)) return;
  stop(params.fault, find_fault(params, where...));
}

template <class Params>
__device__ __noinline__ void fail_assertion(const Params& params) {
  report(params.fault, find_fault(params));
  assert(false && "a length, offset or page number lies outside its tensor");
}

// A device-side assert, as in PyTorch's indexing kernels. The trap tells the compiler that no
// register has to survive the call.
template <class Params>
FIL_DEVICE void check(bool is_valid, const Params& params) {
  if (is_valid) return;
  fail_assertion(params);
  __trap();
}

}  // namespace flashinfer_lite
