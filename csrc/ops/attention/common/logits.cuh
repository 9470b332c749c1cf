// From S = Q K^T to logits: the scale, soft cap, ALiBi and masks, and the loads of what they need.
#pragma once

#include "ops/attention/common/softmax.cuh"
#include "ops/attention/common/stop.cuh"
#include "ptx/compiler_hints.cuh"

namespace flashinfer_lite {

// A single request's length, unchecked. Before the PDL wait it is speculative: see ptx/pdl.cuh.
FIL_DEVICE uint64_t load_kv_len(const AttentionParams& params) {
  return params.kv_len.at_or(0, params.kv_capacity);
}

FIL_DEVICE bool is_valid_length(const AttentionParams& params, uint64_t kv_len) {
  return kv_len <= uint32_t(params.kv_capacity);
}

// The speculative read, for use before the PDL wait. A bad length is clamped and is not an error.
FIL_DEVICE Request speculative_request(const AttentionParams& params) {
  return {params.q_len,
          int(warp_uniform(min_of<uint64_t>(load_kv_len(params), params.kv_capacity)))};
}

// The verifying read, for use after the PDL wait. A bad length stops the kernel.
FIL_DEVICE Request load_request(const AttentionParams& params) {
  const uint64_t kv_len = load_kv_len(params);
  check(is_valid_length(params, kv_len), params);
  return {params.q_len, int(warp_uniform(kv_len))};
}

FIL_DEVICE KeyRange warp_uniform(KeyRange keys) {
  return {int(warp_uniform(keys.begin)), int(warp_uniform(keys.end))};
}

// The factor from S to base-2 logits.
FIL_DEVICE float load_logit_scale(const AttentionParams& params, int head, int kv_head) {
  return params.logit_scale.at(head, kv_head) * kLog2E;
}

// The head's attention sink as a base-2 logit, or -inf for none. The loads are volatile because
// they may be speculative.
FIL_DEVICE float load_sink(const AttentionParams& params, int head, bool takes_sink) {
  if (!params.sinks || !takes_sink) return -kInfinity;
  const int index = head * params.sink_stride;
  if (params.sink_type == DType::kFloat32) {
    return static_cast<const volatile float*>(params.sinks)[index] * kLog2E;
  }
  const uint32_t bits = static_cast<const volatile uint16_t*>(params.sinks)[index];
  return kLog2E * (params.sink_type == DType::kFloat16 ? unpack<DType::kFloat16>(bits).x
                                                       : unpack<DType::kBFloat16>(bits).x);
}

// `power_of_two` is the largest one that does not exceed the number of query heads.
FIL_DEVICE float alibi_slope(int head, int power_of_two) {
  const int quarters = head < power_of_two ? 2 * (head + 1) : 2 * (head - power_of_two) + 1;
  return exp2f(__fdividef(-4.0f * quarters, power_of_two));
}

FIL_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// The `keys.every.end` of a work item with padding among its keys. It sends all of that item's KV
// tiles down the masking path, where padding is looked up, at no cost to other items.
inline constexpr int kHasPadding = -kMaxExtent;

// The whole warp must call this, after the PDL wait.
FIL_DEVICE bool has_padding(const BatchParams& params, const Work& work) {
  return params.batch.pad_counts &&
         warp_uniform(work.keys.any.size() > 0 &&
                      holds_padding(params.batch, work.request, work.keys.any));
}

FIL_DEVICE bool has_padding(const AttentionParams&, const Work&) { return false; }

// Scales and masks a warp's S of [8 kRowGroups, kKeys]. P will be rounded to kPType. kModifiers
// compiles in the soft cap, ALiBi and load_mask(), and kPadding the masking of padded keys.
template <DType kPType, int kRowGroups, int kKeys, bool kModifiers, bool kPadding = false>
class LogitRules {
  using Scores = Fragment<kRowGroups, kKeys / 8>;

 public:
  // Modifiers need scaled logits. And a late scale saves one multiply for each element of S, which
  // matters only in large tiles.
  using Softmax = OnlineSoftmax<kPType, kRowGroups, kModifiers || (kRowGroups * kKeys < 128)>;

  Request request;
  TileKeys keys;

  FIL_DEVICE void set_row(const AttentionParams& params, int r, QueryRow row) {
    token_[r] = row.token;
    if constexpr (kModifiers) {
      slope_[r] = params.alibi_heads ? alibi_slope(row.head, params.alibi_heads) * kLog2E : 0;
    }
  }

  FIL_DEVICE int token(int r) const { return token_[r]; }

  // Replaces the slope that set_row() has computed, if the slopes are given. Call it after the PDL
  // wait, with `request` set. Padding tokens have neither keys nor a row of slopes.
  FIL_DEVICE void load_slope(const AttentionParams& params, int r, int head) {
    const AlibiSlopes& slopes = params.alibi_slopes;
    if (!kModifiers || !slopes.data || request.kv_len == 0) return;
    slope_[r] =
        slopes.data[request.index * slopes.request_stride + head * slopes.head_stride] * kLog2E;
  }

