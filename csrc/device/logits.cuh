// From scores to logits: scales, soft cap, ALiBi and masks, for the rows that a lane holds.
#pragma once

#include <cassert>

#include "core/work.h"
#include "device/softmax.cuh"

namespace flashinfer_lite {

// Before the wait for the previous kernel, the length may be stale, and serves only as a hint.
FIL_DEVICE int64_t load_kv_len(const AttentionParams& params) {
  if (!params.kv_len) return params.kv_capacity;
  return params.kv_len_type == DType::kInt64 ? *static_cast<const volatile int64_t*>(params.kv_len)
                                             : *static_cast<const volatile int32_t*>(params.kv_len);
}

FIL_DEVICE Request guess_request(const AttentionParams& params) {
  return {params.q_len, int(clamp_to<int64_t>(load_kv_len(params), 0, params.kv_capacity))};
}

FIL_DEVICE Request load_request(const AttentionParams& params) {
  const int64_t kv_len = load_kv_len(params);
  assert(kv_len >= 0 && kv_len <= params.kv_capacity && "kv_len lies outside k and v");
  return {params.q_len, int(kv_len)};
}

FIL_DEVICE float load_sink(const AttentionParams& params, int head) {
  const int index = head * params.sink_stride;
  if (params.sink_type == DType::kFloat32)
    return static_cast<const volatile float*>(params.sinks)[index];
  const uint32_t bits = static_cast<const volatile uint16_t*>(params.sinks)[index];
  return params.sink_type == DType::kFloat16 ? unpack<DType::kFloat16>(bits).x
                                             : unpack<DType::kBFloat16>(bits).x;
}

FIL_DEVICE float alibi_slope(int head, int power_of_two) {
  const int quarters = head < power_of_two ? 2 * (head + 1) : 2 * (head - power_of_two) + 1;
  return exp2f(__fdividef(-4.0f * quarters, power_of_two));
}

FIL_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// The keys under a fragment's columns.
struct KeyColumns {
  int first;
  int group_stride;  // From one column group to the next.
};

template <int kRowGroups, bool kModifiers>
struct LogitRules {
  Request request;
  TileKeys keys;
  int token[kRowGroups];
  float scale[kRowGroups];  // From a score to its base-2 logit.
  float slope[kRowGroups];

  FIL_DEVICE void set_row(const AttentionParams& params, int r, QueryRow row) {
    token[r] = row.token;
    if constexpr (kModifiers) {
      slope[r] = params.alibi_heads ? alibi_slope(row.head, params.alibi_heads) * kLog2E : 0;
    }
  }

  // Reads the scales and the sink, which may be on the device.
  FIL_DEVICE void load_row(const AttentionParams& params, int kv_head, int r, int head,
                           bool takes_sink, OnlineSoftmax<kRowGroups>& softmax) {
    scale[r] = params.logit_scale.at(head, kv_head) * kLog2E;
    softmax.start(r, params.sinks && takes_sink ? load_sink(params, head) * kLog2E : -kInfinity);
  }

  // Turns scores into softmax weights. `last_key` is the key under the last column.
  template <int kKeyGroups>
  FIL_DEVICE void apply(const AttentionParams& params, Fragment<kRowGroups, kKeyGroups>& scores,
                        KeyColumns columns, int last_key,
                        OnlineSoftmax<kRowGroups>& softmax) const {
    // Scaling inside the exponent saves a multiply a score, which only large tiles notice.
    constexpr bool kScalesLate = !kModifiers && kRowGroups * kKeyGroups >= 16;
    float late_scale[kRowGroups];
    bool are_positive = true;
    FIL_UNROLL
    for (int r = 0; r < kRowGroups; ++r) {
      late_scale[r] = scale[r];
      are_positive &= scale[r] > 0;
    }
    if (!kScalesLate || __any_sync(kAllLanes, !are_positive)) {
      scores.scale_rows(scale);
      for (float& applied : late_scale) applied = 1;
    }
    const bool at_edge = columns.first < keys.every.begin || last_key >= keys.every.end;
    columns.first += fragment_column();
    if constexpr (kModifiers) modify(params, scores, columns);
    if (at_edge) {
      KeyRange visible[kRowGroups];
      FIL_UNROLL
      for (int r = 0; r < kRowGroups; ++r) {
        visible[r] = visible_keys(params, request, token[r]) & keys.any;
      }
      scores.for_each([&](float& score, int r, int c, int i) {
        // One unsigned comparison tests both ends.
        const unsigned place = columns.first - visible[r].begin + (c * columns.group_stride + i);
        if (place >= unsigned(visible[r].size())) score = -kInfinity;
      });
    }
    softmax.template update<kScalesLate>(scores, late_scale);
  }

 private:
  template <int kKeyGroups>
  FIL_DEVICE void modify(const AttentionParams& params, Fragment<kRowGroups, kKeyGroups>& logits,
                         KeyColumns columns) const {
    if (params.soft_cap != 0) {
      const float cap = params.soft_cap * kLog2E, inverse = fast_reciprocal(cap);
      logits.for_each(
          [&](float& logit, int, int, int) { logit = cap * fast_tanh(logit * inverse); });
    }
    if (params.alibi_heads) {
      logits.for_each([&](float& logit, int r, int c, int i) {
        logit += slope[r] * (float(columns.first - request.position(token[r])) +
                             (c * columns.group_stride + i));
      });
    }
    if (params.mask.data) {
      const int keys_left = params.kv_capacity - columns.first;
      if (params.mask.key_stride == 1) {
        // Column groups are whole bytes apart, so a lane's two bits sit alike in each of them.
        logits.for_each([&](float& logit, int r, int c, int i) {
          const int64_t bit = token[r] * params.mask.token_stride + columns.first + i;
          const int step = c * columns.group_stride;
          const int byte = step + i < keys_left ? (params.mask.data + (bit >> 3))[step / 8] : 0;
          if (!(byte & 1 << (bit & 7))) logit = -kInfinity;
        });
      } else if (params.mask.key_stride == 8) {
        mask_bytes(params.mask, logits, columns, keys_left, 1);
      } else {
        mask_bytes(params.mask, logits, columns, keys_left, params.mask.key_stride / 8);
      }
    }
  }

  // Inlined once with a stride of 1, where every address is a constant offset.
  template <int kKeyGroups>
  FIL_DEVICE void mask_bytes(const CustomMask& mask, Fragment<kRowGroups, kKeyGroups>& logits,
                             KeyColumns columns, int keys_left, int64_t stride) const {
    logits.for_each([&](float& logit, int r, int c, int i) {
      const int step = c * columns.group_stride + i;
      const uint8_t* first =
          mask.data + token[r] * (mask.token_stride >> 3) + columns.first * stride;
      if (!(step < keys_left ? first[step * stride] : 0)) logit = -kInfinity;
    });
  }
};

}  // namespace flashinfer_lite
