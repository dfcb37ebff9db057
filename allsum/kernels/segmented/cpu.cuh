// `x @ weight.T` on a CPU, in an order that depends only on the depth and the number of segments:
//
//   chunk   64 consecutive products from the start of a run, added one by one with fused multiply-adds
//   run     its chunks, added one by one. One long chain would lose several times more
//   total   the runs in the tree of the ranks, then the bias, then one rounding
//
// Tiles, threads and the width of vectors only decide which outputs are computed together.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/segmented/lanes.cuh"
#include "kernels/segmented/pool.cuh"

namespace allsum::segmented {

constexpr int64 kChunk = 64;

// A register tile is this many rows of one panel, and a task this many rows of several panels.
constexpr int kTileRows = 6, kPanelVectors = kLanes == 8 ? 2 : 4, kPanel = kPanelVectors * kLanes;
constexpr int64 kTaskRows = 22 * kTileRows, kTaskColumns = 256;
constexpr int64 kPackedDepth = 4096 / kPanel;  // a packed panel takes half of L1
constexpr int kMostStreamedRows = 4;           // for so few, packing the weight takes longer than multiplying by it
constexpr int64 kLongRun = 1024;               // see `stream`
constexpr int64 kLeastThreadWork = 1 << 16;    // the multiply-adds that repay another thread
static_assert(kPackedDepth % kChunk == 0 && kTaskColumns % kPanel == 0);

// cpu.py packs these structs.
struct Matrix {
  char* data;
  int64 group_bytes, row_bytes, column_bytes;

  DEVICE char* at(int64 row, int64 column) const { return data + row * row_bytes + column * column_bytes; }
  DEVICE Matrix from(int64 group, int64 row, int64 column) const { return {at(row, column) + group * group_bytes, 0, row_bytes, column_bytes}; }
};

struct Output {
  Matrix bias, out;  // the bias is one row, or null
  int64 rows, columns, is_float32;
};

struct Product : Output {
  Matrix x, weight;
  const int32* offsets;  // of each group's rows. If null, each has `rows` of its own
  int64 groups, depth, segments, threads;
};

// A sum of `runs` runs that some rank has computed.
struct Subtree {
  Matrix sums;
  int64 runs;
};

template <class T> DEVICE void widen_row(const char* source, int64 step_bytes, int64 count, float* target) {
  int64 i = 0;
  for (; step_bytes == sizeof(T) && i + kLanes <= count; i += kLanes) store(target + i, load_widened<T>(source + i * sizeof(T)));
  for (; i < count; ++i) target[i] = widen(load<T>(source + i * step_bytes));
}

// Sums of one tile, which arrive from left to right. Equal subtrees merge at once, and the others from the right.
class Tree {
 public:
  Tree(float* memory, int64 size) : memory_(memory), size_(size) {}
  static int64 floats(int64 size, int64 runs) { return size * (65 - __builtin_clzll(runs)); }

  // Zeros, to add the next subtree to.
  float* open(int64 runs) {
    while (height_ > 1 && runs_[height_ - 2] == runs_[height_ - 1]) merge();
    runs_[height_] = runs;
    return std::fill_n(level(height_++), size_, 0.0f) - size_;
  }

  float* total() {
    while (height_ > 1) merge();
    return height_ = 0, memory_;
  }

 private:
  float* level(int index) const { return memory_ + index * size_; }

  void merge() {
    float *right = level(--height_), *left = level(height_ - 1);
    for (int64 i = 0; i < size_; ++i) left[i] += right[i];
    runs_[height_ - 1] += runs_[height_];
  }

