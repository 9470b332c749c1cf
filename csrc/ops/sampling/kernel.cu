// Sampling, softmax and the filters. A block, or a cluster of them, takes one row. It summarises
// the row in one pass, and then reads again only what the summary leaves open.
#include "base/export.cuh"
#include "ops/sampling/chain.cuh"
#include "ops/sampling/write_row.cuh"
#include "ptx/pdl.cuh"

namespace flashinfer_lite {
namespace {

template <bool kAligned>
FIL_DEVICE RowSource<kAligned> input_row(const SamplingParams& params, int row) {
  return {static_cast<const Element<kInput>*>(params.input.data) +
              params.axes.offset(params.input, row),
          params.input.column_stride, params.vocabulary};
}

// The start of this block's chunks.
template <class Row>
FIL_DEVICE void prefetch_row(const Row& row) {
  const auto [begin, end] = row.own_chunks();
  const int token = begin * kChunkTokens + threadIdx.x * (kCacheLine / bytes_of(kInput));
  if (token < min_of(end * kChunkTokens, row.source.tokens)) prefetch_l2(row.source.address(token));
}

template <class Row>
FIL_DEVICE void stop_at_nan(const Row& row, int input_row) {
  const int end = min_of(row.own_chunks().end * kChunkTokens, row.source.tokens);
  FIL_ROLLED
  for (int token = row.own_chunks().begin * kChunkTokens + threadIdx.x; token < end;
       token += kSamplingThreads) {
    if (isnan(row.source.at(token))) {
      stop(row.params.fault, {IndexArgument::kCheckNan, 0, token, input_row});
    }
  }
}

template <class Row>
FIL_DEVICE void write_token(const Row& row, const Drawn& drawn, int output_row) {
  const SamplingParams& params = row.params;
  params.tokens.store(output_row, drawn.token.id);
  if (!kLogits && params.valid) params.valid[output_row] = row.is_valid();
  const auto log_share = [&](float weight) {
    const float log2_share = row.weigher.log2_weight(drawn.token.value) - log2f(weight);
    return row.is_valid() ? log2_share * (1 / kLog2E) : NAN;
  };
  if (kLogits && params.logprob) params.logprob[output_row] = log_share(drawn.whole_weight);
  if (kLogits && params.kept_logprob)
    params.kept_logprob[output_row] = log_share(drawn.kept_weight);
}

template <bool kAligned>
FIL_DEVICE void process_row(const SamplingParams& params, Team& team, int output_row) {
  __shared__ FilterMemory memory;
  __shared__ RowSettings settings;
  memory.shortlist.clear();
  // Before the PDL wait, the row is taken to be the one that `indices` names now.
  const auto input_index = [&] { return params.indices.at_or(output_row, output_row); };
  uint32_t input = min_of<uint64_t>(input_index(), max_of(params.input_rows - 1, 0));
  SummarisedRow row(params, team, input_row<kAligned>(params, input));
  row.source.data = pinned(row.source.data);
  if (params.input_rows > 0) prefetch_row(row);
  const char* setting = threadIdx.x < kSettings
                            ? SettingsReader(params, input, output_row).address(threadIdx.x)
                            : nullptr;
  if (setting) prefetch_l2(setting);
  pdl_wait();
  pdl_launch_dependents();

  if (setting) prefetch_l1(setting);  // Most are needed only after the first pass.
  if (kVariant.task == SamplingTask::kDraw && params.indices) {
    const Index index = input_index();
    if (index >= uint64_t(params.input_rows)) {
      stop(params.fault, {IndexArgument::kIndices, 0, output_row, params.indices.with_sign(index),
                          0, params.input_rows - 1});
    }
    row.source = input_row<kAligned>(params, input = index.low);
  }
  if (kVariant.task == SamplingTask::kDraw && params.check_nan) stop_at_nan(row, input);
  const SettingsReader reader(params, input, output_row);
  const float temperature = kLogits ? reader.number(kTemperature) : 1;
  row.summarise_own_chunks(SettingsReader::sharpness(temperature));
  // The last warp has the fewest chunks.
  if (threadIdx.x == kSamplingThreads - 1) settings = reader.read();
  row.share_summary();
  if constexpr (kVariant.task == SamplingTask::kWriteRow) {
    const RowWriter<kAligned> write(params, output_row);
    if (kLogits && params.is_softmax) return write_softmax(row, write);
    write_filtered(row, settings, memory, write);
  } else {
    const Drawn drawn = draw(row, settings, memory);
    if (team.rank == 0 && threadIdx.x == 0) write_token(row, drawn, output_row);
  }
}

}  // namespace

template <bool kAligned>
static __global__ void __launch_bounds__(kSamplingThreads, kAligned ? 2 : 1)
    sampling(const __grid_constant__ SamplingParams params) {
  const int output_row = blockIdx.x >> params.log2_blocks;
  Team team(params.log2_blocks);
  if constexpr (kVariant.task == SamplingTask::kVerifyChain) {
    pdl_wait();
    pdl_launch_dependents();
    verify_chain<kAligned>(params, team, output_row);
  } else {
    process_row<kAligned>(params, team, output_row);
  }
}

FIL_EXPORT_KERNELS(sampling<true>, sampling<false>)

}  // namespace flashinfer_lite
