// Swizzled tiles, their loads by the copy engine, and their products by groups of four warps.
#pragma once

#include "kernels/attention/hopper/primitives.cuh"
#include "kernels/attention/hopper/wgmma.cuh"

namespace allsum::attention::hopper {

constexpr int kGroupRows = 64, kGroupThreads = 128;

// Panels 128 bytes wide, one after another. Within a panel, the 16-byte unit u of row r is stored at unit u ^ r % 8.
// That is the 128-byte swizzle of both TMA and wgmma. It goes by address, so a tile starts on a multiple of 1024.
template <int Rows, int Columns, int ElementBytes = 2> struct SwizzledTile {
  static constexpr int kPitch = 128, kPanelColumns = kPitch / ElementBytes, kPanelBytes = Rows * kPitch;
  static constexpr int kBytes = (Columns + kPanelColumns - 1) / kPanelColumns * kPanelBytes;
  uint32 address;

  static DEVICE int offset(uint32 row, uint32 column) {
    return column / kPanelColumns * kPanelBytes + row * kPitch + column % kPanelColumns * ElementBytes;
  }
  // From a multiple of 8 rows, and of whole panels.
  DEVICE SwizzledTile from(int row, int column) const { return {address + offset(row, column)}; }

  // Of the 16-byte unit that starts there.
  DEVICE uint32 unit_address(int row, int column) const { return address + (offset(row, column) ^ row % 8u * 16); }

  // The address of a unit among the first 32 bytes of its row, moved by multiples of 8 rows and of 32 bytes.
  static DEVICE uint32 moved(uint32 unit, int rows, int columns) {
    return (unit ^ offset(0, columns) % kPitch) + offset(rows, columns) / kPitch * kPitch;
  }

  // The address that this lane gives to move a fragment of 16 rows by 32 bytes.
  DEVICE uint32 fragment_address(int row, int column) const {
    return address + (offset(row + lane() % 16, column) ^ (lane() / 16 ^ lane() % 8) * 16);
  }

  DEVICE void load(const TensorMap& map, Corner corner, Barrier landed) const {
    UNROLL for (int column = 0; column < Columns; column += kPanelColumns) {
      load_box(address + offset(0, column), map, column, corner, landed);
    }
  }
  static DEVICE void prefetch(const TensorMap& map, Corner corner) {
    UNROLL for (int column = 0; column < Columns; column += kPanelColumns) prefetch_box(map, column, corner);
  }
};

// The copy engine checks each axis against one length, and packed sequences need their own. So a packed map has kFar
// rows, of which a sequence is the last ones. The next axis moves on by rows to the sequence's end, and the last takes
// kFar rows off again by wrapping around the address space. The map's own address must stay inside the array.
template <class O> DEVICE Corner corner_of(int batch, int head, int row, int first, int count) {
  constexpr int kFar = 1 << 30;
  return O::kPacked ? Corner{kFar - count + row, head, first + count, kFar} : Corner{row, head, batch, 0};
}
template <class O> DEVICE Corner query_corner(const Sequence& sequence, int head, int query) {
  return corner_of<O>(sequence.batch, head, query, sequence.first_query, sequence.queries);
}
template <class O> DEVICE Corner key_corner(const Sequence& sequence, int head, int key) {
  return corner_of<O>(sequence.batch, head, key, sequence.first_key, sequence.keys);
}

// An operand whose depth runs along the rows of a tile, or down its columns if `Transposed`.
template <class Tile, bool Transposed> struct TileOperand {
  static constexpr uint64 kSwizzle128 = 1ull << 62, kEightRows = uint64(8 * Tile::kPitch / 16) << 32;
  static constexpr uint32 kNextPanel = Tile::kPanelBytes / 16 << 16;
  Tile tile;

  DEVICE Descriptor<Transposed> at(int depth) const {
    const uint32 step = Transposed ? Tile::offset(depth, 0) : Tile::offset(0, depth);
    return {kSwizzle128 | kEightRows | (tile.address / 16 + (kNextPanel + step / 16))};
  }
};

template <int Rows, int Columns, int Bytes> DEVICE auto rows_of(SwizzledTile<Rows, Columns, Bytes> tile) {
  return TileOperand<decltype(tile), false>{tile};
}
template <int Rows, int Columns> DEVICE auto columns_of(SwizzledTile<Rows, Columns> tile) {
  return TileOperand<decltype(tile), true>{tile};
}

// A warp's 16 rows of a left operand, in registers.
template <class T, int Columns> struct Fragments {
  static constexpr int kStep = kDepthStep<T>, kCount = Columns / kStep;
  Words<4> words[kCount];

  DEVICE const Words<4>& at(int depth) const { return words[depth / kStep]; }

  // A word of float8 holds four of the lane's own columns, which permutes each 16 of the depth.
  DEVICE void round(const Accumulator<16, Columns>& values) {
    UNROLL for (int i = 0; i < kCount; ++i) {
      if constexpr (sizeof(T) == 2) {
        words[i] = rounded_to<T>(values).template fragment<Side::left, false>(0, kStep * i);
      } else {
        UNROLL for (int j = 0; j < 4; ++j) words[i].at[j] = narrow_to_float8(values.at[j % 2] + 8 * i + j / 2 * 4);
      }
    }
  }
  template <class Tile> DEVICE void store(Tile tile, int row, int column) const {
    UNROLL for (int i = 0; i < kCount; ++i) store_matrices(tile.fragment_address(row, column + kStep * i), words[i]);
  }
};

// A warp's own shared memory, from which the copy engine writes 16 rows while the warp goes on.
template <int Width> struct Outbox {
  using Tile = SwizzledTile<16, Width>;
  static constexpr int kBytes = Tile::kBytes;
  Tile tile;

  // Shared memory must not change, nor the block end, while the copy engine reads it.
  static DEVICE void wait() {
    if (is_elected()) wait_for_sends();
    __syncwarp();
  }

  template <class T, int Columns>
  DEVICE void send(const Accumulator<16, Columns>& values, const TensorMap& map, Corner corner, int from_column) const {
    Fragments<T, Columns> rounded;
    rounded.round(values);
    UNROLL for (int part = 0; part < Columns; part += Width) {
      const int columns = part + Width < Columns ? Width : Columns - part;
      wait();
      UNROLL for (int column = 0; column < columns; column += 16) {
        store_matrices(tile.fragment_address(0, column), rounded.at(part + column));
      }
      publish_shared();
      __syncwarp();
      if (is_elected()) {
        UNROLL for (int column = 0; column < columns; column += Tile::kPanelColumns) {
          send_box(map, from_column + part + column, corner, tile.from(0, column).address);
        }
        commit_sends();
      }
    }
  }
};

template <int Columns> DEVICE void pin(Accumulator<16, Columns>& values) {
  values.each([](float& value, int, int) { pin(value); });
}
template <class T, int Columns> DEVICE void pin(Fragments<T, Columns>& fragments) {
  UNROLL for (Words<4>& words : fragments.words) {
    UNROLL for (uint32& word : words.at) pin(word);
  }
}
template <class Tile, bool Transposed> DEVICE void pin(TileOperand<Tile, Transposed>&) {}

enum class Sum { replace, add };

// Starts the product of left's 64 vectors with right's `Columns` vectors, each `Depth` long.
template <class T, int Depth, Sum How, int Columns, class Left, class Right>
DEVICE void start_product(Accumulator<16, Columns>& sum, Left&& left, Right right) {
  if constexpr (How == Sum::add) pin(sum);
  pin(left);
  open_products();
  wgmma<T, How == Sum::add>(sum, left.at(0), right.at(0));
  UNROLL for (int depth = kDepthStep<T>; depth < Depth; depth += kDepthStep<T>) {
    wgmma<T, true>(sum, left.at(depth), right.at(depth));
  }
  commit_products();
}

// Waits for all but the last `Pending` products that were started. Those that it waits for wrote `results`.
template <int Pending, class... Results> DEVICE void await_products(Results&... results) {
  wait_for_products<Pending>();
  (pin(results), ...);
}

}  // namespace allsum::attention::hopper
