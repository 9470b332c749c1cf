// How long a candidate would take. The host knows only bounds on a batch's lengths, so it times two
// batches within them: an even one, and a skewed one in which one request has a long context. The
// cost is a weighted geometric mean of the two times.
#pragma once

#include "ops/attention/plan/choice.h"

namespace flashinfer_lite {

// So many equal requests. Means need not be whole numbers.
struct RequestClass {
  float count, tokens, keys;
};

// The longest request, and all others.
using Scenario = RequestClass[2];

class Estimator {
 public:
  Estimator(const Workload& workload, const Gpu& gpu);

  // Nothing if the candidate cannot serve the workload.
  std::optional<float> cost_of(const Choice& choice) const;

 private:
  struct Machine;
  float microseconds(const Choice& choice, const Machine& machine, const Scenario& batch) const;

  const Workload& workload_;
  const Gpu& gpu_;
  Scenario even_, skewed_;
};

}  // namespace flashinfer_lite
