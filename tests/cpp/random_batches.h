// Seeded draws of batches, for the tests of their plans.
#pragma once

#include "batches.h"
#include "plans.h"

namespace flashinfer_lite {

// All but the numbers of requests, tokens and keys.
inline BatchShape any_shape(int head_bits) {
  BatchShape shape{any_variant(), any_form()};
  if (between(0, 1)) shape.variant.rope = shape.variant.modifiers = false;
  shape.kv_heads = any_magnitude(head_bits);
  shape.group = any_magnitude(head_bits + 2);
  shape.has_q_indptr = between(0, 2);
  shape.causal = between(0, 1);
  shape.window = one_of({-1, -1, any_magnitude(12) - 1});
  shape.window_right = one_of({-1, -1, any_magnitude(8) - 1});
  if (between(0, 5) == 0) {
    shape.variant = mla_variant(DType::kBFloat16);
    shape.form = one_of({kTable, kList});
    shape.group *= std::exchange(shape.kv_heads, 1);
    shape.window = shape.window_right = -1;
  }
  if (is_paged(shape.form)) shape.page_size = one_of({1, 16, any_magnitude(8), 8 * between(1, 50)});
  if (between(0, 1)) shape.max_q_len = any_magnitude(8) - 1;  // Right or wrong.
  return shape;
}

// Valid, with gaps around the queries and between the keys. Sets the sizes that go with it.
inline Metadata any_metadata(BatchShape& shape) {
  shape.requests = any_magnitude(6) - 1;
  const int token_bits = one_of({1, 3, shape.requests < 8 ? 8 : 4}), key_bits = between(1, 15);
  const int each = any_magnitude(token_bits), same_keys = one_of({0, 0, any_magnitude(key_bits)});
  shape.common_kv_len = shape.requests > 0 ? same_keys : 0;
  const int gap = shape.has_q_indptr ? between(0, 2) : 0;
  const bool fills_room =
      shape.form == kListByLastPage || shape.form == kRagged || shape.form == kPadded;
  Metadata values{{gap}, {between(0, 3)}};
  shape.extent = values.begins[0];
  for (int index = 0; index < shape.requests; ++index) {
    const int tokens = shape.has_q_indptr ? one_of({0, 1, each, any_magnitude(token_bits)}) : each;
    const int keys =
        same_keys || shape.form == kFullTable ? same_keys : any_magnitude(key_bits) - 1;
    const int room = ceil_div(keys, shape.page_size) + (fills_room ? 0 : between(0, 2));
    values.q_indptr.push_back(values.q_indptr.back() + tokens);
    values.ends.push_back(values.begins.back() + room);
    values.begins.push_back(has_kv_indptr(shape.form) ? values.ends.back() : between(0, 9));
    values.lengths.push_back(shape.form == kListByLastPage ? (keys - 1) % shape.page_size + 1
                                                           : keys);
    shape.extent = max_of<int>(shape.extent, values.ends.back());
  }
  for (int index = 0; shape.form == kTableBySums && index < shape.requests; ++index) {
    values.begins[index + 1] = values.begins[index] + values.lengths[index];
  }
  shape.tokens = values.q_indptr.back() + gap;
  return values;
}

// Up to the limits of check_batch().
inline void choose_huge_sizes(BatchShape& shape) {
  const int most_tokens = (kMaxExtent - 1) / (shape.kv_heads * shape.group);
  shape.requests = one_of({1 << 24, any_magnitude(24), any_magnitude(8)});
  shape.tokens = min_of(one_of({most_tokens, any_magnitude(30)}), most_tokens);
  shape.extent = one_of({kMaxExtent - 1, any_magnitude(30), any_magnitude(12) - 1});
  shape.common_kv_len = between(0, shape.extent);
  if (!shape.has_q_indptr) {
    shape.requests = min_of(shape.requests, shape.tokens);
    shape.tokens -= shape.tokens % shape.requests;
  }
  // Padded keys take real memory for each request.
  if (shape.form >= kPadded) shape.extent = min_of(shape.extent, INT32_MAX / shape.requests);
}

// As an engine has them.
inline void choose_usual_sizes(BatchShape& shape) {
  shape.requests = any_magnitude(10);
  shape.tokens = shape.has_q_indptr ? one_of({shape.requests, any_magnitude(14)})
                                    : shape.requests * any_magnitude(one_of({1, 3, 7}));
  shape.extent = ceil_div(any_magnitude(20), shape.page_size);
  shape.common_kv_len = between(1, shape.extent);
}

// Gives each request a mask of its own, with gaps between them.
inline void add_mask(BatchShape& shape, Metadata& values) {
  const FakeBatch unmasked(shape, values);
  shape.mask_type = one_of({DType::kBool, DType::kUInt8});
  for (int index = 0; index < shape.requests; ++index) {
    const Request request = load_request(unmasked.problem.params, index);
    values.mask_indptr.push_back(shape.mask_columns += between(0, 2));
    shape.mask_columns +=
        ceil_div(request.q_len * request.kv_len, shape.mask_type == DType::kBool ? 1 : 8);
  }
}

// One of the forms, and only the options, with which requests can share keys.
inline BatchShape any_sharing_shape(int head_bits) {
  BatchShape shape;
  do shape = any_shape(head_bits);
  while (shape.variant.is_mla() || (shape.form != kTable && shape.form != kListByLastPage));
  shape.variant.rope = false, shape.window = -1;
  return shape;
}

inline void name_case(int trial, const BatchShape& shape, const Gpu& gpu,
                      PlanOverrides overrides = {}) {
  const AttentionVariant variant = shape.variant;
  CASE(trial, int(shape.form), shape.requests, shape.tokens, shape.kv_heads, shape.group,
       shape.page_size, shape.extent, shape.has_q_indptr, shape.max_q_len.value_or(-1),
       shape.causal, shape.window, shape.window_right, shape.mask_columns, shape.is_invariant,
       shape.has_shared_prefix_len, shape.level_groups, variant.qk_dim(), int(variant.q),
       int(variant.kv), variant.rope, variant.modifiers, gpu.capability, gpu.sm_count,
       gpu.shared_memory, int(overrides.kernel), overrides.splits, int(overrides.merge));
}

}  // namespace flashinfer_lite
