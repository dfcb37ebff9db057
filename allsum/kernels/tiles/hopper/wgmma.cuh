// wgmma: four warps multiply 64 rows, 32 bytes deep, in the background. Each warp's accumulator gets 16 of the rows.
#pragma once

#include "kernels/tiles/tiles.cuh"

namespace allsum::tiles {

// Where an operand lies in shared memory. Its depth runs along the rows there, unless it is `Transposed`,
// which float8 cannot be.
template <bool Transposed> struct Descriptor {
  uint64 bits;
};

// Comes before products that use registers which other instructions have touched.
DEVICE void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending> DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The compiler does not know that products run in the background. It moves no use of a register across its `pin`.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(uint32& word) { asm volatile("" : "+r"(word)::"memory"); }

// An asm statement must spell out its operands, so each width has its own. These list those of the accumulator.
#define ALLSUM_PAIR(r, c) "+f"(sum.at[r][First / 4 + c]), "+f"(sum.at[r][First / 4 + c + 1])
#define ALLSUM_SUMS(c) ALLSUM_PAIR(0, c), ALLSUM_PAIR(1, c), ALLSUM_PAIR(0, c + 2), ALLSUM_PAIR(1, c + 2)
#define ALLSUM_SUMS_16 ALLSUM_SUMS(0)
#define ALLSUM_SUMS_32 ALLSUM_SUMS_16, ALLSUM_SUMS(4)
#define ALLSUM_SUMS_48 ALLSUM_SUMS_32, ALLSUM_SUMS(8)
#define ALLSUM_SUMS_64 ALLSUM_SUMS_48, ALLSUM_SUMS(12)
#define ALLSUM_SUMS_80 ALLSUM_SUMS_64, ALLSUM_SUMS(16)
#define ALLSUM_SUMS_96 ALLSUM_SUMS_80, ALLSUM_SUMS(20)
#define ALLSUM_SUMS_112 ALLSUM_SUMS_96, ALLSUM_SUMS(24)
#define ALLSUM_SUMS_128 ALLSUM_SUMS_112, ALLSUM_SUMS(28)
#define ALLSUM_SUMS_144 ALLSUM_SUMS_128, ALLSUM_SUMS(32)
#define ALLSUM_SUMS_160 ALLSUM_SUMS_144, ALLSUM_SUMS(36)
#define ALLSUM_SUMS_176 ALLSUM_SUMS_160, ALLSUM_SUMS(40)
#define ALLSUM_SUMS_192 ALLSUM_SUMS_176, ALLSUM_SUMS(44)
#define ALLSUM_SUMS_208 ALLSUM_SUMS_192, ALLSUM_SUMS(48)
#define ALLSUM_SUMS_224 ALLSUM_SUMS_208, ALLSUM_SUMS(52)
#define ALLSUM_SUMS_240 ALLSUM_SUMS_224, ALLSUM_SUMS(56)
#define ALLSUM_SUMS_256 ALLSUM_SUMS_240, ALLSUM_SUMS(60)
#define ALLSUM_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define ALLSUM_NAMES_32 ALLSUM_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define ALLSUM_NAMES_48 ALLSUM_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define ALLSUM_NAMES_64 ALLSUM_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define ALLSUM_NAMES_80 ALLSUM_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define ALLSUM_NAMES_96 ALLSUM_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define ALLSUM_NAMES_112 ALLSUM_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define ALLSUM_NAMES_128 ALLSUM_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define ALLSUM_NAMES_144 ALLSUM_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define ALLSUM_NAMES_160 ALLSUM_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define ALLSUM_NAMES_176 ALLSUM_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define ALLSUM_NAMES_192 ALLSUM_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define ALLSUM_NAMES_208 ALLSUM_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define ALLSUM_NAMES_224 ALLSUM_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define ALLSUM_NAMES_240 ALLSUM_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define ALLSUM_NAMES_256 ALLSUM_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define ALLSUM_ASM(width, kind, flag, operands, ...)                                                          \
  asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %" #flag ", 0;\n"                                        \
               "wgmma.mma_async.sync.aligned.m64n" #width kind " {" ALLSUM_NAMES_##width "}, " operands "; }" \
               : ALLSUM_SUMS_##width                                                                          \
               : "r"(int(adds)), __VA_ARGS__)

#define ALLSUM_TYPED(width, flag, operands, turned, ...)                                                            \
  if constexpr (sizeof(T) == 1) ALLSUM_ASM(width, "k32.f32.e4m3.e4m3", flag, operands, __VA_ARGS__);                \
  else if constexpr (is_same<T, float16>) ALLSUM_ASM(width, "k16.f32.f16.f16", flag, operands turned, __VA_ARGS__); \
  else ALLSUM_ASM(width, "k16.f32.bf16.bf16", flag, operands turned, __VA_ARGS__)

template <int First, int Count> struct ColumnRange {};

// Those columns of sum = left * right, plus sum if it `adds`. The letters number the operands after the accumulator's.
#define ALLSUM_WGMMA(width, a, b, c, d, e, f, g)                                                                    \
  template <class T, class Sums, int First, bool Left, bool Right>                                                  \
  DEVICE void wgmma(Sums& sum, ColumnRange<First, width>, Descriptor<Left> left, Descriptor<Right> right, bool adds) { \
    ALLSUM_TYPED(width, a, "%" #b ", %" #c ", adds, 1, 1", ", %" #d ", %" #e, "l"(left.bits), "l"(right.bits),      \
                 "n"(int(Left)), "n"(int(Right)));                                                                  \
  }                                                                                                                 \
  template <class T, class Sums, int First, bool Right>                                                             \
  DEVICE void wgmma(Sums& sum, ColumnRange<First, width>, const Words<4>& left, Descriptor<Right> right, bool adds) { \
    ALLSUM_TYPED(width, a, "{%" #b ", %" #c ", %" #d ", %" #e "}, %" #f ", adds, 1, 1", ", %" #g, "r"(left.at[0]),  \
                 "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]), "l"(right.bits), "n"(int(Right)));              \
  }

ALLSUM_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
ALLSUM_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
ALLSUM_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
ALLSUM_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
ALLSUM_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
ALLSUM_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
ALLSUM_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
ALLSUM_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
ALLSUM_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
ALLSUM_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
ALLSUM_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
ALLSUM_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
ALLSUM_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
ALLSUM_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
ALLSUM_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
ALLSUM_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

}  // namespace allsum::tiles
