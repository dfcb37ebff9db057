// The two kernels around an engine, for the GPU and the CPU. `copy` moves pieces between a caller's array and the
// scratch. `fold` does one level of a reduction there, so that the engine never does arithmetic.
#pragma once

#include "collectives/algorithms/device/operands.cuh"
#include "collectives/algorithms/device/reduction.cuh"

namespace allsum::collectives {

DEVICE uint32 grid_thread() { return block() * kThreads + thread(); }
DEVICE uint32 grid_threads() { return blocks() * kThreads; }

template <class Operand, int Capacity> struct CopyCall {
  Operand array;
  uint32 count, unpacks;
  struct {
    Span span;
    char* scratch;  // has room for whole vectors
  } pieces[Capacity];
};

template <class Call> KERNEL void copy(PARAMETERS Call call) {
  ROLLED for (uint32 index = 0; index < call.count; ++index) {
    auto [span, scratch] = call.pieces[index];
    auto slice = call.array.slice(span, Window{0, uint32(span.bytes)});
    Slot slot{scratch};
    for (uint32 at = grid_thread() * sizeof(Vector); at < slice.bytes; at += grid_threads() * sizeof(Vector)) {
      if (call.unpacks) slice.store(at, slot.load<Vector>(at));
      else slot.store(at, slice.template load<Vector>(at));
    }
  }
}

template <int Capacity> struct FoldCall {
  static constexpr uint8 kWide = 0x80;

  const char* first;
  uint64 stride_bytes;
  const char* own;
  char* target;
  uint32 bytes, count, own_index, is_final;
  uint8 codes[Capacity];  // for each operand: kWide if it is a partial result, and how many merges follow it
};

template <class Reduction, int Ranks> struct Folding;

template <class T, class Op, int Ranks> struct Folding<Reduction<T, Op>, Ranks> {
  using Wide = typename Op::template Wide<T>;
  // A GPU's thread takes one vector. A CPU takes enough to pay for walking the tree, and little enough to stay in L1.
  static constexpr uint32 kCount = (kOnGpu ? sizeof(Vector) : 2048) / sizeof(Wide);
  static constexpr int kDeepest = 15;  // for 16384 ranks

  template <class E> struct alignas(kOnGpu ? sizeof(E) * kCount : sizeof(E)) Batch {
    E at[kCount];
  };

  template <class To, class From, class Change>
  static DEVICE void transform(Batch<To>& to, const Batch<From>& from, uint32 count, Change change) {
    if constexpr (kOnGpu) {
      Batch<From> loaded = from;
      Batch<To> changed;
      UNROLL for (uint32 i = 0; i < kCount; ++i) changed.at[i] = change(loaded.at[i], i);
      to = changed;
    } else {
      for (uint32 i = 0; i < count; ++i) to.at[i] = change(from.at[i], i);
    }
  }

  static DEVICE Wide widened(T element) {
    if constexpr (is_small_float<T>) return widen(element);
    else return element;
  }

  static DEVICE T finished(Wide total) {
    if constexpr (is_small_float<T>) return narrow<T>(Op::template finish<T, Ranks>(total));
    else return Op::template finish<T, Ranks>(total);
  }

  // The shape of the tree depends on how ranks lie on machines, so it comes as data, and a stack evaluates it.
  template <class Call> static DEVICE void run(const Call& call) {
    const uint32 elements = call.bytes / sizeof(T);
    auto unchanged = [](Wide value, uint32) { return value; };
    ROLLED for (uint32 batch = grid_thread(); batch * kCount < elements; batch += grid_threads()) {
      const uint32 count = lesser(kCount, elements - batch * kCount);
      auto narrow_at = [&](const char* data) -> Batch<T>& { return ((Batch<T>*)data)[batch]; };
      auto wide_at = [&](const char* data) -> Batch<Wide>& { return ((Batch<Wide>*)data)[batch]; };
      alignas(kOnGpu ? 16 : 64) Batch<Wide> stack[kDeepest];
      int top = -1;
      ROLLED for (uint32 index = 0; index < call.count; ++index) {
        const char* operand = index == call.own_index ? call.own : call.first + index * call.stride_bytes;
        if (call.codes[index] & Call::kWide) transform(stack[++top], wide_at(operand), count, unchanged);
        else transform(stack[++top], narrow_at(operand), count, [](T value, uint32) { return widened(value); });
        ROLLED for (int merges = call.codes[index] & ~Call::kWide; merges; --merges) {
          const Batch<Wide>& right = stack[top--];
          transform(stack[top], stack[top], count, [&](Wide left, uint32 i) { return Op::combine(left, right.at[i]); });
        }
      }
      if (call.is_final) transform(narrow_at(call.target), stack[0], count, [](Wide sum, uint32) { return finished(sum); });
      else transform(wide_at(call.target), stack[0], count, unchanged);
    }
  }
};

template <class Folding, class Call> KERNEL void fold(PARAMETERS Call call) { Folding::run(call); }

}  // namespace allsum::collectives
