// A caller's array as its bytes in logical order. Algorithms cut slices from it and never see its layout, so ranks
// with different layouts work together, and no layout needs a copy. operands.py picks the type.
//
// A slice has `bytes`, `load<V>(at)` and `store(at, value)`, where `at` is below `bytes` and a multiple of sizeof(V).
#pragma once

#include "collectives/algorithms/device/parameters.cuh"
#include "collectives/algorithms/device/vocabulary.cuh"

namespace allsum::collectives {

// The part of every span that a block handles in one step.
struct Window {
  uint64 position;
  uint32 bytes;

  DEVICE uint32 bytes_of(Span span) const {
    return span.bytes > position ? lesser<uint64>(span.bytes - position, bytes) : 0;
  }
};

template <Use use> struct WholeVectors {
  static constexpr bool kContiguous = true;
  char* data;
  uint32 bytes;

  template <class V> DEVICE V load(uint32 at) const { return collectives::load<V, use>(data + at); }
  template <class V> DEVICE void store(uint32 at, V value) const { collectives::store<use>(data + at, value); }
};

using Slot = WholeVectors<Use::kShared>;  // of a workspace

// Contiguous, with every span on 16-byte boundaries.
struct Aligned {
  char* data;

  template <Use use = Use::kOnce> DEVICE WholeVectors<use> slice(Span span, Window window) const {
    return {data + span.offset + window.position, window.bytes_of(span)};
  }
};

template <class V, class Grain> struct Grains {
  static constexpr uint32 kCount = sizeof(V) / sizeof(Grain);
  Grain grains[kCount];
};

// Contiguous, with spans that start and end on any multiple of a grain.
template <class Grain> struct Ragged {
  template <Use use> struct Slice {
    static constexpr bool kContiguous = true;
    char* data;
    uint32 bytes;

    template <class V> DEVICE bool is_whole(uint32 at) const {
      return at + sizeof(V) <= bytes && (!kOnGpu || reinterpret_cast<uint64>(data) % sizeof(V) == 0);
    }

    template <class V> DEVICE V load(uint32 at) const {
      if (is_whole<V>(at)) return collectives::load<V, use>(data + at);
      Grains<V, Grain> value = {};
      UNROLL for (uint32 i = 0; i < value.kCount; ++i) {
        if (at + i * sizeof(Grain) < bytes) value.grains[i] = reinterpret_cast<const volatile Grain*>(data + at)[i];
      }
      return bit_cast<V>(value);
    }

    template <class V> DEVICE void store(uint32 at, V whole) const {
      if (is_whole<V>(at)) return collectives::store<use>(data + at, whole);
      auto value = bit_cast<Grains<V, Grain>>(whole);
      UNROLL for (uint32 i = 0; i < value.kCount; ++i) {
        if (at + i * sizeof(Grain) < bytes) reinterpret_cast<Grain*>(data + at)[i] = value.grains[i];
      }
    }
  };
  char* data;

  template <Use use = Use::kOnce> DEVICE Slice<use> slice(Span span, Window window) const {
    return {data + span.offset + window.position, window.bytes_of(span)};
  }
};

// Any strides. The last axis counts grains.
template <class Grain, int Axes> struct Strided {
  struct Axis {
    uint64 length;
    int64 stride_bytes;
  };
  char* data;
  Axis axes[Axes];

  DEVICE Grain& grain(uint64 index) const {
    char* address = data;
    UNROLL for (int axis = Axes - 1; axis > 0; --axis) {
      address += int64(index % axes[axis].length) * axes[axis].stride_bytes;
      index /= axes[axis].length;
    }
    return *reinterpret_cast<Grain*>(address + int64(index) * axes[0].stride_bytes);
  }

  // The divisions are too long to repeat at each of an unrolled loop's accesses.
  template <class V> OUTLINED V gather(uint64 offset, uint32 bytes) const {
    Grains<V, Grain> value = {};
    UNROLL for (uint32 i = 0; i < value.kCount; ++i) {
      if (i * sizeof(Grain) < bytes) value.grains[i] = grain(offset / sizeof(Grain) + i);
    }
    return bit_cast<V>(value);
  }

  template <class V> OUTLINED void scatter(uint64 offset, uint32 bytes, V whole) const {
    auto value = bit_cast<Grains<V, Grain>>(whole);
    UNROLL for (uint32 i = 0; i < value.kCount; ++i) {
      if (i * sizeof(Grain) < bytes) grain(offset / sizeof(Grain) + i) = value.grains[i];
    }
  }

  struct Slice {
    static constexpr bool kContiguous = false;
    const Strided* array;
    uint64 offset;
    uint32 bytes;

    template <class V> DEVICE V load(uint32 at) const { return array->template gather<V>(offset + at, bytes - at); }
    template <class V> DEVICE void store(uint32 at, V value) const { array->scatter(offset + at, bytes - at, value); }
  };

  DEVICE Slice slice(Span span, Window window) const {
    return {this, span.offset + window.position, window.bytes_of(span)};
  }
};

// An output that keeps only some columns of what is stored in it: of every `period` grains, `count` from `first` on.
template <class Grain, int Axes> struct Columns {
  Strided<Grain, Axes> array;
  uint64 period, first, count;

  template <class V> OUTLINED void scatter(uint64 offset, uint32 bytes, V whole) const {
    auto value = bit_cast<Grains<V, Grain>>(whole);
    uint64 row = offset / sizeof(Grain) / period, column = offset / sizeof(Grain) % period;
    UNROLL for (uint32 i = 0; i < value.kCount; ++i) {
      if (i * sizeof(Grain) < bytes && column - first < count) array.grain(row * count + column - first) = value.grains[i];
      if (++column == period) ++row, column = 0;
    }
  }

  struct Slice {
    const Columns* columns;
    uint64 offset;
    uint32 bytes;

    template <class V> DEVICE void store(uint32 at, V value) const { columns->scatter(offset + at, bytes - at, value); }
  };

  DEVICE Slice slice(Span span, Window window) const {
    return {this, span.offset + window.position, window.bytes_of(span)};
  }
};

// Slices to store the same values in. The source decides how many.
template <int Count, class SliceOf> struct Copies {
  static constexpr bool kContiguous = false;
  static constexpr uint32 bytes = ~0u;
  SliceOf slice_of;

  template <class V> DEVICE void store(uint32 at, V value) const {
    UNROLL for (int i = 0; i < Count; ++i) slice_of(i).store(at, value);
  }
};

struct Nowhere {
  template <class V> DEVICE void store(uint32, V) const {}
};

template <int Count, class SliceOf> DEVICE Copies<Count, SliceOf> copies(SliceOf slice_of) { return {slice_of}; }

template <class V, class Slice> DEVICE void load_into(V& value, Slice slice, uint32 at) {
  value = slice.template load<V>(at);
}

template <class Slice> DEVICE auto store_in(Slice slice) {
  return [slice](uint32 at, auto value) { slice.store(at, value); };
}

template <class Slice> DEVICE Slice unless(bool skipped, Slice slice) {
  slice.bytes = skipped ? 0 : slice.bytes;
  return slice;
}

}  // namespace allsum::collectives
