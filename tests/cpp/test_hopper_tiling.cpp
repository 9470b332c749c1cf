// The Hopper kernel's shared memory, and the order in which its blocks take items.
#include <algorithm>

#include "check.h"
#include "ops/attention/checks.h"
#include "ops/attention/sm90/tiling.h"

using namespace flashinfer_lite;

void check_tiling(AttentionVariant variant) {
  CASE(int(variant.q), variant.qk_dim(), variant.v_dim(), variant.modifiers, variant.widens);
  const HopperTiling tiling = hopper_tiling(variant);
  CHECK(kHopperStages >= 2 && tiling.shared_bytes() <= kHopperSharedMemory);
  CHECK(tiling.qk_bytes >= variant.qk_dim() * bytes_of(variant.q));
  CHECK(tiling.value_bytes >= variant.v_dim() * 2);
  // The swizzle repeats every 8 rows, and a block of a pair loads half of each panel.
  CHECK(tiling.qk_bytes % kPanelBytes == 0 && tiling.value_bytes % kPanelBytes == 0);
  CHECK(tiling.tile_keys % 16 == 0 && tiling.tile_keys >= 48);
  CHECK(tiling.keys_offset() % (8 * kPanelBytes) == 0);
  CHECK(tiling.values_offset() % (8 * kPanelBytes) == 0);
}

// A worker stops at its first item past the last, so none of its later rounds may have one.
void check_rounds(int items, int workers) {
  CASE(items, workers);
  std::vector<int> taken(items);
  for (int worker = 0; worker < workers; ++worker) {
    int round = 0;
    for (; item_of(worker, workers, round) < items; ++round) {
      ++taken.at(item_of(worker, workers, round));
    }
    CHECK(round >= max_of(items / workers, 1) && round <= ceil_div(items, workers));
    for (int later = 1; later <= 3; ++later)
      CHECK(item_of(worker, workers, round + later) >= items);
  }
  CHECK(std::ranges::count(taken, 1) == items);
}

int main() {
  for (DType type : {DType::kFloat16, DType::kBFloat16, DType::kE4M3, DType::kE5M2}) {
    for (bool modifiers : {false, true}) {
      const int step = kVectorBytes / bytes_of(type);
      for (int dim = step; dim <= 256; dim += step) {
        check_tiling(attention_variant(type, type, dim, dim, false, modifiers));
      }
      check_tiling(attention_variant(type, type, 192, 128, false, modifiers));
      for (int dim = kVectorBytes; dim <= 256; dim += kVectorBytes) {
        auto variant =
            attention_variant(type, is_fp8(type) ? type : DType::kE4M3, dim, dim, false, modifiers);
        variant.widens = true;
        check_tiling(variant);
      }
    }
  }
  for (int workers = 1; workers <= 140; ++workers) {
    for (int items = workers; items <= 5 * workers + 2; ++items) check_rounds(items, workers);
  }
}
