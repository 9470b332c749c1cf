// A row, and its summary: for each chunk the largest value, and the mass and number of the values
// that reach a floor. One pass over the row makes it. After that, a draw reads one chunk again, and
// any other pass only the chunks that reach its floor.
#pragma once

#include "base/philox.h"
#include "ops/sampling/team.cuh"
#include "ops/sampling/values.cuh"

namespace flashinfer_lite {

template <class Source>
class SummarisedRow {
 public:
  const SamplingParams& params;
  Team& team;
  Source source;
  const float mass_of_one;
  float sharpness;
  float largest;  // kMasked if no token can be drawn.
  Weigher weigher;
  // Of the values from `floor` up.
  float floor;
  Mass mass;
  int count;

  // This reads nothing, so it may come before the PDL wait.
  FIL_DEVICE SummarisedRow(const SamplingParams& params, Team& team, const Source& source)
      : params(params),
        team(team),
        source(source),
        mass_of_one(bits_as<float>((127 + 62 - bit_width(params.vocabulary)) << 23)) {
    extern __shared__ float4 shared_summaries[];
    const int entries = params.block_chunks << params.log2_blocks;
    maxima_ = reinterpret_cast<float*>(shared_summaries);
    if (!Source::kIsAligned && params.summaries) {
      maxima_ = reinterpret_cast<float*>(params.summaries +
                                         int64_t{blockIdx.x} * entries * kSummaryBytes);
    }
    sums_ = reinterpret_cast<float2*>(maxima_ + entries);
    spare_sums_ = sums_ + entries;
  }

  FIL_DEVICE void summarise(float new_sharpness) {
    sharpness = new_sharpness, floor = kLowestFloor;
    for_own_chunks([](int) { return true; },
                   [&](int chunk, const Tile& x) {
                     const float maximum = from_key(warp_max(to_key(largest_of(x))));
                     const float sum = sum_of_weights(x, maximum, kMasked);
                     if (lane_id() == 0) maxima_[chunk] = maximum, sums_[chunk] = {sum, 0};
                   });
    TRACE(2);
    team.all_gather(params.block_chunks, sums_, maxima_);
    TRACE(3);

    group_maximum_ = kMasked;
    FIL_ROLLED
    for (int chunk = threadIdx.x; chunk < params.chunks; chunk += kSamplingThreads) {
      group_maximum_ = fmaxf(group_maximum_, maxima_[chunk]);
    }
    const uint32_t key = to_key(group_maximum_);
    const uint2 extremes = team.block_max({key, group_maximum_ > kMasked ? ~key : 0});
    largest = from_key(extremes.x);
    least_group_maximum_ = from_key(~extremes.y);
    weigher = Weigher(largest, sharpness);
  }

  FIL_DEVICE float weight_of(Mass some) const { return __fdividef(some, mass_of_one); }

  FIL_DEVICE bool is_valid() const { return largest > kMasked; }

  // Calls visit(chunk, values as they are stored) for the chunks of this block that are `wanted`.
  template <class Wanted, class Visit>
  FIL_DEVICE void for_own_chunks(Wanted wanted, Visit visit) const {
    for_chunks(own_begin(), own_end(), wanted, visit);
  }

  template <class Wanted, class Visit>
  FIL_DEVICE void for_chunks(int begin, int end, Wanted wanted, Visit visit) const {
    constexpr int kBatch = Source::kChunksInFlight;
    FIL_ROLLED
    for (int first = begin + Team::warp(); first < end; first += kSamplingThreads) {
      const int candidate = first + lane_id() * kSamplingWarps;
      uint32_t pending = __ballot_sync(kAllLanes, candidate < end && wanted(candidate));
      while (pending) {
        typename Source::Loaded loaded[kBatch];
        const auto next = [&](uint32_t chunks) {
          return first + (__ffs(chunks) - 1) * kSamplingWarps;
        };
        uint32_t loading = pending;
        FIL_UNROLL
        for (int i = 0; i < kBatch; ++i, loading &= loading - 1) {
          if (loading) loaded[i] = source.load(next(loading));
        }
        FIL_UNROLL
        for (int i = 0; i < kBatch; ++i, pending &= pending - 1) {
          if (pending) visit(next(pending), source.values(loaded[i], next(pending)));
        }
      }
    }
  }

  FIL_DEVICE int own_begin() const { return team.rank * params.block_chunks; }
  FIL_DEVICE int own_end() const {
    return min_of(own_begin() + params.block_chunks, params.chunks);
  }

  FIL_DEVICE auto reaching(float value) const {
    return [maxima = maxima_, value](int chunk) { return maxima[chunk] >= value; };
  }

