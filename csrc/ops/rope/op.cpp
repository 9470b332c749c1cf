#include "ops/rope/checker.h"

namespace flashinfer_lite {
namespace {

// The types that RoPE and the norm compute on.
void check_float(const TensorView& tensor) {
  check_dtype(tensor, {DType::kFloat16, DType::kBFloat16, DType::kFloat32});
}

// fp8 can be stored, though nothing is computed on it.
void check_storable(const TensorView& tensor) {
  check_dtype(tensor,
              {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kE4M3, DType::kE5M2});
}

// With `indptr`, `positions` are those of each request's first token.
void rotate_by_formula(const TensorView& q, const TensorView& k, const TensorView& indptr,
                       const TensorView& positions, const FrequencyArguments& frequencies,
                       const TensorView& q_out, const TensorView& k_out, Call& call) {
  check_float(q);
  RopeChecker rope(q);
  rope.add_heads(kQ, q);
  rope.add_heads(kK, k);
  rope.check_same_head_dim(q, k);
  rope.compute_angles(frequencies);
  RopeParams& params = rope.params;
  if (indptr) params.indptr = check_indptr(indptr);
  params.positions = check_indices(positions, indptr ? params.indptr.segments : params.tokens);
  rope.run(call, q, k, q_out, k_out);
}

void rotate_by_table(const TensorView& q, const TensorView& k, const TableArguments& in,
                     const TensorView& q_out, const TensorView& k_out, Call& call) {
  check_float(q);
  if (in.head_size <= 0) fail("head_size is ", in.head_size, "; expected 1 or more");
  RopeChecker rope(q);
  rope.add_heads(kQ, q, in.head_size);
  rope.add_heads(kK, k, in.head_size);
  rope.read_angles(in.positions, in.cos_sin_cache, in.is_neox);
  rope.run(call, q, k, q_out, k_out);
}

void append_by_slots(const TensorView& q, const TensorView& k, const SlotArguments& in,
                     Call& call) {
  const bool changes_k = in.cos_sin_cache || in.k_weight;
  changes_k || in.q_weight ? check_float(k) : check_storable(k);
  RopeChecker rope(k);
  rope.add_heads(kK, k);
  rope.add_heads(kV, in.v);
  if (q) {
    rope.add_heads(kQ, q);
    rope.check_same_head_dim(q, k);
    rope.write_to(kQ, q);
  } else if (in.q_weight) {
    fail("q_weight is given, but q is None; expected both or neither");
  }
  if (changes_k) rope.write_to(kK, k);
  rope.normalise(kQ, in.q_weight);
  rope.normalise(kK, in.k_weight);
  rope.params.eps = check_eps(in.eps);
  if (bool(in.positions) != bool(in.cos_sin_cache)) {
    fail("only one of positions and cos_sin_cache is given; expected both or neither");
  }
  if (in.cos_sin_cache) rope.read_angles(in.positions, in.cos_sin_cache, in.is_neox);
  rope.store_in(kK, in.k_cache, in.kv_layout, false);
  rope.store_in(kV, in.v_cache, in.kv_layout, false);
  rope.scale_by(kK, in.k_scale);
  rope.scale_by(kV, in.v_scale);
  rope.params.releases_early = true;
  rope.params.slots = check_indices(in.slots, rope.params.tokens);
  rope.run(call);
}

}  // namespace

void operators::apply_rope(const ApplyRopeArguments& in, Call& call) {
  rotate_by_formula(in.q, in.k, in.indptr, in.offsets, in.frequencies, in.q_rope, in.k_rope, call);
}

void operators::apply_rope_inplace(const ApplyRopeInplaceArguments& in, Call& call) {
  rotate_by_formula(in.q, in.k, in.indptr, in.offsets, in.frequencies, in.q, in.k, call);
}

void operators::apply_rope_pos_ids(const ApplyRopePosIdsArguments& in, Call& call) {
  rotate_by_formula(in.q, in.k, kNoTensor, in.pos_ids, in.frequencies, in.q_rope, in.k_rope, call);
}

void operators::apply_rope_pos_ids_inplace(const ApplyRopePosIdsInplaceArguments& in, Call& call) {
  rotate_by_formula(in.q, in.k, kNoTensor, in.pos_ids, in.frequencies, in.q, in.k, call);
}

void operators::apply_rope_with_table(const ApplyRopeWithTableArguments& in, Call& call) {
  rotate_by_table(in.query, in.key, in.table, in.query_rope, in.key_rope, call);
}

void operators::apply_rope_with_table_inplace(const ApplyRopeWithTableInplaceArguments& in,
                                              Call& call) {
  rotate_by_table(in.query, in.key, in.table, in.query, in.key, call);
}

void operators::append_paged_kv_cache(const AppendPagedArguments& in, Call& call) {
  check_storable(in.append_key);
  RopeChecker append(in.append_key);
  append.add_heads(kK, in.append_key);
  append.add_heads(kV, in.append_value);
  append.store_in(kK, in.paged_kv_cache, in.kv_layout, !in.v_cache);
  append.store_in(kV, in.v_cache ? in.v_cache : in.paged_kv_cache, in.kv_layout, !in.v_cache);
  append.find_slots(in.pages);
  append.run(call);
}

void operators::append_paged_mla_kv_cache(const AppendPagedMlaArguments& in, Call& call) {
  check_storable(in.append_ckv);
  RopeChecker append(in.append_ckv);
  append.add_one_head(kK, in.append_ckv);
  append.add_one_head(kV, in.append_kpe);
  for (const auto& [which, cache] : {std::pair{kK, &in.ckv_cache}, {kV, &in.kpe_cache}}) {
    check_rank(*cache, 3, "[pages, page_size, width]");
    append.store_in(which, *cache, 1, 0);
  }
  append.find_slots(in.pages);
  append.run(call);
}

void operators::rope_append(const RopeAppendArguments& in, Call& call) {
  append_by_slots(in.q, in.k, in.slots, call);
}

void operators::append_to_slots(const AppendToSlotsArguments& in, Call& call) {
  if (in.slots.cos_sin_cache || in.slots.q_weight || in.slots.k_weight) {
    fail("append_to_slots has weights or a table; expected rope_append for those");
  }
  append_by_slots(in.q, in.k, in.slots, call);
}

std::vector<Library> libraries::rope(const BuildOptions& options, const Gpu&) {
  using enum RopeAngles;
  const DType input = options.dtype, cache = is_fp8(options.kv_dtype) ? options.kv_dtype : input;
  if (is_fp8(input)) return {rope_library({input, input})};
  if (!is_16_bit(input) && input != DType::kFloat32) return {};
  std::vector<Library> all{rope_library({input, input, kComputed})};
  for (DType table : {DType::kOther, DType::kFloat32, input}) {
    const RopeAngles angles = table == DType::kOther ? kNone : kTable;
    all.push_back(rope_library({input, input, angles, table}));
    all.push_back(rope_library({input, cache, angles, table}));
    all.push_back(rope_library({input, cache, angles, table, options.weight_dtype}));
  }
  return all;
}

}  // namespace flashinfer_lite
