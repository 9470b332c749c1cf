// All that lies between a QKV projection and attention. Each head of q, k and v is read once, may
// get an RMSNorm and a rotation, and is written to an output, to a paged cache, or to both.
#include "base/approximate.h"
#include "base/export.cuh"
#include "base/rounding.cuh"
#include "base/squares.cuh"
#include "ops/rope/angles.cuh"
#include "ops/rope/slots.cuh"
#include "ptx/compiler_hints.cuh"
#include "ptx/reduce.cuh"

namespace flashinfer_lite {
namespace {

constexpr RopeVariant kVariant = variant_of<RopeVariant>(FLASHINFER_LITE_VARIANT);
constexpr DType kInput = kVariant.input, kCache = kVariant.cache, kWeight = kVariant.weight;
constexpr bool kRotates = kVariant.angles != RopeAngles::kNone;
constexpr bool kNormalises = kWeight != DType::kOther;
constexpr bool kOnlyStores = !kRotates && !kNormalises;
constexpr bool kMayStore = kVariant.angles != RopeAngles::kComputed;
// With four blocks, the norm's longer arithmetic leaves too few loads in flight. Five are a tenth
// faster on many tokens, although a few values then spill. Other types would spill more.
constexpr int kBlocksPerSm = kNormalises && bytes_of(kInput) == 2 && kCache == kInput ? 5 : 4;
constexpr int kVectorWidth = rope_vector_width(kInput);

// Consecutive heads of one token, from some column on.
template <DType kType, int kWidth>
struct Heads {
  Element<kType>* data;
  int64_t head_stride, column_stride;

  FIL_DEVICE Heads(const TokenHeads& tensor, int token, int first_head, int first_column)
      : head_stride(tensor.head_stride), column_stride(kWidth == 1 ? tensor.column_stride : 1) {
    data = pinned(static_cast<Element<kType>*>(tensor.data) + token * tensor.token_stride +
                  first_head * head_stride + first_column * column_stride);
  }

  FIL_DEVICE Packed<kType, kWidth>& at(int head, int column) const {
    return *reinterpret_cast<Packed<kType, kWidth>*>(data + head * head_stride +
                                                     column * column_stride);
  }

  FIL_DEVICE void store(int head, int column, const Vector<float, kWidth>& values) const {
    at(head, column) = bits_as<Packed<kType, kWidth>>(round_to<kType>(values));
  }
};

// Two vectors of a head, chosen so that they hold both elements of each of their pairs: one from
// each half of the rotated columns. The other columns are shared out in the same way.
template <int kWidth>
struct Piece {
  int column, distance;  // Of the first vector, and from there to the second.
  int vectors;           // Fewer than two at the end of a head.
  bool rotates;

  static FIL_DEVICE int count(const RopeOperand& operand) {
    return ceil_div<unsigned>(operand.width, 2 * kWidth);
  }

  FIL_DEVICE Piece(const RopeOperand& operand, int rotary_dim, int index, bool interleave) {
    const int half = kRotates ? rotary_dim >> 1 : 0;
    rotates = index * kWidth < half;
    column = index * kWidth + (rotates ? 0 : half);
    distance = rotates ? half : count(operand) * kWidth - half;
    if (kWidth == 1 && rotates && interleave) column = 2 * index, distance = 1;
    vectors = no_hoist(index >= count(operand) ? 0 : column + distance < operand.width ? 2 : 1);
    // A missing vector is loaded all the same, which spares every lane a branch.
    if (vectors < 1) column = 0;
    distance = no_hoist(vectors < 2 ? 0 : distance);
  }