  float* memory_;
  int64 size_, runs_[65];
  int height_ = 0;
};

template <class Out> DEVICE void store_row(const float* sums, int64 count, char* target, int64 step_bytes) {
  if (step_bytes == sizeof(Out)) {
    for (int64 i = 0; i < count; ++i) store(target + i * sizeof(Out), narrow<Out>(sums[i]));
  } else {
    for (int64 i = 0; i < count; ++i) store(target + i * step_bytes, narrow<Out>(sums[i]));
  }
}

// Add the bias to at most `kTaskColumns` columns, and round. The rows of `sums` are `pitch` apart.
template <class T> void finish(const Output& output, float* sums, int64 pitch) {
  float bias[kTaskColumns];
  if (output.bias.data) widen_row<T>(output.bias.data, output.bias.column_bytes, output.columns, bias);
  for (int64 row = 0; row < output.rows; ++row, sums += pitch) {
    for (int64 i = 0; output.bias.data && i < output.columns; ++i) sums[i] += bias[i];
    if (output.is_float32) store_row<float>(sums, output.columns, output.out.at(row, 0), output.out.column_bytes);
    else store_row<T>(sums, output.columns, output.out.at(row, 0), output.out.column_bytes);
  }
}

inline Output part_of(const Output& whole, int64 group, int64 row, int64 rows, int64 column, int64 columns) {
  Matrix bias = whole.bias.data ? whole.bias.from(0, 0, column) : whole.bias;
  return {bias, whole.out.from(group, row, column), rows, std::min(columns, whole.columns - column), whole.is_float32};
}

// Aligned to cache lines, and valid until this thread's next call.
inline float* scratch(int64 floats) {
  struct alignas(64) Line {
    float floats[16];
  };
  static thread_local std::vector<Line> lines;
  lines.resize(std::max<uint64>(lines.size(), floats / 16 + 1));
  return lines.data()->floats;
}

// Call `visit(chunk, k, weights)` for each `k` from `first` up to `end`, with that column of `kLanes` rows of the weight,
// and likewise in the following chunks. Only `rows` of them exist, and the last stands in for the others.
template <class T, int Chunks = 1, class Visit> DEVICE void for_columns(const Matrix& weight, int64 rows, int64 first, int64 end, Visit visit) {
  constexpr int kPerWord = 4 / sizeof(T);
  auto in_each_chunk = [](int64 k, auto step) INLINED {
    UNROLLED for (int chunk = 0; chunk < Chunks; ++chunk) step(chunk, k + chunk * kChunk);
  };
  if (rows >= kLanes && weight.column_bytes == sizeof(T)) {
    for (; first + kLanes * kPerWord <= end; first += kLanes * kPerWord) {
      in_each_chunk(first, [&](int chunk, int64 k) INLINED {
        Words words[kLanes];
        UNROLLED for (int row = 0; row < kLanes; ++row) words[row] = load<Words>(weight.data + row * weight.row_bytes + k * sizeof(T));
        transpose(words);
        UNROLLED for (int i = 0; i < kLanes * kPerWord; ++i) {
          if constexpr (kPerWord == 1) visit(chunk, k + i, Floats(words[i]));
          else visit(chunk, k + i, widen_half<T>(words[i / 2], i % 2));
        }
      });
    }
  } else if (rows >= kLanes && weight.row_bytes == sizeof(T)) {
    for (; first < end; ++first) in_each_chunk(first, [&](int chunk, int64 k) INLINED { visit(chunk, k, load_widened<T>(weight.at(0, k))); });
  }
  for (; first < end; ++first) {
    in_each_chunk(first, [&](int chunk, int64 k) INLINED {
      T column[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) column[lane] = load<T>(weight.at(std::min<int64>(lane, rows - 1), k));
      visit(chunk, k, load_widened<T>(reinterpret_cast<char*>(column)));
    });
  }
}

// A few rows, whose time is that of reading the weight. It goes from memory into the sums.
template <class T, int Rows> void stream(const Product& task) {
  const int64 depth = task.depth, run = depth / task.segments, tree_floats = Tree::floats(Rows * kLanes, task.segments);
  float *memory = scratch(tree_floats + Rows * depth), *x = memory + tree_floats;
  for (int64 row = 0; row < Rows; ++row) widen_row<T>(task.x.at(std::min(row, task.rows - 1), 0), task.x.column_bytes, depth, x + row * depth);
  Tree tree(memory, Rows * kLanes);
  for (int64 column = 0; column < task.columns; column += kLanes) {
    for (int64 segment = 0; segment < task.segments; ++segment) {
      Floats totals[Rows] = {};
      int64 first = segment * run, end = first + run;
      auto add_chunks = [&](auto chunks) INLINED {
        constexpr int kChunks = decltype(chunks)::value;
        Floats sums[kChunks][Rows] = {};
        for_columns<T, kChunks>(task.weight.from(0, column, 0), task.columns - column, first, std::min(first + kChunk, end), [&](int chunk, int64 k, Floats weights) INLINED {
          UNROLLED for (int row = 0; row < Rows; ++row) sums[chunk][row] = multiply_add(x[row * depth + k], weights, sums[chunk][row]);
        });
        UNROLLED for (int i = 0; i < kChunks * Rows; ++i) totals[i % Rows] += sums[i / Rows][i % Rows];
        first += kChunks * kChunk;
      };
      // Each step of a sum waits for the last, so one row alone would be slower than memory. Short rows of float32 lose
      // more by being read out of order.
      if constexpr (Rows == 1) {
        while ((sizeof(T) == 2 || run >= kLongRun) && first + 2 * kChunk <= end) add_chunks(std::integral_constant<int, 2>());
      }
      while (first < end) add_chunks(std::integral_constant<int, 1>());
      __builtin_memcpy(tree.open(1), totals, sizeof totals);
    }
    finish<T>(part_of(task, 0, 0, task.rows, column, kLanes), tree.total(), kLanes);
  }
}

// Add the products of `kTileRows` packed rows and a packed panel to `totals`, whose rows are `pitch` apart.
inline void multiply_tile(const float* x, const Floats* panel, int64 depth, float* totals, int64 pitch) {
  for (int64 first = 0; first < depth; first += kChunk) {
    Floats sums[kTileRows][kPanelVectors] = {};
    _Pragma("GCC unroll 4") for (int64 k = first, end = std::min(first + kChunk, depth); k < end; ++k) {
      UNROLLED for (int row = 0; row < kTileRows; ++row) {
        UNROLLED for (int i = 0; i < kPanelVectors; ++i) sums[row][i] = multiply_add(x[row * kPackedDepth + k], panel[k * kPanelVectors + i], sums[row][i]);
      }
    }
    UNROLLED for (int row = 0; row < kTileRows; ++row) {
      UNROLLED for (int i = 0; i < kPanelVectors; ++i) reinterpret_cast<Floats*>(totals + row * pitch)[i] += sums[row][i];
    }
  }
}

// Many rows. A block of `x` stays in L2 while the panels of the weight pass through L1.
template <class T> void multiply_packed(const Product& task) {
  const int64 rows = (task.rows + kTileRows - 1) / kTileRows * kTileRows, pitch = (task.columns + kPanel - 1) / kPanel * kPanel;
  const int64 run = task.depth / task.segments;
  float *packed = scratch((kPanel + rows) * kPackedDepth + Tree::floats(rows * pitch, task.segments)), *x = packed + kPanel * kPackedDepth;
  Floats* panel = reinterpret_cast<Floats*>(packed);
  std::fill(x + task.rows * kPackedDepth, x + rows * kPackedDepth, 0.0f);
  Tree tree(x + rows * kPackedDepth, rows * pitch);
  for (int64 segment = 0; segment < task.segments; ++segment) {
    float* totals = tree.open(1);
    for (int64 first = segment * run, end = first + run; first < end; first += kPackedDepth) {
      const int64 depth = std::min(kPackedDepth, end - first);
      for (int64 row = 0; row < task.rows; ++row) widen_row<T>(task.x.at(row, first), task.x.column_bytes, depth, x + row * kPackedDepth);
      for (int64 column = 0; column < task.columns; column += kPanel) {
        for (int64 i = 0, at = column; i < kPanelVectors; ++i, at = std::min(at + kLanes, task.columns - 1)) {
          for_columns<T>(task.weight.from(0, at, first), task.columns - at, 0, depth, [&](int, int64 k, Floats weights) INLINED { panel[k * kPanelVectors + i] = weights; });
        }
        for (int64 row = 0; row < rows; row += kTileRows) multiply_tile(x + row * kPackedDepth, panel, depth, totals + row * pitch + column, pitch);
      }
    }
  }
  finish<T>(task, tree.total(), pitch);
}

template <class T> void multiply(const Product& product) {
  struct Rows {
    int64 group, first, count;
  };
  std::vector<Rows> blocks;
  int64 all_rows = 0;
  for (int64 group = 0; group < product.groups; ++group) {
    int64 first = product.offsets ? product.offsets[group] : 0, end = product.offsets ? product.offsets[group + 1] : product.rows;
    for (int64 left = (end - first + kTaskRows - 1) / kTaskRows; left > 0; --left) {
      int64 count = std::min(((end - first) / left + kTileRows - 1) / kTileRows * kTileRows, end - first);
      blocks.push_back({group, first, left > 1 ? count : end - first});
      first += blocks.back().count, all_rows += blocks.back().count;
    }
  }
  const int64 threads = std::min(all_rows * product.columns * product.depth / kLeastThreadWork, product.threads), row_blocks = blocks.size();
  int64 columns = kTaskColumns;
  // More tasks let the threads end together, but each packs its rows again.
  const int64 least_tasks = threads * (all_rows <= kMostStreamedRows ? 32 : 4);
  while (threads > 1 && columns > kPanel && row_blocks * product.columns < least_tasks * columns) columns /= 2;
  Pool::run((product.columns + columns - 1) / columns * row_blocks, threads, [&](int64 index) {
    const auto [group, row, rows] = blocks[index % row_blocks];
    const int64 column = index / row_blocks * columns;
    const Matrix x = product.x.from(group, row, 0), weight = product.weight.from(group, column, 0);
    const auto run = rows == 1 ? stream<T, 1> : rows <= kMostStreamedRows ? stream<T, kMostStreamedRows> : multiply_packed<T>;
    run({part_of(product, group, row, rows, column, columns), x, weight, nullptr, 1, product.depth, product.segments, 1});
  });
}

// The rest of the tree, above sums that several ranks have computed.
template <class T> void combine(const Output& output, const Subtree* subtrees, int64 count, int64 segments) {
  IeeeScope scope;
  Tree tree(scratch(Tree::floats(kTaskColumns, segments)), kTaskColumns);
  for (int64 row = 0; row < output.rows; ++row) {
    for (int64 column = 0; column < output.columns; column += kTaskColumns) {
      const Output part = part_of(output, 0, row, 1, column, kTaskColumns);
      for (const Subtree* each = subtrees; each < subtrees + count; ++each) {
        widen_row<float>(each->sums.at(row, column), each->sums.column_bytes, part.columns, tree.open(each->runs));
      }
      finish<T>(part, tree.total(), 0);
    }
  }
}

}  // namespace allsum::segmented
