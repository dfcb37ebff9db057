// Several arrays as one operand. Each starts on a multiple of the widest access, so none touches two of them. The gaps
// read as zeros, and are never written.
#pragma once

#include "collectives/algorithms/device/operands.cuh"

namespace allsum::collectives {

template <class Operand> struct Part {
  uint64 start, bytes;
  Operand arrays[2];  // the input and the output
};

template <class Operand, int Side> struct PartsSlice;

template <class Operand, int Side> struct Parts {
  const Part<Operand>* first;
  uint32 count;

  // The last part that starts no later than `offset`.
  DEVICE const Part<Operand>* find(uint64 offset) const {
    uint32 low = 0;
    ROLLED for (uint32 left = count; left > 1; left -= left / 2) {
      if (first[low + left / 2].start <= offset) low += left / 2;
    }
    return first + low;
  }

  template <class V> static DEVICE auto within(const Part<Operand>* part, uint64 offset) {
    return part->arrays[Side].slice({0, part->bytes}, {offset - part->start, sizeof(V)});
  }

  // The search is too long to repeat at each of an unrolled loop's accesses.
  template <class V> static OUTLINED V gather(Parts parts, uint64 offset) {
    auto slice = within<V>(parts.find(offset), offset);
    return slice.bytes ? slice.template load<V>(0) : V{};
  }

  template <class V> static OUTLINED void scatter(Parts parts, uint64 offset, V value) {
    auto slice = within<V>(parts.find(offset), offset);
    if (slice.bytes) slice.store(0, value);
  }

  DEVICE PartsSlice<Operand, Side> slice(Span span, Window window) const {
    return {*this, span.offset + window.position, window.bytes_of(span), first};
  }
};

template <class Operand, int Side> struct PartsSlice {
  static constexpr bool kContiguous = false;
  // A CPU goes through a slice in order, so it remembers its part, and takes whole values from there.
  static constexpr bool kRemembers = !kOnGpu && sizeof(Operand) == sizeof(char*);

  Parts<Operand, Side> parts;
  uint64 offset;
  uint32 bytes;
  mutable const Part<Operand>* latest;

  template <class V> DEVICE char* whole(uint64 at) const {
    if (at - latest->start >= latest->bytes) latest = parts.find(at);
    return at - latest->start + sizeof(V) <= latest->bytes ? latest->arrays[Side].data + (at - latest->start) : nullptr;
  }

  template <class V> DEVICE V load(uint32 at) const {
    if constexpr (kRemembers) {
      if (char* address = whole<V>(offset + at)) return collectives::load<V, Use::kOnce>(address);
    }
    return parts.template gather<V>(parts, offset + at);
  }

  template <class V> DEVICE void store(uint32 at, V value) const {
    if constexpr (kRemembers) {
      if (char* address = whole<V>(offset + at)) return collectives::store<Use::kOnce>(address, value);
    }
    parts.scatter(parts, offset + at, value);
  }
};

}  // namespace allsum::collectives
