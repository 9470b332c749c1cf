// Copies Q, K and V to 16 bits, with RoPE on Q and K if the variant has it.
#include "core/convert_params.h"
#include "device/logits.cuh"
#include "device/rope.cuh"
#include "kernels/export.cuh"

namespace flashinfer_lite {
namespace {

constexpr AttentionVariant kVariant = variant_of<AttentionVariant>(FLASHINFER_LITE_VARIANT);
constexpr DType kTo = converted_type(kVariant);

template <DType kFrom, int kWidth>
FIL_DEVICE Vector<float2, kWidth / 2> widen(const Vector<Element<kFrom>, kWidth>& elements) {
  if constexpr (is_fp8(kFrom)) {
    const auto words = bits_as<Vector<uint32_t, kWidth / 4>>(elements);
    Vector<float2, kWidth / 2> pairs;
    FIL_UNROLL
    for (int i = 0; i < kWidth / 2; ++i) {
      pairs[i] = unpack<DType::kFloat16>(widen_fp8<kFrom, false>(words[i / 2])[i % 2]);
    }
    return pairs;
  } else {
    return bits_as<Vector<float2, kWidth / 2>>(to_floats<kFrom>(elements));
  }
}

struct Rows {
  const HeadRows &from, &to;
  const TokenRuns& runs;
  int heads;
  KeyRange tokens;
  int first_position;
};

template <DType kFrom, int kDim, bool kRotates>
FIL_DEVICE void convert_rows(const Rows& rows, const RopeTurns& rope, int block) {
  constexpr int kWidth = convert_width(kDim), kRowThreads = kDim / 2 / kWidth;
  using Source = Vector<Element<kFrom>, kWidth>;
  using Target = Vector<Element<kTo>, kWidth>;
  const uint64_t thread = uint64_t(block) * kConvertThreads + threadIdx.x;
  const unsigned piece = thread % kRowThreads, head_sets = ceil_div(rows.heads, kConvertHeads);
  const int token = unsigned(thread / kRowThreads) / head_sets;
  const int first_head = unsigned(thread / kRowThreads) % head_sets * kConvertHeads;
  if (!rows.tokens.contains(token)) return;

  const int64_t gaps = rows.runs.length.divide(token).quotient * rows.runs.gap;
  Source halves[kConvertHeads][2];
  FIL_UNROLL
  for (int h = 0; h < kConvertHeads; ++h) {
    const auto* row = reinterpret_cast<const Source*>(
        rows.from.row(token, min_of(first_head + h, rows.heads - 1)) + gaps);
    halves[h][0] = row[piece];
    halves[h][1] = row[piece + kRowThreads];
  }
  float2 turns[kWidth];
  if constexpr (kRotates) {
    FIL_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      const float2 turn =
          rotation_at(rope_frequency(rope, piece * kWidth + i), rows.first_position + token);
      turns[i] = {turn.x * kRopeShrink, turn.y * kRopeShrink};
    }
  }
  FIL_UNROLL
  for (int h = 0; h < kConvertHeads; ++h) {
    if (first_head + h >= rows.heads) break;
    auto low = bits_as<Vector<float, kWidth>>(widen<kFrom>(halves[h][0]));
    auto high = bits_as<Vector<float, kWidth>>(widen<kFrom>(halves[h][1]));
    if constexpr (kRotates) {
      FIL_UNROLL
      for (int i = 0; i < kWidth; ++i) rotate(low[i], high[i], turns[i]);
    }
    auto* row = reinterpret_cast<Target*>(const_cast<char*>(rows.to.row(token, first_head + h)));
    row[piece] = from_floats<kTo>(low);
    row[piece + kRowThreads] = from_floats<kTo>(high);
  }
}

__global__ void __launch_bounds__(kConvertThreads)
    convert(const __grid_constant__ ConvertParams params) {
  const AttentionParams& source = params.source;
  const auto [q_end, k_end, v_end] = params.block_ends;
  const int block = blockIdx.x;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Request request = load_request(source);
  const KeyRange keys{visible_keys(source, request, 0).begin - kConvertMargin, request.kv_len};
  if (block < q_end) {
    convert_rows<kVariant.q, kVariant.qk_dim(), kVariant.rope>({source.q,
                                                                params.q,
                                                                params.runs[0],
                                                                source.query_heads,
                                                                {0, request.q_len},
                                                                request.position(0)},
                                                               source.rope, block);
  } else if (block < k_end) {
    convert_rows<kVariant.kv, kVariant.qk_dim(), kVariant.rope>(
        {source.k, params.k, params.runs[1], source.kv_heads, keys}, source.rope, block - q_end);
  } else {
    convert_rows<kVariant.kv, kVariant.v_dim(), false>(
        {source.v, params.v, params.runs[2], source.kv_heads, keys}, source.rope, block - k_end);
  }
}

}  // namespace

FIL_EXPORT_KERNELS(convert)

}  // namespace flashinfer_lite
