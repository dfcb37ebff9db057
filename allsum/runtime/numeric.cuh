// Element types and their conversions, for NVRTC and for host compilers. It needs no CUDA header.
// Each type has the name of its dtype. `widen` is exact; `narrow` rounds to nearest even and keeps subnormals.
#pragma once

#ifdef __CUDACC__
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#else
#define DEVICE inline __attribute__((always_inline))
#define UNROLL  // a host compiler needs no array in registers, and takes minutes over forced unrolling
#endif

namespace allsum {

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <bool Condition, class Then, class Else> struct Select { using Type = Then; };
template <class Then, class Else> struct Select<false, Then, Else> { using Type = Else; };
template <bool Condition, class Then, class Else> using If = typename Select<Condition, Then, Else>::Type;

template <class To, class From> DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
#ifdef __CUDACC__
  memcpy(&to, &from, sizeof to);
#else
  __builtin_memcpy(&to, &from, sizeof to);
#endif
  return to;
}

// A float narrower than float32. Without an infinity, the top exponent holds numbers and only all-ones is NaN.
template <class Bits, int MantissaBits, bool HasInfinity> struct SmallFloat {
  static constexpr int kSignShift = 8 * sizeof(Bits) - 1;
  static constexpr int kDroppedBits = 23 - MantissaBits;
  static constexpr uint32 kBias = (1u << (kSignShift - MantissaBits - 1)) - 1;
  static constexpr uint32 kNan = (1u << kSignShift) - 1;
  static constexpr uint32 kOverflow = HasInfinity ? kNan >> MantissaBits << MantissaBits : kNan;
  static constexpr uint32 kRebias = (127 - kBias) << 23;
  static constexpr uint32 kSmallestNormal = kRebias + (1u << 23);  // as float32 bits

  Bits bits;

  DEVICE float to_float() const {
    uint32 magnitude = bits & kNan;
    uint32 normal = (magnitude << kDroppedBits) + kRebias;
    float subnormal = bit_cast<float>(normal + (1u << 23)) - bit_cast<float>(kSmallestNormal);
    uint32 result = magnitude >> MantissaBits ? normal : bit_cast<uint32>(subnormal);
    result |= magnitude >= kOverflow ? 0x7f800000u : 0;
    return bit_cast<float>(result | uint32(bits) >> kSignShift << 31);
  }

  static DEVICE SmallFloat from_float(float value) {
    uint32 magnitude = bit_cast<uint32>(value) & 0x7fffffffu;
    uint32 half_step = (1u << (kDroppedBits - 1)) - 1 + (magnitude >> kDroppedBits & 1);
    uint32 normal = (magnitude - kRebias + half_step) >> kDroppedBits;
    // Adding a power of two whose last place is the subnormals' step lets the hardware round.
    constexpr uint32 kRounder = kSmallestNormal + (kDroppedBits << 23);
    uint32 subnormal = bit_cast<uint32>(bit_cast<float>(magnitude) + bit_cast<float>(kRounder)) - kRounder;
    uint32 result = magnitude < kSmallestNormal ? subnormal : normal < kOverflow ? normal : kOverflow;
    result = magnitude > 0x7f800000u ? kNan : result;
    return {Bits(result | bit_cast<uint32>(value) >> 31 << kSignShift)};
  }
};

using float8_e4m3fn = SmallFloat<uint8, 3, false>;
using float8_e5m2 = SmallFloat<uint8, 2, true>;
using float16 = SmallFloat<uint16, 10, true>;
struct bfloat16 {
  uint16 bits;
};

DEVICE float widen(float value) { return value; }
DEVICE float widen(bfloat16 value) { return bit_cast<float>(uint32(value.bits) << 16); }
DEVICE float widen(float8_e4m3fn value) { return value.to_float(); }
DEVICE float widen(float8_e5m2 value) { return value.to_float(); }
DEVICE float widen(float16 value) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
#else
  return value.to_float();
#endif
}

template <class T> DEVICE T narrow(float value) { return T::from_float(value); }
template <> DEVICE float narrow<float>(float value) { return value; }

#ifdef __CUDA_ARCH__
template <> DEVICE float16 narrow<float16>(float value) {
  float16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
}
#endif

// The upper half of the result is the nearest bfloat16.
DEVICE uint32 rounded_to_upper_half(float value) {
  uint32 bits = bit_cast<uint32>(value);
  return value != value ? 0x7fffffff : bits + 0x7fff + (bits >> 16 & 1);
}

template <> DEVICE bfloat16 narrow<bfloat16>(float value) {
#if __CUDA_ARCH__ >= 800
  bfloat16 result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
#else
  return {uint16(rounded_to_upper_half(value) >> 16)};
#endif
}

// Two 16-bit floats in one word, `low` first in memory. A GPU converts both in one instruction.
template <class T> DEVICE uint32 narrow_pair(float low, float high) {
  static_assert(sizeof(T) == 2);
#if __CUDA_ARCH__ >= 800
  uint32 pair;
  if constexpr (is_same<T, bfloat16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return narrow<T>(low).bits | uint32(narrow<T>(high).bits) << 16;
#endif
}

}  // namespace allsum
