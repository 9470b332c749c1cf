// Checks the parts of a call, one method for each, and builds the kernel's problem from them.
#pragma once

#include <climits>

#include "ops/rope/plan.h"
#include "ops/rope/signature.h"

namespace flashinfer_lite {

// Places in RopeParams::operands.
enum { kQ, kK, kV };

class RopeChecker : public RopeProblem {
 public:
  // All operands have the tokens and the type of `first`.
  explicit RopeChecker(const TensorView& first) : RopeProblem{{first.dtype, first.dtype}} {
    if (first.rank() > 0) params.tokens = int(min_of(first.sizes[0], kMostHeads));
  }

  // [tokens, heads, D].
  void add_heads(int which, const TensorView& tensor) {
    check_rank(tensor, 3, "[tokens, heads, head_dim]");
    add(which, tensor, tensor.sizes[1], tensor.sizes[2]);
  }

  // That, or [tokens, heads * D].
  void add_heads(int which, const TensorView& tensor, int64_t head_size) {
    if (tensor.rank() == 3 && tensor.sizes[2] == head_size) return add_heads(which, tensor);
    if (tensor.rank() != 2 || tensor.sizes[1] % head_size != 0) {
      fail(tensor.name, " has shape ", tensor.sizes, " and head_size is ", head_size,
           "; expected [tokens, heads * head_size]");
    }
    add(which, tensor, tensor.sizes[1] / head_size, head_size);
  }

  // [tokens, D].
  void add_one_head(int which, const TensorView& tensor) {
    check_rank(tensor, 2, "[tokens, width]");
    add(which, tensor, 1, tensor.sizes[1]);
  }

  void check_same_head_dim(const TensorView& q, const TensorView& k) const {
    if (params.operands[kQ].width != params.operands[kK].width) {
      fail(q.name, " has shape ", q.sizes, " and ", k.name, " has ", k.sizes,
           "; expected one head dim");
    }
  }

  void write_to(int which, const TensorView& out) {
    params.operands[which].out = token_heads(out, params.operands[which].width);
  }

  void compute_angles(const FrequencyArguments& in) {
    variant.angles = RopeAngles::kComputed;
    const int64_t rotary_dim = in.rotary_dim.value_or(params.operands[kK].width);
    set_rotary_dim("rotary_dim is ", rotary_dim);
    params.interleave = in.interleave;
    check_positive("rope_scale", in.rope_scale);
    check_positive("rope_theta", in.rope_theta);
    params.frequencies = {-2 * std::log2(in.rope_theta) / double(rotary_dim), 1 / in.rope_scale};
    if (!in.is_llama31) return;
    check_positive("old_context_len", in.old_context_len);
    const double low = in.low_freq_factor, high = in.high_freq_factor;
    if (check_finite("high_freq_factor", high) < check_finite("low_freq_factor", low)) {
      fail("high_freq_factor is ", high, "; expected no less than low_freq_factor, ", low);
    }
    params.frequencies.ramp_start = low / in.old_context_len;
    params.frequencies.ramp_slope = in.old_context_len / (high - low);
  }

  void read_angles(const TensorView& positions, const TensorView& table, bool is_neox) {
    variant.angles = RopeAngles::kTable;
    variant.table = table.dtype;
    check_dtype(table, {DType::kFloat32, variant.input});
    if (table.rank() != 2 || table.sizes[0] == 0) {
      fail("cos_sin_cache has shape ", table.sizes, "; expected [positions, rotary_dim]");
    }
    set_rotary_dim("cos_sin_cache has a width of ", table.sizes[1]);
    params.interleave = !is_neox;
    params.table = {table.data, table.sizes[0], table.stride(0), table.strides[1]};
    params.positions = check_indices(positions, params.tokens);
  }

  void normalise(int which, const TensorView& weight) {
    if (!weight) return;
    RopeOperand& operand = params.operands[which];
    check_dtype(weight, {variant.input, DType::kFloat32});
    if (variant.weight != DType::kOther) check_dtype(weight, {variant.weight});
    check_shape(weight, {operand.width});
    variant.weight = weight.dtype;
    operand.weight = weight.data;
    operand.weight_stride = weight.strides[0];
  }

  // Of a cache's axes after the first, `slot_axis` and `head_axis` are 0 if it lacks them. K's
  // cache comes first, and V's must have its type and its pages.
  void store_in(int which, const TensorView& cache, int slot_axis, int head_axis,
                int64_t offset = 0) {
    RopeOperand& operand = params.operands[which];
    const auto size = [&](int axis) { return axis ? cache.sizes[axis] : 1; };
    const auto stride = [&](int axis) { return axis ? cache.stride(axis) : 0; };
    const int64_t pages = cache.sizes[0], page_size = size(slot_axis);
    if (size(head_axis) != operand.heads || cache.sizes.back() != operand.width) {
      fail(cache.name, " has shape ", cache.sizes, "; expected the ", operand.heads,
           " heads of width ", operand.width, " that ", names_[which], " has");
    }
    if (page_size == 0 || max_of<int64_t>(pages, 1) > INT_MAX / page_size) {
      fail(cache.name, " has shape ", cache.sizes, "; expected pages with under 2^31 slots in all");
    }
    if (which == kK) {
      if (cache.dtype != variant.input)
        check_dtype(cache, {variant.input, DType::kE4M3, DType::kE5M2});
      if (is_fp8(variant.input)) check_dtype(cache, {variant.input});
      variant.cache = cache.dtype;
      params.pages = int(pages);
      params.page_size = FastDivisor(int(page_size));
    } else if (pages != params.pages || page_size != params.page_size.value()) {
      fail(cache.name, " has shape ", cache.sizes, "; expected the other cache's ", params.pages,
           " pages of ", params.page_size.value());
    }
    check_dtype(cache, {variant.cache});
    // An empty cache has no address, but a token that goes to it must still be found at fault.
    char* data = pages > 0 ? static_cast<char*>(cache.data) : reinterpret_cast<char*>(kVectorBytes);
    operand.cache = {data + offset * bytes_of(cache.dtype), stride(slot_axis), stride(head_axis),
                     cache.strides.back()};
    operand.page_stride = cache.stride(0);
  }

