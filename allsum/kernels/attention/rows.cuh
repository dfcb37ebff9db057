// Moving rows between global memory and tiles, for any strides, alignment and width.
#pragma once

#include "kernels/attention/tiles.cuh"

namespace allsum::attention {

// How an array holds its rows. Aligned rows are contiguous, and start and end on multiples of 16 bytes.
template <class T, int Width, bool Aligned> struct Format {
  using Element = T;
  static constexpr int kWidth = Width;
  static constexpr bool kAligned = Aligned;
};

// A row that is not present reads as zeros and takes no writes.
struct Row {
  char* data;
  int64 column_stride;
  bool present;
  int64 next = 0;   // the distance to the next row, unless a block table or several heads scatter them
  float scale = 1;  // of int8 values

  template <class T> DEVICE T& at(int column) const { return *reinterpret_cast<T*>(data + column * column_stride); }
};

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
// The whole block calls this. Each split checks its share of the entries, which are those that it goes on to read.
template <class O> DEVICE bool lacks_a_page(const Call& call, const Work& work) {
  if constexpr (O::kPageSize == 0) {
    return false;
  } else {
    constexpr int kThreads = 32 * O::kWarps, kInFlight = 8;
    const Sequence& s = work.sequence;
    const Span slots{s.first_key + min(s.keys_begin(0), s.keys - call.new_keys), s.first_key + s.keys};
    const Span entries = slots.tiles(O::kPageSize).piece(work.split, call.schedule.splits);
    bool lacks = false;
    ROLLED for (int first = entries.begin + threadIdx.x; first < entries.end; first += kInFlight * kThreads) {
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        lacks |= page_of<O>(call, s, min(first + i * kThreads, entries.end - 1)) >= call.pages;
      }
    }
    return sync_block_any(lacks);
  }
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

// 16 bytes of T from `column` on.
template <class T, class F> DEVICE Words<4> load_chunk(Row row, int column) {
  using Stored = typename F::Element;
  constexpr int kCount = 16 / sizeof(T);
  struct alignas(kCount * sizeof(Stored)) Chunk {
    Stored at[kCount];
  };
  using Bits = Words<sizeof(Chunk) / 4>;
  Bits bits = {};
  if constexpr (F::kAligned) {
    if (row.present && column < F::kWidth) bits = *reinterpret_cast<const Bits*>(row.data + column * sizeof(Stored));
  } else {
    Chunk gathered = {};
    UNROLL for (int i = 0; i < kCount; ++i) {
      if (row.present && column + i < F::kWidth) gathered.at[i] = row.at<Stored>(column + i);
    }
    bits = bit_cast<Bits>(gathered);
  }
  if constexpr (is_same<T, Stored>) {
    return bits;
  } else {
    auto integer = [&](int i) { return int8(bits.at[i / 4] >> 8 * (i % 4)) * row.scale; };
    Words<4> words;
    UNROLL for (int i = 0; i < 4; ++i) {
      if constexpr (!is_same<Stored, int8>) words.at[i] = widen_float8_pair<Stored>(bits.at[i / 2] >> 16 * (i % 2));
      else if constexpr (sizeof(T) == 2) words.at[i] = narrow_pair<T>(integer(2 * i), integer(2 * i + 1));
      else words.at[i] = bit_cast<uint32>(integer(i));
    }
    return words;
  }
}

// The whole block fills `tile` from `rows(row)`, in the background where the rows can be copied as they are.
template <class F, int Warps, bool Scattered = false, bool Once = false, class Tile, class Rows>
DEVICE void load_tile(Tile tile, Rows rows) {
  using T = typename Tile::Element;
  constexpr int kChunk = 16 / sizeof(T), kChunks = Tile::kColumns / kChunk;
  constexpr int kLanesPerRow = kChunks < 8 ? kChunks > 2 ? 4 : 2 : 8, kRowsPerPass = 32 * Warps / kLanesPerRow;

  const uint32 thread = afresh(threadIdx.x) % (32 * Warps);
  const int own_row = thread / kLanesPerRow, own_column = thread % kLanesPerRow * kChunk;
  const Row first = rows(own_row);
  char* next = first.data + own_column * int(sizeof(T));
  auto load_row = [&](int pass_row) {
    const int row = pass_row + own_row;
    if (Tile::kRows % kRowsPerPass && row >= Tile::kRows) return;
    const Row source = rows(row);
    const char* own_data = Scattered ? source.data + own_column * int(sizeof(T)) : next;
    next += kRowsPerPass * first.next;
    UNROLL for (int chunk = 0; chunk < kChunks; chunk += kLanesPerRow) {
      const int column = own_column + chunk * kChunk;
      const uint32 address = tile.at(own_row, own_column) + Tile::offset(pass_row, chunk * kChunk);
      if (chunk + kLanesPerRow > kChunks && column >= Tile::kColumns) break;
      if constexpr (F::kAligned && is_same<T, typename F::Element>) {
        bool present = source.present && (F::kWidth == Tile::kColumns || column < F::kWidth);
        copy_async<Once>(address, own_data + 16 * chunk, present);
      } else {
        store_shared(address, load_chunk<T, F>(source, column));
      }
    }
  };
  if constexpr (F::kAligned) {
    UNROLL for (int row = 0; row < Tile::kRows; row += kRowsPerPass) load_row(row);
  } else {
    ROLLED for (int row = 0; row < Tile::kRows; row += kRowsPerPass) load_row(row);
  }
}

// A warp writes its tile to `rows(row)`, from `first_column` on.
template <class F, int Height, int Width, class Rows>
DEVICE void store_rows(const Accumulator<Height, Width>& values, Rows rows, int first_column = 0) {
  using T = typename F::Element;
  UNROLL for (int r = 0; r < values.kOwnRows; ++r) {
    Row row = rows(row_of(r));
    const float* own = values.at[r];
    auto store_pair = [&](int column, Words<2> words) {
      column += first_column;
      if (row.present && column < F::kWidth) *reinterpret_cast<Words<2>*>(row.data + column * int(sizeof(T))) = words;
    };
    if constexpr (!F::kAligned) {
      UNROLL for (int c = 0; c < values.kOwnColumns; ++c) {
        int column = first_column + column_of(c);
        if (row.present && column < F::kWidth) row.at<T>(column) = narrow<T>(own[c]);
      }
    } else if constexpr (sizeof(T) == 4) {
      UNROLL for (int c = 0; c < values.kOwnColumns; c += 2) {
        store_pair(column_of(c), {bit_cast<uint32>(own[c]), bit_cast<uint32>(own[c + 1])});
      }
    } else {
      // Neighbours swap a word, so that the four lanes of a row write one whole 32-byte sector.
      bool odd = lane() % 2;
      UNROLL for (int c = 0; c < values.kOwnColumns; c += 4) {
        uint32 near = narrow_pair<T>(own[c], own[c + 1]), far = narrow_pair<T>(own[c + 2], own[c + 3]);
        uint32 given = exchange(odd ? near : far, 1);
        store_pair(column_of(c) + (odd ? 6 : 0), {odd ? given : near, odd ? far : given});
      }
    }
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
    load_tile<typename O::K, O::kWarps, kPaged, O::kKeysReadOnce>(keys(stage), key_rows);
    load_tile<typename O::V, O::kWarps, kPaged, O::kKeysReadOnce>(values(stage), value_rows);
  }
};

}  // namespace allsum::attention
