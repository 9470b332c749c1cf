// The arguments of the functions that pack masks into bits. The public functions document them.
#pragma once

#include "base/signature.h"

namespace flashinfer_lite {

// clang-format off

FIL_OPERATOR(packbits, PackbitsArguments,
             (Weight, x),
             (Text, bitorder, "big"),
             (Output, y, {}));

FIL_OPERATOR(segment_packbits, SegmentPackbitsArguments,
             (Weight, x),
             (Weight, indptr),
             (Text, bitorder, "big"),
             (Output, y, {}),
             (Output, new_indptr, {}));

// clang-format on

FIL_LIBRARIES(packbits);

}  // namespace flashinfer_lite
