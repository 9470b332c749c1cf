// RMSNorm, RMSNorm fused with a residual add, and LayerNorm, each with or without fp8 output.
#include "base/elements.cuh"
#include "base/export.cuh"
#include "base/rounding.cuh"
#include "ops/norm/params.h"
#include "ptx/cluster.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/pdl.cuh"
#include "ptx/reduce.cuh"
#include "ptx/shared_memory.cuh"

namespace flashinfer_lite {
namespace {

constexpr NormVariant kVariant = variant_of<NormVariant>(FLASHINFER_LITE_VARIANT);
constexpr DType kInput = kVariant.input, kWeight = kVariant.weight, kOut = kVariant.out;
constexpr bool kFusedAdd = kVariant.form == NormForm::kFusedAdd;
constexpr bool kLayer = kVariant.form == NormForm::kLayer;
constexpr int kVectorWidth = kVectorBytes / bytes_of(kInput);

// One row of a tensor, as vectors of kWidth elements. It may be strided only if kWidth is 1.
template <DType kType, int kWidth>
struct Row {
  using Elements = Vector<Element<kType>, kWidth>;
  Elements* data;
  int64_t stride;

  FIL_DEVICE Row(const StridedVector& row)
      : data(static_cast<Elements*>(const_cast<void*>(row.data))), stride(row.stride) {}
  FIL_DEVICE Row(const NormParams& params, const StridedRows& rows, int row)
      : Row({static_cast<Element<kType>*>(rows.data) + params.axes.offset(rows, row),
             rows.column_stride}) {}

  FIL_DEVICE Elements& operator[](int vector) const {
    return data[kWidth == 1 ? vector * stride : vector];
  }
};

// An all-reduce over the threads of a row. These are a power of two of lanes in one warp, the whole
// block or, with kCluster, the cluster along gridDim.x, whose warps send their sums to every block
// through distributed shared memory. Each round has its own buffer, and so needs only one barrier.
// Every way adds neighbours in one binary tree, so further threads that bring 0 change no bit.
template <bool kCluster>
class RowSum {
 public:
  FIL_DEVICE RowSum() : warps_(blockDim.x / kWarpSize * (kCluster ? gridDim.x : 1)) {
    __shared__ Round rounds[kRounds];
    rounds_ = shared_address(rounds);
    if (warps_ > 1 && threadIdx.x >= warps_ && threadIdx.x < kWarpSize) {
      for (Round& round : rounds) round.warp_sums[threadIdx.x] = 0;
    }
    if constexpr (kCluster) {
      __syncthreads();
      for (int round = 0; round < kRounds; ++round) {
        init_cluster_mbarrier(barrier(rounds_ + round * sizeof(Round)), warps_ * sizeof(float));
        wait_for_cluster();
      }
    }
  }

  FIL_DEVICE float operator()(float value, int round) const {
    if (!kCluster && warps_ <= 1) return sum_over_lanes(value, blockDim.x);
    const uint32_t sums = rounds_ + round * sizeof(Round);
    const unsigned warp =
        (kCluster ? blockIdx.x * blockDim.x + threadIdx.x : threadIdx.x) / kWarpSize;
    value = sum_over_lanes(value, kWarpSize);
    if constexpr (kCluster) {
      if (lane_id() < gridDim.x) {
        const uint32_t remote = map_to_rank(sums, lane_id());
        st_async(remote + warp * sizeof(float), barrier(remote), value);
      }
      barrier(sums).wait(0);
    } else {
      if (lane_id() == 0) shared_at<float>(sums + warp * sizeof(float)) = value;
      __syncthreads();
    }
    const auto sum_of_four = [&](unsigned index) {
      const float4 four = shared_at<float4>(sums + index * sizeof(float4));
      return (four.x + four.y) + (four.z + four.w);
    };
    return warps_ <= 8 ? sum_of_four(0) + sum_of_four(1)
                       : sum_over_lanes(sum_of_four(lane_id() % 8), 8);
  }

