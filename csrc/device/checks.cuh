// How a kernel reports metadata that points outside its tensor: by an assert, as PyTorch's indexing
// does. The traps tell the compiler that no register has to survive the call.
#pragma once

#include <cassert>

#include "core/batch.h"

namespace flashinfer_lite {

FIL_DEVICE void check_length(bool is_valid) {
  if (is_valid) return;
  assert(false && "kv_len lies outside k and v");
  __trap();
}

FIL_DEVICE void check_request(Request request) {
  if (request.q_len != kBadRequest) return;
  assert(false && "a request's queries, keys or mask lie outside their tensor");
  __trap();
}

FIL_DEVICE void check_page(bool is_valid) {
  if (is_valid) return;
  assert(false && "a page number lies outside k and v");
  __trap();
}

}  // namespace flashinfer_lite
