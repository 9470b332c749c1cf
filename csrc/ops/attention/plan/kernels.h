// The attention kernels: their sources, and which variant of each serves a problem.
#pragma once

#include <vector>

#include "base/launch.h"
#include "ops/attention/variant.h"

namespace flashinfer_lite {

extern const KernelSource kWarpSource, kHopperSource, kMlaSource;
extern const KernelSource kPrepassSource, kWorkListSource, kCombineSource;
extern const KernelSource kMaskTilesSource, kSharedPrefixSource;

// The most rows for which the warp kernel gives each warp keys of its own.
inline constexpr int kFewRows = 16;

// An attention kernel, and which of Q, K and V the prepass must first copy to 16 bits for it.
struct Kernel {
  const KernelSource* source;
  AttentionVariant variant;
  bool copies_q = false, copies_k = false, copies_v = false;

  bool is_warp() const { return source == &kWarpSource; }
  bool has_prepass() const { return copies_q || copies_k || copies_v; }
  Library library() const { return {source, key_of(variant)}; }
  Library prepass_library(AttentionVariant given) const;
};

bool runs_wgmma(const Gpu& gpu);
bool hopper_can_serve(AttentionVariant given, const Gpu& gpu);
// With `gathers`, the prepass also copies a K and V that need no conversion out of their pages.
Kernel hopper_kernel(AttentionVariant given, bool gathers = false);
// A copy of paged fp8 keys would need room for all that the table could name, so this one converts
// each tile as it arrives.
Kernel widening_hopper_kernel(AttentionVariant given);
inline bool can_widen(AttentionVariant given) {
  return given.batched && is_fp8(given.kv) && !given.rope;
}
// `given` as the Hopper kernel takes it under a custom mask's tile lists.
inline AttentionVariant skipping_tiles(AttentionVariant given, bool has_other_modifiers) {
  given.skips_tiles = true, given.modifiers = has_other_modifiers;
  return given;
}
// The variant whose tiles best suit so many rows.
Kernel warp_kernel(AttentionVariant given, int rows, const Gpu& gpu);
Library combine_library(AttentionVariant given);

// Every library that a plan may launch for problems of this variant. Some come more than once.
std::vector<Library> attention_libraries(AttentionVariant given, const Gpu& gpu);
std::vector<Library> batch_libraries(AttentionVariant given, const Gpu& gpu);

// Of one key and its value.
inline int key_bytes(AttentionVariant variant) {
  return (variant.qk_dim() + (variant.is_mla() ? 0 : variant.v_dim())) * bytes_of(variant.kv);
}

}  // namespace flashinfer_lite
