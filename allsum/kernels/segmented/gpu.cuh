// What the GPU's products share: a call, its tiles, the tree of its runs, and the end of a sum.
//
// Tensor cores sum a run from its first product to its last, 16 at a time, and zeros after the last change nothing. Both
// kinds of instruction round alike, so neither the kernel nor its tiles change a bit.
#pragma once

#include "kernels/tiles/rows.cuh"

namespace allsum::segmented {

using namespace tiles;

struct DefaultOptions {
  static constexpr bool kGrouped = false;
  static constexpr int kSharedLevels = 0;
  static constexpr int kClusterRows = 1, kClusterColumns = 1;  // tiles of the blocks that share their loads
};

// The output's rows lie along two axes: each `inner_rows` of them are one batch. In step with gpu.py.
struct Result {
  Tensor out, bias;
  int rows, inner_rows, columns;

  // From `column` on. Rows from `end` on are not present.
  DEVICE Row row(int index, int column, int end) const {
    char* start = out.row(uint32(index) / inner_rows, 0, uint32(index) % inner_rows);
    return {start + column * out.column_stride, out.column_stride, index < end, 0, 1, columns - column};
  }
  template <class T> DEVICE float with_bias(float sum, int column) const {
    return sum + widen(*reinterpret_cast<const T*>(bias.data + min(column, columns - 1) * bias.column_stride));
  }
};

// A group's weight is one batch.
struct Product {
  Tensor x, weight, offsets;
  Result result;
  int groups, segments, run_depth;