  // [pages, page_size, heads, D] in either layout, or [pages, heads, D] for pages of one token. If
  // it `is_stacked`, the second axis has K and V.
  void store_in(int which, const TensorView& cache, std::string_view layout, bool is_stacked) {
    const KvAxes axes = check_layout(layout);
    const int rank = cache.rank();
    if ((rank - is_stacked != 3 && rank - is_stacked != 4) || (is_stacked && cache.sizes[1] != 2)) {
      fail(cache.name, " has shape ", cache.sizes, "; expected [pages, ", is_stacked ? "2, " : "",
           layout == "NHD" ? "page_size, heads" : "heads, page_size", ", head_dim]");
    }
    const int64_t offset = is_stacked && which == kV ? cache.strides[1] : 0;
    if (rank - is_stacked == 3) return store_in(which, cache, 0, rank - 2, offset);
    store_in(which, cache, rank + axes.token, rank + axes.head, offset);
  }

  void scale_by(int which, const ScaleArgument& scale) {
    if (!scale) return;
    RopeOperand& operand = params.operands[which];
    check_quant_scale(scale, operand.heads);
    if (variant.cache == variant.input) {
      fail(scale.name, " is given, but ", variant.input, " is stored as it is; expected None, or ",
           "an fp8 cache under wider inputs");
    }
    operand.host_scale = float(scale.value);
    if (scale.tensor) operand.device_scale = check_device_factor(scale.tensor, 0, operand.heads);
  }

  void find_slots(const PageTableArguments& in) {
    AppendPages& table = params.page_table;
    table.batch_indices = check_indices(in.batch_indices, params.tokens);
    params.positions = check_indices(in.positions, params.tokens);
    table.kv_indptr = check_indptr(in.kv_indptr);
    check_indices(in.kv_last_page_len, table.kv_indptr.segments);
    table.kv_indices = check_indices(in.kv_indices);
    check_rank(in.kv_indices, 1, "[pages of all requests]");
    table.entries = int(min_of<int64_t>(in.kv_indices.sizes[0], INT_MAX));
  }

  void launch(GpuStream& stream) {
    if (variant.angles != RopeAngles::kComputed) params.fault = stream.fault_report();
    stream.launch(plan_rope(*this, stream.gpu), &params);
  }

  void run(Call& call) {
    call.run({}, [&](GpuStream& stream) { launch(stream); });
  }

  // For the forms that only rotate. In place, the outputs are q and k.
  void run(Call& call, const TensorView& q, const TensorView& k, const TensorView& q_out,
           const TensorView& k_out) {
    call.run({{q_out, q.sizes, q.dtype}, {k_out, k.sizes, k.dtype}}, [&](GpuStream& stream) {
      write_to(kQ, q_out);
      write_to(kK, k_out);
      launch(stream);
    });
  }

 private:
  // The heads of all tokens of q, k and v together are numbered in 31 bits.
  static constexpr int64_t kMostHeads = 1 << 29, kWidestHead = 1 << 24;

  // A tensor of rank 2 has each token's heads side by side, each `width` wide.
  static TokenHeads token_heads(const TensorView& tensor, int width) {
    const int64_t column_stride = tensor.strides.back();
    const int64_t head_stride = tensor.rank() == 3        ? tensor.stride(1)
                                : tensor.sizes[1] > width ? width * column_stride
                                                          : 0;
    return {tensor.data, tensor.stride(0), head_stride, column_stride};
  }

  void add(int which, const TensorView& tensor, int64_t heads, int64_t width) {
    if (heads > kMostHeads || tensor.sizes[0] > kMostHeads / max_of<int64_t>(heads, 1) ||
        width > kWidestHead) {
      fail(tensor.name, " has shape ", tensor.sizes,
           "; expected at most 2^29 heads in all, each at most 2^24 wide");
    }
    if (tensor.sizes[0] != params.tokens) {
      fail(tensor.name, " has shape ", tensor.sizes, "; expected ", params.tokens, " tokens");
    }
    check_dtype(tensor, {variant.input});
    RopeOperand& operand = params.operands[which];
    operand.heads = int(heads);
    operand.width = int(width);
    operand.in = token_heads(tensor, operand.width);
    names_[which] = tensor.name;
  }

  void set_rotary_dim(const char* subject, int64_t rotary_dim) {
    const int head_dim = params.operands[kK].width;
    if (rotary_dim <= 0 || rotary_dim > head_dim || rotary_dim % 2 != 0) {
      fail(subject, rotary_dim, "; expected an even number from 2 to the head dim, ", head_dim);
    }
    params.operands[kQ].rotary_dim = params.operands[kK].rotary_dim = int(rotary_dim);
  }

  const char* names_[3] = {};
};

}  // namespace flashinfer_lite
