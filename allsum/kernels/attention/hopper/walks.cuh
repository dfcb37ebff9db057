// The two ways in which a warp loads the tiles of a work's keys or values, one after another.
#pragma once

#include "kernels/attention/hopper/corners.cuh"

namespace allsum::attention::hopper {

// The keys or the values, with rows of format F.
template <class F> struct KeyArray {
  const Tensor& tensor;
  const TensorMap& map;
  CacheStrides strides;
};

// By the copy engine. With a block table, each lane loads one box, which lies within a page. Neighbours take the
// panels of the same rows, because memory is faster when it is asked for whole rows at once.
template <class O> class BoxWalk {
 public:
  DEVICE BoxWalk(const Call& call, const Sequence& sequence, int head, int key) : call_(call), sequence_(sequence) {
    if constexpr (O::kCached) corner_ = {key + own_row(), head};
    else corner_ = key_corner<O>(sequence, head, key);
    page_ = look_up(0), next_page_ = look_up(O::kKeys);
  }

  DEVICE void advance() {
    corner_.row += O::kKeys;
    page_ = next_page_, next_page_ = look_up(O::kKeys);
  }

  // Fills the next stage of `ring`. The stages lie `stage_bytes` apart.
  template <int Stages, class Tile, class F>
  DEVICE void load(Ring<Stages>& ring, Tile first, int stage_bytes, KeyArray<F> array) const {
    const Corner corner = O::kCached ? in_cache(array.strides) : corner_;
    auto tile_at = [&](int stage) { return Tile{first.address + stage * stage_bytes}.from(own_row(), 0); };
    if constexpr (kHasBoxes) {
      ring.fill_together(Tile::kBytes, [&](int stage, Barrier landed) {
        if (own_row() >= O::kKeys || own_panel() >= Tile::kPanels) return;
        tile_at(stage).template load_panel<kIsReadOnce>(own_panel(), array.map, corner, landed);
      });
    } else {
      ring.fill(Tile::kBytes, [&](int stage, Barrier landed) {
        tile_at(stage).template load<kIsReadOnce>(array.map, corner, landed);
      });
    }
  }

  template <class Tile, class F> DEVICE void prefetch(KeyArray<F> array) const {
    const Corner corner = O::kCached ? in_cache(array.strides) : corner_;
    if (lane() < kBoxes && own_panel() == 0) Tile::prefetch(array.map, corner);
  }

 private:
  static constexpr bool kHasBoxes = O::kBoxKeys < O::kKeys;
  static constexpr bool kIsReadOnce = O::kGroups == 1;  // by a decode
  static constexpr int kColumns = O::kKeyColumns > O::kValueColumns ? O::kKeyColumns : O::kValueColumns;
  static constexpr int kPanels = SwizzledTile<O::kKeys, kColumns, sizeof(typename O::K::Element)>::kPanels;
  static constexpr int kBoxes = O::kKeys / O::kBoxKeys * kPanels;
  static_assert(kBoxes <= 32);

  static DEVICE int own_row() { return kHasBoxes ? lane() / kPanels * O::kBoxKeys : 0; }
  static DEVICE int own_panel() { return lane() % kPanels; }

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

// Row by row, where the ends of pages would cut a tile into many small boxes.
template <class O> class RowWalk {
 public:
  DEVICE RowWalk(const Call& call, const Sequence& sequence, int head, int key)
      : call_(call), sequence_(sequence), head_(head), key_(key + lane()) {}

  DEVICE void advance() { key_ += O::kKeys; }

  template <int Stages, class Tile, class F>
  DEVICE void load(Ring<Stages>& ring, Tile first, int stage_bytes, KeyArray<F> array) const {
    static_assert(O::kKeys % 32 == 0);
    uint64 sources[O::kKeys / 32] = {};
    if (sequence_.keys > 0) {  // or else it may have no row in the block table
      UNROLL for (int i = 0; i < O::kKeys / 32; ++i) {
        const Row row = key_row<O>(call_, array.tensor, sequence_, head_, key_ + 32 * i);
        sources[i] = row.present ? reinterpret_cast<uint64>(row.data) : 0;
      }
    }
    ring.fill_by_lanes([&](int stage) {
      Tile{first.address + stage * stage_bytes}.template gather<F::kWidth>(sources);
    });
  }

 private:
  const Call& call_;
  const Sequence& sequence_;
  int head_, key_;
};

template <class O> constexpr bool kGathersKeys = O::kBoxKeys == 0;
template <class O> using KeyWalk = If<kGathersKeys<O>, RowWalk<O>, BoxWalk<O>>;

}  // namespace allsum::attention::hopper
