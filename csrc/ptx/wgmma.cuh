// wgmma, Hopper's asynchronous warpgroup MMA: D [64, N] += A [64, K] B [K, N], where K spans 32
// bytes. Each of the four warps holds 16 rows of D in its registers.
#pragma once

#include "base/tensor_map.h"
#include "ptx/compiler_hints.cuh"
#include "ptx/mma.cuh"

namespace flashinfer_lite {

// Makes the matrix descriptors of a tile in shared memory. The tile is a sequence of panels, each
// 128 bytes wide and in the 128-byte swizzle. `panel_stride` matters only to a transposed
// (MN-major) operand, since no other spans several panels in one instruction.
struct SharedOperand {
  uint32_t low;  // The descriptor's lower half: the start address and the leading byte offset.

  FIL_DEVICE explicit SharedOperand(uint32_t address, uint32_t panel_stride = 16)
      : low(no_hoist((address & 0x3ffff) >> 4 | panel_stride >> 4 << 16)) {}

  FIL_DEVICE uint64_t descriptor(uint32_t offset) const {
    constexpr uint64_t kStrideOf8Rows = 1024 >> 4, kSwizzle128 = 1;
    return low + (offset >> 4) | kStrideOf8Rows << 32 | kSwizzle128 << 62;
  }
};

// These set a warpgroup's registers per thread. What one gives up, the others can claim.
template <int kRegisters>
FIL_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
FIL_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Orders writes of shared memory, such as cp.async's, before wgmma's reads through the async proxy.
FIL_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Orders earlier writes of registers before the MMAs that follow.
FIL_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FIL_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// The compiler does not know that wgmma goes on using its accumulator after it is issued. This
// keeps it from moving any access to those registers across this point.
template <int kColumnGroups>
FIL_DEVICE void fence_registers(Fragment<2, kColumnGroups>& fragment) {
  fragment.for_each([](float& value, int, int, int) { asm volatile("" : "+f"(value)::"memory"); });
}

// Waits until at most kStillPending committed groups are running. `result` is not read before that.
template <int kStillPending, int kColumnGroups>
FIL_DEVICE void wgmma_wait(Fragment<2, kColumnGroups>& result) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillPending) : "memory");
  fence_registers(result);
}

// PTX names every accumulator register, so these macros spell the instruction out for each N.
#define FIL_GROUP(g)                                                                     \
  "+f"(d.at[0][first + g][0]), "+f"(d.at[0][first + g][1]), "+f"(d.at[1][first + g][0]), \
      "+f"(d.at[1][first + g][1])
#define FIL_PAIR(g) FIL_GROUP(g), FIL_GROUP(g + 1)
#define FIL_OUTPUTS_48 FIL_PAIR(0), FIL_PAIR(2), FIL_PAIR(4)
#define FIL_OUTPUTS_64 FIL_OUTPUTS_48, FIL_PAIR(6)
#define FIL_OUTPUTS_80 FIL_OUTPUTS_64, FIL_PAIR(8)
#define FIL_OUTPUTS_96 FIL_OUTPUTS_80, FIL_PAIR(10)
#define FIL_OUTPUTS_128 FIL_OUTPUTS_96, FIL_PAIR(12), FIL_PAIR(14)
#define FIL_NAMES_48 \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23"
#define FIL_NAMES_64 FIL_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define FIL_NAMES_80 FIL_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define FIL_NAMES_96 FIL_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define FIL_NAMES_128 \
  FIL_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
// The inputs' numbers follow those of the outputs: accumulate, B, then A.
#define FIL_INPUTS_48(form) form("%24", "%25", "%26", "%27,%28,%29")
#define FIL_INPUTS_64(form) form("%32", "%33", "%34", "%35,%36,%37")
#define FIL_INPUTS_80(form) form("%40", "%41", "%42", "%43,%44,%45")
#define FIL_INPUTS_96(form) form("%48", "%49", "%50", "%51,%52,%53")
#define FIL_INPUTS_128(form) form("%64", "%65", "%66", "%67,%68,%69")
#define FIL_FROM_REGISTERS(accumulate, b, a, rest) "{" a "," rest "}," b "," accumulate ",1,1"
#define FIL_FROM_SHARED(accumulate, b, a, rest) a "," b "," accumulate ",1,1"
#define FIL_ISSUE(n, types, form, transposes, ...)                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types " {" FIL_NAMES_##n \
               "}," FIL_INPUTS_##n(form) transposes ";"                        \
               : FIL_OUTPUTS_##n                                               \
               : "n"(int(kAccumulate)), "l"(b), __VA_ARGS__)
#define FIL_FORM(n, types, register_tail, shared_tail)                                      \
  if constexpr (std::is_same_v<A, uint64_t>) {                                              \
    FIL_ISSUE(n, types, FIL_FROM_SHARED, shared_tail, "l"(a));                              \
  } else {                                                                                  \
    FIL_ISSUE(n, types, FIL_FROM_REGISTERS, register_tail, "r"(a[0]), "r"(a[1]), "r"(a[2]), \
              "r"(a[3]));                                                                   \
  }
#define FIL_16_BIT(n, type)                             \
  if constexpr (kTransposedB) {                         \
    FIL_FORM(n, "k16.f32." type "." type, ",1", ",0,1") \
  } else {                                              \
    FIL_FORM(n, "k16.f32." type "." type, ",0", ",0,0") \
  }
#define FIL_WIDTH(n)                           \
  if constexpr (kColumns == n) {               \
    if constexpr (kType == DType::kFloat16) {  \
      FIL_16_BIT(n, "f16")                     \
    }                                          \
    if constexpr (kType == DType::kBFloat16) { \
      FIL_16_BIT(n, "bf16")                    \
    }                                          \
    if constexpr (kType == DType::kE4M3) {     \
      FIL_FORM(n, "k32.f32.e4m3.e4m3", "", "") \
    }                                          \
    if constexpr (kType == DType::kE5M2) {     \
      FIL_FORM(n, "k32.f32.e5m2.e5m2", "", "") \
    }                                          \
  }

// D = A B, or D += A B, for the kColumns columns of `d` that start at column 8 * first. B is a
// descriptor, and A is a descriptor or four registers.
template <DType kType, int kColumns, bool kTransposedB, bool kAccumulate, class A, int kGroups>
FIL_DEVICE void wgmma(Fragment<2, kGroups>& d, int first, const A& a, uint64_t b) {
  static_assert(kColumns % 16 == 0 && kColumns >= 48 && (kColumns <= 96 || kColumns == 128));
  FIL_WIDTH(48)
  FIL_WIDTH(64)
  FIL_WIDTH(80)
  FIL_WIDTH(96)
  FIL_WIDTH(128)
}

// Covers kColumns with one or two instructions, by calling issue(first column, N as a constant).
template <int kColumns, class Issue>
FIL_DEVICE void for_each_mma(Issue issue) {
  constexpr int kFirst = kColumns == 160 ? 80 : min_of(kColumns, 128);
  issue(0, std::integral_constant<int, kFirst>{});
  if constexpr (kColumns > kFirst) issue(kFirst, std::integral_constant<int, kColumns - kFirst>{});
}

}  // namespace flashinfer_lite
