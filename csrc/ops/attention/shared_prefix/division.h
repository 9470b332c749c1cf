// `shared_prefix_len` comes with tables and lengths that describe all keys. A first kernel
// (shared_prefix/kernel.cu) divides them into a shared level and the requests' own keys.
#pragma once

#include "ops/attention/common/batch.h"

namespace flashinfer_lite {

inline constexpr int kDivisionThreads = 256;

struct PrefixDivision {
  BatchParams whole;
  Indices shared_prefix_len;
  // The results, in scratch memory.
  int* shared_keys;  // One number: a whole number of pages.
  int* own_begins;   // [requests + 1], like kv_indptr: a request's first table entry after those.
  int* own_lens;     // [requests]
  bool* token_joins;

  static int64_t bytes(const BatchParams& params) {
    return (2 * int64_t{params.batch.size} + 2) * sizeof(int) + params.q_len;
  }

  PrefixDivision(const BatchParams& params, Indices length, char* scratch)
      : whole(params),
        shared_prefix_len(length),
        shared_keys(reinterpret_cast<int*>(scratch)),
        own_begins(shared_keys + 1),
        own_lens(own_begins + params.batch.size + 1),
        token_joins(reinterpret_cast<bool*>(own_lens + params.batch.size)) {}

  // Makes both batches read the results.
  void describe(Batch& level, Batch& own) const {
    const auto indices = [](const int* data) {
      return Indices{reinterpret_cast<const char*>(data), sizeof(int)};
    };
    level.kv_lens = indices(shared_keys);
    level.token_joins = token_joins;
    own.kv_begins = indices(own_begins);
    own.kv_lens = indices(own_lens);
    level.counts_last_page = own.counts_last_page = false;
  }
};

}  // namespace flashinfer_lite
