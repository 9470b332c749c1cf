// Top-k and top-p. A value is kept if fewer than k values are greater than it, and if those that
// are hold less than p of the mass. Equal values are thus kept or dropped together.
#pragma once

#include "ops/sampling/select.cuh"
#include "ops/sampling/shortlist.cuh"

namespace flashinfer_lite {

// A row needs the histogram only once the shortlist has failed it.
union FilterMemory {
  Shortlist shortlist;
  Histogram histogram;
};

template <class Row>
class Filters {
 public:
  // Applies top-k if a shortlist can, and otherwise finds a first floor for it.
  FIL_DEVICE Filters(Row& row, int top_k, float top_p, FilterMemory& memory)
      : row_(row), memory_(memory), k_(max_of(top_k, 1)), p_(top_p) {
    if (!has_top_k() || k_ > kSamplingThreads) return;
    floor = row.floor_of_about(k_);
    is_on_shortlist = Shortlist::suits(k_, row.params.chunks) && memory.shortlist.make(row, floor);
  }

  float floor = kLowestFloor;  // No lower value is kept.
  bool is_on_shortlist = false;

  FIL_DEVICE bool has_top_k() const { return k_ < row_.params.vocabulary; }
  FIL_DEVICE bool has_top_p() const { return p_ < 1; }
  FIL_DEVICE bool is_p_after_k() const {
    return has_top_k() && has_top_p() && !row_.params.is_joint;
  }

  // One warp settles both filters, and gets the running sum of what they keep. The joint order
  // needs the row's weight.
  FIL_DEVICE WarpCdf settle_on_shortlist() {
    const Shortlist& shortlist = memory_.shortlist;
    const Tile x = shortlist.values();
    floor = shortlist[min_of(k_, shortlist.length) - 1].value;
    const WarpCdf cdf(x, floor, row_.weigher);
    if (!has_top_p()) return cdf;
    const float total = row_.params.is_joint ? row_.weight : cdf.total;
    floor = cdf.find(fmaxf(p_ * total, FLT_MIN), [&](int i) { return x[i]; });
    return {x, floor, row_.weigher};
  }

  FIL_DEVICE void settle_top_k() {
    if (has_top_k()) floor = select_floor(row_, floor, k_, memory_.histogram).floor;
    k_ = row_.params.vocabulary;
  }

  // `total` is the weight that p is a share of. Returns the weight that is kept, or 0 if unknown.
  FIL_DEVICE float settle_top_p(float total) {
    if (!has_top_p()) return 0;
    // Even a whole row of lighter values would not make up the weight that is dropped.
    const float light = __fdividef((1 - p_) * total, 2.0f * row_.params.vocabulary);
    const float from = fmaxf(fminf(row_.weigher.value_that_weighs(light), row_.largest), floor);
    const Selection kept = select_floor(row_, from, p_ * total, memory_.histogram);
    floor = kept.floor;
    return kept.amount;
  }

  // Whether the row's sums show that the value just below its floor is kept.
  FIL_DEVICE bool keep_value_below_floor(float total) const {
    return row_.count < k_ && (!has_top_p() || row_.weight < p_ * total);
  }

 private:
  Row& row_;
  FilterMemory& memory_;
  int k_;
  float p_;
};

}  // namespace flashinfer_lite
