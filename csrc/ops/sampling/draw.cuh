// Draws one token from a row, under its filters.
#pragma once

#include "ops/sampling/filters.cuh"
#include "ops/sampling/settings.cuh"

namespace flashinfer_lite {

// The result is that of the first warp of the first block. The others may leave early.
struct Drawn {
  Token token{0, kMasked};
  float whole_weight = 0, kept_weight = 0;  // Only where the call asks for what needs them.
};

FIL_DEVICE bool is_leader(const Team& team) { return team.rank == 0 && Team::warp() == 0; }

template <class Row>
FIL_DEVICE Token draw_above_floor(Row& row, const RandomBits& random) {
  if (row.team.rank > 0) return {};
  const int chunk = row.draw_chunk(random.first);
  return Team::warp() == 0 ? row.draw_from(chunk, random.second) : Token{};
}

// Rejection sampling, which needs no exact floor. One pass over the greater values tells whether a
// drawn value is kept. If it is not, all kept values are among those, and the pass has summarised
// them for the next draw. Each failure halves the mass that is left, on average.
template <class Row>
FIL_DEVICE Token draw_by_rejection(Row& row, const Filters<Row>& filters, float total,
                                   const RowSettings& settings) {
  RandomBits random = settings.first_random;
  FIL_ROLLED
  for (uint32_t round = 1;; random = settings.random(round++)) {
    const Token token = row.draw_from(row.draw_chunk(random.first), random.second);
    if (token.value == row.largest) return token;
    // Often the bounds from whole chunks already show that it is kept.
    row.floor = from_key(to_key(token.value) + 1);
    row.add_up();
    if (filters.keep_value_below_floor(total)) return token;
    row.raise_floor(row.floor);
    if (filters.keep_value_below_floor(total)) return token;
  }
}

template <class Row>
FIL_DEVICE Drawn draw(Row& row, const RowSettings& settings, FilterMemory& memory) {
  const SamplingParams& params = row.params;
  Drawn drawn;
  if (!row.is_valid()) return drawn;
  const int top_k = settings.top_k;
  const float top_p = settings.top_p, min_p = kLogits ? 0 : settings.min_p;
  if (params.is_joint || params.logprob || (top_k == params.vocabulary && !(min_p > 0))) {
    row.add_up();
    drawn.whole_weight = row.weight;
  }
  if (top_k == 0) {
    drawn.token = row.first_largest();
    drawn.kept_weight = 1;
    return drawn;
  }

  Filters filters(row, top_k, top_p, memory);
  if (filters.is_on_shortlist) {
    if (!is_leader(row.team)) return drawn;
    const WarpCdf cdf = filters.settle_on_shortlist();
    drawn.token = memory.shortlist[cdf.draw(settings.first_random.first, Shortlist::place_of)];
    drawn.kept_weight = cdf.total;
    return drawn;
  }

  // p is a share of the top k's mass, so that filter has to be exact first.
  const bool is_p_after_k = filters.is_p_after_k();
  if (is_p_after_k) filters.settle_top_k();
  if (min_p > 0) filters.floor = fmaxf(fminf(min_p, 1) * row.largest, kLowestFloor);
  if (filters.floor > kLowestFloor) {
    row.raise_floor(filters.floor);
  } else if (drawn.whole_weight == 0) {
    row.add_up();
  }
  if (!filters.has_top_k() && !filters.has_top_p()) {
    drawn.token = draw_above_floor(row, settings.first_random);
    drawn.kept_weight = row.weight;
    return drawn;
  }
  const float total = is_p_after_k ? row.weight : drawn.whole_weight;
  drawn.token = draw_by_rejection(row, filters, total, settings);
  if (kLogits && params.kept_logprob) {
    filters.settle_top_k();
    filters.settle_top_p(total);
    row.raise_floor(filters.floor);
    drawn.kept_weight = row.weight;
  }
  return drawn;
}

}  // namespace flashinfer_lite
