// Moving rows between global memory and tiles, for any strides, alignment and width.
#pragma once

#include "kernels/tiles/tiles.cuh"

namespace allsum::tiles {

// An array with its strides in bytes, which are 0 along any axis that it lacks. `data` is null if there is no array.
struct Tensor {
  char* data;
  int64 part_stride, batch_stride, head_stride, row_stride, column_stride;

  DEVICE char* row(int batch, int head, int row, int part = 0) const {
    return data + part * part_stride + batch * batch_stride + head * head_stride + row * row_stride;
  }
  template <class T> DEVICE T& at(int batch, int head, int index, int part = 0) const {
    return *reinterpret_cast<T*>(row(batch, head, index, part));
  }
};

// How an array holds its rows. Aligned rows are contiguous, and start and end on multiples of 16 bytes.
template <class T, int Width, bool Aligned> struct Format {
  using Element = T;
  static constexpr int kWidth = Width;
  static constexpr bool kAligned = Aligned;
};

// A row that is not present reads as zeros and takes no writes.
struct Row {
  static constexpr int kAny = 0x7fffffff;
  char* data;
  int64 column_stride;
  bool present;
  int64 next = 0;   // the distance to the next row, unless a block table or several heads scatter them
  float scale = 1;  // of int8 values
  int width = kAny;  // where it is less than the format's. In an aligned row, a multiple of 16 bytes

  DEVICE bool has(int column) const { return present && (width == kAny || column < width); }
  template <class T> DEVICE T& at(int column) const { return *reinterpret_cast<T*>(data + column * column_stride); }
};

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
    if (row.has(column) && column < F::kWidth) bits = *reinterpret_cast<const Bits*>(row.data + column * sizeof(Stored));
  } else {
    Chunk gathered = {};
    UNROLL for (int i = 0; i < kCount; ++i) {
      if (row.has(column + i) && column + i < F::kWidth) gathered.at[i] = row.at<Stored>(column + i);
    }
    bits = bit_cast<Bits>(gathered);
  }
  if constexpr (is_same<T, Stored>) {
    return bits;
  } else {
    auto integer = [&](int i) { return int8(bits.at[i / 4] >> 8 * (i % 4)) * row.scale; };
    Words<4> words;
    UNROLL for (int i = 0; i < 4; ++i) {
      if constexpr (sizeof(T) == 4) words.at[i] = bit_cast<uint32>(integer(i));
      else if constexpr (is_same<Stored, int8>) words.at[i] = narrow_pair<T>(integer(2 * i), integer(2 * i + 1));
      else words.at[i] = widen_float8_pair<T, Stored>(bits.at[i / 2] >> 16 * (i % 2));
    }
    return words;
  }
}

// The whole block fills `tile` from `rows(row)`, in the background where the rows can be copied as they are.
template <class F, int Warps, bool Scattered = false, class Tile, class Rows>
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
        bool present = source.has(column) && (F::kWidth == Tile::kColumns || column < F::kWidth);
        copy_async(address, own_data + 16 * chunk, present);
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
      if (row.has(column) && column < F::kWidth) *reinterpret_cast<Words<2>*>(row.data + column * int(sizeof(T))) = words;
    };
    if constexpr (!F::kAligned) {
      UNROLL for (int c = 0; c < values.kOwnColumns; ++c) {
        int column = first_column + column_of(c);
        if (row.has(column) && column < F::kWidth) row.at<T>(column) = narrow<T>(own[c]);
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

}  // namespace allsum::tiles
