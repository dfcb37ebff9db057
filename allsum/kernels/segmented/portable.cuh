// The product for sm_80 and later, on tiles loaded by cp.async. Each warp owns a part of the block's tile.
#pragma once

#include "kernels/segmented/gpu.cuh"

namespace allsum::segmented {

constexpr int kStepDepth = 64;  // also a chunk of cpu.cuh

// Float32 keeps off the tensor cores, and has the CPU's bits: a chunk's products are added one by one, and then its sum.
template <int Rows, int Columns, class Left, class Right>
DEVICE void add_chunk(Accumulator<Rows, Columns>& sums, Left x, Right weight) {
  Accumulator<Rows, Columns> chunk = {};
  _Pragma("unroll 2") for (int depth = 0; depth < kStepDepth; depth += 4) {
    Words<4> inputs[Rows / 8], weights[Columns / 4];
    UNROLL for (int r = 0; r < Rows / 8; ++r) inputs[r] = load_shared_vector(x.at(row_of(r), depth));
    UNROLL for (int c = 0; c < Columns / 4; ++c) weights[c] = load_shared_vector(weight.at(column_of(c), depth));
    UNROLL for (int i = 0; i < 4; ++i) {
      chunk.each([&](float& sum, int r, int c) {
        sum = fmaf(bit_cast<float>(inputs[r].at[i]), bit_cast<float>(weights[c].at[i]), sum);
      });
    }
  }
  sums.each([&](float& sum, int r, int c) { sum += chunk.at[r][c]; });
}

template <class O> __global__ __launch_bounds__(32 * O::kWarpsDown * O::kWarpsAcross) void multiply(const Product product) {
  using T = typename O::T;
  using Inputs = SharedTile<T, O::kRows, kStepDepth>;
  using Weights = SharedTile<T, O::kColumns, kStepDepth>;
  using Sums = Accumulator<O::kRows / O::kWarpsDown, O::kColumns / O::kWarpsAcross>;
  constexpr int kWarps = O::kWarpsDown * O::kWarpsAcross;
  auto inputs = [](int stage) { return Inputs{shared_memory() + stage * (Inputs::kBytes + Weights::kBytes)}; };
  auto weights = [&](int stage) { return Weights{inputs(stage).address + Inputs::kBytes}; };
  const int own_row = warp() / O::kWarpsAcross * Sums::kRows, own_column = warp() % O::kWarpsAcross * Sums::kColumns;
  const int steps = divide_up(product.run_depth, kStepDepth);  // of a run
  wait_for_previous_kernel();

  each_tile<O>(product, [&](const Tile& tile) {
    Sums sums = {};
    DeepLevels<O, Sums> deep;
    Tree<O, Sums> tree;
    auto load = [&](int step, int stage) {
      const int first = step % steps * kStepDepth, column = step / steps * product.run_depth + first;
      auto rows_in = [&](const Tensor& tensor, Span rows) {
        return [&tensor, rows, group = tile.group, column, left = product.run_depth - first](int row) {
          char* data = tensor.row(group, 0, rows.begin + row) + column * tensor.column_stride;
          return Row{data, tensor.column_stride, row < rows.size(), tensor.row_stride, 1, left};
        };
      };
      const Span columns{tile.column, product.result.columns};
      load_tile<Format<T, kStepDepth, O::kAligned>, kWarps>(inputs(stage), rows_in(product.x, tile.rows));
      load_tile<Format<T, kStepDepth, O::kAligned>, kWarps>(weights(stage), rows_in(product.weight, columns));
    };
    int run = 0, step_in_run = 0;
    auto use = [&](int, int stage) {
      const auto x = inputs(stage).from(own_row, 0);
      const auto weight = weights(stage).from(own_column, 0);
      if constexpr (sizeof(T) == 4) add_chunk(sums, x, weight);
      else multiply_add<kStepDepth>(sums, rows_of(x), rows_of(weight));
      if (O::kLevels == 0 || ++step_in_run < steps) return;
      const bool is_last = run + 1 == product.segments;
      tree.add(sums, run++, is_last, deep);
      if (!is_last) sums = {}, step_in_run = 0;
    };
    pipeline<O::kStages>({0, steps * product.segments}, load, use);
    finish<O>(product.result, tile, own_row, own_column, sums);
    sync_block();  // before the next tile's loads
  });
}

}  // namespace allsum::segmented