  // Loads a KV tile's bits of the custom mask. Call it before apply(), and best while Q K^T runs.
  // The rows of a token share its mask, so the warp reads each token once, with a key in each lane.
  template <class Params>
  FIL_DEVICE void load_mask(const Params& params, int first_key) {
    if (!kModifiers || !params.mask.data) return;
    constexpr int kBatch = 4;  // The loads of this many tokens are in flight together.
    const RequestMask mask = mask_of(params, request);
    has_custom_mask_ = first_key + kKeys > mask.keys.begin && mask.keys.size() > 0;
    if (!has_custom_mask_) return;
    const int last = __shfl_sync(kAllLanes, token_[kRowGroups - 1], kWarpSize - 1);
    FIL_ROLLED
    for (int first = warp_uniform(token_[0]); first <= last; first += kBatch) {
      bool is_kept[kBatch][kMaskWords];
      FIL_UNROLL
      for (int n = 0; n < kBatch * kMaskWords; ++n) {
        const int token = min_of(first + n / kMaskWords, last);
        const int key = first_key + n % kMaskWords * kWarpSize + lane_id();
        // Clamping is harmless: keys past the mask's end are outside every row's range anyway.
        const int64_t bit =
            mask.origin + token * mask.token_stride +
            clamp_to(key, mask.keys.begin, mask.keys.end - 1) * params.mask.key_stride;
        is_kept[n / kMaskWords][n % kMaskWords] =
            (params.mask.data[bit >> 3] >> (bit & 7) & 1) | (key < mask.keys.begin);
      }
      FIL_UNROLL
      for (int n = 0; n < kBatch * kMaskWords; ++n) {
        const uint32_t word = __ballot_sync(kAllLanes, is_kept[n / kMaskWords][n % kMaskWords]);
        FIL_UNROLL
        for (int r = 0; r < kRowGroups; ++r) {
          if (token_[r] == first + n / kMaskWords) kept_[r][n % kMaskWords] = word;
        }
      }
    }
  }

  // Whether apply() would do nothing.
  FIL_DEVICE bool is_noop(int first_key, const Softmax& softmax) const {
    return !softmax.scales_early() & !needs_masking(first_key);
  }

  // Applies an early scale and the modifiers to S, and sets its invisible elements to -inf.
  template <class Params>
  FIL_DEVICE void apply(const Params& params, Scores& scores, int first_key,
                        const Softmax& softmax) const {
    const bool is_partly_visible = needs_masking(first_key);
    if (__builtin_expect(!softmax.scales_early() && !is_partly_visible, true)) return;
    if (softmax.scales_early()) softmax.scale_early(scores);
    const int own_key = first_key + fragment_column();
    if constexpr (kModifiers) apply_modifiers(params, scores, own_key);
    if (!is_partly_visible) return;
    mask_out_of_range(params, scores, own_key);
    if constexpr (kPadding) {
      if (__builtin_expect(keys.every.end == kHasPadding, false))
        mask_padding(params.batch, scores, first_key);
    }
  }

 private:
  static constexpr int kMaskWords = ceil_div(kKeys, kWarpSize);

  // Whether some row may not see some key of the KV tile.
  FIL_DEVICE bool needs_masking(int first_key) const {
    return first_key < keys.every.begin || first_key + kKeys > keys.every.end;
  }

  FIL_DEVICE void apply_modifiers(const AttentionParams& params, Scores& logits,
                                  int own_key) const {
    if (params.soft_cap != 0) {
      const float cap = params.soft_cap * kLog2E, inverse = fast_reciprocal(cap);
      logits.for_each(
          [&](float& logit, int, int, int) { logit = cap * fast_tanh(logit * inverse); });
    }
    if (params.alibi_heads) {
      const auto add_bias = [&](auto distance_of) {
        logits.for_each([&](float& logit, int r, int c, int i) {
          const float offset = float(own_key - request.position(token_[r])) + (8 * c + i);
          logit += slope_[r] * distance_of(offset);
        });
      };
      params.has_symmetric_alibi ? add_bias([](float offset) { return -fabsf(offset); })
                                 : add_bias([](float offset) { return offset; });
    }
    if (has_custom_mask_) {
      logits.for_each([&](float& logit, int r, int c, int i) {
        if (!(kept_[r][c / 4] >> fragment_column() & 1 << c % 4 * 8 + i)) logit = -kInfinity;
      });
    }
  }

  // The causal mask, the sliding window and the ends of the split. `own_key` is the key in this
  // lane's first column.
  FIL_DEVICE void mask_out_of_range(const AttentionParams& params, Scores& logits,
                                    int own_key) const {
    int begin[kRowGroups], end[kRowGroups];  // Relative to own_key.
    FIL_UNROLL
    for (int r = 0; r < kRowGroups; ++r) {
      const KeyRange visible = visible_keys(params, request, no_hoist(token_[r])) & keys.any;
      begin[r] = visible.begin - own_key;
      end[r] = visible.end - own_key;
    }
    logits.for_each([&](float& logit, int r, int c, int i) {
      logit = 8 * c + i >= end[r] ? -kInfinity : logit;
    });
    if (own_key - fragment_column() >= keys.every.begin) return;
    logits.for_each([&](float& logit, int r, int c, int i) {
      logit = 8 * c + i < begin[r] ? -kInfinity : logit;
    });
  }

  // Each lane looks up one key in 32. Keys past the work item's end are masked already.
  FIL_DEVICE void mask_padding(const Batch& batch, Scores& logits, int first_key) const {
    FIL_UNROLL
    for (int word = 0; word < kMaskWords; ++word) {
      const int key = min_of<int>(first_key + word * kWarpSize + lane_id(), keys.any.end - 1);
      const uint32_t padding =
          __ballot_sync(kAllLanes, holds_padding(batch, request, {key, key + 1}));
      logits.for_each([&](float& logit, int, int c, int i) {
        if (c / 4 == word && padding >> fragment_column() & 1 << c % 4 * 8 + i) logit = -kInfinity;
      });
    }
  }

  int token_[kRowGroups];
  float slope_[kRowGroups];
  uint32_t kept_[kRowGroups][kMaskWords] = {};  // The custom mask: a bit for each key of the tile.
  bool has_custom_mask_ = false;
};

}  // namespace flashinfer_lite
