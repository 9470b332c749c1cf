// The size of a cluster grid, which schedule/cluster_grid.h describes.
#pragma once

#include "ops/attention/plan/choice.h"
#include "ops/attention/schedule/cluster_grid.h"

namespace flashinfer_lite {

struct ClusterGrid {
  int tiles;  // The most that the batch could have, over all KV heads.
  int cluster, blocks;
  float largest_share;
};

// Nothing if it cannot serve the workload.
std::optional<ClusterGrid> cluster_grid(const Workload& workload, const Kernel& kernel,
                                        const Gpu& gpu);

}  // namespace flashinfer_lite
