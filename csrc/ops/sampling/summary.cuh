// A row, and its summary: for each chunk the largest value, and the weight and number of the values
// that reach a floor. One pass over the row makes it. After that, a draw reads one chunk again, and
// any other pass only the chunks that reach its floor.
//
// Every block has the whole summary and adds it up in the same order, so no result depends on how
// many blocks there are.
#pragma once

#include "ops/sampling/chunks.cuh"

namespace flashinfer_lite {

template <class Source>
class SummarisedRow {
 public:
  const SamplingParams& params;
  Team& team;
  Source source;
  float sharpness;
  float largest;  // kMasked if no token can be drawn.
  Weigher weigher;
  // Of the values from `floor` up.
  float floor, weight;
  int count;

  // This reads nothing, so it may come before the PDL wait.
  FIL_DEVICE SummarisedRow(const SamplingParams& params, Team& team, const Source& source)
      : params(params), team(team), source(source) {}

  FIL_DEVICE ChunkRange own_chunks() const {
    const int begin = team.rank * params.block_chunks;
    return {begin, min_of(begin + params.block_chunks, params.chunks)};
  }

  // The first pass. Its counts are only bounds.
  FIL_DEVICE void summarise_own_chunks(float new_sharpness) {
    sharpness = new_sharpness, floor = kLowestFloor;
    for_every_chunk(source, own_chunks(), [&](int chunk, const Tile& x) {
      const float maximum = from_key(warp_max(to_key(largest_of(x))));
      const float sum = sum_of_weights(x, maximum, kMasked);
      if (lane_id() == 0) maxima()[chunk] = maximum, sums()[chunk] = {sum, kChunkTokens};
    });
  }

  FIL_DEVICE void share_summary() {
    team.all_gather(params.block_chunks, sums(), maxima());
    group_maximum_ = kMasked;
    FIL_ROLLED
    for (int chunk = threadIdx.x; chunk < params.chunks; chunk += kSamplingThreads) {
      group_maximum_ = fmaxf(group_maximum_, maxima()[chunk]);
    }
    const uint32_t key = to_key(group_maximum_);
    const uint2 extremes = team.block_max({key, group_maximum_ > kMasked ? ~key : 0});
    largest = from_key(extremes.x);
    least_group_maximum_ = from_key(~extremes.y);
    weigher = Weigher(largest, sharpness);
  }

  FIL_DEVICE bool is_valid() const { return largest > kMasked; }

  FIL_DEVICE bool reaches(int chunk, float value) const { return maxima()[chunk] >= value; }

  template <class Visit>
  FIL_DEVICE void for_own_chunks(float reaching, Visit visit) const {
    for_chunks_reaching(source, own_chunks(), maxima(), reaching, visit);
  }

  // Sums the weights and counts of the chunks that reach the floor. If that has risen since they
  // were summarised, the sums are upper bounds.
  FIL_DEVICE void add_up() {
    float own_weight = 0;
    uint32_t own_count = 0;
    for_threads_chunks([&](int chunk) {
      own_weight += weight_of(chunk);
      own_count += uint32_t(sums()[chunk].y);
    });
    const float through = prefix_sum(own_weight);
    const uint2 warps =
        team.from_each_warp({__float_as_uint(through), __reduce_add_sync(kAllLanes, own_count)});
    const float warps_through = prefix_sum(__uint_as_float(warps.x));
    const float earlier_warps = __shfl_sync(kAllLanes, warps_through, Team::warp() - 1);
    const float earlier_lanes = __shfl_up_sync(kAllLanes, through, 1);
    weight_before_ = (Team::warp() > 0 ? earlier_warps : 0) + (lane_id() > 0 ? earlier_lanes : 0);
    weight = __shfl_sync(kAllLanes, warps_through, kSamplingWarps - 1);
    count = __reduce_add_sync(kAllLanes, warps.y);
  }

  // Makes the summary that of the values from `new_floor` up.
  FIL_DEVICE void raise_floor(float new_floor) {
    floor = new_floor;
    has_second_sums_ = !has_second_sums_;  // Other blocks may still be reading the last ones.
    for_own_chunks(floor, [&](int chunk, const Tile& x) {
      uint32_t kept = 0;
      for (float value : x.items) kept += value >= floor;
      const float2 sum = {sum_of_weights(x, maxima()[chunk], floor),
                          float(__reduce_add_sync(kAllLanes, kept))};
      if (lane_id() == 0) sums()[chunk] = sum;
    });
    team.all_gather(params.block_chunks, sums(), nullptr);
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

  // The block draws a chunk by its weight. This is the last step that needs more than one warp.
  FIL_DEVICE int draw_chunk(uint64_t random) const {
    const float target = random_target(weight, random);
    float start = weight_before_;
    uint32_t found = 0;
    for_threads_chunks([&](int chunk) {
      const float here = weight_of(chunk);
      if (here > 0 && start < target) found = chunk;
      start += here;
    });
    return team.block_max({found}).x;
  }

  // Within a chunk, weights are relative to its own maximum, which keeps faint ones apart from 0.
  FIL_DEVICE Token draw_from(int chunk, uint64_t random) const {
    const Tile x = source.values(source.load(chunk), chunk);
    const WarpCdf cdf(x, floor, Weigher(maxima()[chunk], sharpness));
    const auto token = bits_as<Token>(cdf.draw(
        random, [&](int i) { return bits_as<uint64_t>(Token{token_at(chunk, i), x[i]}); }));
    return {token.id, cleaned(token.value)};
  }

  FIL_DEVICE Token first_largest() const {
    uint32_t first = UINT32_MAX;
    FIL_ROLLED
    for (int chunk = threadIdx.x; chunk < params.chunks; chunk += kSamplingThreads) {
      if (maxima()[chunk] == largest) first = min_of<uint32_t>(first, chunk);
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

  // Relative to the row's maximum.
  FIL_DEVICE float weight_of(int chunk) const {
    return __fmul_rn(sums()[chunk].x, weigher(Weigher(maxima()[chunk], sharpness).unit()));
  }

  // Those that reach the floor, of a run of chunks that this thread has to itself.
  template <class Visit>
  FIL_DEVICE void for_threads_chunks(Visit visit) const {
    const int run = ceil_div<unsigned>(params.chunks, kSamplingThreads);
    const int end = min_of<int>((threadIdx.x + 1) * run, params.chunks);
    FIL_ROLLED
    for (int chunk = threadIdx.x * run; chunk < end; ++chunk) {
      if (reaches(chunk, floor)) visit(chunk);
    }
  }

  FIL_DEVICE int entries() const { return params.block_chunks << params.log2_blocks; }

  FIL_DEVICE float* maxima() const {
    extern __shared__ float4 shared_summaries[];
    if (Source::kIsAligned || !params.summaries) return &shared_summaries->x;
    return params.summaries + int64_t{blockIdx.x} * entries() * (kSummaryBytes / sizeof(float));
  }

  // A weight relative to the chunk's maximum, and a count.
  FIL_DEVICE float2* sums() const {
    return reinterpret_cast<float2*>(maxima() + entries() * (has_second_sums_ ? 3 : 1));
  }

  bool has_second_sums_ = false;
  float group_maximum_, least_group_maximum_;
  float weight_before_;  // Of the chunks of all earlier threads.
};

}  // namespace flashinfer_lite
