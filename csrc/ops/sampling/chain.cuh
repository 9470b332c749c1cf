// Speculative sampling of a chain of drafts (Chen et al., 2023). A draft is accepted with the
// probability target / draft. The first that is not is replaced by a draw from what the target has
// beyond the draft, and after the last one comes a draw from the target.
#pragma once

#include "base/stop.cuh"
#include "ops/sampling/draw.cuh"

namespace flashinfer_lite {

// target - draft. Its negative values are read as masked.
template <bool kAligned>
struct ResidualSource {
  using Source = RowSource<kAligned>;
  static constexpr bool kIsAligned = kAligned;
  static constexpr int kChunksInFlight = Source::kChunksInFlight / 2;
  struct Loaded {
    typename Source::Loaded target, draft;
  };

  Source target, draft;
  bool subtracts;

  FIL_DEVICE Loaded load(int chunk) const {
    return {target.load(chunk), subtracts ? draft.load(chunk) : typename Source::Loaded{}};
  }

  FIL_DEVICE Tile values(const Loaded& loaded, int chunk) const {
    Tile x = target.values(loaded.target, chunk);
    const Tile drafted = draft.values(loaded.draft, chunk);
    FIL_UNROLL
    for (int i = 0; i < kLaneTokens; ++i) x[i] -= cleaned(drafted[i]);
    return x;
  }
};

template <bool kAligned>
FIL_DEVICE void verify_chain(const SamplingParams& params, Team& team, int request) {
  const Drafts& drafts = params.drafts;
  const RowSettings settings = SettingsReader(params, request, request).read();
  const auto row_of = [&](const StridedRows& probs, int draft) {
    return RowSource<kAligned>{static_cast<const Element<kInput>*>(probs.data) +
                                   draft * probs.row_strides[0] + request * probs.row_strides[1],
                               probs.column_stride, params.vocabulary};
  };
  Indices tokens = drafts.tokens;
  if (tokens) tokens.data += request * drafts.tokens_row_stride;

  // Every warp tests the drafts for itself, a lane each. A negative one ends the chain.
  int length = drafts.count, emitted = drafts.count, accepted = 0;
  FIL_ROLLED
  for (int first = 0; first < length; first += kWarpSize) {
    const int draft = first + lane_id();
    const int64_t token = draft < length ? tokens.signed_at(draft) : -1;
    if (const int end = first_lane_where(token < 0); end >= 0) length = first + end;
    bool is_accepted = false;
    if (draft < length) {
      if (token >= params.vocabulary) {
        stop(params.fault, {IndexArgument::kDraftTokens, uint32_t(request), draft, token, -1,
                            params.vocabulary - 1});
      }
      const float uniform = (settings.random(1 + draft).first >> 40) * 0x1p-24f;
      is_accepted = uniform * fmaxf(row_of(drafts.probs, draft).at(token), 0) <
                    row_of(params.input, draft).at(token);
    }
    accepted += __popc(__ballot_sync(kAllLanes, is_accepted));
    if (const int lane = first_lane_where(!is_accepted); lane >= 0) {
      emitted = min_of(emitted, first + lane);
    }
  }

  Token token{0};
  SummarisedRow row(params, team,
                    ResidualSource<kAligned>{row_of(params.input, emitted),
                                             row_of(drafts.probs, emitted), emitted < length});
  // If the target has nothing beyond the draft, the draw is from the target itself.
  FIL_ROLLED
  for (;; row.source.subtracts = false) {
    row.summarise_own_chunks(1);
    row.share_summary();
    if (row.is_valid() || !row.source.subtracts) break;
    team.cluster_sum(0);  // No block may start a new summary while another reads this one.
  }
  if (row.is_valid()) {
    row.add_up();
    token = draw_above_floor(row, settings.first_random);
  }

  if (!is_leader(team)) return;
  FIL_ROLLED
  for (int place = lane_id(); place <= drafts.count; place += kWarpSize) {
    params.tokens.store(int64_t{request} * (drafts.count + 1) + place, place < emitted
                                                                           ? tokens.signed_at(place)
                                                                       : place == emitted ? token.id
                                                                                          : -1);
  }
  if (lane_id() > 0) return;
  drafts.accepted.store(request, accepted);
  drafts.emitted.store(request, emitted);
  if (drafts.accepted_total.data) drafts.accepted_total.add(request, accepted);
  if (drafts.emitted_total.data) drafts.emitted_total.add(request, emitted);
}

}  // namespace flashinfer_lite
