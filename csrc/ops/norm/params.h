// One norm call, as the kernel receives it.
#pragma once

#include "base/rows.h"
#include "base/scales.h"
#include "base/variant_key.h"

namespace flashinfer_lite {

// What every form reads comes first: each further 64 bytes is a miss in the constant cache.
struct NormParams {
  int rows = 0, width = 0;
  float inverse_width = 0, eps = 0;
  float weight_offset = 0;  // 1 for the gemma forms.
  RowAxes axes;
  // Thread t of these sums vectors t, t + summing_threads, and so on. Their number follows from the
  // width and the type alone, so a row has the same bits in any launch.
  int summing_threads = 0;
  StridedVector weight;
  StridedRows input, out, residual;
  StridedVector bias;
  ScaleProduct<1> quant_scale;
};

// Vectors of a row that a thread holds. With four, registers limit the loads in flight per SM.
inline constexpr int kHeldVectors = 2;
inline constexpr int kMostNormThreads = 1024;

enum class NormForm : uint8_t { kRms, kFusedAdd, kLayer };

struct NormVariant {
  NormForm form;
  DType input, weight, out;
  uint8_t unused[4] = {};
};

// In the order of the library's export.
enum NormKernel { kRowInRegisters, kRowInCluster, kVectorLoop, kUnalignedLoop, kScalarLoop };

}  // namespace flashinfer_lite
