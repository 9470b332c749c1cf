// Writes a whole row: its softmax, or what its filters keep, as probabilities or as logits.
#pragma once

#include "ops/sampling/filters.cuh"
#include "ops/sampling/settings.cuh"

namespace flashinfer_lite {

template <bool kAligned>
struct RowWriter {
  const SamplingParams& params;
  void* data;

  FIL_DEVICE RowWriter(const SamplingParams& params, int row) : params(params) {
    data = pinned(static_cast<char*>(params.out.data) +
                  params.axes.offset(params.out, row) * (is_float32() ? 4 : bytes_of(kInput)));
  }

  FIL_DEVICE bool is_float32() const { return kInput == DType::kFloat32 || params.writes_float32; }

  FIL_DEVICE void operator()(int chunk, const Tile& x) const {
    is_float32() ? store<DType::kFloat32>(chunk, x) : store<kInput>(chunk, x);
  }

  template <DType kOut>
  FIL_DEVICE void store(int chunk, const Tile& x) const {
    constexpr int kWidth = kAligned ? kVectorBytes / bytes_of(kOut) : 1;
    auto* row = static_cast<Element<kOut>*>(data);
    FIL_UNROLL
    for (int i = 0; i < kLaneTokens; i += kWidth) {
      Vector<float, kWidth> part;
      FIL_UNROLL
      for (int j = 0; j < kWidth; ++j) part[j] = x[i + j];
      const uint32_t token = token_at(chunk, i);
      if (token >= params.vocabulary) continue;
      if constexpr (kAligned) {
        // The streaming hint leaves the caches to the input, which is read twice.
        __stcs(reinterpret_cast<uint4*>(row + token), bits_as<uint4>(from_floats<kOut>(part)));
      } else {
        row[token * params.out.column_stride] = from_floats<kOut>(part)[0];
      }
    }
  }
};

template <class Row, class Writer>
FIL_DEVICE void write_softmax(Row& row, const Writer& write) {
  row.add_up();
  const float factor = row.is_valid() ? __fdividef(1, row.weight) : 0;
  const Weigher weigher(fmaxf(row.largest, kLowestFloor), row.sharpness);
  for_every_chunk(row.source, row.own_chunks(), [&](int chunk, Tile x) {
    for (float& value : x.items) {
      // Unlike cleaned(), this leaves a NaN as it is.
      value = fast_exp2(weigher.log2_weight(value > kHugeValue ? kHugeValue : value)) * factor;
    }
    write(chunk, x);
  });
}

// Logits that are kept stay as they are, and probabilities are scaled to sum to 1.
template <class Row, class Writer>
FIL_DEVICE void write_filtered(Row& row, const RowSettings& settings, FilterMemory& memory,
                               const Writer& write) {
  float floor = kLowestFloor, weight = 0;
  if (row.is_valid()) {
    Filters filters(row, settings.top_k, kLogits ? 1 : settings.top_p, memory);
    if (filters.is_on_shortlist) {
      weight = filters.settle_on_shortlist().total;
    } else {
      filters.settle_top_k();
      if constexpr (!kLogits) {
        row.add_up();
        weight = filters.settle_top_p(row.weight);
        if (weight == 0 && filters.floor > kLowestFloor) row.raise_floor(filters.floor);
        if (weight == 0) weight = row.weight;
      }
    }
    floor = filters.floor;
  }

  const ChunkRange own = row.own_chunks();
  const float factor = __fdividef(1, weight);
  row.for_own_chunks(floor, [&](int chunk, Tile x) {
    for (float& value : x.items) {
      value = !(value >= floor) ? kMasked : kLogits ? value : row.weigher(value) * factor;
    }
    write(chunk, x);
  });
  Tile nothing;
  for (float& value : nothing.items) value = kMasked;
  FIL_ROLLED
  for (int chunk = own.begin + Team::warp(); chunk < own.end; chunk += kSamplingWarps) {
    if (!row.reaches(chunk, floor)) write(chunk, nothing);
  }
}

}  // namespace flashinfer_lite
