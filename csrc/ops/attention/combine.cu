// The last kernel of a batch under stream-K or a work list. It combines the tiles whose keys were
// split, writes the rows that see no key, and reports bad metadata. For a shared level, it also
// merges in the results of the requests' own keys.
#include "base/elements.cuh"
#include "base/export.cuh"
#include "ops/attention/common/idle_rows.cuh"
#include "ops/attention/schedule/stream_k.h"
#include "ptx/compiler_hints.cuh"
#include "ptx/pdl.cuh"

namespace flashinfer_lite {
namespace {

constexpr int kValueDim = FLASHINFER_LITE_VARIANT;
constexpr int kRowVectors = kValueDim / kMergeWidth;
constexpr int kThreads = kCombineThreads;

// Those of stream-K's requests without keys, and of padding tokens.
FIL_DEVICE void write_idle_rows(const BatchParams& params, int block, int blocks) {
  const Batch& batch = params.batch;
  FIL_ROLLED
  for (int first = block; first < batch.size; first += blocks * kWarpSize) {
    const Request request = load_request(params, first + blocks * lane_id());
    check(request.q_len != kBadRequest, params);
    const bool is_idle = goes_to_stream_k(params, request) && request.kv_len == 0;
    for (unsigned idle = __ballot_sync(kAllLanes, is_idle); idle; idle &= idle - 1) {
      const int token = __shfl_sync(kAllLanes, request.q_start, __ffs(idle) - 1);
      const int tokens = __shfl_sync(kAllLanes, request.q_len, __ffs(idle) - 1);
      write_without_keys<kValueDim>(params, {.q_len = tokens, .q_start = token}, true, threadIdx.x,
                                    kThreads);
    }
  }
  // Other blocks check the requests, perhaps only after this one has written.
  const auto [begin, end] = query_span(params);
  check(begin <= end && end <= uint32_t(params.q_len), params);
  if (batch.is_shared_level) return;
  write_padding_tokens<kValueDim>(params, block * kThreads + threadIdx.x, blocks * kThreads);
}

// The state of an output vector that an earlier kernel of the call has written.
FIL_DEVICE MergeState written_state(const BatchParams& params, int row, int column) {
  const float2 stats = __ldcg(reinterpret_cast<const float2*>(params.row_stats) + row);
  const uint2 pairs = __ldcg(static_cast<const uint2*>(params.out) + int64_t{row} * kRowVectors +
                             column / kMergeWidth);
  const auto unnormalised = [&](uint32_t pair) {
    const float2 values = params.out_type == DType::kFloat16 ? unpack<DType::kFloat16>(pair)
                                                             : unpack<DType::kBFloat16>(pair);
    return float2{values.x * stats.y, values.y * stats.y};
  };
  const float2 low = unnormalised(pairs.x), high = unnormalised(pairs.y);
  return state_from(stats, {low.x, low.y, high.x, high.y});
}

// This block's part of combining a tile, by a task that was read speculatively. Once the addresses
// are known it calls wait(), which does the PDL wait and returns the verified task. If that is
// another, nothing is written.
template <bool kJoins, class Wait>
FIL_DEVICE void combine_tile(const BatchParams& params, const CombineTask& task, Wait wait) {
  const int parts = task.parts * gridDim.y, part = task.part * gridDim.y + blockIdx.y;
  const QTile tile{.kv_head = task.kv_head, .first_row = task.first_row, .rows = task.rows};
  // With many vectors, fewer lanes share the splits of each, so that a warp reads whole cache
  // lines.
  const int vectors = task.rows * kRowVectors;
  const int most_lanes_log2 = vectors > 2048 ? 2 : vectors > 1024 ? 3 : 5;
  const int lanes_log2 = min_of(bit_width(ceil_div(task.splits, kMergeBatch) - 1), most_lanes_log2);
  const unsigned threads = vectors << lanes_log2;
  // Warp by warp, so that few vectors still spread over all parts.
  unsigned first = (threadIdx.x / kWarpSize * parts + part) * kWarpSize;
  FIL_ROLLED
  do {
    const unsigned thread = first + lane_id(), vector = thread >> lanes_log2;
    const int row = vector / kRowVectors, column = vector % kRowVectors * kMergeWidth;
    const PartialStates<kValueDim> states(params, task.first_state + row * task.splits, column);
    const QueryRow query = tile.query(params, row);
    const int out_row = compute_now(output_row(params, {.q_start = task.q_start}, query));
    const bool writes = thread < threads && thread == vector << lanes_log2;
    const CombineTask verified = wait();
    if constexpr (!kJoins) {
      const MergeState state = states.merge(thread < threads ? task.splits : 0, 1 << lanes_log2);
      if (verified != task) return;
      if (writes) RowWriter<kValueDim>(params, out_row, false).write(column, state);
    } else {
      if (verified != task) return;
      const bool* token_joins = params.batch.token_joins;
      const bool joins = !token_joins || token_joins[task.q_start + query.token];
      const MergeState own = written_state(params, out_row, column);
      const MergeState shared = states.merge(thread < threads ? task.splits : 0, 1 << lanes_log2);
      if (writes && joins)
        RowWriter<kValueDim>(params, out_row, false)
            .template write<false>(column, merge({own, shared}));
    }
  } while ((first += parts * kThreads) < threads);
}

FIL_DEVICE CombineTask load_task(const Batch& batch) {
  const auto* words = reinterpret_cast<const uint4*>(batch.combine_tasks + blockIdx.x);
  return bits_as<CombineTask>(Vector<uint4, 2>{__ldcv(words), __ldcv(words + 1)});
}

// Before the PDL wait, a task may be anything. This keeps its addresses within scratch memory.
FIL_DEVICE bool is_sound(const Batch& batch, const CombineTask& task) {
  const uint64_t states = uint64_t{uint32_t(task.splits)} * uint32_t(task.rows);
  return task.splits > !batch.is_shared_level && uint32_t(task.parts - 1) < gridDim.x &&
         task.rows > 0 && uint32_t(task.first_state) + states <= uint32_t(batch.states);
}

template <bool kJoins>
__global__ void __launch_bounds__(kThreads)
    attention_combine_batch(const __grid_constant__ BatchParams params) {
  // The call's first kernel has passed its PDL wait, so the call's inputs can be trusted at once.
  pdl_launch_dependents();
  const Batch& batch = params.batch;
  const int tasks = batch.stream_k_tasks + batch.list_tasks;
  if (const int spare = gridDim.x - tasks; blockIdx.x >= tasks) {
    write_idle_rows(params, blockIdx.y * spare + blockIdx.x - tasks, spare * gridDim.y);
    return pdl_wait();
  }
  CombineTask task = load_task(batch), verified;
  bool has_waited = false;
  const auto wait = [&] {
    if (!has_waited) {
      pdl_wait();
      verified = load_task(batch);
    }
    has_waited = true;
    return verified;
  };
  for (;; task = verified) {
    if (is_sound(batch, task)) combine_tile<kJoins>(params, task, wait);
    if (wait() == task) break;
  }
}

}  // namespace

FIL_EXPORT_KERNELS(attention_combine_batch<false>, attention_combine_batch<true>)

}  // namespace flashinfer_lite
