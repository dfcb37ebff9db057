// Where the rows of queries, keys and values lie: in heads, in packed sequences and in pages.
#pragma once

#include "kernels/attention/work.cuh"

namespace allsum::attention {

// The rows of a tile of queries. Several heads may take turns along it, so that they share one read of their keys.
template <class O> struct QueryRows {
  int first_head, first;

  DEVICE int head(int row) const { return first_head + uint32(first + row) % O::kHeadsPerTile; }
  DEVICE int query(int row) const { return uint32(first + row) / O::kHeadsPerTile; }
  DEVICE QueryRows from(int row) const { return {first_head, first + row}; }

  DEVICE Row in(const Tensor& tensor, const Sequence& sequence, int row, int part = 0) const {
    return {tensor.row(sequence.batch, head(row), sequence.first_query + query(row), part), tensor.column_stride,
            query(row) < sequence.queries, tensor.row_stride};
  }

  // The keys that any of the first `count` rows sees.
  DEVICE Span seen_keys(const Sequence& sequence, int count) const {
    if (query(0) >= sequence.queries) return {0, 0};
    return {sequence.keys_begin(query(0)), sequence.keys_end(min(query(count - 1), sequence.queries - 1))};
  }
};

template <class O> DEVICE typename O::Page page_of(const Call& call, const Sequence& sequence, int entry) {
  return __ldg(call.block_table.address<typename O::Page>(sequence.batch, entry));
}

// Whether the block table names a page that the cache lacks, from the first key that the sequence sees or stores.
// `Threads` share the entries, and each answers for its own.
template <class O, int Threads> DEVICE bool lacks_a_page(const Call& call, const Sequence& s) {
  bool lacks = false;
  if constexpr (O::kPageSize > 0) {
    constexpr int kInFlight = 8;
    const Span slots{s.first_key + min(s.keys_begin(0), s.keys - call.new_keys), s.first_key + s.keys};
    const Span entries = slots.tiles(O::kPageSize);
    ROLLED for (int first = entries.begin + threadIdx.x; first < entries.end; first += kInFlight * Threads) {
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        lacks |= page_of<O>(call, s, min(first + i * Threads, entries.end - 1)) >= call.pages;
      }
    }
  }
  return lacks;
}

// The whole block calls this.
template <class O> DEVICE bool gives_nan(const Call& call, const Sequence& s) {
  return s.is_broken || (O::kPageSize > 0 && sync_block_any(lacks_a_page<O, 32 * O::kWarps>(call, s)));
}

// A key's row of a tensor, through the block table if there is one. A page that the cache lacks is not present.
template <class O>
DEVICE Row key_row(const Call& call, const Tensor& tensor, const Sequence& sequence, int head, int key, int part = 0) {
  const bool present = key < sequence.keys;
  if constexpr (O::kPageSize > 0) {
    // Without a branch, so that the look-ups of a tile are all in flight at once.
    const uint32 slot = sequence.first_key + key, last = sequence.first_key + sequence.keys - 1;
    const auto page = page_of<O>(call, sequence, min(slot, last) / O::kPageSize);
    return {tensor.row(page, head, slot % O::kPageSize), tensor.column_stride, present && page < call.pages};
  } else {
    return {tensor.row(sequence.batch, head, sequence.first_key + key, part), tensor.column_stride, present,
            tensor.row_stride};
  }
}

// Stages of shared memory, each for one tile of keys and their values.
template <class O> struct KeyValueStages {
  using KeyTile = SharedTile<typename O::T, O::kKeys, O::kKeyColumns>;
  using ValueTile = SharedTile<typename O::T, O::kKeys, O::kValueColumns>;
  static constexpr int kStageBytes = KeyTile::kBytes + ValueTile::kBytes;
  uint32 address;

  DEVICE KeyTile keys(int stage) const { return {address + stage * kStageBytes}; }
  DEVICE ValueTile values(int stage) const { return {address + stage * kStageBytes + KeyTile::kBytes}; }

  DEVICE void load(int stage, const Call& call, const Sequence& sequence, int head, int first_key) const {
    auto rows_in = [&](const Tensor& tensor, const Tensor& scales, int row) {
      Row found = key_row<O>(call, tensor, sequence, head, first_key + row);
      if constexpr (is_same<typename O::K::Element, int8>) {
        found.scale = found.present ? scales.at<float>(sequence.batch, head, first_key + row) : 0;
      }
      return found;
    };
    constexpr bool kPaged = O::kPageSize > 0;
    auto key_rows = [&](int row) { return rows_in(call.k, call.k_scale, row); };
    auto value_rows = [&](int row) { return rows_in(call.v, call.v_scale, row); };
    load_tile<typename O::K, O::kWarps, kPaged>(keys(stage), key_rows);
    load_tile<typename O::V, O::kWarps, kPaged>(values(stage), value_rows);
  }
};

}  // namespace allsum::attention
