// The kernels around a batch's attention: the first lists the requests with many rows, and the last
// completes the output.
#include "core/variant.h"
#include "device/batch_schedule.cuh"
#include "device/epilogue.cuh"
#include "device/logits.cuh"
#include "kernels/export.cuh"

namespace flashinfer_lite {
namespace {

constexpr int kValueDim = variant_of<AttentionVariant>(FLASHINFER_LITE_VARIANT).v_dim();
constexpr int kRowVectors = kValueDim / kMergeWidth;
constexpr int kThreads = kBatchStepThreads;

// Entries above, and items below, so that one atomic gives an entry its place and its first item.
using Tally = unsigned long long;

// A counting sort. The order within a bucket varies from run to run, but no result depends on it.
__global__ void __launch_bounds__(kThreads) list_work(const __grid_constant__ ListParams list) {
  __shared__ Tally total_cost, buckets[kWarpSize];
  const BatchParams& params = list.attention;
  const Batch& batch = params.batch;
  if (threadIdx.x < kWarpSize) total_cost = buckets[threadIdx.x] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  const Request first_request = load_request(params, threadIdx.x);
  for (int index = threadIdx.x; index < batch.list_merges; index += kThreads) {
    batch.merges[batch.share_merges + index].splits = 0;
  }
  ListEntry* entries = batch.list->entries();
  enum Stage { kAddUp, kCount, kPlace };
#pragma unroll 1
  for (int stage = kAddUp; stage <= kPlace; ++stage) {
#pragma unroll 1
    for (int index = threadIdx.x; index < batch.size; index += kThreads) {
      const Request request = index < kThreads ? first_request : load_request(params, index);
      if (stage == kAddUp) entries[index].first_item = INT32_MAX;
      if (!goes_to_list(params, request)) continue;
      const UnsplitWork work = listed_work(list, request);
      if (stage == kAddUp) {
        atomicAdd(&total_cost, work.cost());
        continue;
      }
      const int splits = listed_splits(list, work, total_cost);
      const int bucket = splits > 1 ? 0 : __clz(work.longest_keys | 1);
      const Tally before = atomicAdd(&buckets[bucket], (Tally{1} << 32) + work.blocks * splits);
      if (stage == kCount) continue;
      const int row_tiles = work.blocks / params.kv_heads;
      entries[before >> 32] = {
          int(before), request,
          item_grid(params.kv_heads, row_tiles, work, splits, 0, list.l2_bytes)};
    }
    __syncthreads();
    if (stage != kCount) continue;
    if (threadIdx.x < kWarpSize) {
      const Tally own = buckets[threadIdx.x];
      const uint32_t items = running_sum(uint32_t(own));
      buckets[threadIdx.x] = (Tally{running_sum(own >> 32)} << 32 | items) - own;
      if (threadIdx.x == kWarpSize - 1) *batch.list = {int(items), {list.workers, list.workers}};
    }
    __syncthreads();
  }
}

// Threads [first, first + step, ...) share the vectors of tokens that see no key.
FIL_DEVICE void write_without_keys(const BatchParams& params, int first_token, int end_token,
                                   bool takes_sinks, int first, int step) {
  const int64_t vectors = int64_t{end_token - first_token} * params.query_heads * kRowVectors;
#pragma unroll 1
  for (int64_t vector = first; vector < vectors; vector += step) {
    const int row = first_token * params.query_heads + vector / kRowVectors;
    const float sink = load_sink(params, row % params.query_heads, takes_sinks);
    RowWriter<kValueDim>(params, row, false)
        .write(vector % kRowVectors * kMergeWidth,
               sink == -kInfinity ? MergeState{} : MergeState{sink, 1});
  }
}

// Requests without keys, and tokens of no request. It also reports bad metadata.
FIL_DEVICE void write_idle_rows(const BatchParams& params) {
  const Batch& batch = params.batch;
  const int block = blockIdx.y * gridDim.x + blockIdx.x, blocks = gridDim.x * gridDim.y;
  const uint64_t begin = batch.q_indptr.at_or(0, 0);
  const uint64_t end = batch.q_indptr.at_or(batch.size, params.q_len);
#pragma unroll 1
  for (int first = block; first < batch.size; first += blocks * kWarpSize) {
    const Request request = load_request(params, first + blocks * lane_id());
    assert(request.q_len != kBadRequest &&
           "a request's queries, keys or mask lie outside their tensor");
    const bool is_idle = goes_to_shares(params, request) && request.kv_len == 0;
    for (unsigned idle = __ballot_sync(kAllLanes, is_idle); idle; idle &= idle - 1) {
      const int token = __shfl_sync(kAllLanes, request.q_start, __ffs(idle) - 1);
      const int tokens = __shfl_sync(kAllLanes, request.q_len, __ffs(idle) - 1);
      write_without_keys(params, token, token + tokens, true, threadIdx.x, kThreads);
    }
  }
  assert(begin <= end && end <= uint32_t(params.q_len) && "q_indptr lies outside q");
#pragma unroll 1
  for (int side = 0; side < 2; ++side) {
    write_without_keys(params, side ? end : 0, side ? params.q_len : begin, false,
                       block * kThreads + threadIdx.x, blocks * kThreads);
  }
}

// A tile whose keys were cut is merged by one block for each of its splits. A share has no block to
// spare for a pass that it only starts.
FIL_DEVICE void merge_tile(const BatchParams& params) {
  const Batch& batch = params.batch;
  if (blockIdx.x >= batch.share_merges + batch.list_merges) return;
  const Work work = batch.merges[blockIdx.x];
  if (work.splits <= 1) return;
  const int absent = blockIdx.x < batch.share_merges;
  const int helpers = (work.splits - absent) * gridDim.y;
  const int helper = (work.tile.split - absent) * gridDim.y + blockIdx.y;
  const int lanes_log2 = min_of(bit_width(ceil_div(work.splits, kMergeBatch) - 1), 5);
  const int threads = work.tile.rows * kRowVectors << lanes_log2;
  // Warp by warp, so that few vectors still spread over all helpers.
#pragma unroll 1
  for (int first = (threadIdx.x / kWarpSize * helpers + helper) * kWarpSize; first < threads;
       first += helpers * kThreads) {
    const unsigned thread = first + lane_id(), vector = thread >> lanes_log2;
    const int row = vector / kRowVectors, column = vector % kRowVectors * kMergeWidth;
    const PartialStates<kValueDim> states(params, work.first_state + row * work.splits, column);
    const MergeState state = states.merge(thread < threads ? work.splits : 0, 1 << lanes_log2);
    if (thread >= threads || thread != vector << lanes_log2) continue;
    const int index = output_row(params, work.request, work.tile.query(params, row));
    RowWriter<kValueDim>(params, index, false).write(column, state);
  }
}

__global__ void __launch_bounds__(kThreads)
    finish_batch(const __grid_constant__ BatchParams params) {
  // The call's first kernel has waited for all earlier ones, so its inputs can be trusted at once.
  let_next_kernel_start();
  write_idle_rows(params);
  wait_for_previous_kernel();
  merge_tile(params);
}

}  // namespace

FIL_EXPORT_KERNELS(list_work, finish_batch)

}  // namespace flashinfer_lite
