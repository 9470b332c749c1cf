// The warpgroup that converts each fp8 tile of a paged cache to 16 bits, between the producers and
// the consumers. It knows nothing of items: it takes tiles until a producer marks the last stage.
#pragma once

#include "ops/attention/sm90/block.cuh"

namespace flashinfer_lite {

// Exact. No instruction gives bf16, but every fp8 value is the top half of its fp32 form.
template <DType kTo>
FIL_DEVICE uint4 widen_8_bytes(uint32_t first, uint32_t second) {
  const auto low = widen_fp8<kVariant.kv, false>(first),
             high = widen_fp8<kVariant.kv, false>(second);
  const auto convert = [](uint32_t halves) {
    if constexpr (kTo == DType::kFloat16) return halves;
    const float2 pair = unpack<DType::kFloat16>(halves);
    return __byte_perm(__float_as_uint(pair.x), __float_as_uint(pair.y), 0x7632);
  };
  return {convert(low[0]), convert(low[1]), convert(high[0]), convert(high[1])};
}

// A warp takes 8 rows of one 16-bit panel at a time. Adjacent lanes have the same columns of
// different rows, so under the swizzle neither their loads nor their stores share a bank.
template <DType kTo, class From, class To>
FIL_DEVICE void widen_tile(From& from, To& to, int blocks) {
  using Tile = SharedTile<kTileKeys, kPanelBytes>;
  constexpr int kPassRows = kWarpgroupSize / kWarpSize * kCoreMatrixSize;
  constexpr int kPanels = To::kBytes / kPanelBytes;
  const unsigned thread = no_hoist(threadIdx.x) % kWarpgroupSize;
  const unsigned row = thread / kWarpSize * kCoreMatrixSize + thread % kCoreMatrixSize;
  const unsigned byte = thread / kCoreMatrixSize % 4 * kVectorBytes;
  const uint32_t source = from.tile() + Tile::offset(row, byte);
  const uint32_t target = to.tile() + Tile::offset(row, 2 * byte);
  constexpr int kSteps = ceil_div(kTileKeys, kPassRows) * kPanels;
  const auto first_row = [](int step) { return step / kPanels * kPassRows; };
  const auto exists = [&](int step) {
    return step < kSteps &&
           (first_row(step) + kPassRows <= kTileKeys || first_row(step) + row < kTileKeys);
  };
  const auto load = [&](int step) {
    const uint32_t address = Tile::shift(source, step % kPanels * kPanelBytes / 2);
    return exists(step) ? shared_at<uint4>(address + first_row(step) * kPanelBytes) : uint4{};
  };
  // Loads run ahead, since shared memory answers slowly while the MMAs keep it busy.
  constexpr int kAhead = 3;
  uint4 loaded[kAhead];
  FIL_UNROLL
  for (int step = 0; step < kAhead; ++step) loaded[step] = load(step);
  to.fill_by_stores([&] {
    FIL_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const uint4 bytes = loaded[step % kAhead];
      const uint32_t offset = (step % kPanels * kTileKeys + first_row(step)) * kPanelBytes;
      if (exists(step)) {
        shared_at<uint4>(target + offset) = widen_8_bytes<kTo>(bytes.x, bytes.y);
        shared_at<uint4>((target ^ kVectorBytes) + offset) = widen_8_bytes<kTo>(bytes.z, bytes.w);
      }
      loaded[step % kAhead] = load(step + kAhead);
    }
  });
  from.release(blocks);
}

// Consumers free and need the stages in the order K 0, K 1, V 0, K 2, V 1, and so on.
FIL_DEVICE void widen_tiles(auto fp8_k, auto k, auto fp8_v, auto v, uint32_t shared, int blocks) {
  const auto has_tile = [&](const auto& ring) {
    ring.wait_for_tile();
    return warp_uniform(last_fp8_stage_of(shared)) != ring.tile();
  };
  if constexpr (kWidensK) {
    for (bool is_first = true, has_more = true; has_more; is_first = false) {
      has_more = has_tile(fp8_k);
      if (has_more) {
        widen_tile<kQkType>(fp8_k, k, blocks);
      } else {
        k.fill_by_stores([] {});  // The consumers wait for one more stage, too.
      }
      if (is_first) continue;
      fp8_v.wait_for_tile();
      widen_tile<kPvType>(fp8_v, v, blocks);
    }
  } else {
    while (has_tile(fp8_v)) widen_tile<kPvType>(fp8_v, v, blocks);
  }
}

}  // namespace flashinfer_lite
