// The arguments of sampling. Each public function gives some of them, and documents those.
#pragma once

#include "base/signature.h"

namespace flashinfer_lite {

// clang-format off

FIL_SIGNATURE(RandomArguments,
              (Generator, generator, {}),
              (IntOrTensor, seed, {}),
              (IntOrTensor, offset, {}));

FIL_SIGNATURE(DrawArguments,
              (IntOrTensor, top_k, {}),
              (Scale, top_p, {}),
              (Text, filter_apply_order, "top_k_first"),
              (Weight, indices, {}),
              (RandomArguments, random),
              (Bool, check_nan, false),
              (Output, out, {}));

FIL_OPERATOR(sample_probs, SampleProbsArguments,
             (Input, probs),
             (DrawArguments, draw),
             (Bool, return_valid, false),
             (Scale, min_p, {}),
             (Output, valid, {}));

FIL_OPERATOR(sample_logits, SampleLogitsArguments,
             (Input, logits),
             (DrawArguments, draw),
             (Scale, temperature, {}),
             (Bool, return_logprob, false),
             (Output, logprob_out, {}),
             (Bool, return_kept_logprob, false),
             (Output, kept_logprob_out, {}));

// The result is float32, unless `out` or `keeps_dtype` gives it the input's type.
FIL_OPERATOR(softmax, SoftmaxArguments,
             (Input, logits),
             (Scale, temperature, {}),
             (Bool, enable_pdl, true),
             (Bool, keeps_dtype, false),
             (Output, out, {}));

FIL_OPERATOR(renorm_probs, RenormArguments,
             (Input, probs),
             (IntOrTensor, top_k, {}),
             (Scale, top_p, {}),
             (Bool, keeps_dtype, false),
             (Output, out, {}));

FIL_OPERATOR(mask_logits, MaskLogitsArguments,
             (Input, logits),
             (IntOrTensor, top_k, {}),
             (Output, out, {}));

FIL_OPERATOR(chain_speculative_sampling, ChainArguments,
             (Input, draft_probs),
             (Weight, draft_token_ids),
             (Input, target_probs),
             (InOut, maybe_output_accepted_token_num, {}),
             (InOut, maybe_output_emitted_draft_token_num, {}),
             (RandomArguments, random),
             (Output, out, {}),
             (Output, accepted, {}),
             (Output, emitted, {}));

// clang-format on

FIL_LIBRARIES(sampling);

}  // namespace flashinfer_lite
