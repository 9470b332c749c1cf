// Batches whose queries and keys have no memory behind them, and whose metadata is on the host.
#pragma once

#include <algorithm>
#include <cstring>
#include <list>

#include "check.h"
#include "ops/attention/batch_checks.h"

namespace flashinfer_lite {

// kTableBySums has running sums of the lengths, and kFullTable one length for all requests.
enum Form {
  kTable,
  kTableBySums,
  kFullTable,
  kList,
  kListByLastPage,
  kRagged,
  kRaggedWithLens,
  kPadded,
  kPaddedWithLens
};

inline Form any_form() { return Form(between(kTable, kPaddedWithLens)); }
inline bool is_paged(Form form) { return form <= kListByLastPage; }
inline bool has_table(Form form) { return form < kList; }
inline bool has_kv_indptr(Form form) { return !has_table(form) && form < kPadded; }

struct BatchShape {
  AttentionVariant variant;
  Form form;
  int requests, tokens, kv_heads = 1, group = 1;
  int page_size = 1;
  int extent;  // Of a table's row or the page list, in pages; otherwise of K, in keys.
  bool has_q_indptr = true;
  std::optional<int64_t> max_q_len;
  bool causal = false;
  int window = -1, window_right = -1;
  int common_kv_len = 0;            // Of kFullTable.
  DType mask_type = DType::kOther;  // For none.
  bool is_tree_mask = false;
  int mask_columns = 0;
  bool is_invariant = false;
  bool has_shared_prefix_len = false;
  int level_groups = 0, level_pages = 0;  // Of a cascade's shared level.
};

// `begins` is kv_indptr or kv_starts, and `lengths` is kv_lens or last_page_len. One that is left
// empty can be planned for, but not read.
struct Metadata {
  std::vector<int64_t> q_indptr, begins, ends, lengths, mask_indptr;
  std::vector<int64_t> level_q_indptr, level_kv_indptr, level_last_page_len;
};

// Owns what the problem points to.
class FakeBatch {
 public:
  FakeBatch(const BatchShape& shape, const Metadata& values) {
    const AttentionVariant variant = shape.variant;
    const Form form = shape.form;
    const int64_t requests = shape.requests, heads = shape.kv_heads * shape.group;
    const int64_t tail = variant.tail_dim(), dim = variant.qk_dim() - tail;
    const auto keys = [&](const char* name, int64_t columns) {
      std::vector<int64_t> sizes = {shape.extent};
      if (is_paged(form)) sizes = {7, shape.page_size};
      if (form >= kPadded) sizes = {requests, shape.extent};
      if (!tail) sizes.push_back(shape.kv_heads);
      sizes.push_back(columns);
      return tensor(name, sizes, variant.kv);
    };
    BatchAttentionArguments in;
    in.q = tensor("q", {shape.tokens, heads, dim}, variant.q);
    in.k = keys("k", dim);
    if (!tail) in.v = keys("v", variant.v_dim());
    if (shape.has_q_indptr)
      in.requests.q_indptr = indices("q_indptr", requests + 1, values.q_indptr);
    if (has_table(form))
      in.requests.block_tables = tensor("table", {requests, shape.extent}, DType::kInt32);
    if (!has_table(form) && is_paged(form))
      in.requests.page_indices = indices("pages", shape.extent, {});
    in.flash_attn.kv_indptr_counts_keys = form == kTableBySums;
    if (form == kFullTable) in.flash_attn.common_kv_end = shape.common_kv_len;
    if (has_kv_indptr(form) || form == kTableBySums)
      in.requests.kv_indptr = indices("kv_indptr", requests + 1, values.begins);
    if (form >= kPadded) in.kv_starts = indices("kv_starts", requests, values.begins);
    if (form == kPadded) in.kv_ends = indices("kv_ends", requests, values.ends);
    if (form != kTableBySums && form != kFullTable && form != kRagged && form != kPadded) {
      (form == kListByLastPage ? in.last_page_len : in.requests.kv_lens) =
          indices("lengths", requests, values.lengths);
    }
    if (shape.is_tree_mask) {
      in.tree_mask = tensor("tree_mask", {shape.tokens, shape.mask_columns}, shape.mask_type);
    } else if (shape.mask_type != DType::kOther) {
      (shape.mask_type == DType::kBool ? in.custom_mask : in.packed_custom_mask) =
          tensor("mask", {shape.mask_columns}, shape.mask_type);
      in.mask_indptr = indices("mask_indptr", requests, values.mask_indptr);
    }
    if (shape.has_shared_prefix_len) in.shared_prefix_len = indices("shared_prefix_len", 1, {});
    if (const int groups = shape.level_groups) {
      in.shared_level = {indices("prefix_q_indptr", groups + 1, values.level_q_indptr),
                         indices("prefix_kv_indptr", groups + 1, values.level_kv_indptr),
                         indices("prefix_page_indices", shape.level_pages, {}),
                         indices("prefix_last_page_len", groups, values.level_last_page_len)};
    }
    in.common.batch_invariant = shape.is_invariant;
    in.requests.max_q_len = shape.max_q_len;
    in.options.pos_encoding_mode = variant.rope ? "ROPE_LLAMA" : "NONE";
    in.requests.causal = shape.causal;
    in.options.window_left = shape.window;
    in.options.window_right = shape.window_right;
    in.options.logits_soft_cap = variant.modifiers ? 30 : 0;
    in.o_dtype = DType::kFloat16;
    problem = !tail ? check_batch(in)
                    : check_mla({.q_nope = in.q,
                                 .q_pe = tensor("q_pe", {shape.tokens, heads, tail}, variant.q),
                                 .ckv = in.k,
                                 .kpe = keys("kpe", tail),
                                 .common = in.common,
                                 .requests = in.requests});
  }

  BatchProblem problem;

 private:
  TensorView tensor(const char* name, std::vector<int64_t> sizes, DType type) {
    const bool is_empty = std::ranges::count(sizes, 0) > 0;  // Then torch gives it no address.
    return tensors_.emplace_back(sizes).view(name, type, is_empty ? 0 : 256);
  }

  // Of any stride, and of either type if the values allow.
  TensorView indices(const char* name, int64_t count, const std::vector<int64_t>& values) {
    bool is_int64 = between(0, 1);
    for (int64_t value : values) is_int64 |= value != int32_t(value);
    const DType type = is_int64 ? DType::kInt64 : DType::kInt32;
    FakeTensor& shape = tensors_.emplace_back(std::vector{count});
    const int64_t step = (shape.strides[0] = between(1, 3)) * bytes_of(type);
    std::vector<char>& bytes = memory_.emplace_back(values.size() * step + 1, -1);
    for (size_t i = 0; i < values.size(); ++i) {
      std::memcpy(&bytes[i * step], &values[i], bytes_of(type));
    }
    return shape.view(name, type, uintptr_t(bytes.data()));
  }

  std::list<FakeTensor> tensors_;
  std::list<std::vector<char>> memory_;
};

}  // namespace flashinfer_lite
