#include <climits>

#include "ops/sampling/plan.h"
#include "ops/sampling/signature.h"

namespace flashinfer_lite {
namespace {

constexpr int64_t kMostTokens = 1 << 30, kMostRows = 1 << 26;

bool has_whole_vectors(const TensorView& tensor, DType input) {
  return tensor.has_aligned_rows(kVectorBytes) &&
         tensor.sizes.back() * bytes_of(input) % kVectorBytes == 0;
}

// Checks the parts of a call, and builds the kernel's problem from them.
class SamplingChecker : public SamplingProblem {
 public:
  SamplingChecker(SamplingTask task, const TensorView& input, bool has_logits)
      : SamplingProblem{{task, input.dtype, has_logits}}, input_(input) {
    check_dtype(input, {DType::kFloat32, DType::kFloat16, DType::kBFloat16});
    if (input.rank() == 0 || input.sizes.back() == 0 || input.sizes.back() > kMostTokens ||
        input.elements() > kMostRows * input.sizes.back()) {
      fail(input.name, " has shape ", input.sizes,
           "; expected [..., vocabulary], with 1 to 2^30 tokens and at most 2^26 rows");
    }
    params.vocabulary = int(input.sizes.back());
    output_rows = params.input_rows = int(input.elements() / params.vocabulary);
    output_shape = input_shape_ = Shape(input.sizes.data(), input.rank() - 1);
    is_aligned = has_whole_vectors(input, input.dtype);
    params.settings[kTopK].value = params.vocabulary;
    params.settings[kTopP].value = params.settings[kTemperature].value = bits_of(1);
  }

  Shape output_shape;  // Of a result with an element for each row.

  void set_rows(Shape shape) {
    if (shape[0] > kMostRows) fail("there are ", shape[0], " results; expected at most 2^26");
    output_shape = shape;
    output_rows = int(shape[0]);
  }

  void set(Setting which, const IntOrTensorArgument& given) {
    if (given.tensor) {
      check_dtype(given.tensor, {DType::kInt32, DType::kInt64, DType::kUInt64});
      set_tensor(which, given.tensor);
    } else if (given) {
      params.settings[which].value = given.value;
    }
  }

  void set(Setting which, const ScaleArgument& given) {
    if (given.tensor) {
      check_dtype(given.tensor,
                  {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat64});
      set_tensor(which, given.tensor);
    } else if (given) {
      if (check_finite(given.name, given.value) < 0) {
        fail(given.name, " is ", given.value, "; expected 0 or more");
      }
      params.settings[which].value = bits_of(float(given.value));
    }
  }

  void set_randomness(const RandomArguments& in) {
    if (in.seed && in.generator) fail("seed and generator are both given; expected one at most");
    if (in.offset && !in.seed) fail("offset is given, but seed is None; expected a seed with it");
    set(kSeed, in.seed);
    set(kOffset, in.offset);
    params.has_row_seeds = in.seed.tensor && in.seed.tensor.elements() > 1;
    random_ = &in;
  }

  // Returns the type of the tokens.
  DType set_draw(const DrawArguments& in) {
    if (in.indices) {
      check_rank(input_, 2, "[rows, vocabulary], with indices");
      params.indices = check_indices(in.indices);
      check_rank(in.indices, 1, "[results]");
      set_rows(in.indices.sizes);
    }
    set(kTopK, in.top_k);
    set(kTopP, in.top_p);
    if (in.top_p && !in.top_k) reread_share = 0.5f;
    params.is_joint = in.filter_apply_order == "joint";
    if (!params.is_joint && in.filter_apply_order != "top_k_first") {
      fail("filter_apply_order is '", in.filter_apply_order,
           "'; expected 'top_k_first' or 'joint'");
    }
    params.check_nan = in.check_nan;
    set_randomness(in.random);
    if (in.out) {
      check_dtype(in.out, {DType::kInt32, DType::kInt64});
      check_contiguous(in.out);
    }
    return in.out ? in.out.dtype : in.indices ? in.indices.dtype : DType::kInt32;
  }

