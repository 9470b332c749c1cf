#include "ops/attention/plan/kernels.h"

#include "ops/attention/prepass.h"
#include "ops/attention/sm80/tiling.h"
#include "ops/attention/sm90/tiling.h"

namespace flashinfer_lite {
namespace {

std::string describe(const char* kernel, VariantKey key) {
  const auto variant = variant_of<AttentionVariant>(key);
  std::string name = kernel + name_suffix(variant.q);
  if (variant.kv != variant.q) name += name_suffix(variant.kv);
  name += "_d" + std::to_string(variant.qk_dim());
  if (variant.v_dim() != variant.qk_dim()) name += "_v" + std::to_string(variant.v_dim());
  if (variant.rope) name += "_rope";
  if (variant.modifiers) name += "_modifiers";
  if (variant.padding) name += "_padding";
  if (variant.compact) name += "_compact";
  if (variant.widens) name += "_widening";
  if (variant.skips_tiles) name += "_sparse";
  if (variant.batched) name += "_batch";
  if (variant.warp_rows) name += "_rows" + std::to_string(sm80_tiling(variant).rows());
  return name;
}

}  // namespace

const KernelSource kWarpSource{"ops/attention/sm80/kernel.cu",
                               [](VariantKey key) { return describe("sm80_attention", key); },
                               true};
const KernelSource kHopperSource{"ops/attention/sm90/kernel.cu",
                                 [](VariantKey key) { return describe("sm90_attention", key); },
                                 true};
const KernelSource kMlaSource{"ops/attention/mla/kernel.cu",
                              [](VariantKey key) { return describe("sm90_mla", key); }, true};
const KernelSource kPrepassSource{
    "ops/attention/prepass.cu", [](VariantKey key) { return describe("attention_prepass", key); }};
const KernelSource kWorkListSource{"ops/attention/schedule/work_list.cu",
                                   [](VariantKey) { return std::string("attention_work_list"); },
                                   true};
const KernelSource kMaskTilesSource{"ops/attention/mask/kernel.cu",
                                    [](VariantKey) { return std::string("attention_mask_tiles"); }};
const KernelSource kSharedPrefixSource{
    "ops/attention/shared_prefix/kernel.cu",
    [](VariantKey) { return std::string("attention_shared_prefix"); }, true};
const KernelSource kCombineSource{
    "ops/attention/combine.cu",
    [](VariantKey key) { return "attention_combine_v" + std::to_string(key); }, true};

Library Kernel::prepass_library(AttentionVariant given) const {
  return {&kPrepassSource, key_of(AttentionVariant{.q = given.q,
                                                   .kv = given.kv,
                                                   .qk_octets = given.qk_octets,
                                                   .v_octets = given.v_octets,
                                                   .rope = given.rope && !variant.rope,
                                                   .batched = given.batched})};
}

Library combine_library(AttentionVariant given) {
  return {&kCombineSource, VariantKey(given.v_dim())};
}

bool runs_wgmma(const Gpu& gpu) {
  return gpu.capability == 90 && gpu.shared_memory >= kHopperSharedMemory;
}

bool hopper_can_serve(AttentionVariant given, const Gpu& gpu) {
  return runs_wgmma(gpu) && given.qk_dim() <= 256;
}

// It neither rotates nor widens. Both are done once beforehand, not again for each tile of rows.
Kernel hopper_kernel(AttentionVariant given, bool gathers) {
  const bool keeps_fp8 = is_fp8(given.q) && !given.rope;  // For Q K^T alone.
  Kernel kernel{&kHopperSource, given, given.rope,
                gathers || given.rope || (is_fp8(given.kv) && !keeps_fp8),
                gathers || is_fp8(given.kv)};
  kernel.variant.q = kernel.variant.kv = keeps_fp8 ? given.q : prepass_type(given);
  kernel.variant.rope = false;
  return kernel;
}

Kernel widening_hopper_kernel(AttentionVariant given) {
  given.widens = true;
  return {&kHopperSource, given};
}

Kernel warp_kernel(AttentionVariant given, int rows, const Gpu& gpu) {
  AttentionVariant variant = given;
  variant.q = prepass_type(given);
  // Only the plain kernel has registers for 32 rows a warp.
  const bool may_take_128 = variant.v_dim() <= 128 && !variant.rope && !variant.modifiers;
  variant.warp_rows = rows <= 8                     ? 8
                      : rows <= kFewRows            ? kFewRows
                      : rows <= 64 || !may_take_128 ? 64
                                                    : 128;
  const auto fits = [&] { return sm80_tiling(variant).shared_bytes(false) <= gpu.shared_memory; };
  variant.compact = !fits();
  if (variant.compact && !fits()) variant.warp_rows = 8;
  return {&kWarpSource, variant, is_fp8(given.q)};
}

std::vector<Library> attention_libraries(AttentionVariant given, const Gpu& gpu) {
  std::vector<Library> libraries;
  const auto add = [&](const Kernel& kernel) {
    libraries.push_back(kernel.library());
    if (kernel.has_prepass()) libraries.push_back(kernel.prepass_library(given));
  };
  if (given.is_mla() && runs_wgmma(gpu)) return {{&kMlaSource, key_of(given)}};
  for (int rows : {8, 16, 64, 128}) {
    if (rows > kFewRows || !given.is_mla()) add(warp_kernel(given, rows, gpu));
  }
  if (!hopper_can_serve(given, gpu)) return libraries;
  const auto add_hopper = [&](AttentionVariant variant) {
    add(hopper_kernel(variant, given.batched));
    if (can_widen(given)) add(widening_hopper_kernel(variant));
  };
  add_hopper(given);
  if (given.batched && given.modifiers) {
    for (bool has_others : {false, true}) add_hopper(skipping_tiles(given, has_others));
    libraries.push_back({&kMaskTilesSource});
  }
  return libraries;
}

std::vector<Library> batch_libraries(AttentionVariant given, const Gpu& gpu) {
  given.batched = true;
  std::vector<Library> libraries = attention_libraries(given, gpu);
  libraries.insert(libraries.end(), {{&kWorkListSource}, combine_library(given)});
  if (!given.is_mla()) libraries.push_back({&kSharedPrefixSource});
  if (given.modifiers) {  // The option that adds masks also adds the plain kernels with padding.
    given.modifiers = false, given.padding = true;
    for (const Library& library : attention_libraries(given, gpu)) libraries.push_back(library);
  }
  return libraries;
}

}  // namespace flashinfer_lite
