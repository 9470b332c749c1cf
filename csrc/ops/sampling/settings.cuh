// One row's filters, temperature and random numbers.
#pragma once

#include "base/philox.h"
#include "ops/sampling/values.cuh"

namespace flashinfer_lite {

// What a row needs after its first pass.
struct RowSettings {
  int top_k;  // From 0, for a greedy row, to the vocabulary, for no filter.
  float top_p, min_p;
  uint64_t seed, offset;
  uint32_t stream;
  RandomBits first_random;

  // The counter's top bit keeps these numbers apart from those of torch's own kernels, and the next
  // one keeps a chain's from those that drew its drafts.
  FIL_DEVICE RandomBits random(uint32_t round) const {
    constexpr uint32_t kTag = kVariant.task == SamplingTask::kVerifyChain ? 3u << 30 : 2u << 30;
    return philox(seed, offset, uint64_t{round | kTag} << 32 | stream);
  }
};

class SettingsReader {
 public:
  FIL_DEVICE SettingsReader(const SamplingParams& params, int input_row, int output_row)
      : params_(params), input_row_(input_row), output_row_(output_row) {}

  // Null for a setting that is not a tensor.
  FIL_DEVICE const char* address(int which) const {
    const RowSetting& setting = params_.settings[which];
    return setting.data + (which < kTemperature ? input_row_ : output_row_) * setting.byte_stride;
  }

  FIL_DEVICE uint64_t integer(Setting which) const {
    const RowSetting& setting = params_.settings[which];
    if (!setting.data) return setting.value;
    return setting.value +
           (setting.type == DType::kInt32 ? as<int32_t>(which) : as<int64_t>(which));
  }

  FIL_DEVICE float number(Setting which) const {
    const RowSetting& setting = params_.settings[which];
    if (!setting.data) return __uint_as_float(setting.value);
    if (setting.type == DType::kFloat32) return as<float>(which);
    if (setting.type == DType::kFloat64) return as<double>(which);
    return setting.type == DType::kFloat16 ? float(as<__half>(which))
                                           : float(as<__nv_bfloat16>(which));
  }

  // log2(e) / temperature. It is finite and not 0, so that no product with it is NaN.
  static FIL_DEVICE float sharpness(float temperature) {
    return temperature > 0 ? clamp_to(__fdividef(kLog2E, temperature), FLT_MIN, FLT_MAX) : FLT_MAX;
  }

  FIL_DEVICE RowSettings read() const {
    RowSettings settings{int(min_of<uint64_t>(integer(kTopK), params_.vocabulary)), number(kTopP),
                         kLogits ? 0 : number(kMinP)};
    if (settings.top_p <= 0 || (kLogits && !(number(kTemperature) > 0))) settings.top_k = 0;
    if constexpr (kVariant.task != SamplingTask::kWriteRow) {
      settings.seed = integer(kSeed), settings.offset = integer(kOffset);
      settings.stream = params_.has_row_seeds ? 0 : output_row_;
      settings.first_random = settings.random(0);
    }
    return settings;
  }

 private:
  template <class T>
  FIL_DEVICE T as(Setting which) const {
    return *reinterpret_cast<const T*>(address(which));
  }

  const SamplingParams& params_;
  int input_row_, output_row_;
};

}  // namespace flashinfer_lite