  void launch_draw(const TensorView& tokens, GpuStream& stream) {
    params.axes = describe_rows({{&input_, &params.input}});
    params.tokens = {tokens.data, 1, tokens.dtype == DType::kInt64};
    launch(stream);
  }

  void write_rows(const TensorView& out, bool keeps_dtype, Call& call) {
    const DType type = keeps_dtype || out.dtype == input_.dtype ? input_.dtype : DType::kFloat32;
    call.run({{out, input_.sizes, type}}, [&](GpuStream& stream) {
      if (output_rows == 0) return;
      params.axes = describe_rows({{&input_, &params.input}, {&out, &params.out}});
      params.writes_float32 = type == DType::kFloat32;
      is_aligned = is_aligned && has_whole_vectors(out, input_.dtype);
      launch(stream);
    });
  }

  void launch(GpuStream& stream) {
    const SamplingPlan plan = plan_sampling(*this, stream.gpu);
    if (plan.launch.is_empty()) return;
    params.summaries = static_cast<float*>(stream.allocate_scratch(plan.scratch_bytes));
    params.fault = stream.fault_report();
    if (random_ && !random_->seed) {
      const PhiloxState state = stream.advance_generator(random_->generator);
      const auto setting = [](const int64_t* device, uint64_t value) {
        return RowSetting{reinterpret_cast<const char*>(device), 0, value, DType::kInt64};
      };
      params.settings[kSeed] = setting(state.device_seed, state.seed);
      params.settings[kOffset] = setting(state.device_offset, state.offset);
    }
    stream.launch(plan.launch, &params);
  }

 private:
  static uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }

  // It has one element, or one for each row: in a line, or contiguous in the rows' own shape.
  void set_tensor(Setting which, const TensorView& tensor) {
    const bool is_filter = which < kTemperature;
    const Shape shape = is_filter ? input_shape_ : output_shape;
    int64_t stride = 0;
    if (tensor.rank() == 1 && tensor.sizes[0] == (is_filter ? params.input_rows : output_rows)) {
      stride = tensor.byte_stride(0);
    } else if (tensor.elements() != 1) {
      if (!is_same_shape(tensor.sizes, shape)) {
        fail(tensor.name, " has shape ", tensor.sizes, "; expected one element, or ", shape,
             is_filter ? ": one for each row of the input" : ": one for each result");
      }
      check_contiguous(tensor);
      stride = bytes_of(tensor.dtype);
    }
    params.settings[which] = {static_cast<const char*>(tensor.data), stride, 0, tensor.dtype};
  }

  const TensorView& input_;
  Shape input_shape_;
  const RandomArguments* random_ = nullptr;
};

// [requests, drafts, vocabulary]
StridedRows chain_rows(const TensorView& probs) {
  return {probs.data, {probs.stride(1), probs.stride(0)}, probs.strides[2]};
}

IndexOutput check_counter(const TensorView& counter, int64_t requests) {
  check_indices(counter, requests);
  return counter ? index_output(counter) : IndexOutput{};
}

}  // namespace

void operators::sample_probs(const SampleProbsArguments& in, Call& call) {
  SamplingChecker sampling(SamplingTask::kDraw, in.probs, false);
  const DType type = sampling.set_draw(in.draw);
  if (in.min_p && (in.draw.top_k || in.draw.top_p)) {
    fail("min_p is given with top_k or top_p; expected it alone");
  }
  sampling.set(kMinP, in.min_p);
  const Shape shape = sampling.output_shape;
  call.run({{in.draw.out, shape, type}, {in.valid, shape, DType::kBool}}, [&](GpuStream& stream) {
    sampling.params.valid = static_cast<bool*>(in.valid.data);
    sampling.launch_draw(in.draw.out, stream);
  });
}

