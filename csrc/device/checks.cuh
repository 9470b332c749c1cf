// How a kernel reports metadata that points outside its tensor: by an assert, as PyTorch's indexing
// does. The traps tell the compiler that no register has to survive the call.
#pragma once

#include <cassert>

#include "core/batch.h"

namespace flashinfer_lite {

// For the Hopper kernels: an assert is a function call, and with one ptxas serialises every wgmma.
FIL_DEVICE void trap_unless(bool is_valid) {
  if (!is_valid) __trap();
}

FIL_DEVICE void check_length(bool is_valid) {
  if (is_valid) return;
  assert(false && "kv_len lies outside k and v");
  __trap();
}

FIL_DEVICE void check_metadata(bool is_valid) {
  if (is_valid) return;
  assert(false && "a request's queries, keys or mask lie outside their tensor");
  __trap();
}

FIL_DEVICE void check_request(Request request) { check_metadata(request.q_len != kBadRequest); }

FIL_DEVICE void check_page(bool is_valid) {
  if (is_valid) return;
  assert(false && "a page number lies outside k and v");
  __trap();
}

}  // namespace flashinfer_lite
