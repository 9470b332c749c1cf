// The arguments of RoPE, of the cache writes, and of their fused form. The public functions
// document them.
#pragma once

#include "base/signature.h"

namespace flashinfer_lite {

// clang-format off

// Of the forms that compute their angles.
FIL_SIGNATURE(FrequencyArguments,
              (OptionalInt, rotary_dim, {}),
              (Bool, interleave, false),
              (Float, rope_scale),
              (Float, rope_theta),
              (Bool, is_llama31, false),
              (Float, low_freq_factor, 1),
              (Float, high_freq_factor, 4),
              (Float, old_context_len, 8192));

FIL_OPERATOR(apply_rope, ApplyRopeArguments,
             (Input, q),
             (Input, k),
             (Weight, indptr),
             (Weight, offsets),
             (FrequencyArguments, frequencies),
             (Output, q_rope, {}),
             (Output, k_rope, {}));

FIL_OPERATOR(apply_rope_inplace, ApplyRopeInplaceArguments,
             (InOut, q),
             (InOut, k),
             (Weight, indptr),
             (Weight, offsets),
             (FrequencyArguments, frequencies));

FIL_OPERATOR(apply_rope_pos_ids, ApplyRopePosIdsArguments,
             (Input, q),
             (Input, k),
             (Weight, pos_ids),
             (FrequencyArguments, frequencies),
             (Output, q_rope, {}),
             (Output, k_rope, {}));

FIL_OPERATOR(apply_rope_pos_ids_inplace, ApplyRopePosIdsInplaceArguments,
             (InOut, q),
             (InOut, k),
             (Weight, pos_ids),
             (FrequencyArguments, frequencies));

// Of the forms that read their angles from a table.
FIL_SIGNATURE(TableArguments,
              (Weight, positions),
              (Int, head_size),
              (Weight, cos_sin_cache),
              (Bool, is_neox, true));

FIL_OPERATOR(apply_rope_with_table, ApplyRopeWithTableArguments,
             (Input, query),
             (Input, key),
             (TableArguments, table),
             (Output, query_rope, {}),
             (Output, key_rope, {}));

FIL_OPERATOR(apply_rope_with_table_inplace, ApplyRopeWithTableInplaceArguments,
             (InOut, query),
             (InOut, key),
             (TableArguments, table));

// Where FlashInfer's append functions put each token.
FIL_SIGNATURE(PageTableArguments,
              (Weight, batch_indices),
              (Weight, positions),
              (Weight, kv_indices),
              (Weight, kv_indptr),
              (Weight, kv_last_page_len));

// Without v_cache, paged_kv_cache holds both K and V.
FIL_OPERATOR(append_paged_kv_cache, AppendPagedArguments,
             (Input, append_key),
             (Input, append_value),
             (PageTableArguments, pages),
             (Text, kv_layout, "NHD"),
             (InOut, paged_kv_cache),
             (InOut, v_cache, {}));

FIL_OPERATOR(append_paged_mla_kv_cache, AppendPagedMlaArguments,
             (Input, append_ckv),
             (Input, append_kpe),
             (PageTableArguments, pages),
             (InOut, ckv_cache),
             (InOut, kpe_cache));

FIL_SIGNATURE(SlotArguments,
              (Input, v),
              (InOut, k_cache),
              (InOut, v_cache),
              (Weight, slots),
              (Weight, positions, {}),
              (Weight, cos_sin_cache, {}),
              (Bool, is_neox, true),
              (Weight, q_weight, {}),
              (Weight, k_weight, {}),
              (Float, eps, 1e-6),
              (Scale, k_scale, {}),
              (Scale, v_scale, {}),
              (Text, kv_layout, "NHD"),
              (Bool, enable_pdl, true));

FIL_OPERATOR(rope_append, RopeAppendArguments,
             (InOut, k),
             (InOut, q, {}),
             (SlotArguments, slots));

// rope_append with neither weights nor a table, which only reads k.
FIL_OPERATOR(append_to_slots, AppendToSlotsArguments,
             (Input, k),
             (Input, q, {}),
             (SlotArguments, slots));

// clang-format on

FIL_LIBRARIES(rope);

}  // namespace flashinfer_lite
