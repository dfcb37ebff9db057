// The two kernels around an engine, for the GPU and the CPU. `copy` moves pieces between a caller's array and the
// scratch. `fold` does one level of a reduction, so that the engine never does arithmetic. Only `copy` writes outputs.
#pragma once

#include "collectives/algorithms/device/reduction.cuh"
#include "collectives/algorithms/device/slices.cuh"

namespace allsum::collectives {

DEVICE uint32 grid_thread() { return block() * kThreads + thread(); }
DEVICE uint32 grid_threads() { return blocks() * kThreads; }

template <class Operand, int Capacity> struct CopyCall {
  Operand array;
  const uint64* stopped;  // null, or a word that is set once ranks have disagreed
  uint32 count, unpacks;
  struct {
    Span span;
    char* scratch;  // has room for whole vectors
  } pieces[Capacity];
};

template <class Call> KERNEL void copy(PARAMETERS Call call) {
  if (call.stopped && load_relaxed(call.stopped)) return;
  ROLLED for (uint32 index = 0; index < call.count; ++index) {
    auto [span, scratch] = call.pieces[index];
    auto slice = call.array.slice(span, Window{0, uint32(span.bytes)});
    Slot slot{scratch, slice.bytes};
    if constexpr (!kOnGpu) {
      call.unpacks ? copy_slice(slot, slice) : copy_slice(slice, slot);
      continue;
    }
    for (uint32 at = grid_thread() * sizeof(Vector); at < slice.bytes; at += grid_threads() * sizeof(Vector)) {
      if (call.unpacks) slice.store(at, slot.load<Vector>(at));
      else slot.store(at, slice.template load<Vector>(at));
    }
  }
}

template <int Capacity> struct FoldCall {
  static constexpr uint8 kWide = 0x80;

  char* target;
  uint32 bytes, count, is_final;
  const char* operands[Capacity];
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

  // Element `i` of `to` may be that of `from`, or of what `change` reads.
  template <class To, class From, class Change>
  static DEVICE void transform(Batch<To>& to, const Batch<From>& from, uint32 count, Change change) {
    if constexpr (kOnGpu) {
      Batch<From> loaded = from;
      Batch<To> changed;
      UNROLL for (uint32 i = 0; i < kCount; ++i) changed.at[i] = change(loaded.at[i], i);
      to = changed;
    } else {
#ifndef __CUDACC__
#pragma GCC ivdep
#endif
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
    ROLLED for (uint32 batch = grid_thread(); batch * kCount < elements; batch += grid_threads()) {
      const uint32 count = lesser(kCount, elements - batch * kCount);
      auto narrow_at = [&](const char* data) -> Batch<T>& { return ((Batch<T>*)data)[batch]; };
      auto wide_at = [&](const char* data) -> Batch<Wide>& { return ((Batch<Wide>*)data)[batch]; };
      auto finish = [&](const Batch<Wide>& from, auto last_step) {
        if (!call.is_final) return transform(wide_at(call.target), from, count, last_step);
        transform(narrow_at(call.target), from, count, [&](Wide value, uint32 i) { return finished(last_step(value, i)); });
      };
      auto unchanged = [](Wide value, uint32) { return value; };
      alignas(kOnGpu ? 16 : 64) Batch<Wide> room[kDeepest];
      const Batch<Wide>* stack[kDeepest];  // into that room, or on a CPU at an operand that needs no widening
      int top = -1;
      ROLLED for (uint32 index = 0; index < call.count; ++index) {
        const char* operand = call.operands[index];
        ++top, stack[top] = &room[top];
        if (sizeof(T) < sizeof(Wide) && !(call.codes[index] & Call::kWide)) {
          transform(room[top], narrow_at(operand), count, [](T value, uint32) { return widened(value); });
        } else if constexpr (kOnGpu) {
          transform(room[top], wide_at(operand), count, unchanged);
        } else {
          stack[top] = &wide_at(operand);
        }
        ROLLED for (int merges = call.codes[index] & ~Call::kWide; merges; --merges) {
          const Batch<Wide>& right = *stack[top--];
          auto combined = [&](Wide left, uint32 i) { return Op::combine(left, right.at[i]); };
          if (index + 1 == call.count && merges == 1) finish(*stack[top], combined);
          else transform(room[top], *stack[top], count, combined), stack[top] = &room[top];
        }
      }
      if (call.count == 1) finish(*stack[0], unchanged);
    }
  }
};

template <class Folding, class Call> KERNEL void fold(PARAMETERS Call call) { Folding::run(call); }

}  // namespace allsum::collectives
