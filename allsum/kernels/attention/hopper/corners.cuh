// Where the copy engine finds the rows of a sequence. maps.py describes the arrays to it.
#pragma once

#include "kernels/attention/rows.cuh"
#include "kernels/tiles/hopper/pipeline.cuh"

namespace allsum::attention::hopper {

// The copy engine checks each axis against one length, and packed sequences need their own. So a packed map has kFar
// rows, of which a sequence is the last ones. The next axis moves on by rows to the sequence's end, and the last takes
// kFar rows off again by wrapping around the address space. The map's own address must stay inside the array.
constexpr int kFar = 1 << 30;

template <class O> DEVICE Corner corner_of(int batch, int head, int row, int first, int count) {
  return O::kPacked ? Corner{kFar - count + row, head, first + count, kFar} : Corner{row, head, batch, 0};
}
template <class O> DEVICE Corner query_corner(const Sequence& sequence, int head, int query) {
  return corner_of<O>(sequence.batch, head, query, sequence.first_query, sequence.queries);
}
template <class O> DEVICE Corner key_corner(const Sequence& sequence, int head, int key) {
  return corner_of<O>(sequence.batch, head, key, sequence.first_key, sequence.keys);
}

// A cache's map is a packed one, so that slots past a length are not read. In place of rows, it moves on by a unit
// that divides the strides of both pages and rows. These are those strides, in that unit.
struct CacheStrides {
  int page, row;
};

}  // namespace allsum::attention::hopper
