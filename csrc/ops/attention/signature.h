// The arguments of the attention operators. The public functions document them.
#pragma once

#include "base/signature.h"

namespace flashinfer_lite {

// clang-format off

// Of every attention operator.
FIL_SIGNATURE(CommonArguments,
              (Weight, sinks, {}),
              (Bool, return_lse, false),
              (Output, out, {}),
              (Output, lse, {}),
              (Bool, enable_pdl, true),
              (Bool, batch_invariant, false));

// Of all but MLA.
FIL_SIGNATURE(AttentionOptions,
              (Text, kv_layout, "NHD"),
              (Text, pos_encoding_mode, "NONE"),
              (Int, window_left, -1),
              (Int, window_right, -1),
              (Weight, alibi_slopes, {}),
              (Float, logits_soft_cap, 0),
              (Scale, sm_scale, {}),
              (Float, rope_scale, 1),
              (Float, rope_theta, 1e4));

FIL_SIGNATURE(SingleArguments,
              (Input, q),
              (Input, k),
              (Input, v),
              (CommonArguments, common),
              (AttentionOptions, options),
              (Weight, kv_len, {}),
              (Scale, k_scale, {}),
              (Scale, v_scale, {}));

FIL_OPERATOR(decode, DecodeArguments,
             (SingleArguments, single),
             (Scale, q_scale, {}));

FIL_OPERATOR(prefill, PrefillArguments,
             (SingleArguments, single),
             (Bool, causal, false),
             // These three may come per head.
             (Scale, scale_q, {}),
             (Scale, scale_k, {}),
             (Scale, scale_v, {}),
             (Weight, custom_mask, {}),
             (Weight, packed_custom_mask, {}),
             (OutputType, o_dtype, {}));

// The requests of a batch, in the forms that MLA takes too.
FIL_SIGNATURE(BatchArguments,
              (Weight, q_indptr, {}),
              (OptionalInt, max_q_len, {}),
              (Weight, block_tables, {}),
              (Weight, kv_lens, {}),
              (Bool, causal, false),
              (Weight, kv_indptr, {}),
              (Weight, page_indices, {}));

// What flashinfer_lite/flash_attn.py needs to serve flash-attn's conventions with no extra launch.
FIL_SIGNATURE(FlashAttnConventions,
              // The log-sum-exp is natural, and its last two axes are [heads, tokens].
              (Bool, natural_transposed_lse, false),
              // ALiBi adds -slope * |j - p|.
              (Bool, symmetric_alibi, false),
              // Beside block_tables, kv_indptr holds the running sums of the lengths.
              (Bool, kv_indptr_counts_keys, false),
              // One number for all of kv_lens with block_tables, or of kv_ends with padded keys.
              (OptionalInt, common_kv_end, {}));

// One shared level of a cascade, for flashinfer_lite/cascade.py: groups of q's rows, each with a
// page list over the requests' cache. A group's keys come before its requests' own, and all of its
// rows see them. Rows outside every group have only their own keys.
FIL_SIGNATURE(SharedLevel,
              (Weight, prefix_q_indptr, {}),
              (Weight, prefix_kv_indptr, {}),
              (Weight, prefix_page_indices, {}),
              (Weight, prefix_last_page_len, {}));

FIL_OPERATOR(batch_attention, BatchAttentionArguments,
             (Input, q),
             (Input, k),
             (Input, v, {}),
             (CommonArguments, common),
             (BatchArguments, requests),
             (Weight, last_page_len, {}),
             (Weight, kv_starts, {}),
             (Weight, kv_ends, {}),
             (Weight, kv_pad_counts, {}),
             (AttentionOptions, options),
             // These three may come per head.
             (Scale, q_scale, {}),
             (Scale, k_scale, {}),
             (Scale, v_scale, {}),
             (Scale, o_scale, {}),
             (Weight, custom_mask, {}),
             (Weight, packed_custom_mask, {}),
             (Weight, mask_indptr, {}),
             (Weight, tree_mask, {}),
             (OutputType, o_dtype, {}),
             (Weight, shared_prefix_len, {}),
             (FlashAttnConventions, flash_attn),
             (SharedLevel, shared_level));

FIL_OPERATOR(mla_attention, MlaArguments,
             (Input, q_nope),
             (Input, q_pe),
             (Input, ckv),
             (Input, kpe),
             (CommonArguments, common),
             (BatchArguments, requests),
             (Scale, sm_scale),
             (Scale, v_scale, {}));

// Checks the values of a wrapper's metadata, where they are on the host and so free to read.
FIL_HOST_FUNCTION(check_host_metadata, MetadataArguments,
                  (Int, page_size, 1),
                  (BatchArguments, requests),
                  (Weight, last_page_len, {}));

// Tests steer the planner with this, on their own thread, to reach every path on one GPU.
FIL_HOST_FUNCTION(override_plan, OverrideArguments,
                  (Text, kernel, {}),
                  (Int, splits, 0),
                  (Text, merge, {}),
                  (Bool, pairs, false),
                  (Text, schedule, {}),
                  (Int, sm_count, 0),
                  (Int, shared_memory, 0));

// clang-format on

FIL_LIBRARIES(attention);
FIL_LIBRARIES(batch);
FIL_LIBRARIES(mla);

}  // namespace flashinfer_lite
