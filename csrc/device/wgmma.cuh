// Hopper's asynchronous warpgroup MMA: 64 rows, 16 to a warp, by 32 bytes of the inner dimension.
#pragma once

#include "device/fragment.cuh"

namespace flashinfer_lite {

// An operand in shared memory, as swizzled panels of 128-byte rows. Only a transposed operand
// spans several panels in one instruction.
struct SharedOperand {
  uint32_t low;

  FIL_DEVICE explicit SharedOperand(uint32_t address, uint32_t panel_stride = 16)
      : low(unhoisted((address & 0x3ffff) >> 4 | panel_stride >> 4 << 16)) {}

  FIL_DEVICE uint64_t descriptor(uint32_t offset) const {
    constexpr uint64_t kEightRows = 1024 >> 4, kSwizzle128 = 1;
    return low + (offset >> 4) | kEightRows << 32 | kSwizzle128 << 62;
  }
};

// Orders earlier writes of registers before the MMAs that follow.
FIL_DEVICE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FIL_DEVICE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// The compiler does not know that an MMA goes on using its registers. This keeps their other uses
// on their own side of it.
template <int kColumnGroups>
FIL_DEVICE void fence_registers(Fragment<2, kColumnGroups>& fragment) {
  fragment.for_each([](float& value, int, int, int) { asm volatile("" : "+f"(value)::"memory"); });
}

template <int kStillPending, int kColumnGroups>
FIL_DEVICE void wait_for_wgmma(Fragment<2, kColumnGroups>& result) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillPending) : "memory");
  fence_registers(result);
}

#define FIL_GROUP(g)                                                                     \
  "+f"(d.at[0][first + g][0]), "+f"(d.at[0][first + g][1]), "+f"(d.at[1][first + g][0]), \
      "+f"(d.at[1][first + g][1])
#define FIL_PAIR(g) FIL_GROUP(g), FIL_GROUP(g + 1)
#define FIL_OUTPUTS_64 FIL_PAIR(0), FIL_PAIR(2), FIL_PAIR(4), FIL_PAIR(6)
#define FIL_OUTPUTS_80 FIL_OUTPUTS_64, FIL_PAIR(8)
#define FIL_OUTPUTS_128 FIL_OUTPUTS_80, FIL_PAIR(10), FIL_PAIR(12), FIL_PAIR(14)
#define FIL_NAMES_64                                                                       \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23," \
  "%24,%25,%26,%27,%28,%29,%30,%31"
#define FIL_NAMES_80 FIL_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define FIL_NAMES_128                                                     \
  FIL_NAMES_80                                                            \
  ",%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56," \
  "%57,%58,%59,%60,%61,%62,%63"
// The inputs' numbers follow those of the outputs: accumulate, B, then A.
#define FIL_INPUTS_64(form) form("%32", "%33", "%34", "%35,%36,%37")
#define FIL_INPUTS_80(form) form("%40", "%41", "%42", "%43,%44,%45")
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

// kColumns of d, from column group `first`, become A B, or gain it. A is a descriptor or registers.
template <DType kType, int kColumns, bool kTransposedB, bool kAccumulate, class A, int kGroups>
FIL_DEVICE void wgmma(Fragment<2, kGroups>& d, int first, const A& a, uint64_t b) {
  static_assert(kColumns == 64 || kColumns == 80 || kColumns == 128);
  FIL_WIDTH(64)
  FIL_WIDTH(80)
  FIL_WIDTH(128)
}

}  // namespace flashinfer_lite
