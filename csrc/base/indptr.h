// The offsets that cut a ragged tensor into segments, and the search for an element's segment.
#pragma once

#include "base/indices.h"

namespace flashinfer_lite {

struct Segment {
  int index = -1;  // Negative if the element lies before the first segment or after the last.
  int64_t begin = 0, end = 0;
  int64_t value = 0;  // The segment's entry in the `values` of the search.
};

struct Indptr {
  Indices offsets;  // [segments + 1]
  int segments = 0;

  // The segment that would hold `element` if all `elements` were spread evenly.
  FIL_HOST_DEVICE int guess(int64_t element, int64_t elements) const {
    return min_of(int((element + 0.5f) * segments / elements), segments - 1);
  }

  // A binary search that first tries `guess`, so a right guess takes one trip to memory. Whatever
  // the offsets hold, it ends, and reads nothing outside them and `values`.
  template <bool kSpeculative = false>
  FIL_HOST_DEVICE Segment find(int64_t element, int guess, const Indices& values) const {
    int low = 0, high = segments;
    for (int index = max_of(guess, 0); low < high; index = low + (high - low) / 2) {
      const Index begin = offsets.at_or<kSpeculative>(index, 0),
                  end = offsets.at_or<kSpeculative>(index + 1, 0);
      const Index value = values.at_or<kSpeculative>(index, 0);
      if (element < offsets.with_sign(begin)) {
        high = index;
      } else if (element >= offsets.with_sign(end)) {
        low = index + 1;
      } else {
        return {index, offsets.with_sign(begin), offsets.with_sign(end), values.with_sign(value)};
      }
    }
    return {};
  }
};

}  // namespace flashinfer_lite
