// Swizzled tiles, their loads, and their products by groups of four warps.
#pragma once

#include "kernels/tiles/hopper/primitives.cuh"
#include "kernels/tiles/hopper/wgmma.cuh"

namespace allsum::tiles {

constexpr int kGroupRows = 64, kGroupThreads = 128;

// Panels 128 bytes wide, one after another. Within a panel, the 16-byte unit u of row r is stored at unit u ^ r % 8.
// That is the 128-byte swizzle of both TMA and wgmma. It goes by address, so a tile starts on a multiple of 1024.
template <int Rows, int Columns, int ElementBytes = 2> struct SwizzledTile {
  static constexpr int kPitch = 128, kPanelColumns = kPitch / ElementBytes, kPanelBytes = Rows * kPitch;
  static constexpr int kPanels = (Columns + kPanelColumns - 1) / kPanelColumns, kBytes = kPanels * kPanelBytes;
  uint32 address;

  static DEVICE int offset(uint32 row, uint32 column) {
    return column / kPanelColumns * kPanelBytes + row * kPitch + column % kPanelColumns * ElementBytes;
  }
  // From a multiple of 8 rows, and of whole panels.
  DEVICE SwizzledTile from(int row, int column) const { return {address + offset(row, column)}; }

  // Of the 16-byte unit that starts there.
  DEVICE uint32 unit_address(int row, int column) const { return address + (offset(row, column) ^ row % 8u * 16); }

  // The address of a unit, moved by multiples of 8 rows, and by columns that share no bit with its own.
  static DEVICE uint32 moved(uint32 unit, int rows, int columns) {
    return (unit ^ offset(0, columns) % kPitch) + offset(rows, columns) / kPitch * kPitch;
  }

  // The address that this lane gives to move a fragment of 16 rows by 32 bytes.
  DEVICE uint32 fragment_address(int row, int column) const {
    return address + (offset(row + lane() % 16, column) ^ (lane() / 16 ^ lane() % 8) * 16);
  }

  template <bool Once> DEVICE void load_panel(int panel, const TensorMap& map, Corner corner, Barrier landed) const {
    load_box<Once>(address + panel * kPanelBytes, map, panel * kPanelColumns, corner, landed);
  }
  template <bool Once = false> DEVICE void load(const TensorMap& map, Corner corner, Barrier landed) const {
    UNROLL for (int panel = 0; panel < kPanels; ++panel) load_panel<Once>(panel, map, corner, landed);
  }
  static DEVICE void prefetch(const TensorMap& map, Corner corner) {
    UNROLL for (int column = 0; column < Columns; column += kPanelColumns) prefetch_box(map, column, corner);
  }

  // One warp copies rows of `Width` from anywhere. Lane l has the address of row 32 i + l in `sources[i]`.
  // An address of 0 gives zeros.
  template <int Width> DEVICE void gather(const uint64* sources) const {
    constexpr int kLanesPerRow = 8, kRowsPerPass = 32 / kLanesPerRow;
    const int own_row = lane() / kLanesPerRow, own_bytes = lane() % kLanesPerRow * 16;
    const int own_column = own_bytes / ElementBytes;
    UNROLL for (int row = 0; row < Rows; row += kRowsPerPass) {
      const uint64 source = from_lane(sources[row / 32], row % 32 + own_row);
      const uint32 target = unit_address(row % 8 + own_row, own_column) + offset(row / 8 * 8, 0);
      UNROLL for (int column = 0; column < Columns; column += kPanelColumns) {
        const bool is_inside = column + kPanelColumns <= Width || column + own_column < Width;
        const char* unit = reinterpret_cast<const char*>(source) + own_bytes + column * ElementBytes;
        copy_async(target + offset(0, column), unit, source && is_inside);
      }
    }
  }
};

// An operand whose depth runs along the rows of a tile, or down its columns if `Transposed`.
template <class Tile, bool Transposed> struct TileOperand {
  static constexpr uint64 kSwizzle128 = 1ull << 62, kEightRows = uint64(8 * Tile::kPitch / 16) << 32;
  static constexpr uint32 kNextPanel = Tile::kPanelBytes / 16 << 16;
  Tile tile;

  DEVICE Descriptor<Transposed> at(int depth, int first = 0) const {
    const uint32 step = Transposed ? Tile::offset(depth, first) : Tile::offset(first, depth);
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
template <class Tile, bool Transposed> DEVICE void pin(const TileOperand<Tile, Transposed>&) {}

enum class Sum { replace, add };

// Starts the product of left's 64 vectors with right's `Columns` vectors, each `Depth` long. An instruction's operands
// must fit in the registers that a thread has at launch, so a large block takes the columns in pieces of `Widest`.
template <class T, int Depth, int Widest = 256, int Columns, class Left, class Right>
DEVICE void start_product(Accumulator<16, Columns>& sum, Left&& left, Right right, Sum how) {
  constexpr int kFirst = Columns < Widest ? Columns : Widest;
  pin(left);
  open_products();
  UNROLL for (int depth = 0; depth < Depth; depth += kDepthStep<T>) {
    const bool adds = depth || how == Sum::add;
    wgmma<T>(sum, ColumnRange<0, kFirst>{}, left.at(depth), right.at(depth), adds);
    if constexpr (kFirst < Columns) {
      wgmma<T>(sum, ColumnRange<kFirst, Columns - kFirst>{}, left.at(depth), right.at(depth, kFirst), adds);
    }
  }
  commit_products();
}

template <class T, int Depth, Sum How, int Widest = 256, int Columns, class Left, class Right>
DEVICE void start_product(Accumulator<16, Columns>& sum, Left&& left, Right right) {
  if constexpr (How == Sum::add) pin(sum);
  start_product<T, Depth, Widest>(sum, left, right, How);
}

// Waits for all but the last `Pending` products that were started. Those that it waits for wrote `results`.
template <int Pending, class... Results> DEVICE void await_products(Results&... results) {
  wait_for_products<Pending>();
  (pin(results), ...);
}

}  // namespace allsum::tiles
