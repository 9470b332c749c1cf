// How a warp brings its columns of the operands into its own stages of shared memory.
#pragma once

#include "base/elements.cuh"
#include "ops/linear/params.h"
#include "ptx/compiler_hints.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/pdl.cuh"
#include "ptx/shared_memory.cuh"

namespace flashinfer_lite {

FIL_DEVICE int linear_warp() { return threadIdx.x / kWarpSize; }

// Odd rows have their halves swapped, so that the MMAs' loads of half rows share no banks.
FIL_DEVICE uint32_t stage_offset(unsigned row, unsigned vector) {
  return row * kStageRowBytes + (vector ^ row % 2 * 4) * kVectorBytes;
}

// A place in the sequence of a warp's stages: through the depth, and then on to the next tile.
struct StageCursor {
  int first_output, end, column;

  FIL_DEVICE explicit StageCursor(const LinearParams& params)
      : first_output(blockIdx.x * params.block_outputs),
        end(no_hoist(min_of(first_output + params.block_outputs, params.width))),
        column(0) {}

  FIL_DEVICE bool is_at_end() const { return first_output >= end; }
  FIL_DEVICE int outputs(const LinearParams& params) const {
    return min_of(params.tile_outputs, end - first_output);
  }

  // Returns whether that ended a tile.
  FIL_DEVICE bool advance(const LinearParams& params) {
    column += kLinearWarps * kStageDepth;
    if (column < params.depth) return false;
    column = 0, first_output += params.tile_outputs;
    return true;
  }
};

// Eight lanes copy a row, so a warp copies four at once. Columns past the depth become zeros.
template <int kMostRows, int kTileRows, bool kAligned>
class StageLoader {
 public:
  // All that depends on the lane is worked out here, before the PDL wait.
  FIL_DEVICE explicit StageLoader(const LinearParams& params) : params_(params) {
    const unsigned row = lane_id() / 8, vector = lane_id() % 8, gated = params.is_gated;
    const int column = linear_warp() * kStageDepth + 8 * vector;
    const auto start = [&](const void* data, int64_t offset, int64_t column_stride) {
      return pinned(static_cast<const uint16_t*>(data) + offset + column * column_stride);
    };
    row_ = no_hoist(row);
    columns_ = no_hoist(params.depth - column);
    offset_ = no_hoist(stage_offset(row, vector));
    gains_offset_ = no_hoist(stage_offset(params.rows, vector));
    // With a gate, the two rows of an output are adjacent in the stage.
    const int64_t weight_row = (row >> gated) + (row & gated) * params.width;
    weight_ =
        start(params.weight, weight_row * params.weight_row_stride, params.weight_column_stride);
    gains_ = start(params.norm_weight.data, 0, params.norm_weight.stride);
    FIL_UNROLL
    for (int i = 0; i < kMostRows / 4; ++i) {
      const int64_t offset =
          params.axes.offset(params.input, min_of<int>(4 * i + row, params.rows - 1));
      inputs_[i] = start(params.input.data, offset, params.input.column_stride);
    }
  }

  template <bool kOnlyPrefetches = false>
  FIL_DEVICE void load_weight(uint32_t stage, const StageCursor& cursor) const {
    const int64_t column_stride = kAligned ? 1 : params_.weight_column_stride;
    const uint16_t* source =
        weight_ + cursor.first_output * params_.weight_row_stride + cursor.column * column_stride;
    const int columns = columns_ - cursor.column;
    const int rows = cursor.outputs(params_) << params_.is_gated;
    FIL_UNROLL
    for (int row = 0; row < kTileRows; row += 4, source += params_.weight_step) {
      if (row_ >= rows - row) continue;
      if (!kOnlyPrefetches) {
        copy(stage + offset_ + row * kStageRowBytes, source, columns, column_stride);
      } else if (kAligned && lane_id() % 8 == 0 && columns > 0) {
        prefetch_l2(source);
      }
    }
  }

  // The input, and the norm's weight after it.
  template <bool kNormalises>
  FIL_DEVICE void load_input(uint32_t stage, const StageCursor& cursor) const {
    if (cursor.is_at_end()) return;
    const auto copy_row = [&](uint32_t offset, const uint16_t* row, int64_t stride) {
      copy(stage + kTileRows * kStageRowBytes + offset,
           row + cursor.column * (kAligned ? 1 : stride), columns_ - cursor.column, stride);
    };
    FIL_UNROLL
    for (int row = 0; row < kMostRows; row += 4) {
      if (row_ < params_.rows - row) {
        copy_row(offset_ + row * kStageRowBytes, inputs_[row / 4], params_.input.column_stride);
      }
    }
    if (kNormalises && row_ == 0) copy_row(gains_offset_, gains_, params_.norm_weight.stride);
  }

 private:
  // Eight elements, of which the first `columns` exist.
  static FIL_DEVICE void copy(uint32_t shared, const uint16_t* source, int columns,
                              int64_t stride) {
    if constexpr (kAligned) {
      cp_async<kVectorBytes>(shared, source, columns > 0);
    } else {
      Vector<uint16_t, 8> elements;
      FIL_UNROLL
      for (int i = 0; i < 8; ++i) {
        elements[i] = i < columns ? source[i * stride] : 0;
      }
      shared_at<Vector<uint16_t, 8>>(shared) = elements;
    }
  }

  const LinearParams& params_;
  int row_, columns_;  // The lane's first row, and the columns from its first to the end.
  uint32_t offset_, gains_offset_;
  const uint16_t *weight_, *gains_, *inputs_[kMostRows / 4];
};

// Waits for the oldest stage, where each has been one commit group.
template <int kStages = kMostLinearStages>
FIL_DEVICE void wait_for_stage(int stages) {
  if constexpr (kStages > 1) {
    if (stages < kStages) return wait_for_stage<kStages - 1>(stages);
  }
  cp_async_wait<kStages - 1>();
  __syncwarp();
}

}  // namespace flashinfer_lite
