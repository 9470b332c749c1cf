// Writes a whole row: its softmax, or what its filters keep, as probabilities or as logits.
#pragma once

#include "ops/sampling/filters.cuh"
#include "ops/sampling/settings.cuh"

namespace flashinfer_lite {

template <DType kOut, bool kAligned>
FIL_DEVICE void store_tile(const SamplingParams& params, int64_t row_offset, int chunk,
                           const Tile& x) {
  constexpr int kWidth = kAligned ? min_of(kRun, kVectorBytes / bytes_of(kOut)) : 1;
  auto* row = static_cast<Element<kOut>*>(params.out.data) + row_offset;
  FIL_UNROLL
  for (int i = 0; i < kLaneTokens; i += kWidth) {
    Vector<float, kWidth> part;
    FIL_UNROLL
    for (int j = 0; j < kWidth; ++j) part[j] = x[i + j];
    const int token = token_at(chunk, i);
    if (token >= params.vocabulary) continue;
    if constexpr (kAligned) {
      // The streaming hint leaves the caches to the input, which is read twice.
      __stcs(reinterpret_cast<uint4*>(row + token), bits_as<uint4>(from_floats<kOut>(part)));
    } else {
      row[token * params.out.column_stride] = from_floats<kOut>(part)[0];
    }
  }
}

template <bool kAligned, class Row>
FIL_DEVICE void write_row(Row& row, const RowSettings& settings, int row_index,
                          FilterMemory& memory) {
  const SamplingParams& params = row.params;
  const bool masks = kLogits && params.masks;
  float floor = kLowestFloor;
  float weight = 0;
  if (row.is_valid()) {
    Filters filters(row, settings.top_k(), kLogits ? 1 : settings.number(kTopP), memory);
    if (filters.is_on_shortlist) {
      weight = filters.settle_on_shortlist().total;
    } else {
      filters.settle_top_k();
      if (!masks) {
        row.add_up();
        filters.settle_top_p(row.mass);
        if (filters.floor > kLowestFloor) row.raise_floor(filters.floor);
        weight = row.weight_of(row.mass);
      }
    }
    floor = filters.floor;
  }

  const int64_t row_offset = params.axes.offset(params.out, row_index);
  const auto store = [&](int chunk, const Tile& x) {
    if (kInput == DType::kFloat32 || params.writes_float32) {
      store_tile<DType::kFloat32, kAligned>(params, row_offset, chunk, x);
    } else {
      store_tile<kInput, kAligned>(params, row_offset, chunk, x);
    }
  };
  const float factor = __fdividef(1, weight), dropped = masks ? -kInfinity : 0;
  const auto is_read = [&](int chunk) { return params.keeps_nan || row.reaching(floor)(chunk); };
  row.for_own_chunks(is_read, [&](int chunk, Tile x) {
    for (float& value : x.items) {
      if (kLogits && params.keeps_nan && isnan(value)) continue;
      value = !(value >= floor) ? dropped : masks ? value : row.weigher(value) * factor;
    }
    store(chunk, x);
  });
  Tile nothing;
  for (float& value : nothing.items) value = dropped;
  FIL_ROLLED
  for (int chunk = row.own_begin() + Team::warp(); chunk < row.own_end(); chunk += kSamplingWarps) {
    if (!is_read(chunk)) store(chunk, nothing);
  }
}

}  // namespace flashinfer_lite
