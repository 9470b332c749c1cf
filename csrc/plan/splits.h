// Into how many parts to cut the keys, and where the parts meet again.
#pragma once

#include "core/attention_params.h"
#include "core/warp_tiling.h"
#include "plan/launch.h"

namespace flashinfer_lite {

inline constexpr int kMostSplits = kWarpSize * kMergeBatch;  // One trip of the merge kernel.

inline constexpr int kFewestSplitKeys = 256;  // With many rows.

struct Splitting {
  int splits = 1;
  SplitMerge merge = SplitMerge::kKernel;
};

// The work before it is split.
struct UnsplitWork {
  int blocks;
  int longest_keys, shortest_keys;  // That a block sees.
  int key_bytes;                    // Of one key and its value.
};

// Few rows: time is memory latency and bandwidth, so spread the keys over the SMs.
inline Splitting split_for_bandwidth(const UnsplitWork& work, const WarpTiling& tiling,
                                     bool may_cluster, const Gpu& gpu) {
  // Up to here a second launch would show in an eager call's time.
  constexpr int kOneLaunchKeys = 2048;
  // What an SM reads in the time that the second kernel takes.
  constexpr int kClusterBlockBytes = 128 << 10;
  // From here on, the last percent of bandwidth is worth more than a quick start.
  constexpr int kHalfGpuBytes = 96 << 20;
  const int keys = work.longest_keys, trip_keys = tiling.teams * tiling.tile_keys;
  const int trips = ceil_div(max_of(keys, 1), trip_keys);
  const auto splits_over = [&](int sms) {
    return clamp_to(sms / work.blocks, 1, min_of(trips, kMostSplits));
  };
  int splits = splits_over(gpu.sm_count);
  // The merge kernel's blocks crowd onto whichever SMs are idle, so a few idle ones are worst. Half
  // of them saturate memory too, unless they also widen fp8, and leave room to start the next call.
  const int half = splits_over(gpu.sm_count / 2);
  const int64_t bytes = int64_t{keys} * work.key_bytes * work.blocks;
  if (gpu.has_pdl() && splits * work.blocks < gpu.sm_count &&
      9 * half * work.blocks >= 4 * gpu.sm_count &&
      bytes <= (tiling.kv_bytes == 2 ? kHalfGpuBytes : kHalfGpuBytes / 12)) {
    splits = half;
  }
  if (!may_cluster) return {splits};

  // Pairs fit on any two SMs. Larger clusters leave gaps in each GPC, and past three quarters of
  // the SMs they would double up on some.
  const int room = max_of(gpu.sm_count * 3 / 4 / work.blocks, min_of(splits, 2));
  const int cluster = int(min_of(std::bit_floor(unsigned(room)),
                                 std::bit_ceil(unsigned(min_of(trips, gpu.largest_cluster())))));
  const bool is_short =
      keys <= kOneLaunchKeys || int64_t{keys} * work.key_bytes <= cluster * kClusterBlockBytes;
  return is_short || cluster >= splits ? Splitting{cluster, SplitMerge::kCluster}
                                       : Splitting{splits};
}

// Many rows: time is arithmetic, and splits must save more of it than their merge costs. `workers`
// items run at once. Costs are in the time that one takes for a key; they were fitted on an H100.
inline Splitting split_for_arithmetic(const UnsplitWork& work, int workers, int blocks_per_item) {
  constexpr float kItemCost = 128, kMergeCost = 200, kPartialCost = 4;
  constexpr int kMostWaves = 4;
  const auto cost = [&](int splits) {
    const float items = float(work.blocks) * splits, waves = std::ceil(items / workers);
    const float longest = float(work.longest_keys) / splits + kItemCost;
    const float mean = 0.5f * (float(work.longest_keys) + work.shortest_keys) / splits + kItemCost;
    return max_of(longest, waves * mean) +
           (splits > 1 ? kMergeCost + kPartialCost * items * blocks_per_item : 0);
  };
  int best = 1;
  for (int waves = 1; waves <= kMostWaves && work.longest_keys >= 2 * kFewestSplitKeys; ++waves) {
    const int splits =
        clamp_to(min_of(waves * workers / work.blocks, work.longest_keys / kFewestSplitKeys), 1,
                 kMostSplits);
    if (cost(splits) < cost(best)) best = splits;
  }
  return {best};
}

}  // namespace flashinfer_lite
