// The product for sm_90a, in persistent blocks. One warp loads by TMA, and each group of warps multiplies 64 rows.
//
// Few rows are bound by reading the weight. Their tiles are narrow, so that every multiprocessor reads some of it. Only
// the rows that exist are loaded, and the sums of the others, from whatever follows in shared memory, are never stored.
#pragma once

#include "kernels/segmented/gpu.cuh"
#include "kernels/tiles/hopper/pipeline.cuh"

namespace allsum::segmented {

// The axes of a map are the columns of a run, then rows, runs and groups. So what lies past a run loads as zeros.
struct MappedProduct {
  TensorMap x, weight;
  Product product;
};

template <int Value> struct Constant {
  static constexpr int kValue = Value;
};

// A step is `kDepth` deep, but for the last of a run, which is `kLastDepth`. In step with tiling.py.
template <class O> struct Memory {
  static constexpr int kCluster = O::kClusterRows * O::kClusterColumns;
  using Inputs = SwizzledTile<O::kLoadedRows, O::kDepth>;
  using Weights = SwizzledTile<O::kColumns, O::kDepth>;
  static constexpr int kStageBytes = Inputs::kBytes + Weights::kBytes;
  uint32 address = shared_memory() + O::kSharedLevels * O::kRows * O::kColumns * sizeof(float);

  DEVICE Inputs inputs(int stage) const { return {address + stage * kStageBytes}; }
  DEVICE Weights weights(int stage) const { return {inputs(stage).address + Inputs::kBytes}; }
  DEVICE Ring<O::kStages> ring() const { return {address + O::kStages * kStageBytes}; }
};

// Where `Sharers` blocks need the same rows, each loads a share of them for all.
template <int Sharers, bool Once, int Rows, int Depth>
DEVICE void load_panel(SwizzledTile<Rows, Depth> tile, int depth, const TensorMap& map, int column, Corner corner, Barrier landed) {
  if constexpr (Sharers == 1) {
    load_box<Once>(tile.from(0, depth).address, map, column + depth, corner, landed);
  } else {
    const int first = blockIdx.x % Sharers * (Rows / Sharers);
    corner.row += first;
    multicast_box(tile.from(first, depth).address, map, column + depth, corner, landed, (1 << Sharers) - 1);
  }
}

template <class O> DEVICE void load_tiles(const MappedProduct& given) {
  constexpr int kPanel = Memory<O>::Inputs::kPanelColumns, kPanelBytes = Memory<O>::kStageBytes / (O::kDepth / kPanel);
  const Memory<O> memory;
  const Product& product = given.product;
  auto ring = memory.ring();
  each_tile<O>(product, [&](const Tile& tile) {
    ROLLED for (int run = 0; run < product.segments; ++run) {
      ROLLED for (int column = 0; column < product.run_depth; column += O::kDepth) {
        const int panels = divide_up(min(product.run_depth - column, O::kDepth), kPanel);
        ring.fill(panels * kPanelBytes, [&](int stage, Barrier landed) {
          UNROLL for (int depth = 0; depth < O::kDepth; depth += kPanel) {
            if (depth >= panels * kPanel) break;
            const Corner weight{tile.column, run, tile.group}, x{tile.rows.begin, run};
            load_panel<O::kClusterRows, O::kReadsOnce>(memory.weights(stage), depth, given.weight, column, weight, landed);
            load_panel<O::kClusterColumns, false>(memory.inputs(stage), depth, given.x, column, x, landed);
          }
        });
      }
    }
  });
  ring.drain();
}

template <class O> DEVICE void multiply_tiles(const Product& product) {
  using T = typename O::T;
  using Sums = Accumulator<16, O::kColumns>;
  const Memory<O> memory;
  const int group = computing_warp() / 4, steps = divide_up(product.run_depth, O::kDepth);
  auto ring = memory.ring(), used = memory.ring();
  auto release = [&] {
    if constexpr (Memory<O>::kCluster == 1) used.release();
    else used.empty().arrive_in(lane(), lane() < Memory<O>::kCluster), used.advance();
  };
  Sums sums = {};
  auto start_step = [&](auto depth, int step) {
    ring.wait_until_full();
    const auto x = rows_of(memory.inputs(ring.stage).from(group * kGroupRows, 0));
    pin(sums);
    start_product<T, depth.kValue>(sums, x, rows_of(memory.weights(ring.stage)), step ? Sum::add : Sum::replace);
    ring.advance();
    wait_for_products<1>();
    if (step) release();
  };

  each_tile<O>(product, [&](const Tile& tile) {
    DeepLevels<O, Sums> deep;
    Tree<O, Sums> tree;
    ROLLED for (int run = 0; run < (O::kLevels ? product.segments : 1); ++run) {
      ROLLED for (int step = 0; step < steps - 1; ++step) start_step(Constant<O::kDepth>{}, step);
      start_step(Constant<O::kLastDepth>{}, steps - 1);
      await_products<0>(sums);
      release();
      tree.add(sums, run, run + 1 == product.segments, deep);
    }
    finish<O>(product.result, tile, 16 * computing_warp(), 0, sums);
  });
}

// The memory system would idle through the small kernels before this one. L2 stays coherent with what they write.
template <class O> DEVICE void prefetch_weight(const MappedProduct& given) {
  constexpr int kPanel = Memory<O>::Weights::kPanelColumns;
  const int run_depth = given.product.run_depth;
  ROLLED for (int depth = 0; depth < min(O::kPrefetchedDepth, run_depth * given.product.segments); depth += kPanel) {
    if (is_elected()) prefetch_box(given.weight, depth % run_depth, {int(blockIdx.x) * O::kColumns, depth / run_depth});
  }
}

template <class O>
__global__ __launch_bounds__(O::kRows * 2 + kGroupThreads, 1) void multiply_mapped(const __grid_constant__ MappedProduct given) {
  constexpr int kGroups = O::kRows / kGroupRows;
  if (threadIdx.x == 0) {
    Memory<O>().ring().create(1, 4 * kGroups * Memory<O>::kCluster);
    publish_shared();
  }
  if (warp() == 1) {
    if (is_elected()) prefetch_map(given.x), prefetch_map(given.weight);
    prefetch_weight<O>(given);
  }
  if constexpr (Memory<O>::kCluster > 1) share_barriers();
  else sync_block();
  wait_for_previous_kernel();
  auto load = [&] {
    if (warp() == 0) load_tiles<O>(given);
  };
  specialise<kGroups, O::kGrouped ? 40 : 24>(load, [&] { multiply_tiles<O>(given.product); });
}

}  // namespace allsum::segmented
