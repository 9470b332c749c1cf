#include <climits>

#include "ops/packbits/params.h"
#include "ops/packbits/signature.h"

namespace flashinfer_lite {
namespace {

const KernelSource kSource{"ops/packbits/kernel.cu",
                           [](VariantKey) { return std::string("packbits"); }};

PackbitsParams check_bits(const TensorView& x, std::string_view bitorder) {
  using enum DType;
  check_dtype(x, {kBool, kUInt8, kInt32, kInt64, kFloat16, kBFloat16, kFloat32});
  check_rank(x, 1, "[elements]");
  if (bitorder != "big" && bitorder != "little") {
    fail("bitorder is '", bitorder, "'; expected 'big' or 'little'");
  }
  return {.x = static_cast<const uint8_t*>(x.data),
          .elements = x.sizes[0],
          .byte_stride = x.byte_stride(0),
          .type = x.dtype,
          .is_big_endian = bitorder == "big"};
}

void pack(PackbitsParams& params, const TensorView& y, GpuStream& stream) {
  check_contiguous(y);
  params.y = static_cast<uint8_t*>(y.data);
  const int64_t blocks = ceil_div<int64_t>(params.bytes, kPackThreads * kPackedBytesAThread);
  const bool is_aligned =
      params.has_dense_bytes() && !params.indptr.offsets && uintptr_t(params.x) % kVectorBytes == 0;
  stream.launch({{&kSource},
                 is_aligned ? kPackAlignedKernel : kPackKernel,
                 {int(blocks), 1},
                 {kPackThreads, 1}},
                &params);
}

}  // namespace

void operators::packbits(const PackbitsArguments& in, Call& call) {
  PackbitsParams params = check_bits(in.x, in.bitorder);
  params.bytes = ceil_div<int64_t>(params.elements, 8);
  call.run({{in.y, Shape(&params.bytes, 1), DType::kUInt8}},
           [&](GpuStream& stream) { pack(params, in.y, stream); });
}

void operators::segment_packbits(const SegmentPackbitsArguments& in, Call& call) {
  PackbitsParams params = check_bits(in.x, in.bitorder);
  params.indptr = check_indptr(in.indptr);
  // The host does not know the segments' lengths, so it leaves room for each to end in a new byte.
  params.bytes = (params.elements + int64_t{7} * params.indptr.segments) / 8;
  if (params.bytes > INT_MAX) {
    fail("x has shape ", in.x.sizes, "; expected it to pack into under 2^31 bytes");
  }
  call.run({{in.y, Shape(&params.bytes, 1), DType::kUInt8},
            {in.new_indptr, in.indptr.sizes, DType::kInt32}},
           [&](GpuStream& stream) {
             params.new_indptr = check_indptr(in.new_indptr);
             params.new_offsets = index_output(in.new_indptr);
             params.fault = stream.fault_report();
             stream.launch({{&kSource}, kPackedOffsetsKernel, {1, 1}, {kOffsetThreads, 1}},
                           &params);
             pack(params, in.y, stream);
           });
}

std::vector<Library> libraries::packbits(const BuildOptions& options, const Gpu&) {
  if (!is_float(options.dtype)) return {};
  return {{&kSource}};
}

}  // namespace flashinfer_lite
