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

// Walks over the tiles of a work's keys. With a block table, each lane loads one box, which lies within a page.
template <class O> class KeyWalk {
 public:
  DEVICE KeyWalk(const Call& call, const Sequence& sequence, int head, int key) : call_(call), sequence_(sequence) {
    if constexpr (O::kCached) corner_ = {key + own_row(), head};
    else corner_ = key_corner<O>(sequence, head, key);
    page_ = look_up(0), next_page_ = look_up(O::kKeys);
  }

  DEVICE void advance() {
    corner_.row += O::kKeys;
    page_ = next_page_, next_page_ = look_up(O::kKeys);
  }

  // Fills the next stage of `ring`. The stages lie `stage_bytes` apart.
  template <int Stages, class Tile>
  DEVICE void load(Ring<Stages>& ring, Tile first, int stage_bytes, const TensorMap& map, CacheStrides strides) const {
    const Corner corner = O::kCached ? in_cache(strides) : corner_;
    auto load_box = [&](int stage, Barrier landed) {
      const Tile box = Tile{first.address + stage * stage_bytes}.from(own_row(), 0);
      if (own_row() < O::kKeys) box.template load<O::kKeysReadOnce>(map, corner, landed);
    };
    if constexpr (kHasBoxes) ring.fill_together(Tile::kBytes, load_box);
    else ring.fill(Tile::kBytes, load_box);
  }

  template <class Tile> DEVICE void prefetch(const TensorMap& map, CacheStrides strides) const {
    const Corner corner = O::kCached ? in_cache(strides) : corner_;
    if (lane() < O::kKeys / O::kBoxKeys) Tile::prefetch(map, corner);
  }

 private:
  static constexpr bool kHasBoxes = O::kBoxKeys < O::kKeys;

  static DEVICE int own_row() { return kHasBoxes ? lane() * O::kBoxKeys : 0; }

  DEVICE typename O::Page look_up(int ahead) const {
    if constexpr (O::kPageSize == 0) {
      return sequence_.batch;
    } else {
      const uint32 key = corner_.row + ahead;
      return key < sequence_.keys && own_row() < O::kKeys ? page_of<O>(call_, sequence_, key / O::kPageSize) : 0;
    }
  }

  // A box of a page that the cache lacks has no rows, and so loads as zeros.
  DEVICE Corner in_cache(CacheStrides strides) const {
    const uint32 key = corner_.row, slot = O::kPageSize ? key % max(O::kPageSize, 1) : sequence_.first_key + key;
    const int count = page_ < call_.pages ? min(sequence_.keys - int(key), O::kBoxKeys) : 0;
    if (count <= 0) return {kFar, corner_.outer[0], 0, kFar};
    return {kFar - count, corner_.outer[0], int(page_) * strides.page + int(slot + count) * strides.row, kFar};
  }

  const Call& call_;
  const Sequence& sequence_;
  Corner corner_;  // for a cache, only this lane's first key and the head
  typename O::Page page_, next_page_;
};

}  // namespace allsum::attention::hopper