void operators::sample_logits(const SampleLogitsArguments& in, Call& call) {
  SamplingChecker sampling(SamplingTask::kDraw, in.logits, true);
  const DType type = sampling.set_draw(in.draw);
  sampling.set(kTemperature, in.temperature);
  check_contiguous(in.logprob_out);
  check_contiguous(in.kept_logprob_out);
  const Shape shape = sampling.output_shape;
  call.run({{in.draw.out, shape, type},
            {in.logprob_out, shape, DType::kFloat32},
            {in.kept_logprob_out, shape, DType::kFloat32}},
           [&](GpuStream& stream) {
             sampling.params.logprob = static_cast<float*>(in.logprob_out.data);
             sampling.params.kept_logprob = static_cast<float*>(in.kept_logprob_out.data);
             sampling.launch_draw(in.draw.out, stream);
           });
}

void operators::softmax(const SoftmaxArguments& in, Call& call) {
  SamplingChecker softmax(SamplingTask::kWriteRow, in.logits, true);
  softmax.set(kTemperature, in.temperature);
  softmax.params.is_softmax = true;
  softmax.reread_share = 1;
  softmax.write_rows(in.out, in.keeps_dtype, call);
}

void operators::renorm_probs(const RenormArguments& in, Call& call) {
  if (in.top_k && in.top_p) fail("top_k and top_p are both given; expected one at most");
  SamplingChecker renorm(SamplingTask::kWriteRow, in.probs, false);
  renorm.set(kTopK, in.top_k);
  renorm.set(kTopP, in.top_p);
  if (in.top_p) renorm.reread_share = 1;
  renorm.write_rows(in.out, in.keeps_dtype, call);
}

void operators::mask_logits(const MaskLogitsArguments& in, Call& call) {
  SamplingChecker mask(SamplingTask::kWriteRow, in.logits, true);
  mask.set(kTopK, in.top_k);
  mask.write_rows(in.out, true, call);
}

void operators::chain_speculative_sampling(const ChainArguments& in, Call& call) {
  const TensorView &drafted = in.draft_probs, &target = in.target_probs;
  check_dtype(drafted, {DType::kFloat32, DType::kFloat16, DType::kBFloat16});
  check_rank(drafted, 3, "[requests, drafts, vocabulary]");
  const int64_t requests = drafted.sizes[0], count = drafted.sizes[1];
  check_dtype(target, {drafted.dtype});
  check_shape(target, {requests, count + 1, drafted.sizes[2]});
  SamplingChecker chain(SamplingTask::kVerifyChain, target, false);
  chain.set_rows(Shape(target.sizes.data(), 1));
  chain.set_randomness(in.random);
  chain.is_aligned = chain.is_aligned && has_whole_vectors(drafted, drafted.dtype);
  chain.params.input = chain_rows(target);

  Drafts& drafts = chain.params.drafts;
  drafts = {int(count), chain_rows(drafted), check_indices(in.draft_token_ids)};
  check_shape(in.draft_token_ids, {requests, count});
  drafts.tokens_row_stride = in.draft_token_ids.byte_stride(0);
  drafts.accepted_total = check_counter(in.maybe_output_accepted_token_num, requests);
  drafts.emitted_total = check_counter(in.maybe_output_emitted_draft_token_num, requests);
  call.run({{in.out, Shape(target.sizes.data(), 2), DType::kInt32},
            {in.accepted, chain.output_shape, DType::kInt32},
            {in.emitted, chain.output_shape, DType::kInt32}},
           [&](GpuStream& stream) {
             chain.params.tokens = {in.out.data, 1};
             drafts.accepted = index_output(in.accepted);
             drafts.emitted = index_output(in.emitted);
             chain.launch(stream);
           });
}

// Engines often widen their logits first, so float32 comes with every type.
std::vector<Library> libraries::sampling(const BuildOptions& options, const Gpu&) {
  using enum SamplingTask;
  if (!is_16_bit(options.dtype) && options.dtype != DType::kFloat32) return {};
  std::vector<Library> all;
  // Engines widen the logits before they sample, whatever the model's type.
  for (DType type : {options.dtype, DType::kFloat32}) {
    for (bool has_logits : {false, true}) {
      all.push_back(sampling_library({kDraw, type, has_logits}));
      all.push_back(sampling_library({kWriteRow, type, has_logits}));
    }
    all.push_back(sampling_library({kVerifyChain, type, false}));
  }
  return all;
}

}  // namespace flashinfer_lite
