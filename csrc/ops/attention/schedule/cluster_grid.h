// The cluster grid, for a small batch with few rows. It splits each request by its true length, yet
// needs no combine kernel: a tile's splits are a power of two, and neighbours in one cluster.
// Blocks go to the most split requests first, which keeps every tile's blocks aligned within a
// cluster. The grid is as large as any lengths could need, and its last blocks usually have nothing
// to do.
#pragma once

#include "ops/attention/common/work.h"

namespace flashinfer_lite {

inline constexpr int kSplitClasses = 5;  // 1 to 16 splits.
inline constexpr int kClassBits = 12, kMostClusterGridBlocks = (1 << kClassBits) - 1;
// Up to so many keys, a split would save less than its merge costs.
inline constexpr int kFewestClusterSplitKeys = 64;

// `all_keys` is the sum over the batch's tiles. Returns the logarithm of a request's splits.
FIL_HOST_DEVICE int cluster_splits_log2(const Schedule& schedule, int keys, float all_keys) {
  float most_keys = max_of<float>(all_keys * schedule.largest_share, kFewestClusterSplitKeys);
  int splits_log2 = 0;
  FIL_UNROLL
  for (int power = 1; power < kSplitClasses; ++power, most_keys *= 2) {
    splits_log2 += keys > most_keys && 1 << power <= schedule.grid.splits.value();
  }
  return splits_log2;
}

// A split tile's blocks each have over half of the largest share, which bounds their number.
inline int most_cluster_grid_blocks(int tiles, int cluster, float largest_share) {
  return round_up(min_of(tiles * cluster, tiles + int(2 / largest_share) + 1), cluster);
}

// Numbers of blocks, with a field for each class of requests, so that one scan sums them all.
FIL_HOST_DEVICE uint64_t in_class(int splits_log2, int blocks) {
  return uint64_t(blocks) << splits_log2 * kClassBits;
}

// A request's first block, from the sums of in_class() over the requests before it and over all.
FIL_HOST_DEVICE int first_block(int splits_log2, uint64_t earlier, uint64_t all) {
  int first = earlier >> splits_log2 * kClassBits & kMostClusterGridBlocks;
  FIL_UNROLL
  for (int other = 1; other < kSplitClasses; ++other) {
    if (other > splits_log2) first += all >> other * kClassBits & kMostClusterGridBlocks;
  }
  return first;
}

}  // namespace flashinfer_lite