  FIL_DEVICE PairRuns<kWidth> pairs(bool interleave) const {
    return {column >> interleave, interleave ? distance >> 1 : kWidth / 2};
  }
};

template <int kWidth>
FIL_DEVICE void rotate_piece(Vector<float, kWidth> (&x)[2], const Vector<float2, kWidth>& rotations,
                             bool interleave) {
  if (kWidth > 1 && interleave) {
    FIL_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      Vector<float, kWidth>& vector = x[2 * i / kWidth];
      rotate(vector[2 * i % kWidth], vector[(2 * i + 1) % kWidth], rotations[i]);
    }
  } else {
    FIL_UNROLL
    for (int i = 0; i < kWidth; ++i) rotate(x[0][i], x[1][i], rotations[i]);
  }
}

// A lane's share of a head's squares, for the paths that loop. It takes the same pieces in the same
// order as a lane that holds its vectors, so that the alignment changes no bit.
template <int kWidth>
FIL_DEVICE float lane_squares(const RopeOperand& operand, const Heads<kInput, kWidth>& in, int lane,
                              int lanes) {
  const auto vector_squares = [&](int first) {
    float sum = 0;
    FIL_UNROLL
    for (int i = 0; i < kVectorWidth; i += kWidth) {
      if (first + i >= operand.width) continue;
      sum = add_squares(sum, unpack_floats<kInput, kWidth>(in.at(0, first + i)));
    }
    return sum;
  };
  const int rotary_dim = operand.rotary_dim & -(2 * kVectorWidth);  // In whole pieces.
  float squares = 0;
  FIL_ROLLED
  for (int index = lane; index < Piece<kVectorWidth>::count(operand); index += lanes) {
    const Piece<kVectorWidth> piece(operand, rotary_dim, index, false);
    const float second = vector_squares(piece.column + piece.distance);
    squares += vector_squares(piece.column) + (piece.vectors > 1 ? second : 0);
  }
  return squares;
}

// x / scale. The product with the reciprocal alone would break ties between two fp8 values the
// other way, so one Newton step refines it, unless x is infinite.
template <int kWidth>
FIL_DEVICE Vector<float, kWidth> divided(Vector<float, kWidth> x, float scale) {
  const float reciprocal = __fdividef(1, scale);
  for (float& value : x.items) {
    const float quotient = value * reciprocal;
    const float refined = fmaf(fmaf(-quotient, scale, value), reciprocal, quotient);
    value = isnan(refined) ? quotient : refined;
  }
  return x;
}

}  // namespace

// A lane takes one piece of each of kHeads heads or, with kLoops, as many pieces as the width
// needs.
template <int kElements, int kHeadCount, bool kHasLoop>
struct RopePath {
  static constexpr int kWidth = kElements, kHeads = kHeadCount;
  static constexpr bool kLoops = kHasLoop;
  // In a large grid, most blocks start after the previous kernel has ended.
  static constexpr bool kSpeculates = kHeads == 1 && !kLoops;
};
struct OneHeadALane : RopePath<kVectorWidth, 1, false> {};
struct ManyHeadsALane : RopePath<kVectorWidth, kManyHeads, false> {};
struct LoopOverVectors : RopePath<kVectorWidth, 1, true> {};
struct LoopOverElements : RopePath<1, 1, true> {};

