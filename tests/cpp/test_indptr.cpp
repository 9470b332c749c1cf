#include "base/indptr.h"
#include "check.h"

using namespace flashinfer_lite;

template <class T>
Indices indices_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), sizeof(T), sizeof(T) == 8};
}

// The offsets rise unless they are `stale`, in which case they may be anything.
template <class T>
void check_search(int segments, bool stale) {
  std::vector<T> offsets = {T(between(-2, 3))}, values;
  for (int i = 0; i < segments; ++i) {
    offsets.push_back(stale ? T(generator()) >> between(0, 31)
                            : offsets.back() + one_of({0, 0, 1, between(1, 9)}));
    values.push_back(T(generator()));
  }
  const Indptr indptr{indices_of(offsets), segments};
  for (int element = 0; element < (stale ? 9 : offsets.back() + 3); ++element) {
    int holder = -1;
    for (int i = 0; i < segments; ++i) {
      if (offsets[i] <= element && element < offsets[i + 1]) holder = i;
    }
    for (int guess = -1; guess < segments; ++guess) {
      CASE(segments, stale, element, guess);
      const Segment found = indptr.find(element, guess, indices_of(values));
      CHECK(stale ? found.index < segments : found.index == holder);
      if (found.index < 0) continue;
      CHECK(found.begin == offsets[found.index] && found.end == offsets[found.index + 1]);
      CHECK(found.begin <= element && element < found.end && found.value == values[found.index]);
    }
  }
}

int main() {
  for (int trial = 0; trial < 2000; ++trial) {
    check_search<int32_t>(trial % 20, trial % 3 == 0);
    check_search<int64_t>(trial % 20, trial % 3 == 0);
  }
  for (int trial = 0; trial < 200000; ++trial) {
    const int segments = any_magnitude(30), elements = any_magnitude(31);
    const int element = one_of({0, elements - 1, between(0, elements - 1)});
    CASE(segments, elements, element);
    const int guess = Indptr{{}, segments}.guess(element, elements);
    CHECK(guess >= 0 && guess < segments);
  }
  // In a decode step, which has a token for each request, the first guess is right.
  for (int requests = 1; requests <= 1024; ++requests) {
    for (int token = 0; token < requests; ++token) {
      CHECK(Indptr{{}, requests}.guess(token, requests) == token);
    }
  }
}
