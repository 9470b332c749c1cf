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

// The whole block calls this.
FIL_DEVICE int64_t sum_over_block(int64_t value) {
  __shared__ int64_t sums[kThreads / kWarpSize];
  FIL_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  int64_t total = 0;
  for (int64_t sum : sums) total += sum;
  return total;
}

// Sorts a block's worth of requests at a time, which is enough to end on short items. Equally long
// ones may change places from run to run, but no result depends on that.
__global__ void __launch_bounds__(kThreads) list_work(const __grid_constant__ ListParams list) {
  struct Candidate {
    int keys, items;
  };
  __shared__ Candidate candidates[kThreads];
  __shared__ int listed, listed_items, slots;
  const BatchParams& params = list.attention;
  const Batch& batch = params.batch;
  ListEntry* entries = batch.list->entries();
  listed = listed_items = slots = 0;
  wait_for_previous_kernel();
  let_next_kernel_start();

  Request request{};
  UnsplitWork work;
  const auto look_at = [&](int index) {
    request = load_request(params, index);
    check_request(request);
    work = goes_to_list(params, request) ? listed_work(list, request) : UnsplitWork{};
  };
  int64_t own_cost = 0;
  bool has_shares = false;
#pragma unroll 1
  for (int index = threadIdx.x; index < batch.size; index += kThreads) {
    look_at(index);
    own_cost += work.cost();
    has_shares |= goes_to_shares(params, request);
    entries[index].first_item = INT32_MAX;
  }
  for (int index = threadIdx.x; index < batch.list_merges; index += kThreads) {
    batch.merges[batch.share_merges + index] = {};
  }
  const int64_t total_cost = sum_over_block(own_cost);

  int earlier = 0, earlier_items = 0;
#pragma unroll 1
  for (int first = 0; first < batch.size; first += kThreads) {
    if (batch.size > kThreads) look_at(first + threadIdx.x);
    const bool is_listed = goes_to_list(params, request);
    ListEntry entry{earlier_items, 0, request};
    Candidate own;
    int own_place;
    if (is_listed) {
      const int splits = listed_splits(list, work, total_cost);
      entry.grid = item_grid(params.kv_heads, work, splits, 0, list.l2_bytes);
      own = {entry.grid.splits.divide(work.longest_keys).quotient, work.blocks * splits};
      candidates[own_place = atomicAdd(&listed, 1) - earlier] = own;
      atomicAdd(&listed_items, own.items);
      if (splits > 1) entry.first_slot = atomicAdd(&slots, own.items);
    }
    __syncthreads();
    if (is_listed) {
      int rank = earlier;
      for (int place = 0; place < listed - earlier; ++place) {
        const Candidate other = candidates[place];
        if (other.keys - own.keys >= (place >= own_place)) ++rank, entry.first_item += other.items;
      }
      entries[rank] = entry;
    }
    earlier = listed, earlier_items = listed_items;
    __syncthreads();
  }
  has_shares = __syncthreads_or(has_shares);
  if (threadIdx.x == 0) *batch.list = {earlier_items, has_shares, {list.workers, list.workers}};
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
FIL_DEVICE void write_idle_rows(const BatchParams& params, int block, int blocks) {
  const Batch& batch = params.batch;
  const uint64_t begin = batch.q_indptr.at_or(0, 0);
  const uint64_t end = batch.q_indptr.at_or(batch.size, params.q_len);
#pragma unroll 1
  for (int first = block; first < batch.size; first += blocks * kWarpSize) {
    const Request request = load_request(params, first + blocks * lane_id());
    check_request(request);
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

// This block's part of merging a tile whose keys were cut. Once its addresses are known it calls
// wait(), which gives the true task. If that is another, nothing is written.
template <class Wait>
FIL_DEVICE void merge_tile(const BatchParams& params, const MergeTask& task, Wait wait) {
  const int helpers = (task.splits - task.first_helper) * gridDim.y;
  const int helper = (task.tile.split - task.first_helper) * gridDim.y + blockIdx.y;
  // Where there are vectors enough, each lane's neighbours read whole cache lines with it.
  const int vectors = task.tile.rows * kRowVectors;
  const int most_lanes_log2 = vectors > 2048 ? 2 : vectors > 1024 ? 3 : 5;
  const int lanes_log2 = min_of(bit_width(ceil_div(task.splits, kMergeBatch) - 1), most_lanes_log2);
  const unsigned threads = vectors << lanes_log2;
  // Warp by warp, so that few vectors still spread over all helpers.
  unsigned first = (threadIdx.x / kWarpSize * helpers + helper) * kWarpSize;
#pragma unroll 1
  do {
    const unsigned thread = first + lane_id(), vector = thread >> lanes_log2;
    const int row = vector / kRowVectors, column = vector % kRowVectors * kMergeWidth;
    const PartialStates<kValueDim> states(params, task.first_state + row * task.splits, column);
    const Request request{.q_start = task.q_start};
    const RowWriter<kValueDim> writer(
        params, pinned(output_row(params, request, task.tile.query(params, row))), false);
    const MergeTask truth = wait();
    const MergeState state = states.merge(thread < threads ? task.splits : 0, 1 << lanes_log2);
    if (truth != task) return;
    if (thread < threads && thread == vector << lanes_log2) writer.write(column, state);
  } while ((first += helpers * kThreads) < threads);
}

FIL_DEVICE MergeTask load_task(const Batch& batch) {
  const auto* words = reinterpret_cast<const uint4*>(batch.merges + blockIdx.x);
  return bits_as<MergeTask>(Vector<uint4, 2>{__ldcv(words), __ldcv(words + 1)});
}

// Before the wait a task is a guess, and may be anything.
FIL_DEVICE bool is_sound(const Batch& batch, const MergeTask& task) {
  const uint64_t states = uint64_t{uint32_t(task.splits)} * uint32_t(task.tile.rows);
  return task.splits > 1 && uint32_t(task.first_helper) <= 1 && task.tile.rows > 0 &&
         uint32_t(task.first_state) + states <= uint32_t(batch.states);
}

__global__ void __launch_bounds__(kThreads)
    finish_batch(const __grid_constant__ BatchParams params) {
  // The call's first kernel has waited for all earlier ones, so its inputs can be trusted at once.
  let_next_kernel_start();
  const Batch& batch = params.batch;
  const int merges = batch.share_merges + batch.list_merges;
  if (const int spare = gridDim.x - merges; blockIdx.x >= merges) {
    write_idle_rows(params, blockIdx.y * spare + blockIdx.x - merges, spare * gridDim.y);
    return wait_for_previous_kernel();
  }
  MergeTask task = load_task(batch), truth;
  bool has_waited = false;
  const auto wait = [&] {
    if (!has_waited) {
      wait_for_previous_kernel();
      truth = load_task(batch);
    }
    has_waited = true;
    return truth;
  };
  for (;; task = truth) {
    if (is_sound(batch, task)) merge_tile(params, task, wait);
    if (wait() == task) break;
  }
}

}  // namespace

FIL_EXPORT_KERNELS(list_work, finish_batch)

}  // namespace flashinfer_lite
