// Loading float8 inputs. By default they pass through registers, which widen them exactly. For float8 products they
// stay as they are, but the values must be transposed.
#pragma once

#include "kernels/attention/hopper/forward_loads.cuh"

namespace allsum::attention::hopper {

// The loading group's share of a tile on its way: in each panel, 8 values of every 16th row.
template <class F, int Rows, int Columns> struct Float8Tile {
  static constexpr int kRowsPerPass = kGroupThreads / 8, kPanels = (Columns + 63) / 64;
  Words<2> units[Rows / kRowsPerPass][kPanels];

  static DEVICE int own_row(int pass) { return pass * kRowsPerPass + threadIdx.x / 8; }
  static DEVICE int own_column(int panel) { return 64 * panel + threadIdx.x % 8 * 8; }

  // Rows from `count` on are zeros.
  DEVICE void fetch(const Tensor& tensor, int batch, int head, int first, int count) {
    const char* own = tensor.row(batch, head, first + own_row(0)) + own_column(0);
    UNROLL for (int pass = 0; pass < Rows / kRowsPerPass; ++pass, own += kRowsPerPass * tensor.row_stride) {
      UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        units[pass][panel] = load_or_zeros(own + 64 * panel, own_row(pass) < count && own_column(panel) < F::kWidth);
      }
    }
  }

  template <int Stages> DEVICE void deliver(SwizzledTile<Rows, Columns> tile, Ring<Stages>& ring) const {
    ring.wait_until_empty();
    const uint32 own = tile.unit_address(own_row(0), own_column(0));
    UNROLL for (int pass = 0; pass < Rows / kRowsPerPass; ++pass) {
      UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        Words<4> halves;
        UNROLL for (int i = 0; i < 4; ++i) {
          halves.at[i] = widen_float8_pair<typename F::Element>(units[pass][panel].at[i / 2] >> 16 * (i % 2));
        }
        store_shared(own + tile.offset(pass * kRowsPerPass, 64 * panel), halves);
      }
    }
    ring.announce();
  }
};

template <class O> DEVICE void load_and_widen(const Call& call) {
  const ForwardMemory<O> memory;
  auto key_ring = memory.key_ring(), value_ring = memory.value_ring();
  WorkBoard board = memory.board();
  each_work<O>(call, [&](const Work& work) {
    const Sequence& sequence = work.sequence;
    board.post(work);
    ROLLED for (int group = 0; group < O::kGroups; ++group) {
      const int first = work.first + group * kGroupRows;
      Ring<1> ring = memory.query_ring(group, board.count - 1);
      Float8Tile<typename O::Q, kGroupRows, O::kKeyColumns> queries;
      queries.fetch(call.q, sequence.batch, work.head, sequence.first_query + first, sequence.queries - first);
      queries.deliver(memory.queries(group), ring);
    }
    // Each tile is fetched a step before it is delivered.
    const Span tiles = key_tiles<O>(work);
    const int head = work.head / call.group, end = min(tiles.end * O::kKeys, sequence.keys);
    Float8Tile<typename O::K, O::kKeys, O::kKeyColumns> keys;
    Float8Tile<typename O::V, O::kKeys, O::kValueColumns> values;
    ROLLED for (int tile = tiles.begin; tile <= tiles.end; ++tile) {
      const int first = tile * O::kKeys;
      if (tile > tiles.begin) keys.deliver(memory.keys(key_ring.stage), key_ring);
      keys.fetch(call.k, sequence.batch, head, sequence.first_key + first, end - first);
      if (tile > tiles.begin) values.deliver(memory.values(value_ring.stage), value_ring);
      values.fetch(call.v, sequence.batch, head, sequence.first_key + first, end - first);
    }
  });
  board.post({});
  ROLLED for (int group = 0; group < O::kGroups; ++group) {
    memory.query_ring(group, board.count - 1).fill(0, [](int, Barrier) {});
  }
  value_ring.drain();
}

// Two warps transpose bytes, 32 keys by 16 columns at a time. Moving them as 16-bit pairs and then sorting each lane's
// bytes leaves the keys in the order that `Fragments::round` gives the weights.
template <class O> struct Transposer {
  using From = typename ForwardMemory<O>::RawTile;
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
  const ForwardMemory<O> memory;
  const Call& call = given.call;
  auto key_ring = memory.key_ring(), value_ring = memory.value_ring();
  auto raw_ring = memory.raw_ring();
  if (warp() == 0) {
    load_queries<O>(call, given.q);
  } else if (warp() == 1) {
    each_key_tile<O>(call, [&](Corner corner) {
      load_stage(key_ring, memory.keys(0), given.k, corner);
      load_stage(raw_ring, memory.raw_values(0), given.v, corner);
    });
  } else {
    each_work<O>(call, [&](const Work& work) {
      const Transposer<O> transpose;
      ROLLED for (int left = key_tiles<O>(work).size(); left > 0; --left) {
        value_ring.wait_until_empty();
        raw_ring.wait_until_full();
        transpose(memory.raw_values(raw_ring.stage), memory.values(value_ring.stage));
        value_ring.announce();
        raw_ring.release();
      }
    });
    value_ring.drain();
  }
}

}  // namespace allsum::attention::hopper
