#include "check.h"
#include "ops/attention/common/work.h"

using namespace flashinfer_lite;

void check_visible_keys(int q_len, int kv_len, int window, int right) {
  CASE(q_len, kv_len, window, right);
  AttentionParams params;
  if (right >= 0) params.window_right = right;
  params.window_left = window;
  for (int token = 0; token < q_len; ++token) {
    const KeyRange keys = visible_keys(params, {q_len, kv_len}, token);
    const int position = token + kv_len - q_len;
    int count = 0;
    for (int key = -q_len - 2; key < kv_len + 2; ++key) {
      const bool visible = key >= 0 && key < kv_len && (right < 0 || key <= position + right) &&
                           (window < 0 || key >= position - window);
      CHECK(keys.contains(key) == visible);
      count += visible;
    }
    CHECK(keys.size() == count);
    const KeyRange earlier = visible_keys(params, {q_len, kv_len}, max_of(token - 1, 0));
    CHECK(earlier.begin <= keys.begin && earlier.end <= keys.end);
  }
}

// The parts follow one another, cover the range, start on granules and are about equally long.
void check_splits(KeyRange keys, int splits, int granule) {
  CASE(keys.begin, keys.end, splits, granule);
  int next = keys.begin, fewest = kMaxExtent, most = 0;
  for (int split = 0; split < splits; ++split) {
    const KeyRange part = split_of(keys, split, FastDivisor(splits), granule);
    if (part.size() > 0) CHECK(part.begin == next && (part.begin - keys.begin) % granule == 0);
    next += part.size();
    fewest = min_of(fewest, ceil_div(part.size(), granule));
    most = max_of(most, ceil_div(part.size(), granule));
  }
  CHECK(next == keys.begin + keys.size());
  CHECK(most - fewest <= 1);
}

// Without a right window every key is visible, and no sum overflows, at the largest sizes too.
void check_largest_sizes(int q_len, int kv_len) {
  CASE(q_len, kv_len);
  for (int token : {0, q_len - 1}) CHECK(visible_keys({}, {q_len, kv_len}, token).end == kv_len);
}

// Counts through [request][head][token], and finds each row there.
void check_transposed_lse(int requests, int tokens, int heads) {
  CASE(requests, tokens, heads);
  const TransposedLse lse{FastDivisor(heads), FastDivisor(tokens)};
  for (int request = 0, place = 0; request < requests; ++request) {
    for (int head = 0; head < heads; ++head) {
      for (int token = 0; token < tokens; ++token) {
        CHECK(lse.place_of((request * tokens + token) * heads + head) == place++);
      }
    }
  }
}

int main() {
  for (int q_len : {1, kMaxExtent - 1}) {
    for (int kv_len : {0, 1, kMaxExtent - 1}) check_largest_sizes(q_len, kv_len);
  }
  for (int trial = 0; trial < 500; ++trial) {
    check_transposed_lse(between(1, 5), any_magnitude(8), any_magnitude(6));
  }
  for (int q_len = 1; q_len <= 20; ++q_len) {
    for (int kv_len = 0; kv_len <= 20; ++kv_len) {
      for (int window = -1; window <= 22; ++window) {
        for (int right = -1; right <= 22; ++right) check_visible_keys(q_len, kv_len, window, right);
      }
    }
  }
  for (int granule : {1, 8, 64, 128}) {
    for (int splits = 1; splits <= 40; ++splits) {
      for (int end = -5; end <= 600; ++end) check_splits({between(0, 9), end}, splits, granule);
      check_splits({between(0, 9), kMaxExtent - 1}, splits, granule);
    }
  }
}
