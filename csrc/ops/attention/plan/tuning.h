// The constants of the host's planner, measured on an H100 at head dim 128 unless called a guess.
// Those by which the device splits a request's keys are in schedule/item_grid.h.
#pragma once

namespace flashinfer_lite {

// What a kernel takes under a schedule. These were fitted together, by least squares, to the time
// of every candidate on 437 random steps in a CUDA graph, and predict a time to about 15%.
struct KernelCost {
  float start_us;  // Once for a call.
  float item_us;   // For each work item: its queries, its first tile's latency and its epilogue.
  float key_ns;    // For each key of an item, on one SM.
};
inline constexpr KernelCost kFewRowsCost{0.0f, 3.2f, 4.1f};
inline constexpr KernelCost kStreamKCost{2.4f, 2.3f, 5.6f};
inline constexpr KernelCost kWarp64RowsCost{0.4f, 3.9f, 11.3f};
inline constexpr KernelCost kHopper64RowsCost{2.5f, 2.3f, 6.5f};
inline constexpr KernelCost kHopper128RowsCost{2.0f, 2.9f, 9.1f};
inline constexpr KernelCost kHopperPairCost{2.3f, 2.5f, 9.0f};  // 256 rows on two SMs.
// Stream-K's constants, and the next four, also minimise the time lost by wrong choices on 392
// steps.
inline constexpr float kMetadataUs = 1.7f;      // To find a request of a batch.
inline constexpr float kWorkListUs = 3.15f;     // To list all of them.
inline constexpr float kListKernelUs = 2.5f;    // More, where a kernel of its own does that.
inline constexpr float kSecondKernelUs = 3.2f;  // For one that takes the decodes beside a list.
inline constexpr float kCombineUs = 1.1f;       // For a kernel that combines splits.
inline constexpr float kBytesPerUs = 3.15e6f;   // From DRAM.
inline constexpr float kRereadShare = 0.1f;  // Of that time, for a key that another tile reads too.
// The part of the shorter of arithmetic and memory time that the longer does not hide.
inline constexpr float kUnhiddenShare = 0.38f;

// These are ratios of long prefills, and the time of a launch that has little to do.
inline constexpr float kWideningSlowdown = 1.4f;         // fp8 or RoPE in the many-row warp kernel.
inline constexpr float kHopperWideningSlowdown = 1.25f;  // Of both K and V.
inline constexpr float kShortPagesSlowdown = 1.25f;      // cp.async in place of TMA.
inline constexpr float kMaskSlowdown =
    2;  // A guess, for a custom mask in the many-row warp kernel.
inline constexpr float kPrepassUs = 2.5f;

// Under a table far wider than its requests, the earlier keys that each is taken to have. Values
// from 512 to 2048 choose within 1% of each other.
inline constexpr int kUsualContextKeys = 512;
// In a skewed batch, one request has up to so many. That batch's time counts with this exponent.
// Both were chosen on the same 392 steps.
inline constexpr int kLongContextKeys = 32768;
inline constexpr float kSkewWeight = 0.6f;

// What DRAM delivers between the end of one kernel's loads and the start of the next one's.
inline constexpr int kPrefetchBytes = 4 << 20;

// Splitting the keys of few rows.
// Up to so many keys, a second launch would show in an eager call's time.
inline constexpr int kOneLaunchKeys = 2048;
// What an SM reads in the time that a combine kernel takes.
inline constexpr int kClusterBlockBytes = 128 << 10;
// Up to so many bytes of 16-bit or fp8 K and V, half of the SMs finish as soon as all of them.
inline constexpr int kHalfGpuBytes = 96 << 20, kHalfGpuFp8Bytes = 8 << 20;

// Splitting the keys of many rows.
// Up to so many keys in a batch, splits could save no more than their combine kernel costs.
inline constexpr int kLongestUnsplitKeys = 1024;
// Past so many waves of blocks, a last wave that is not full matters less than the splits cost.
inline constexpr int kMostSplitWaves = 4;

// From so many (request, KV head) pairs for each SM, the start of each item matters more than its
// keys. A second block on an SM then hides that latency, which the Hopper kernel cannot.
inline constexpr int kManyItemsPerSm = 4;
// From so many, stream-K runs two blocks on each SM.
inline constexpr float kTwoBlockItemsPerSm = 1.5f;

// A cluster grid splits a tile that has more than so many times an SM's fair part of the keys.
inline constexpr float kLargestFairParts = 2;
// The part of the SMs with which one long request can read at DRAM's speed.
inline constexpr float kSaturatingShare = 0.45f;
// With more tiles than these, a cluster has at most so many blocks.
inline constexpr int kMostTilesInLargeClusters = 16, kSmallCluster = 4;

// A guess at what stream-K takes of an SM beside a shared level, in the unit of kItemCost: for each
// key, and for each request and KV head.
inline constexpr float kKeyCostBesideLevel = 0.7f, kItemCostBesideLevel = 150;

}  // namespace flashinfer_lite
