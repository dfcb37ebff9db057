// The arithmetic, which fixes the bits of every result: widen, combine as a tree in rank order, round once.
#pragma once

#include "collectives/algorithms/device/vocabulary.cuh"

namespace allsum::collectives {

template <class T> constexpr bool is_small_float =
    is_same<T, float16> || is_same<T, bfloat16> || is_same<T, float8_e4m3fn> || is_same<T, float8_e5m2>;
template <class T> constexpr bool is_float = is_small_float<T> || is_same<T, float32> || is_same<T, float64>;

// An op says in which type elements are combined, how two are, and what becomes of the total.
// Integers that wrap arrive as their unsigned types.
struct Combining {
  template <class T> using Wide = If<is_small_float<T>, float32, T>;
  template <class T, int Ranks, class W> static DEVICE W finish(W total) { return total; }
};

struct Sum : Combining {
  template <class W> static DEVICE W combine(W a, W b) { return a + b; }
};

struct Prod : Combining {
  template <class W> static DEVICE W combine(W a, W b) { return W(1u * a * b); }  // uint16 must not become int
};

struct Avg : Sum {
  template <class T> using Wide = If<is_float<T>, Combining::Wide<T>, uint64>;

  template <class T, int Ranks, class W> static DEVICE W finish(W total) {
    if constexpr (is_float<T>) return total / W(Ranks);
    else if constexpr (T(-1) < T(0)) return int64(total) / Ranks;
    else return total / Ranks;
  }
};

// Any NaN wins, and -0 is below +0.
template <bool Greatest> struct Extreme : Combining {
  template <class W> static DEVICE W combine(W a, W b) {
    W chosen = (Greatest ? a > b : a < b) || a != a ? a : b;
    if constexpr (is_float<W>) {
      using Bits = If<sizeof(W) == 4, uint32, uint64>;
      Bits x = bit_cast<Bits>(a), y = bit_cast<Bits>(b);
      return a == b ? bit_cast<W>(Greatest ? x & y : x | y) : chosen;
    } else {
      return chosen;
    }
  }
};
using Min = Extreme<false>;
using Max = Extreme<true>;

struct Band : Combining {
  template <class W> static DEVICE W combine(W a, W b) { return a & b; }
};

struct Bor : Combining {
  template <class W> static DEVICE W combine(W a, W b) { return a | b; }
};

struct Bxor : Combining {
  template <class W> static DEVICE W combine(W a, W b) { return a ^ b; }
};

// For bools, where any nonzero byte is true. Results are 0 or 1.
template <class Op> struct Logical : Combining {
  template <class W> static DEVICE W combine(W a, W b) { return Op::combine(W(a != 0), W(b != 0)); }
  template <class T, int Ranks, class W> static DEVICE W finish(W total) { return total != 0; }
};

template <class T, int Count> struct Elements {
  T at[Count];
};

template <class T, class Op> class Reduction {
  using Wide = typename Op::template Wide<T>;
  template <class V> static constexpr int kCount = sizeof(V) / sizeof(T);

  static DEVICE constexpr int left_subtree(int ranks) { return ranks <= 2 ? 1 : 2 * left_subtree((ranks + 1) / 2); }

  template <class V> using Wides = Elements<Wide, kCount<V>>;

  template <class V> static DEVICE Wides<V> widened(const V& operand) {
    auto elements = bit_cast<Elements<T, kCount<V>>>(operand);
    Wides<V> result;
    EACH_ELEMENT for (int i = 0; i < kCount<V>; ++i) {
      if constexpr (is_small_float<T>) result.at[i] = widen(elements.at[i]);
      else result.at[i] = elements.at[i];
    }
    return result;
  }

  template <class V, int First, int Count, class Leaf> static DEVICE Wides<V> tree(Leaf leaf) {
    if constexpr (Count == 1) {
      return leaf(First);
    } else {
      constexpr int kLeft = left_subtree(Count);
      Wides<V> left = tree<V, First, kLeft>(leaf), right = tree<V, First + kLeft, Count - kLeft>(leaf), result;
      EACH_ELEMENT for (int i = 0; i < kCount<V>; ++i) result.at[i] = Op::combine(left.at[i], right.at[i]);
      return result;
    }
  }

 public:
  static constexpr int kWidening = sizeof(Wide) / sizeof(T);

  // `operands` holds one Line, Vector or Payload from each rank.
  template <class V, int Ranks> static DEVICE V of(const V (&operands)[Ranks]) {
    if constexpr (!kOnGpu && is_same<T, bfloat16>) return of_word_halves(operands);
    else return of_each<V, Ranks>([&](int rank) INLINED { return operands[rank]; });
  }

  template <class V, int Ranks, class Operand> static DEVICE V of_each(Operand operand) {
    return finished<V, Ranks>(tree<V, 0, Ranks>([&](int rank) INLINED { return widened<V>(operand(rank)); }));
  }

  // The same in two steps, for subtrees of equal size. A partial result takes the room of `kWidening` operands.
  struct Partial {
    template <class V, int Ranks> static DEVICE Elements<V, kWidening> of(const V (&operands)[Ranks]) {
      return bit_cast<Elements<V, kWidening>>(tree<V, 0, Ranks>([&](int rank) INLINED { return widened(operands[rank]); }));
    }
  };

  template <int Ranks> struct Total {
    template <class V, int Count> static DEVICE V of(const V (&partials)[Count]) {
      return finished<V, Ranks>(tree<V, 0, Count / kWidening>([&](int subtree) INLINED {
        Elements<V, kWidening> partial;
        UNROLL for (int i = 0; i < kWidening; ++i) partial.at[i] = partials[subtree * kWidening + i];
        return bit_cast<Wides<V>>(partial);
      }));
    }
  };

 private:
  // A CPU pays to shuffle elements into wider channels, but each half of a word is one shift or mask from a float32.
  template <class V, int Ranks> static DEVICE V of_word_halves(const V (&operands)[Ranks]) {
    V result;
    EACH_ELEMENT for (uint32 w = 0; w < sizeof(V) / 4; ++w) {
      auto half = [&](int shift) {
        float32 values[Ranks];
        for (int rank = 0; rank < Ranks; ++rank) values[rank] = bit_cast<float32>(operands[rank].words[w] << shift & 0xffff0000);
        return rounded_to_upper_half(Reduction<float32, Op>::of(values));
      };
      result.words[w] = half(16) >> 16 | (half(0) & 0xffff0000);
    }
    return result;
  }

  template <class V, int Ranks> static DEVICE V finished(Wides<V> total) {
    EACH_ELEMENT for (Wide& element : total.at) element = Op::template finish<T, Ranks>(element);
    if constexpr (kOnGpu && is_small_float<T> && sizeof(T) == 2) {
      V result;
      UNROLL for (int i = 0; i < kCount<V> / 2; ++i) result.words[i] = narrow_pair<T>(total.at[2 * i], total.at[2 * i + 1]);
      return result;
    } else {
      Elements<T, kCount<V>> result;
      EACH_ELEMENT for (int i = 0; i < kCount<V>; ++i) {
        if constexpr (is_small_float<T>) result.at[i] = narrow<T>(total.at[i]);
        else result.at[i] = total.at[i];
      }
      return bit_cast<V>(result);
    }
  }
};

}  // namespace allsum::collectives