 private:
  static constexpr int kRounds = kLayer ? 2 : 1;
  struct alignas(16) Round {
    float warp_sums[kWarpSize];
    uint64_t barrier;
  };
  static FIL_DEVICE MBarrier barrier(uint32_t round) {
    return {round + uint32_t(offsetof(Round, barrier))};
  }

  unsigned warps_;
  uint32_t rounds_;
};

}  // namespace

// The kernel's template arguments are types, so that a profiler names the form and the path.
struct RMSNorm;
struct FusedAddRMSNorm;
struct LayerNorm;
using Form =
    std::conditional_t<kLayer, LayerNorm, std::conditional_t<kFusedAdd, FusedAddRMSNorm, RMSNorm>>;

// A thread accesses kWidth elements at a time. It reads kHeld such vectors once and holds them in
// registers or, if kHeld is 0, loops over the row in memory in each pass, which serves any width.
template <int kElements, int kVectors>
struct NormPath {
  static constexpr int kWidth = kElements, kHeld = kVectors;
};
struct RowInRegisters : NormPath<kVectorWidth, kHeldVectors> {};
struct RowInCluster : NormPath<kVectorWidth, kHeldVectors> {};
struct VectorLoop : NormPath<kVectorWidth, 0> {};
struct UnalignedLoop : NormPath<1, 0> {};  // Its sums take the order of the vectors.
struct ScalarLoop : NormPath<1, 0> {};     // For a width that is no whole number of vectors.

// out = (x - mean) * rsqrt(variance + eps) * weight + bias, where mean and bias are 0 for RMSNorm.
// With the fused add, x = input + residual, which is also written to the residual.
// The fused operations are spelt out, so that every path rounds alike.
template <class, class Path>
static __global__ void __launch_bounds__(kMostNormThreads)
    norm(const __grid_constant__ NormParams params) {
  constexpr int kWidth = Path::kWidth, kHeld = Path::kHeld;
  constexpr bool kCluster = std::is_same_v<Path, RowInCluster>;
  using Floats = Vector<float, kWidth>;
  const unsigned own_row = kCluster ? blockIdx.y : blockIdx.x * blockDim.y + threadIdx.y;
  const unsigned thread = kCluster ? blockIdx.x * blockDim.x + threadIdx.x : threadIdx.x;
  const unsigned threads = kCluster ? params.summing_threads : blockDim.x;
  const int row = min_of<unsigned>(own_row, params.rows - 1);
  const bool has_work = kCluster ? thread < threads : own_row < params.rows;
  const int vectors = has_work ? params.width / kWidth : 0;
  const Row<kInput, kWidth> input(params, params.input, row),
      residual(params, params.residual, row);
  const Row<kOut, kWidth> out(params, params.out, row);
  const Row<kWeight, kWidth> weight(params.weight), bias(params.bias);

  // Calls visit(index in the row, index among the held vectors) for each of this thread's vectors.
  const auto for_each_vector = [&](auto visit) {
    if constexpr (kHeld > 0) {
      FIL_UNROLL
      for (int held = 0; held < kHeld; ++held) {
        const int vector = thread + held * threads;
        if (vector < vectors) visit(vector, held);
      }
    } else {
#pragma unroll 2
      for (int vector = thread; vector < vectors; vector += threads) visit(vector, 0);
    }
  };

  if constexpr (kHeld > 0) {
    // Prefetch into L2 before the PDL wait. Each thread takes a cache line of its own, since
    // requests for the same line would only queue behind each other.
    const auto prefetch = [&](const auto& tensor) {
      const unsigned vector = thread * (kCacheLine / sizeof(tensor[0]));
      if (vector < vectors) prefetch_l2(&tensor[vector]);
    };
    prefetch(input);
    if (kFusedAdd) prefetch(residual);
    if (own_row == 0) prefetch(weight);
    if (own_row == 0 && kLayer) prefetch(bias);
  }
  const RowSum<kCluster && kHopperOrLater> sum_over_row;
  pdl_wait();
  pdl_launch_dependents();

  struct {
    typename Row<kInput, kWidth>::Elements input, residual;
    typename Row<kWeight, kWidth>::Elements weight, bias;
  } registers[max_of(kHeld, 1)];
  const auto load = [&](int vector, int held) {
    registers[held].input = input[vector];
    if constexpr (kFusedAdd) registers[held].residual = residual[vector];
    registers[held].weight = weight[vector];
    if constexpr (kLayer) registers[held].bias = bias[vector];
  };
  if constexpr (kHeld > 0) for_each_vector(load);
  // LayerNorm first subtracts a pivot, one of the row's own elements. In a nearly constant row the
  // differences are exact, so the rounding error of the mean cannot show up as variance. The pivot
  // is a median of three, because subtracting an outlier would round the small elements away.
  float pivot = 0;
  if constexpr (kLayer) {
    const Row<kInput, 1> elements(params, params.input, row);
    const auto at = [&](int column) { return to_floats<kInput>(elements[column])[0]; };
    const float first = at(0), middle = at(params.width / 2), last = at(params.width - 1);
    pivot = clamp_to(middle, fminf(first, last), fmaxf(first, last));
  }
  const auto x_at = [&](int vector, int held) {
    if constexpr (kHeld == 0) load(vector, held);
    Floats x = to_floats<kInput>(registers[held].input);
    if constexpr (kFusedAdd) {
      const Floats addend = to_floats<kInput>(registers[held].residual);
      FIL_UNROLL
      for (int i = 0; i < kWidth; ++i) x[i] += addend[i];
    }
    if constexpr (kLayer) {
      FIL_UNROLL
      for (int i = 0; i < kWidth; ++i) x[i] -= pivot;
    }
    return x;
  };
  const auto row_sum = [&](int round, auto add) {
    float sums[2] = {};
    if constexpr (std::is_same_v<Path, UnalignedLoop>) {
      const int end = thread < params.summing_threads ? vectors : 0;
      FIL_ROLLED
      for (int first = thread * kVectorWidth; first < end;
           first += params.summing_threads * kVectorWidth) {
        FIL_UNROLL
        for (int i = 0; i < kVectorWidth; ++i)
          sums[i % 2] = add(sums[i % 2], x_at(first + i, 0)[0]);
      }
    } else {
      for_each_vector([&](int vector, int held) {
        const Floats x = x_at(vector, held);
        FIL_UNROLL
        for (int i = 0; i < kWidth; ++i) sums[i % 2] = add(sums[i % 2], x[i]);
      });
    }
    return sum_over_row(sums[0] + sums[1], round);
  };

  if constexpr (kFusedAdd && kHeld > 0) {
    for_each_vector(
        [&](int vector, int held) { residual[vector] = from_floats<kInput>(x_at(vector, held)); });
  }
  const float inverse_scale = is_fp8(kOut) ? 1 / params.quant_scale.at(0, 0) : 1;
  const float total = kLayer ? row_sum(1, [](float sum, float x) { return sum + x; }) : 0;
  const auto centred = [&](float x) { return kLayer ? fmaf(-total, params.inverse_width, x) : x; };
  const float squares =
      row_sum(0, [&](float sum, float x) { return fmaf(centred(x), centred(x), sum); });
  const float factor = rsqrtf(fmaf(squares, params.inverse_width, params.eps));

  for_each_vector([&](int vector, int held) {
    Floats x = x_at(vector, held);
    if constexpr (kFusedAdd && kHeld == 0) residual[vector] = from_floats<kInput>(x);
    const Floats weights = to_floats<kWeight>(registers[held].weight);
    FIL_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      const float normalised = centred(x[i]) * factor, gain = weights[i] + params.weight_offset;
      x[i] = kLayer ? fmaf(normalised, gain, to_floats<kWeight>(registers[held].bias)[i])
                    : normalised * gain;
      x[i] *= inverse_scale;
    }
    out[vector] = round_to<kOut>(x);
  });
}

FIL_EXPORT_KERNELS(norm<Form, RowInRegisters>, norm<Form, RowInCluster>, norm<Form, VectorLoop>,
                   norm<Form, UnalignedLoop>, norm<Form, ScalarLoop>)

}  // namespace flashinfer_lite
