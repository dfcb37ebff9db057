// Tiles in registers and in shared memory, and their products on the tensor cores.
#pragma once

#include "kernels/tiles/primitives.cuh"

namespace allsum::tiles {

struct Span {
  int begin, end;

  DEVICE int size() const { return max(end - begin, 0); }
  // The tiles that hold any of it.
  DEVICE Span tiles(int tile_size) const {
    return end > begin ? Span{begin / tile_size, divide_up(end, tile_size)} : Span{0, 0};
  }
  // One of `count` nearly equal pieces.
  DEVICE Span piece(int index, int count) const {
    int each = size() / count, longer = size() % count;
    return {begin + index * each + min(index, longer), begin + (index + 1) * each + min(index + 1, longer)};
  }
};

// A warp's float32 tile, laid out as both mma and wgmma leave it: four neighbouring lanes share each row.
template <int Rows, int Columns> struct Accumulator {
  static constexpr int kRows = Rows, kColumns = Columns;
  static constexpr int kOwnRows = Rows / 8, kOwnColumns = Columns / 4;
  float at[kOwnRows][kOwnColumns];

  template <class Visit> DEVICE void each(Visit visit) {
    UNROLL for (int r = 0; r < kOwnRows; ++r) {
      UNROLL for (int c = 0; c < kOwnColumns; ++c) visit(at[r][c], r, c);
    }
  }
};

// Where this lane's `at[r][c]` lies in the tile.
DEVICE int row_of(int r) { return 8 * r + lane() / 4; }
DEVICE int column_of(int c) { return 8 * (c / 2) + c % 2 + 2 * (lane() % 4); }

template <int Lanes> DEVICE float max_over(float value) {
  UNROLL for (int mask = 1; mask < Lanes; mask *= 2) value = fmaxf(value, exchange(value, mask));
  return value;
}

template <int Lanes> DEVICE float sum_over(float value) {
  UNROLL for (int mask = 1; mask < Lanes; mask *= 2) value += exchange(value, mask);
  return value;
}

// Rows are an odd number of 16-byte units apart, so that any 8 in a row fall in different banks.
template <class T, int Rows, int Columns> struct SharedTile {
  using Element = T;
  static constexpr int kRows = Rows, kColumns = Columns;
  static constexpr int kPitch = Columns * sizeof(T) + 16, kBytes = Rows * kPitch;
  uint32 address;

  static DEVICE int offset(int row, int column) { return row * kPitch + column * int(sizeof(T)); }
  DEVICE uint32 at(int row, int column) const { return address + offset(row, column); }
  DEVICE SharedTile from(int row, int column) const { return {at(row, column)}; }
};

template <class Tile, int Rows, int Columns> DEVICE void store_tile(Tile tile, Accumulator<Rows, Columns>& values) {
  using T = typename Tile::Element;
  values.each([&](float value, int r, int c) {
    if (c % 2) return;
    uint32 address = tile.at(row_of(0), column_of(0)) + Tile::offset(8 * r, 4 * c);
    float next = values.at[r][c | 1];
    if constexpr (sizeof(T) == 2) store_shared(address, Words<1>{narrow_pair<T>(value, next)});
    else store_shared(address, Words<2>{bit_cast<uint32>(value), bit_cast<uint32>(next)});
  });
}

// A product steps through its depth 32 bytes at a time, with fragments of 16 rows (left) or 16 columns (right).
// Each word of a fragment is from one half of those 16 and one half of the depth.
enum class Side { left, right };
template <class T> constexpr int kDepthStep = 32 / sizeof(T);
template <Side S> DEVICE int outer_half(int word) { return S == Side::left ? word % 2 : word / 2; }
template <Side S> DEVICE int depth_half(int word) { return S == Side::left ? word / 2 : word % 2; }

// An operand whose depth runs along the rows of a shared tile, or down its columns.
// With `Paired`, a lane's two float32 steps of depth are neighbours, as in an accumulator, instead of 4 apart.
template <class Tile, bool DepthAlongRows> struct SharedOperand {
  using T = typename Tile::Element;
  static constexpr bool kNeedsPairs = sizeof(T) == 4 && !DepthAlongRows;  // ldmatrix cannot transpose 32-bit values
  Tile tile;

  static DEVICE int offset(int outer, int depth) {
    return DepthAlongRows ? Tile::offset(outer, depth) : Tile::offset(depth, outer);
  }

  // Each address is the lane's own part plus a constant, which the instruction carries.
  template <Side S, bool Paired> DEVICE Words<4> fragment(int outer, int depth) const {
    if constexpr (Paired) {
      const uint32 own = tile.address + offset(row_of(0), column_of(0));
      Words<4> words;
      UNROLL for (int i = 0; i < 4; ++i) {
        words.at[i] = load_shared(own + offset(outer + 8 * outer_half<S>(i), depth + depth_half<S>(i)));
      }
      return words;
    } else {
      const int matrix = lane() / 8;
      const uint32 own = tile.address + lane() % 8 * Tile::kPitch +
                         offset(8 * outer_half<S>(matrix), kDepthStep<T> / 2 * depth_half<S>(matrix));
      return load_matrices<!DepthAlongRows>(own + offset(outer, depth));
    }
  }
};

template <class Tile> DEVICE SharedOperand<Tile, true> rows_of(Tile tile) { return {tile}; }
template <class Tile> DEVICE SharedOperand<Tile, false> columns_of(Tile tile) { return {tile}; }

// An accumulator, rounded to T, as the left operand of the next product.
template <class T, int Rows, int Columns> struct RegisterOperand {
  static constexpr bool kNeedsPairs = sizeof(T) == 4;
  const Accumulator<Rows, Columns>& values;

  template <Side S, bool Paired> DEVICE Words<4> fragment(int outer, int depth) const {
    Words<4> words;
    UNROLL for (int i = 0; i < 4; ++i) {
      const float* row = values.at[outer / 8 + outer_half<S>(i)] + depth / 4;
      int half = depth_half<S>(i);
      if constexpr (sizeof(T) == 2) words.at[i] = narrow_pair<T>(row[2 * half], row[2 * half + 1]);
      else words.at[i] = bit_cast<uint32>(row[half]);
    }
    return words;
  }
};

template <class T, int Rows, int Columns>
DEVICE RegisterOperand<T, Rows, Columns> rounded_to(const Accumulator<Rows, Columns>& values) {
  return {values};
}

// Float32 values as sums of two tf32 values. The high part of a left operand is rounded, so that the product of the
// low parts, which is dropped, has no bias. That of a right operand is cut, so that no finite key or value overflows.
template <Side S> struct SplitFloats {
  static constexpr uint32 kTf32Bits = 0xffffe000, kHalfStep = 0x1000;
  Words<4> high, low;

  DEVICE SplitFloats(Words<4> words) {
    UNROLL for (int i = 0; i < 4; ++i) {
      high.at[i] = (words.at[i] + (S == Side::left ? kHalfStep : 0)) & kTf32Bits;
      float rest = bit_cast<float>(words.at[i]) - bit_cast<float>(high.at[i]);
      low.at[i] = bit_cast<uint32>(rest) + kHalfStep;  // the tensor cores cut it, which now rounds
    }
  }
};

template <class T, int Rows, int Columns>
DEVICE void multiply_fragments(Accumulator<Rows, Columns>& sum, int row, int column, Words<4> left, Words<4> right) {
  UNROLL for (int half = 0; half < 2; ++half) {
    float* top = sum.at[row / 8] + column / 4 + 2 * half;
    float* bottom = sum.at[row / 8 + 1] + column / 4 + 2 * half;
    int i = 2 * half;
    if constexpr (sizeof(T) == 2) {
      mma<T>(top[0], top[1], bottom[0], bottom[1], left, right.at[i], right.at[i + 1]);
    } else {
      // Tensor cores truncate as they add, so the running sum is kept outside them.
      SplitFloats<Side::left> a(left);
      SplitFloats<Side::right> b(right);
      float part[4] = {};
      mma<T>(part[0], part[1], part[2], part[3], a.low, b.high.at[i], b.high.at[i + 1]);
      mma<T>(part[0], part[1], part[2], part[3], a.high, b.low.at[i], b.low.at[i + 1]);
      mma<T>(part[0], part[1], part[2], part[3], a.high, b.high.at[i], b.high.at[i + 1]);
      top[0] += part[0], top[1] += part[1], bottom[0] += part[2], bottom[1] += part[3];
    }
  }
}

// sum[i][j] += the dot product of left's vector i and right's vector j, each `Depth` long.
template <int Depth, int Rows, int Columns, class Left, class Right>
DEVICE void multiply_add(Accumulator<Rows, Columns>& sum, Left left, Right right) {
  using T = typename Right::T;
  constexpr bool kPaired = Left::kNeedsPairs || Right::kNeedsPairs;
  UNROLL for (int depth = 0; depth < Depth; depth += kDepthStep<T>) {
    Words<4> lefts[Rows / 16];
    UNROLL for (int row = 0; row < Rows; row += 16) {
      lefts[row / 16] = left.template fragment<Side::left, kPaired>(row, depth);
    }
    UNROLL for (int column = 0; column < Columns; column += 16) {
      Words<4> rights = right.template fragment<Side::right, kPaired>(column, depth);
      UNROLL for (int row = 0; row < Rows; row += 16) multiply_fragments<T>(sum, row, column, lefts[row / 16], rights);
    }
  }
}

// Calls `use(step, stage)` for each step in turn, while `load(step, stage)` fills the other stages with the next ones.
// Copies that were started before it have also landed by the first `use`.
template <int Stages, class Load, class Use> DEVICE void pipeline(Span steps, Load load, Use use) {
  int filling = 0, ready = 0;
  ROLLED for (int step = steps.begin - (Stages - 1); step < steps.end; ++step) {
    if (step >= steps.begin) {
      if constexpr (Stages > 1) wait_for_copies<Stages - 2>();
      sync_block();  // everyone's copies have landed, and everyone has left the stage that is filled next
    }
    if (step + Stages - 1 < steps.end) load(step + Stages - 1, filling);
    commit_copies();
    filling = filling + 1 == Stages ? 0 : filling + 1;
    if (step < steps.begin) continue;
    if constexpr (Stages == 1) {
      wait_for_copies<0>();
      sync_block();
    }
    use(step, ready);
    ready = ready + 1 == Stages ? 0 : ready + 1;
  }
  wait_for_copies<0>();
}

}  // namespace allsum::tiles