  // Sums the chunks' masses and counts. The first summary has no counts.
  FIL_DEVICE void add_up() {
    own_mass_ = 0;
    uint32_t own_count = 0;
    FIL_ROLLED
    for (int chunk = threadIdx.x; chunk < params.chunks; chunk += kSamplingThreads) {
      if (maxima_[chunk] < floor) continue;
      own_mass_ += chunk_mass(chunk);
      own_count += __float_as_uint(sums_[chunk].y);
    }
    const Mass through = prefix_sum(own_mass_);
    const uint4 warps = team.from_each_warp(
        {uint32_t(through), uint32_t(through >> 32), __reduce_add_sync(kAllLanes, own_count)});
    const Mass warp_mass = Mass{warps.y} << 32 | warps.x, warps_through = prefix_sum(warp_mass);
    mass_before_ =
        __shfl_sync(kAllLanes, warps_through - warp_mass, Team::warp()) + through - own_mass_;
    mass = __shfl_sync(kAllLanes, warps_through, kWarpSize - 1);
    count = __reduce_add_sync(kAllLanes, warps.z);
  }

  // Makes the summary that of the values from `new_floor` up.
  FIL_DEVICE void raise_floor(float new_floor) {
    floor = new_floor;
    float2* const sums = spare_sums_;  // Other blocks may still be reading the last ones.
    spare_sums_ = sums_, sums_ = sums;
    for_own_chunks(reaching(floor), [&](int chunk, const Tile& x) {
      uint32_t kept = 0;
      for (float value : x.items) kept += value >= floor;
      const float2 sum = {sum_of_weights(x, maxima_[chunk], floor),
                          __uint_as_float(__reduce_add_sync(kAllLanes, kept))};
      if (lane_id() == 0) sums[chunk] = sum;
    });
    team.all_gather(params.block_chunks, sums, nullptr);
    add_up();
  }

  // A floor that at least k values reach, and usually not many more, from the summary alone. A
  // thread's chunks are a group, and k groups whose maxima reach a value hold k such values.
  FIL_DEVICE float floor_of_about(int k) const {
    constexpr int kMostSteps = 12;
    float low = least_group_maximum_, high = largest;
    int reaching_low = __syncthreads_count(group_maximum_ >= low);
    if (reaching_low < k) return kLowestFloor;
    FIL_ROLLED
    for (int step = 0; step < kMostSteps && reaching_low > k + k / 4 + 4; ++step) {
      const float middle =
          kLogits ? low / 2 + high / 2 : from_key((to_key(low) + to_key(high)) / 2);
      const int reaching_middle = __syncthreads_count(group_maximum_ >= middle);
      if (reaching_middle >= k) {
        low = middle, reaching_low = reaching_middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

  // The block draws a chunk by its mass. This is the last step that needs more than one warp.
  FIL_DEVICE int draw_chunk(uint64_t random) const {
    Mass rest = uniform_below(mass, random) - mass_before_;
    uint32_t found = 0;
    if (rest < own_mass_) {
      FIL_ROLLED
      for (found = threadIdx.x;; found += kSamplingThreads) {
        const Mass here = maxima_[found] >= floor ? chunk_mass(found) : 0;
        if (rest < here) break;
        rest -= here;
      }
    }
    return team.block_max({found}).x;
  }

  // Within a chunk, weights are relative to its own maximum, which keeps faint ones apart from 0.
  FIL_DEVICE Token draw_from(int chunk, uint64_t random) const {
    const Tile x = source.values(source.load(chunk), chunk);
    const WarpCdf cdf(x, floor, Weigher(maxima_[chunk], sharpness));
    const auto token = bits_as<Token>(cdf.draw(
        random, [&](int i) { return bits_as<uint64_t>(Token{token_at(chunk, i), x[i]}); }));
    return {token.id, cleaned(token.value)};
  }

  FIL_DEVICE Token first_largest() const {
    uint32_t first = UINT32_MAX;
    FIL_ROLLED
    for (int chunk = threadIdx.x; chunk < params.chunks; chunk += kSamplingThreads) {
      if (maxima_[chunk] == largest) first = min_of<uint32_t>(first, chunk);
    }
    const int chunk = ~team.block_max({~first}).x;
    const Tile x = source.values(source.load(chunk), chunk);
    first = UINT32_MAX;
    FIL_UNROLL
    for (int i = kLaneTokens - 1; i >= 0; --i) first = x[i] >= largest ? token_at(chunk, i) : first;
    return {int(~warp_max(~first)), largest};
  }

 private:
  // Over the warp, in one fixed order, and relative to the chunk's `maximum`.
  FIL_DEVICE float sum_of_weights(const Tile& x, float maximum, float from) const {
    const Weigher within_chunk(maximum, sharpness);
    float sums[2] = {};
    FIL_UNROLL
    for (int i = 0; i < kLaneTokens; ++i) {
      if (from == kMasked || x[i] >= from) sums[i % 2] += within_chunk(x[i]);
    }
    return sum_over_lanes(sums[0] + sums[1], kWarpSize);
  }

  FIL_DEVICE Mass chunk_mass(int chunk) const {
    return Mass(sums_[chunk].x * weigher(Weigher(maxima_[chunk], sharpness).unit()) * mass_of_one);
  }

  float* maxima_;
  float2 *sums_,
      *spare_sums_;  // A weight relative to the chunk's maximum, and the bits of a count.
  float group_maximum_, least_group_maximum_;
  Mass own_mass_, mass_before_;  // Of this thread's chunks, and of the earlier threads'.
};

}  // namespace flashinfer_lite
