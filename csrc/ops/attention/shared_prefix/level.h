// Keys that several requests share are attended to once, as a batch of their own. This "shared
// level" has a request for each group of tokens that share keys, with all of their rows.
//
//   attend to the level --------------------------------------.
//     attend to the requests' own keys -> combine those -> combine the level, and join the two
//
// The level is bound by arithmetic and the rest by memory, so the level leaves some SMs free and
// the two run side by side.
#pragma once

#include "ops/attention/batch_checks.h"
#include "ops/attention/shared_prefix/division.h"

namespace flashinfer_lite {

// `own` has been planned. For `shared_prefix_len`, PrefixDivision still has to describe the level.
BatchProblem shared_level_of(const BatchProblem& own);

}  // namespace flashinfer_lite
