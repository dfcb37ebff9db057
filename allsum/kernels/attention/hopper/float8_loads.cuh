// Loading float8 inputs. By default a group of warps widens them exactly, from one place in shared memory to another.
// For float8 products they stay as they are, but the values must be transposed.
#pragma once

#include "kernels/attention/hopper/forward_loads.cuh"

namespace allsum::attention::hopper {

// Neighbouring lanes take neighbouring rows, which the swizzle puts in different banks.
template <class T, class Stored, int Rows, int Columns, int RawStages, int Stages>
DEVICE void widen_tile(SwizzledTile<Rows, Columns, 1> from, Ring<RawStages>& raw_ring, SwizzledTile<Rows, Columns> to,
                       Ring<Stages>& ring) {
  constexpr int kStep = 16 * kGroupThreads / Rows, kInFlight = 4;
  const int row = threadIdx.x % Rows, first = threadIdx.x % kGroupThreads / Rows * 16;
  const uint32 source = from.unit_address(row, first), target = to.unit_address(row, first);
  auto is_inside = [&](int column) { return column + kStep <= Columns || column + first < Columns; };
  ring.wait_until_empty();
  raw_ring.wait_until_full();
  UNROLL for (int start = 0; start < Columns; start += kInFlight * kStep) {
    Words<4> units[kInFlight];
    UNROLL for (int i = 0; i < kInFlight; ++i) {
      if (start + i * kStep < Columns) units[i] = load_shared_vector(from.moved(source, 0, start + i * kStep));
    }
    UNROLL for (int half = 0; half < 2 * kInFlight; ++half) {
      const int column = start + half / 2 * kStep;
      if (column >= Columns) break;
      Words<4> wide;
      UNROLL for (int w = 0; w < 4; ++w) {
        wide.at[w] = widen_float8_pair<T, Stored>(units[half / 2].at[half % 2 * 2 + w / 2] >> 16 * (w % 2));
      }
      if (is_inside(column)) store_shared(to.moved(target, 0, column + half % 2 * 8), wide);
    }
  }
  ring.announce();
  raw_ring.release();
}

// One warp loads the raw stages, and the last group widens them in the same order.
template <class O> DEVICE void load_and_widen(const ForwardCall& given) {
  using Memory = ForwardMemory<O>;
  using RawQueries = typename Memory::RawQueries;
  using RawKeys = typename Memory::RawKeys;
  using RawValues = typename Memory::RawValues;
  constexpr int kQueryTiles = Memory::kWidensQueries ? O::kGroups : 0;
  const Memory memory;
  WorkBoard board = memory.board();
  auto raw_ring = memory.raw_ring();
  if (warp() == 0) {
    deal_and_load_queries<O>(given);
  } else if (warp() == 1) {
    board.each([&](const ForwardWork& work) {
      ROLLED for (int group = 0; group < kQueryTiles; ++group) {
        raw_ring.fill(RawQueries::kBytes, [&](int stage, Barrier landed) {
          memory.template raw<RawQueries>(stage).load(given.q, group_corner<O>(work, group), landed);
        });
      }
      each_key_tile<O>(given.call, board, work, true, [&](const KeyWalk<O>& walk) {
        walk.load(raw_ring, memory.template raw<RawKeys>(0), Memory::kRawBytes, given.keys<O>());
        walk.load(raw_ring, memory.template raw<RawValues>(0), Memory::kRawBytes, given.values<O>());
      });
    });
    raw_ring.drain();
  } else if (warp() >= 4) {
    auto key_ring = memory.key_ring(), value_ring = memory.value_ring();
    auto widen = [&](auto raw, auto tile, auto& ring) {
      const auto landed = memory.template raw<decltype(raw)>(raw_ring.stage);
      widen_tile<typename O::T, typename O::K::Element>(landed, raw_ring, tile, ring);
    };
    board.each([&](const ForwardWork& work) {
      ROLLED for (int group = 0; group < kQueryTiles; ++group) {
        Ring<1> ring = memory.query_ring(group, board.count - 1);
        widen(RawQueries{}, memory.queries(group), ring);
      }
      ROLLED for (int left = uniform(work.tiles.size()); left > 0; --left) {
        widen(RawKeys{}, memory.keys(key_ring.stage), key_ring);
        widen(RawValues{}, memory.values(value_ring.stage), value_ring);
      }
    });
    value_ring.drain();
  }
}

// Two warps transpose bytes, 32 keys by 16 columns at a time. Moving them as 16-bit pairs and then sorting each lane's
// bytes leaves the keys in the order that `Fragments::round` gives the weights.
template <class O> struct Transposer {
  using From = typename ForwardMemory<O>::RawValues;
  using To = typename ForwardMemory<O>::ValueTile;
  uint32 source, target;  // of this lane's first unit, within a tile
  uint32 order;           // of the bytes

  // Odd and even columns swap places halfway down each matrix, so that its rows fall in different banks.
  DEVICE Transposer() : order(afresh(lane() < 16 ? 0x6420 : 0x7531)) {
    const int column = 16 * (warp() % 2), matrix = lane() / 8;
    source = afresh(From{0}.unit_address(lane(), column));
    target = afresh(To{0}.unit_address(column + 2 * (lane() % 8) + (matrix % 2 ^ lane() % 8 / 4), matrix / 2 * 16));
  }

  // Each piece is loaded while the one before it is stored.
  DEVICE void operator()(From from, To to) const {
    constexpr int kPerColumn = O::kKeys / 32, kPieces = (O::kValueColumns + 31) / 32 * kPerColumn;
    auto key = [](int piece) { return piece % kPerColumn * 32; };
    auto column = [](int piece) { return piece / kPerColumn * 32; };
    auto load = [&](int piece) {
      return load_matrices<true>(From::moved(from.address + source, key(piece), column(piece)));
    };
    Words<4> next = load(0);
    UNROLL for (int piece = 0; piece < kPieces; ++piece) {
      if (column(piece) + 32 > O::kValueColumns && warp() % 2) break;
      const Words<4> pairs = next;
      if (piece + 1 < kPieces) next = load(piece + 1);
      auto sort = [&](int i) { return __byte_perm(pairs.at[i & 2], pairs.at[i | 1], order ^ i % 2 * 0x1111); };
      store_matrices(To::moved(to.address + target, column(piece), key(piece)), {sort(0), sort(1), sort(2), sort(3)});
    }
  }
};

template <class O> DEVICE void load_and_transpose(const ForwardCall& given) {
  using Memory = ForwardMemory<O>;
  using RawValues = typename Memory::RawValues;
  const Memory memory;
  WorkBoard board = memory.board();
  auto key_ring = memory.key_ring(), value_ring = memory.value_ring();
  auto raw_ring = memory.raw_ring();
  if (warp() == 0) {
    deal_and_load_queries<O>(given);
  } else if (warp() == 1) {
    board.each([&](const ForwardWork& work) {
      each_key_tile<O>(given.call, board, work, true, [&](const KeyWalk<O>& walk) {
        walk.load(key_ring, memory.keys(0), Memory::KeyTile::kBytes, given.keys<O>());
        walk.load(raw_ring, memory.template raw<RawValues>(0), Memory::kRawBytes, given.values<O>());
      });
    });
    raw_ring.drain();
  } else {
    const Transposer<O> transpose;
    board.each([&](const ForwardWork& work) {
      ROLLED for (int left = uniform(work.tiles.size()); left > 0; --left) {
        value_ring.wait_until_empty();
        raw_ring.wait_until_full();
        transpose(memory.template raw<RawValues>(raw_ring.stage), memory.values(value_ring.stage));
        value_ring.announce();
        raw_ring.release();
      }
    });
    value_ring.drain();
  }
}

// Where many queries see each key, it is cheaper to widen the arrays once, ahead of a kernel for 16 bits.
struct WidenCall {
  Tensor from, to;
  int heads, rows;
};

template <class O> __global__ __launch_bounds__(32 * O::kWarps) void widen_rows(const WidenCall call) {
  constexpr int kChunks = O::From::kWidth / 8, kThreads = 32 * O::kWarps;
  constexpr int kPasses = (O::kRows * kChunks + kThreads - 1) / kThreads;
  const int blocks = divide_up(call.rows, O::kRows), first = blockIdx.x % blocks * O::kRows;
  const int head = blockIdx.x / blocks % call.heads, batch = blockIdx.x / blocks / call.heads;
  auto own = [&](int pass) { return pass * kThreads + threadIdx.x; };
  auto row_in = [&](const Tensor& tensor, int pass) {
    const int row = own(pass) / kChunks;
    return Row{tensor.row(batch, head, first + row), 0, row < O::kRows && first + row < call.rows};
  };
  wait_for_previous_kernel();
  Words<4> chunks[kPasses];
  UNROLL for (int pass = 0; pass < kPasses; ++pass) {
    chunks[pass] = load_chunk<float16, typename O::From>(row_in(call.from, pass), own(pass) % kChunks * 8);
  }
  UNROLL for (int pass = 0; pass < kPasses; ++pass) {
    const Row to = row_in(call.to, pass);
    store_words(to.data + own(pass) % kChunks * 16, chunks[pass].at, to.present);
  }
}

}  // namespace allsum::attention::hopper
