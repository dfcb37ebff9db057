// Neighbouring elements, packed in registers as they are in memory.
#pragma once

#include "kernels/numbers.cuh"

namespace allsum {

template <class T> constexpr int kVectorLength = 16 / sizeof(T);

// What stands in for the elements past the end: it changes neither a sum nor a maximum.
enum class Padding { kZero, kMinusInfinity };

enum class Access { kPlain, kOnce, kConstant };  // as the loads in primitives.cuh

template <class T, int Length> struct Vector {
  static constexpr int kBytes = Length * sizeof(T);
  static constexpr int kWords = (kBytes + 3) / 4;

  uint32 words[kWords];

  DEVICE T element(int i) const {
    if constexpr (sizeof(T) == 4) return bit_cast<T>(words[i]);
    else return T{uint16(words[i / 2] >> i % 2 * 16)};
  }

  DEVICE float operator[](int i) const {
    if constexpr (is_same<T, bfloat16>) return bit_cast<float>(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    else return widen(element(i));
  }

  // The vector of `value(i)`, rounded.
  template <class Function> static DEVICE Vector of(Function value) {
    Vector result;
    UNROLL for (int w = 0; w < kWords; ++w) {
      if constexpr (sizeof(T) == 4) result.words[w] = bit_cast<uint32>(float(value(w)));
      else result.words[w] = narrow_pair<T>(value(2 * w), Length > 1 ? value(2 * w + 1) : 0.0f);
    }
    return result;
  }

  static DEVICE Vector filled(Padding padding) {
    constexpr uint32 kMinusInfinity = sizeof(T) == 4 ? 0xff800000u : is_same<T, bfloat16> ? 0xff80ff80u : 0xfc00fc00u;
    Vector result;
    UNROLL for (int w = 0; w < kWords; ++w) result.words[w] = padding == Padding::kZero ? 0 : kMinusInfinity;
    return result;
  }

  // Element `i` is `address[i * stride]` if `wanted(i)`, and otherwise `padding`.
  template <class Test> static DEVICE Vector gather_if(Test wanted, const T* address, int stride, Padding padding) {
    T fill = filled(padding).element(0);
    auto at = [&](int i) { return wanted(i) ? address[i * stride] : fill; };
    Vector result;
    UNROLL for (int w = 0; w < kWords; ++w) {
      if constexpr (sizeof(T) == 4) result.words[w] = bit_cast<uint32>(at(w));
      else result.words[w] = at(2 * w).bits | uint32(at(2 * w + 1).bits) << 16;
    }
    return result;
  }

  // The elements at `address`, `address + stride` and so on that lie before `address + limit`; then `padding`.
  static DEVICE Vector gather(const T* address, int stride, int limit, Padding padding) {
    return gather_if([&](int i) { return i * stride < limit; }, address, stride, padding);
  }

  template <class Test> DEVICE void scatter_if(Test wanted, T* address, int stride) const {
    UNROLL for (int i = 0; i < Length; ++i) {
      if (wanted(i)) address[i * stride] = element(i);
    }
  }

  // Whole 16-byte vectors, aligned.
  template <Access How = Access::kPlain> static DEVICE Vector load_if(bool wanted, const void* address, Padding padding) {
    return filled(padding).template replaced_if<How>(wanted, address);
  }

  template <Access How> DEVICE Vector replaced_if(bool wanted, const void* address) const {
    Vector result = *this;
    UNROLL for (int w = 0; w < kWords; w += 4) {
      const uint32* source = static_cast<const uint32*>(address) + w;
      if constexpr (How == Access::kConstant) load_constant(result.words + w, source, wanted);
      else if constexpr (How == Access::kOnce) load_once(result.words + w, source, wanted);
      else load_words(result.words + w, source, wanted);
    }
    return result;
  }

  DEVICE void store_if(bool wanted, void* address) const {
    UNROLL for (int w = 0; w < kWords; w += 4) store_words(static_cast<uint32*>(address) + w, words + w, wanted);
  }

  // `address` is aligned to the vector's size.
  static DEVICE Vector load(const void* address) {
    if constexpr (kBytes >= 16) return load_if(true, address, Padding::kZero);
    else if constexpr (kBytes == 8) return bit_cast<Vector>(*static_cast<const uint64*>(address));
    else if constexpr (kBytes == 4) return {{*static_cast<const uint32*>(address)}};
    else if constexpr (kBytes == 2) return {{*static_cast<const uint16*>(address)}};
    else return {{*static_cast<const uint8*>(address)}};
  }

  DEVICE void store(void* address) const {
    if constexpr (kBytes >= 16) store_if(true, address);
    else if constexpr (kBytes == 8) *static_cast<uint64*>(address) = bit_cast<uint64>(*this);
    else if constexpr (kBytes == 4) *static_cast<uint32*>(address) = words[0];
    else if constexpr (kBytes == 2) *static_cast<uint16*>(address) = uint16(words[0]);
    else *static_cast<uint8*>(address) = uint8(words[0]);
  }

  // NaN if any element is.
  DEVICE float largest() const {
    if constexpr (sizeof(T) == 4) {
      float result = (*this)[0];
      UNROLL for (int i = 1; i < Length; ++i) result = max_or_nan(result, (*this)[i]);
      return result;
    } else {
      Vector<T, 2> pair{{words[0]}};
      UNROLL for (int w = 1; w < kWords; ++w) pair.words[0] = max_or_nan_pairs<T>(pair.words[0], words[w]);
      return max_or_nan(pair[0], pair[1]);
    }
  }
};

}  // namespace allsum
