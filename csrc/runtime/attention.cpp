// The launches of one attention call.
#include "runtime/runtime.h"

namespace flashinfer_lite {

void run_attention(const AttentionPlan& plan, AttentionParams& params, void* scratch,
                   const Queue& queue) {
  params.partial_values = static_cast<float*>(scratch);
  params.partial_stats =
      params.partial_values +
      plan.partial_states * variant_of<AttentionVariant>(plan.attend.variant).v_dim();
  launch(plan.attend, &params, queue);
  launch(plan.merge_splits, &params, queue);
}

}  // namespace flashinfer_lite
