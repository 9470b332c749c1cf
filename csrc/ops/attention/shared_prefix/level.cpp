#include "ops/attention/shared_prefix/level.h"

#include "ops/attention/plan/tuning.h"

namespace flashinfer_lite {
namespace {

int cost_beside_level(const BatchProblem& own) {
  const BatchParams& params = own.params;
  if (!params.batch.overlaps_list) return 0;
  const float requests = params.batch.size;
  // Only a page list of the requests' own says anything about their lengths.
  const float keys = own.level_lists && params.batch.has_kv_indptr ? params.kv_capacity
                                                                   : requests * kUsualContextKeys;
  const float cost = keys * kKeyCostBesideLevel + requests * kItemCostBesideLevel;
  return int(min_of<float>(cost * params.kv_heads, kMaxExtent));
}

}  // namespace

BatchProblem shared_level_of(const BatchProblem& own) {
  const BatchParams& given = own.params;
  BatchProblem level{own.variant, {static_cast<const AttentionParams&>(given)}, given.q_len};
  BatchParams& params = level.params;
  Batch& batch = params.batch;
  params.sinks = nullptr;  // A sink counts once in a row's sum.
  params.window_right = kNoRightWindow;
  batch.is_shared_level = true;
  batch.pages = given.batch.pages;
  batch.work_list.other_cost = cost_beside_level(own);
  if (const auto& lists = own.level_lists) {
    batch.size = lists->groups;
    batch.q_indptr = lists->q_indptr;
    batch.kv_ends = batch.kv_begins = lists->kv_indptr;
    batch.kv_ends.data += batch.kv_ends.stride;
    batch.kv_extent = lists->pages;
    batch.kv_lens = lists->last_page_len;
    batch.has_kv_indptr = batch.counts_last_page = true;
    batch.pages.table = lists->page_indices;
    batch.pages.table_row_stride = 0;
    const int64_t keys =
        batch.pages.count > 0 ? int64_t{lists->pages} * batch.pages.entry_slots : 0;
    params.kv_capacity = int(min_of<int64_t>(keys, kMaxExtent - 1));
  } else {  // All tokens, over the first request's pages.
    batch.size = 1;
    batch.request_tokens = given.q_len;
    batch.kv_begins = given.batch.kv_begins, batch.kv_ends = given.batch.kv_ends;
    batch.kv_extent = given.batch.kv_extent;
    batch.has_kv_indptr = given.batch.has_kv_indptr;
  }
  batch.most_kv_end = batch.kv_extent;
  level.knows_q_len = batch.size == 1;
  level.expected_kv_len = params.kv_capacity;
  return level;
}

}  // namespace flashinfer_lite
