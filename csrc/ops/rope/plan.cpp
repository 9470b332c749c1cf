#include "ops/rope/plan.h"

namespace flashinfer_lite {
namespace {

// Below this, a call is bound by latency, and a lane that takes one head is done soonest.
constexpr int kManyLanesPerSm = 256;
// With 128 heads a token, there may be no more if all are to be numbered in 31 bits.
constexpr int kMostRegroupedTokens = 1 << 22;

std::string library_name(VariantKey key) {
  const auto variant = variant_of<RopeVariant>(key);
  std::string name =
      (variant.angles == RopeAngles::kNone ? "append" : "rope") + name_suffix(variant.input);
  if (variant.table != DType::kOther) name += "_table" + name_suffix(variant.table);
  if (variant.weight != DType::kOther) name += "_weight" + name_suffix(variant.weight);
  return variant.cache != variant.input ? name + "_to" + name_suffix(variant.cache) : name;
}

const KernelSource kSource{"ops/rope/kernel.cu", library_name};

// Whether all rows are dense, and start where a vector of `width` elements can be accessed.
class Alignment {
 public:
  void require(DType type, int width, const void* data, int64_t strides, int64_t column_stride) {
    if (!data) return;
    const int bytes = min_of(width * bytes_of(type), kVectorBytes);
    holds &=
        column_stride == 1 && ((uintptr_t(data) | strides * bytes_of(type)) & (bytes - 1)) == 0;
  }

  void require(DType type, int width, const TokenHeads& tensor, int64_t page_stride = 0) {
    require(type, width, tensor.data, tensor.token_stride | tensor.head_stride | page_stride,
            tensor.column_stride);
  }

  bool holds = true;
};

// Heads that lie side by side and are only stored can be cut anywhere. Eight lanes for each, with
// several heads a lane, access memory best.
void regroup_heads(RopeOperand& operand) {
  constexpr int kWidth = 128;
  const int64_t columns = int64_t{operand.heads} * operand.width;
  const auto is_dense = [&](const TokenHeads& tensor) {
    return tensor.column_stride == 1 && (operand.heads == 1 || tensor.head_stride == operand.width);
  };
  if (operand.device_scale.kv_head_stride || columns % kWidth != 0 || columns > kWidth * kWidth ||
      !is_dense(operand.in) || !is_dense(operand.cache)) {
    return;
  }
  operand.heads = int(columns / kWidth);
  operand.in.head_stride = operand.cache.head_stride = operand.width = kWidth;
}

bool allows_vectors(const RopeProblem& problem, int vector) {
  const auto& [variant, params] = problem;
  Alignment alignment;
  for (const RopeOperand& operand : params.operands) {
    if (operand.heads == 0) continue;
    if ((operand.width | operand.rotary_dim / 2) & (vector - 1)) return false;
    alignment.require(variant.input, vector, operand.in);
    alignment.require(variant.input, vector, operand.out);
    alignment.require(variant.cache, vector, operand.cache, operand.page_stride);
    alignment.require(variant.weight, vector, operand.weight, 0, operand.weight_stride);
  }
  const RopeTable& table = params.table;
  alignment.require(variant.table, vector / 2, table.data, table.row_stride, table.column_stride);
  return alignment.holds;
}

}  // namespace

Library rope_library(RopeVariant variant) { return {&kSource, key_of(variant)}; }

Launch plan_rope(RopeProblem& problem, const Gpu& gpu) {
  RopeParams& params = problem.params;
  const bool only_stores =
      problem.variant.angles == RopeAngles::kNone && problem.variant.weight == DType::kOther;
  int widest = 0;
  int64_t heads = 0;
  for (RopeOperand& operand : params.operands) {
    // In place, the columns that nothing changes need not be touched.
    if (operand.out.data == operand.in.data && !operand.weight && !operand.cache.data) {
      operand.width = operand.rotary_dim;
    }
    if (only_stores && params.tokens <= kMostRegroupedTokens) regroup_heads(operand);
    if (operand.width == 0) operand.heads = 0;
    if (operand.heads > 0) widest = max_of(widest, operand.width);
    heads += operand.heads;
  }
  if (params.tokens == 0 || heads == 0) return {};

  const int vector = rope_vector_width(problem.variant.input);
  const bool has_vectors = allows_vectors(problem, vector);
  const int pieces = ceil_div(widest, has_vectors ? 2 * vector : 2);
  params.log2_lanes = bit_width(min_of(pieces, kWarpSize) - 1);
  const bool is_large = params.tokens * heads << params.log2_lanes > gpu.sm_count * kManyLanesPerSm;
  const RopeKernel kernel = !has_vectors         ? kLoopOverElements
                            : pieces > kWarpSize ? kLoopOverVectors
                            : is_large           ? kManyHeadsALane
                                                 : kOneHeadALane;
  int groups = 0;
  for (RopeOperand& operand : params.operands) {
    operand.first_group = groups;
    groups += kernel == kManyHeadsALane ? ceil_div(operand.heads, kManyHeads) : operand.heads;
  }
  params.groups_per_token = FastDivisor(groups);
  const int block_groups = kRopeThreads >> params.log2_lanes;
  params.tokens_ahead = ceil_div(gpu.sm_count * block_groups, groups);
  return {.library = rope_library(problem.variant),
          .kernel = kernel,
          .grid = {ceil_div(params.tokens * groups, block_groups), 1},
          .block = {kRopeThreads, 1}};
}

}  // namespace flashinfer_lite
