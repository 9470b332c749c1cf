// A fault in device metadata, in the words of the errors that the host raises.
#pragma once

#include <sstream>

#include "base/fault.h"

namespace flashinfer_lite {

inline std::string describe(const Fault& fault) {
  using enum IndexArgument;
  constexpr const char* kNames[] = {"",
                                    "kv_len",
                                    "q_indptr",
                                    "kv_indptr",
                                    "kv_starts",
                                    "kv_ends",
                                    "kv_lens",
                                    "last_page_len",
                                    "block_tables",
                                    "page_indices",
                                    "mask_indptr",
                                    "tree_mask",
                                    "draft_token_ids",
                                    "slots",
                                    "positions",
                                    "batch_indices",
                                    "kv_indices",
                                    "indptr",
                                    "indices",
                                    "check_nan"};
  std::ostringstream text;
  text << kNames[int(fault.argument)];
  if (fault.argument == kTreeMask) {
    text << " has " << fault.high << " columns; expected one for each of the " << fault.value
         << " queries of request " << fault.request;
    return text.str();
  }
  if (fault.argument == kCheckNan) {
    text << " found NaN at token " << fault.entry << " of row " << fault.value << "; expected none";
    return text.str();
  }
  if (fault.argument == kBlockTables || fault.argument == kDraftTokens) {
    text << '[' << fault.request << ", " << fault.entry << ']';
  } else if (fault.argument != kKvLen) {
    text << '[' << fault.entry << ']';
  }
  text << " is " << fault.value;
  if (fault.argument != kKvLen && fault.argument < kSlots) text << " in request " << fault.request;
  text << "; expected " << fault.low << " to " << fault.high;
  return text.str();
}

}  // namespace flashinfer_lite