  // Whatever the offsets hold, they name rows that exist.
  DEVICE int offset(int group) const { return min(max(offsets.at<int>(0, 0, group), 0), result.rows); }
};

struct Tile {
  int group;
  Span rows;  // from its first to the end of its group
  int column;
};

// Calls `visit(tile)` for each that this block takes. Those that run together lie in a band of rows, and so share
// operands in L2. Group g owns the tiles of rows from offset(g) / kRows + g on, which needs no sum over the groups.
template <class O, class Visit> DEVICE void each_tile(const Product& product, Visit visit) {
  constexpr uint32 kCluster = O::kClusterRows * O::kClusterColumns, kRows = O::kRows * O::kClusterRows;
  constexpr uint32 kBand = 2048 / kRows;
  const uint32 down = O::kGrouped ? product.offset(product.groups) / kRows + product.groups : divide_up(product.result.rows, kRows);
  const uint32 across = divide_up(product.result.columns, O::kColumns * O::kClusterColumns), member = blockIdx.x % kCluster;
  ROLLED for (uint32 index = blockIdx.x / kCluster; index < down * across; index += gridDim.x / kCluster) {
    const uint32 top = index / (kBand * across) * kBand, within = index - top * across, height = min(kBand, down - top);
    const int row = (top + within % height) * O::kClusterRows + member % O::kClusterRows;
    const int column = (within / height * O::kClusterColumns + member / O::kClusterRows) * O::kColumns;
    if constexpr (O::kGrouped) {
      auto first_tile = [&](int group) { return product.offset(group) / O::kRows + group; };
      int group = 0;
      for (int last = product.groups - 1; group < last;) {
        const int middle = (group + last + 1) / 2;
        if (first_tile(middle) <= row) group = middle;
        else last = middle - 1;
      }
      const Span rows{uniform(product.offset(group) + (row - first_tile(group)) * O::kRows), uniform(product.offset(group + 1))};
      if (rows.begin >= 0 && rows.size()) visit(Tile{uniform(group), rows, column});
    } else {
      visit(Tile{0, {row * O::kRows, product.result.rows}, column});
    }
  }
}

// Adds the sums of runs as an all-reduce adds ranks. Level n waits with the sum of 2^n runs, as in a binary counter.
// The first `kHeldLevels` are used most, and stay in registers. After the last run, `sums` is the total.
template <class O, class Sums, int Level = 0, bool IsHeld = (Level < O::kHeldLevels)> struct Tree {
  Sums held = {};
  Tree<O, Sums, Level + 1> higher;

  template <class Deep> DEVICE void add(Sums& sums, int run, bool is_last, Deep& deep, bool is_rising = true) {
    const bool adds = is_rising && run >> Level & 1, waits = is_rising && !adds && !is_last;
    if (adds) sums.each([&](float& sum, int r, int c) { add_in_place(sum, held.at[r][c]); });
    if (waits) sums.each([&](float& sum, int r, int c) { copy_in_place(held.at[r][c], sum); });
    higher.add(sums, run, is_last, deep, is_rising && !waits);
  }
};

// The other levels. The compiler keeps an object either in registers or in memory, so they are apart from the tree.
// `kSharedLevels` of them, none or one, are at the start of shared memory, for the warps after the first four.
template <class O, class Sums> struct DeepLevels {
  static constexpr int kFirstLocal = O::kHeldLevels + O::kSharedLevels;
  static constexpr int kAcross = Sums::kColumns / 16, kVectors = Sums::kOwnRows * kAcross;  // of a lane
  Words<4> local[O::kLevels > kFirstLocal ? O::kLevels - kFirstLocal : 1][kVectors];

  DEVICE void add_or_keep(int level, Sums& sums, bool adds, bool waits) {
    const bool is_shared = level < kFirstLocal;
    Words<4>* first = is_shared ? &shared_at<Words<4>>(shared_memory()) + (warp() - 4) * 32 * kVectors + lane() : local[level - kFirstLocal];
    UNROLL for (int i = 0; i < kVectors; ++i) {
      tiles::add_or_keep(sums.at[i / kAcross] + i % kAcross * 4, first + i * (is_shared ? 32 : 1), adds, waits);
    }
  }
};

template <class O, class Sums, int Level> struct Tree<O, Sums, Level, false> {
  DEVICE void add(Sums& sums, int run, bool is_last, DeepLevels<O, Sums>& deep, bool is_rising = true) {
    UNROLL for (int level = Level; level < O::kLevels; ++level) {
      const bool adds = is_rising && run >> level & 1, waits = is_rising && !adds && !is_last;
      if (is_rising) deep.add_or_keep(level, sums, adds, waits);
      is_rising &= !waits;
    }
  }
};

// A warp adds the bias to its totals, which start at `row` and `column` of the tile, and rounds them.
template <class O, int Rows, int Columns>
DEVICE void finish(const Result& result, const Tile& tile, int row, int column, Accumulator<Rows, Columns>& totals) {
  row += tile.rows.begin, column += tile.column;
  if (row >= tile.rows.end) return;
  if (result.bias.data) {
    totals.each([&](float& sum, int, int c) { sum = result.with_bias<typename O::T>(sum, column + column_of(c)); });
  }
  using Output = Format<typename O::Out, Columns, O::kAlignedOut>;
  store_rows<Output>(totals, [&](int own) { return result.row(row + own, column, tile.rows.end); });
}

// ---- Finishing a product from the float32 sums of its subtrees, which other ranks may have computed

template <int Count> struct alignas(4 * Count) Floats {
  float at[Count];
};

template <int Index> struct Leaf {
  template <int Count> static DEVICE Floats<Count> sum(const Tensor* subtrees, int row, int column) {
    return *reinterpret_cast<const Floats<Count>*>(subtrees[Index].row(0, 0, row) + column * subtrees[Index].column_stride);
  }
};

template <class Left, class Right> struct Branch {
  template <int Count> static DEVICE Floats<Count> sum(const Tensor* subtrees, int row, int column) {
    Floats<Count> left = Left::template sum<Count>(subtrees, row, column), right = Right::template sum<Count>(subtrees, row, column);
    UNROLL for (int i = 0; i < Count; ++i) left.at[i] += right.at[i];
    return left;
  }
};

template <int Count> struct Subtrees {
  Tensor sums[Count];
  Result result;
};

// A thread takes `kCount` columns, which are one only if some array is not aligned.
template <class O> __global__ void join_subtrees(const __grid_constant__ Subtrees<O::kSubtrees> call) {
  using T = typename O::T;
  const Result& result = call.result;
  const uint32 blocks_across = divide_up(result.columns, blockDim.x * O::kCount);
  const int row = blockIdx.x / blocks_across, column = (blockIdx.x % blocks_across * blockDim.x + threadIdx.x) * O::kCount;
  wait_for_previous_kernel();
  if (column >= result.columns) return;
  const Floats<O::kCount> totals = O::Root::template sum<O::kCount>(call.sums, row, column);
  struct alignas(O::kCount * sizeof(T)) {
    T at[O::kCount];
  } rounded;
  UNROLL for (int i = 0; i < O::kCount; ++i) {
    rounded.at[i] = narrow<T>(result.bias.data ? result.with_bias<T>(totals.at[i], column + i) : totals.at[i]);
  }
  *reinterpret_cast<decltype(rounded)*>(result.row(row, column, result.rows).data) = rounded;
}

}  // namespace allsum::segmented
