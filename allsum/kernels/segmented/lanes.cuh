// A CPU's vector registers, and how a weight gets into them. Each lane is an output of its own, so no bit depends on their number.
#pragma once

#if defined(__FMA__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif
#include <utility>

#include "runtime/numeric.cuh"

#define INLINED __attribute__((always_inline))  // for a lambda
#define UNROLLED _Pragma("GCC unroll 32")

namespace allsum::segmented {

#if defined(ALLSUM_LANES)  // lets the tests run another processor's width
constexpr int kLanes = ALLSUM_LANES;
#elif defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32 __attribute__((vector_size(4 * kLanes)));
constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();

template <class V> DEVICE V load(const void* address) {
  V value;
  __builtin_memcpy(&value, address, sizeof value);
  return value;
}

template <class V> DEVICE void store(void* address, V value) { __builtin_memcpy(address, &value, sizeof value); }

DEVICE Floats multiply_add(float x, Floats weights, Floats sums) {
#if defined(__AVX512F__) && !defined(ALLSUM_LANES)
  return _mm512_fmadd_ps(_mm512_set1_ps(x), weights, sums);
#elif defined(__AVX2__) && defined(__FMA__) && !defined(ALLSUM_LANES)
  return _mm256_fmadd_ps(_mm256_set1_ps(x), weights, sums);
#elif defined(__aarch64__) && !defined(ALLSUM_LANES)
  return vfmaq_n_f32(sums, weights, x);
#else
  for (int lane = 0; lane < kLanes; ++lane) sums[lane] = __builtin_fmaf(x, weights[lane], sums[lane]);
  return sums;
#endif
}

// The element in the low or the high half of each word.
template <class T> DEVICE Floats widen_half(Words words, int half) {
  Words top = half ? words & 0xffff0000 : words << 16;
  if constexpr (is_same<T, bfloat16>) {
    return Floats(top);
  } else {
    Words magnitude = top << 1 >> 4, normal = magnitude + float16::kRebias;
    Words subnormal = Words(Floats(normal + (1u << 23)) - bit_cast<float>(float16::kSmallestNormal));
    Words infinite = Words(magnitude >= float16::kOverflow << float16::kDroppedBits) & 0x7f800000;
    return Floats((magnitude >> 23 ? normal : subnormal) | infinite | (top & 0x80000000));
  }
}

template <class T> DEVICE Floats load_widened(const char* address) {
  using Halves = uint16 __attribute__((vector_size(2 * kLanes)));
  if constexpr (is_same<T, float>) return load<Floats>(address);
  else return widen_half<T>(__builtin_convertvector(load<Halves>(address), Words), 0);
}

// Each lane takes the element `From` of `a` and `b` joined.
template <int... From> DEVICE Words shuffle(Words a, Words b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, From...);
#else
  return __builtin_shuffle(a, b, Words{From...});
#endif
}

// Within each four lanes: the low halves of both alternate in `a`, and the high halves in `b`.
template <int... Lane> DEVICE void interleave(Words& a, Words& b, std::integer_sequence<int, Lane...>) {
  Words low = shuffle<(Lane % 2 * kLanes + Lane / 4 * 4 + Lane % 4 / 2)...>(a, b);
  b = shuffle<(Lane % 2 * kLanes + Lane / 4 * 4 + Lane % 4 / 2 + 2)...>(a, b), a = low;
}

// Transposes the blocks of `Size` × `Size`, and of each larger size, within those of twice the size.
template <int Size, int... Lane> DEVICE void trade_blocks(Words (&rows)[kLanes], std::integer_sequence<int, Lane...> lanes) {
  if constexpr (Size < kLanes) {
    UNROLLED for (int row = 0; row < kLanes; ++row) {
      if (row & Size) continue;
      Words a = rows[row], b = rows[row + Size];
      rows[row] = shuffle<(Lane & Size ? kLanes + Lane - Size : Lane)...>(a, b);
      rows[row + Size] = shuffle<(Lane & Size ? kLanes + Lane : Lane + Size)...>(a, b);
    }
    trade_blocks<2 * Size>(rows, lanes);
  }
}

DEVICE void transpose(Words (&rows)[kLanes]) {
  trade_blocks<4>(rows, kEachLane);
  UNROLLED for (Words* four = rows; four < rows + kLanes; four += 4) {
    interleave(four[0], four[2], kEachLane), interleave(four[1], four[3], kEachLane);
    interleave(four[0], four[1], kEachLane), interleave(four[2], four[3], kEachLane);
  }
}

}  // namespace allsum::segmented
