// The two loops that move the bulk of the bytes. Each thread issues all the loads of a batch before it uses one.
#pragma once

#include "collectives/algorithms/device/operands.cuh"

namespace allsum::collectives {

// Copy `from(i)` to `to(i)` for each i below Count, as far as both reach. None is longer than `longest`.
// The first `Threads` of the block call it.
template <int Count, uint32 Threads = kThreads, class From, class To> DEVICE void copy_slices(uint32 longest, From from, To to) {
  auto bytes = [&](int i) { return lesser<uint32>(from(i).bytes, to(i).bytes); };
  if constexpr (kOnGpu) {
    constexpr int kDepth = greater(kLoadsInFlight / Count, 1);
    constexpr uint32 kBlockVectorBytes = Threads * sizeof(Vector);
    ROLLED for (uint32 first = thread() * sizeof(Vector); first < longest; first += kDepth * kBlockVectorBytes) {
      Vector values[Count][kDepth] = {};  // or skipped loads would keep the last batch alive, in registers
      UNROLL for (int i = 0; i < Count; ++i) {
        UNROLL for (uint32 k = 0, at = first; k < kDepth; ++k, at += kBlockVectorBytes) {
          if (at < bytes(i)) values[i][k] = from(i).template load<Vector>(at);
        }
      }
      UNROLL for (int i = 0; i < Count; ++i) {
        UNROLL for (uint32 k = 0, at = first; k < kDepth; ++k, at += kBlockVectorBytes) {
          if (at < bytes(i)) to(i).store(at, values[i][k]);
        }
      }
    }
  } else {
    for (int i = 0; i < Count; ++i) {
      auto source = from(i);
      auto target = to(i);
      // Not memcpy: on some processors it is several times slower at the alignment that NumPy's arrays have.
      uint32 at = 0, end = bytes(i);
      if constexpr (source.kContiguous && target.kContiguous) end = target.data == source.data ? 0 : end;
      for (; at + sizeof(Line) <= end; at += sizeof(Line)) target.store(at, source.template load<Line>(at));
      for (; at < end; at += sizeof(Vector)) target.store(at, source.template load<Vector>(at));
    }
  }
}

template <uint32 Threads = kThreads, class From, class To> DEVICE void copy_slice(From from, To to) {
  copy_slices<1, Threads>(lesser(from.bytes, to.bytes), [&](int) { return from; }, [&](int) { return to; });
}

// For each vector below `bytes`, reduce what `load(rank, at, value)` gives, and pass the result to `store(at, result)`.
template <class Reduction, int Ranks, class Load, class Store>
DEVICE void reduce_slices(uint32 bytes, Load load, Store store) {
  constexpr int kDepth = greater(kLoadsInFlight / Ranks, 1);
  constexpr uint32 kBlockVectorBytes = kThreads * sizeof(Vector);
  uint32 first = thread() * sizeof(Vector);
  if constexpr (!kOnGpu) {
    for (; first + sizeof(Line) <= bytes; first += sizeof(Line)) {
      Line operands[Ranks];
      for (int rank = 0; rank < Ranks; ++rank) load(rank, first, operands[rank]);
      store(first, Reduction::of(operands));
    }
  }
  ROLLED for (; first < bytes; first += kDepth * kBlockVectorBytes) {
    Vector operands[kDepth][Ranks] = {};
    UNROLL for (uint32 k = 0, at = first; k < kDepth; ++k, at += kBlockVectorBytes) {
      UNROLL for (int rank = 0; rank < Ranks; ++rank) {
        if (at < bytes) load(rank, at, operands[k][rank]);
      }
    }
    UNROLL for (uint32 k = 0, at = first; k < kDepth; ++k, at += kBlockVectorBytes) {
      if (at < bytes) store(at, Reduction::of(operands[k]));
    }
  }
}

}  // namespace allsum::collectives
