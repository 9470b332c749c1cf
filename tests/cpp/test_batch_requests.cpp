// Which metadata makes a request, and where its keys and its mask then lie.
#include <algorithm>

#include "batches.h"
#include "ops/attention/common/find_fault.h"
#include "ops/attention/prepass.h"

using namespace flashinfer_lite;

using Wide = __int128;

// Mostly in [0, most]. The others pass for such a value if a sign or a high half is lost.
std::vector<int64_t> any_values(int count, int most) {
  std::vector<int64_t> values(count);
  for (int64_t& value : values) value = one_of({between(0, most), between(0, min_of(most, 9))});
  if (between(0, 3)) std::ranges::sort(values);
  for (int64_t& value : values) {
    if (between(0, 15)) continue;
    value = one_of<int64_t>({most, most + 1, -1, -value, INT32_MIN, INT32_MAX, INT32_MIN + value,
                             (int64_t{1} << 32) + value, INT64_MIN + value, INT64_MAX});
  }
  return values;
}

Request expected_request(const BatchShape& shape, const Metadata& values, int index) {
  const Form form = shape.form;
  const Wide each = shape.tokens / shape.requests;
  const Wide q_begin = shape.has_q_indptr ? values.q_indptr[index] : index * each;
  const Wide q_end = shape.has_q_indptr ? values.q_indptr[index + 1] : q_begin + each;
  const Wide begin = has_table(form) ? 0 : values.begins[index];
  const Wide end = has_kv_indptr(form) ? values.begins[index + 1]
                   : form == kPadded   ? values.ends[index]
                                       : shape.extent;
  const Wide room = (end - begin) * shape.page_size;
  const Wide length = form == kTableBySums ? Wide{values.begins[index + 1]} - values.begins[index]
                      : form == kFullTable ? shape.common_kv_len
                                           : values.lengths[index];
  const Wide keys = form == kRagged || form == kPadded ? room
                    : form != kListByLastPage          ? length
                    : room > 0                         ? room - shape.page_size + length
                                                       : 0;
  const Wide tokens = q_end - q_begin;
  bool is_valid = 0 <= q_begin && q_begin <= q_end && q_end <= shape.tokens && 0 <= begin &&
                  begin <= end && end <= shape.extent && 0 <= keys && keys <= room &&
                  keys < kMaxExtent && (form != kListByLastPage || length >= 0);
  if (form == kTableBySums)
    is_valid &= values.begins[index] >= 0 && values.begins[index + 1] <= INT32_MAX;
  const int bits = shape.mask_type == DType::kUInt8 ? 8 : 1;
  if (is_valid && shape.is_tree_mask) {
    is_valid = tokens <= Wide{shape.mask_columns} * bits;
  } else if (is_valid && shape.mask_type != DType::kOther) {
    const Wide start = values.mask_indptr[index];
    is_valid = start >= 0 && tokens * keys <= (shape.mask_columns - start) * bits;
  }
  if (!is_valid) return {kBadRequest};
  return {int(tokens), int(keys), index, int(q_begin), int(begin)};
}

void check_mask(const BatchShape& shape, const BatchParams& params, Request request) {
  const RequestMask mask = mask_of(params, request);
  if (request.q_len == 0 || mask.keys.size() == 0) return;
  const int64_t bits = int64_t{8} * shape.mask_columns * (shape.is_tree_mask ? shape.tokens : 1);
  for (int token : {0, request.q_len - 1}) {
    for (int key : {mask.keys.begin, mask.keys.end - 1}) {
      const int64_t bit = mask.origin + token * mask.token_stride + key * params.mask.key_stride;
      CHECK(bit >= 0 && bit < bits);
    }
  }
}

// The slots of its converted keys.
KeyRange gathered_slots(const Batch& batch, Request request) {
  const KvPages pages = gathered_pages(batch);
  const KeyPlace origin = origin_of(pages, request);
  CHECK(holds(pages, origin) && origin.slot + request.kv_len <= pages.size.value());
  const int first = origin.page.low * pages.size.value() + origin.slot;
  return {first, first + request.kv_len};
}

// Returns how many of its requests are valid.
int check_any_batch(int trial) {
  const int bits = one_of({4, 4, 30});
  BatchShape shape{attention_variant(DType::kFloat16, DType::kFloat16, 8, 8, false, false),
                   any_form(), between(1, 4), any_magnitude(bits)};
  shape.extent = any_magnitude(bits) - 1;
  if (is_paged(shape.form)) shape.page_size = any_magnitude(bits);
  shape.has_q_indptr = between(0, 1);
  if (!shape.has_q_indptr) shape.tokens -= shape.tokens % shape.requests;
  shape.mask_type = one_of({DType::kOther, DType::kOther, DType::kBool, DType::kUInt8});
  shape.is_tree_mask = shape.mask_type != DType::kOther && shape.has_q_indptr && between(0, 1);
  shape.mask_columns = any_magnitude(bits == 4 ? 8 : 28) - !shape.is_tree_mask;
  const int64_t most_keys = int64_t{shape.extent} * shape.page_size;
  const int longest =
      shape.form == kListByLastPage ? shape.page_size : int(min_of<int64_t>(most_keys, kMaxExtent));
  Metadata values{any_values(shape.requests + 1, shape.tokens),
                  any_values(shape.requests + 1, shape.extent),
                  any_values(shape.requests, shape.extent), any_values(shape.requests, longest),
                  any_values(shape.requests, shape.mask_columns)};
  shape.common_kv_len = between(0, min_of(longest, kMaxExtent - 1));
  if (shape.form == kTableBySums)
    values.begins = any_values(shape.requests + 1, longest + longest / 2);
  // A request without pages has no last page, and no rule for its length.
  for (int index = 0; shape.form == kListByLastPage && index < shape.requests; ++index) {
    if (values.begins[index] == values.begins[index + 1])
      values.lengths[index] = between(0, longest);
  }
  CASE(trial, int(shape.form), shape.requests, shape.tokens, shape.extent, shape.page_size);
  const FakeBatch batch(shape, values);
  const BatchParams& params = batch.problem.params;
  CHECK(load_request(params, shape.requests) == Request{});
  int valid = 0, next_slot = 0;
  for (int index = 0; index < shape.requests; ++index) {
    const Request request = load_request(params, index);
    CHECK(request == expected_request(shape, values, index));
    FaultSearch search{.request = index};
    const Request found = check_lengths(params, search);
    if (!search.fault.is_found()) check_mask(params.batch, found, search);
    // A last page beyond 2^30 keys is the one fault that has no single value to blame.
    if (most_keys < kMaxExtent) CHECK(search.fault.is_found() == (request.q_len == kBadRequest));
    if (request.q_len == kBadRequest) continue;
    if (params.mask.data) check_mask(shape, params, request);
    if (valid++ == index && params.kv_capacity > 0 && most_keys < kMaxExtent / shape.requests) {
      const KeyRange slots = gathered_slots(params.batch, request);
      CHECK(slots.begin >= next_slot);
      next_slot = slots.end;
    }
  }
  return valid;
}

int main() {
  constexpr int kTrials = 100000;
  int valid = 0;
  for (int trial = 0; trial < kTrials; ++trial) valid += check_any_batch(trial);
  CHECK(valid > kTrials / 2 && valid < 2 * kTrials);  // Both answers are common.
}
