#include <climits>

#include "ops/page/params.h"
#include "ops/page/signature.h"

namespace flashinfer_lite {
namespace {

const KernelSource kSource{"ops/page/kernel.cu", [](VariantKey) { return std::string("page"); }};

Launch a_thread_for_each(int count, PageKernel kernel) {
  return {{&kSource}, kernel, {int(ceil_div<int64_t>(count, kPageThreads)), 1}, {kPageThreads, 1}};
}

// A given output may have either integer type.
DType type_of(const TensorView& output) {
  return output.dtype == DType::kInt64 ? DType::kInt64 : DType::kInt32;
}

}  // namespace

void operators::get_batch_indices_positions(const BatchIndicesArguments& in, Call& call) {
  const Indptr indptr = check_indptr(in.append_indptr);
  const Indices seq_lens = check_indices(in.seq_lens, indptr.segments);
  if (in.nnz < 0 || in.nnz > INT_MAX) fail("nnz is ", in.nnz, "; expected 0 to 2^31 - 1");
  const Shape shape(&in.nnz, 1);
  call.run({{in.batch_indices, shape, type_of(in.batch_indices)},
            {in.positions, shape, type_of(in.positions)}},
           [&](GpuStream& stream) {
             const BatchIndicesParams params{int(in.nnz), indptr, seq_lens,
                                             index_output(in.batch_indices),
                                             index_output(in.positions)};
             stream.launch(a_thread_for_each(params.tokens, kBatchIndicesKernel), &params);
           });
}

void operators::get_seq_lens(const SeqLensArguments& in, Call& call) {
  const Indptr indptr = check_indptr(in.kv_indptr);
  const Indices last_page_len = check_indices(in.kv_last_page_len, indptr.segments);
  if (in.page_size < 1) fail("page_size is ", in.page_size, "; expected 1 or more");
  const DType type = max_of(in.kv_indptr.dtype, in.kv_last_page_len.dtype);
  call.run({{in.seq_lens, in.kv_last_page_len.sizes, type}}, [&](GpuStream& stream) {
    const SeqLensParams params{indptr, last_page_len, in.page_size, index_output(in.seq_lens)};
    stream.launch(a_thread_for_each(indptr.segments, kSeqLensKernel), &params);
  });
}

std::vector<Library> libraries::page(const BuildOptions& options, const Gpu&) {
  if (!is_float(options.dtype)) return {};
  return {{&kSource}};
}

}  // namespace flashinfer_lite
