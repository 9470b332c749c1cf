// Checks the arguments that tell a batch of keys which its requests share.
#pragma once

#include "ops/attention/batch_checks.h"

namespace flashinfer_lite {

// It comes after the options. A `shared_prefix_len` that cannot help is dropped.
void check_shared_keys(const BatchAttentionArguments& in, BatchProblem& problem);

}  // namespace flashinfer_lite