template <class Path>
static __global__ void __launch_bounds__(kRopeThreads, Path::kLoops ? 4 : kBlocksPerSm)
    rope_append(const __grid_constant__ RopeParams params) {
  constexpr int kWidth = Path::kWidth, kHeads = Path::kHeads;
  using Angles = std::conditional_t<
      kVariant.angles == RopeAngles::kTable, TableAngles<kWidth, kVariant.table, Path::kSpeculates>,
      std::conditional_t<kRotates, ComputedAngles<kWidth, !Path::kLoops, Path::kSpeculates>,
                         NoAngles>>;

  const int lanes = 1 << params.log2_lanes, lane = threadIdx.x & (lanes - 1);
  const auto [own_token, group] = params.groups_per_token.divide(
      blockIdx.x * (kRopeThreads >> params.log2_lanes) + (threadIdx.x >> params.log2_lanes));
  const int token = min_of(own_token, params.tokens - 1);
  const RopeOperand& operand = params.operands[(group >= params.operands[1].first_group) +
                                               (group >= params.operands[2].first_group)];
  const int first_head = (group - operand.first_group) * kHeads;
  const int heads = kHeads == 1 ? 1 : operand.heads - first_head;
  const bool normalises = kNormalises && operand.weight;
  const bool stores = kMayStore && operand.cache.data;
  const TokenHeads weight_row{const_cast<void*>(operand.weight), 0, 0, operand.weight_stride};

  if (const int column = lane * (kCacheLine / bytes_of(kInput));
      kWidth > 1 && column < operand.width) {
    const auto prefetch = [&](int token) {
      const Heads<kInput, kWidth> in(operand.in, token, first_head, column);
      FIL_UNROLL
      for (int head = 0; head < kHeads; ++head) {
        if (head < heads) prefetch_l2(&in.at(head, 0));
      }
    };
    if (Path::kSpeculates || token < params.tokens_ahead) prefetch(token);
    if (!Path::kSpeculates && token < params.tokens - params.tokens_ahead) {
      prefetch(token + params.tokens_ahead);
    }
    if (normalises && token == 0 && first_head == 0) {
      prefetch_l2(Heads<kWeight, kWidth>(weight_row, 0, 0, column).data);
    }
  }
  SlotLookup<kOnlyStores, Path::kSpeculates> slot_lookup(params, token);
  Angles angles(params, token, group == 0);
  if (own_token >= params.tokens) return;

  // The fused operation is spelt out, since the compiler would choose it for some paths only.
  const auto norm_factor = [&](float squares) {
    return rsqrtf(fmaf(sum_over_lanes(squares, lanes), fast_reciprocal(operand.width), params.eps));
  };
  if (Path::kSpeculates && params.releases_early) pdl_launch_dependents();
  const auto wait = [] {
    pdl_wait();
    pdl_launch_dependents();
  };
  float factor;
  const auto process = [&](const Piece<kWidth>& piece) {
    const Heads<kInput, kWidth> in(operand.in, token, first_head, piece.column);
    const Heads<kWeight, kWidth> weight(weight_row, 0, 0, piece.column);
    const Heads<kInput, kWidth> out(operand.out, token, first_head, piece.column);
    Heads<kCache, kWidth> cache(operand.cache, 0, first_head, piece.column);
    if constexpr (kRotates) angles.choose(piece.pairs(params.interleave));
    if (!Path::kLoops) wait();

    // Every load is issued before any of them is waited for.
    Packed<kInput, kWidth> elements[kHeads][2];
    Packed<kWeight, kWidth> weights[2];
    FIL_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      FIL_UNROLL
      for (int half = 0; half < 2; ++half) {
        elements[head][half] = in.at(head < heads ? head : 0, half * piece.distance);
      }
    }
    angles.read_position();
    if (kMayStore) slot_lookup.read();
    if (normalises) weights[0] = weight.at(0, 0), weights[1] = weight.at(0, piece.distance);
    float scales[kHeads];
    FIL_UNROLL
    for (int head = 0; head < kHeads && kCache != kInput; ++head) {
      const DeviceFactor& scale = operand.device_scale;
      scales[head] = operand.host_scale;
      if (scale.data && head < heads) {
        scales[head] = scale.data[(first_head + head) * scale.kv_head_stride];
      }
    }
    Vector<float2, kWidth> rotations;
    bool rotates = false;
    if constexpr (kRotates) rotates = piece.rotates && angles.load(rotations);
    const Slot slot = stores ? slot_lookup.checked() : Slot{};
    cache.data += slot.page * operand.page_stride + slot.offset * operand.cache.token_stride;

    FIL_UNROLL
    for (int head = 0; head < kHeads; ++head) {
      Vector<float, kWidth> x[2] = {unpack_floats<kInput, kWidth>(elements[head][0]),
                                    unpack_floats<kInput, kWidth>(elements[head][1])};
      if constexpr (kNormalises) {
        if (!Path::kLoops) {
          factor = norm_factor((piece.vectors > 0 ? add_squares(0, x[0]) : 0) +
                               (piece.vectors > 1 ? add_squares(0, x[1]) : 0));
        }
        FIL_UNROLL
        for (int half = 0; half < 2 && normalises; ++half) {
          const auto gains = unpack_floats<kWeight, kWidth>(weights[half]);
          FIL_UNROLL
          for (int i = 0; i < kWidth; ++i) x[half][i] = __fmul_rn(x[half][i] * factor, gains[i]);
        }
      }
      if (rotates) rotate_piece(x, rotations, params.interleave);
      FIL_UNROLL
      for (int half = 0; half < 2; ++half) {
        Packed<kInput, kWidth>& packed = elements[head][half];
        if constexpr (!kOnlyStores) {
          // The other columns keep their bits, even those of a NaN.
          const auto rounded = bits_as<Packed<kInput, kWidth>>(from_floats<kInput>(x[half]));
          if (rotates || normalises) packed = rounded;
        }
        const bool exists = head < heads && half < piece.vectors;
        const int column = half * piece.distance;
        if (exists && !kOnlyStores && operand.out.data) out.at(head, column) = packed;
        if constexpr (kCache == kInput) {
          if (exists && slot.page >= 0) cache.at(head, column) = packed;
        } else if (exists && slot.page >= 0) {
          cache.store(head, column, divided(x[half], scales[head]));
        }
      }
    }
  };

  if constexpr (Path::kLoops) {
    wait();
    if constexpr (kNormalises) {
      const Heads<kInput, kWidth> in(operand.in, token, first_head, 0);
      factor = norm_factor(lane_squares(operand, in, lane, lanes));
      __syncwarp();  // In place, a lane overwrites what another has just read.
    }
    for (int index = lane; index < Piece<kWidth>::count(operand); index += lanes) {
      process({operand, operand.rotary_dim, index, params.interleave});
    }
  } else {
    process({operand, operand.rotary_dim, lane, params.interleave});
  }
}

FIL_EXPORT_KERNELS(rope_append<OneHeadALane>, rope_append<ManyHeadsALane>,
                   rope_append<LoopOverVectors>, rope_append<LoopOverElements>)

}  // namespace flashinfer_lite
