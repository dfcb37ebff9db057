// The shared memory of the forward pass, and the warps that load it.
#pragma once

#include "kernels/attention/hopper/dealing.cuh"
#include "kernels/attention/hopper/walks.cuh"

namespace allsum::attention::hopper {

struct ForwardCall {
  TensorMap q, k, v, output;
  CacheStrides k_strides, v_strides;
  Call call;

  template <class O> DEVICE KeyArray<typename O::K> keys() const { return {call.k, k, k_strides}; }
  template <class O> DEVICE KeyArray<typename O::V> values() const { return {call.v, v, v_strides}; }
};

// In step with tiling.py. Float8 lands in raw stages first: all of it if it is widened, and else the values.
template <class O> struct ForwardMemory {
  static constexpr int kElementBytes = sizeof(typename O::T);
  static constexpr bool kTransposes = kElementBytes == 1, kWidens = kElementBytes > sizeof(typename O::K::Element);
  static constexpr bool kGathersQueries = O::kGroups == 1;  // a decode's, which are few and of several heads
  static constexpr bool kWidensQueries = !kGathersQueries && kElementBytes > sizeof(typename O::Q::Element);
  static constexpr int kLoaders = 1 + kWidens;  // groups
  using QueryTile = SwizzledTile<kGroupRows, O::kKeyColumns, kElementBytes>;
  using KeyTile = SwizzledTile<O::kKeys, O::kKeyColumns, kElementBytes>;
  using ValueTile = SwizzledTile<kTransposes ? O::kValueColumns : O::kKeys, kTransposes ? O::kKeys : O::kValueColumns,
                                 kElementBytes>;
  using RawQueries = SwizzledTile<kGroupRows, O::kKeyColumns, 1>;
  using RawKeys = SwizzledTile<O::kKeys, O::kKeyColumns, 1>;
  using RawValues = SwizzledTile<O::kKeys, O::kValueColumns, 1>;
  using Box = Outbox<(O::kValueColumns > 64 ? 128 : 64)>;
  using Room = Stash<16, O::kValueColumns, O::kStashInRegisters, O::kStashInShared>;
  using Stream = Ring<O::kStages>;
  static constexpr int kBoxPitch = Room::kSharedBytes > Box::kBytes ? Room::kSharedBytes : Box::kBytes;
  static constexpr int kRawBytes = kWidens && RawKeys::kBytes > RawValues::kBytes ? RawKeys::kBytes : RawValues::kBytes;
  static constexpr int kKeysAt = O::kGroups * QueryTile::kBytes, kValuesAt = kKeysAt + O::kStages * KeyTile::kBytes;
  static constexpr int kRawAt = kValuesAt + O::kStages * ValueTile::kBytes;
  static constexpr int kOutboxesAt = kRawAt + O::kRawStages * kRawBytes;
  static constexpr int kRingsAt = kOutboxesAt + O::kOutboxes * 4 * O::kGroups * kBoxPitch;
  static constexpr int kQueryRingsAt = kRingsAt + 2 * Stream::kBytes + Ring<O::kRawStages>::kBytes;
  uint32 address = shared_memory();

  DEVICE QueryTile queries(int group) const { return {address + group * QueryTile::kBytes}; }
  DEVICE KeyTile keys(int stage) const { return {address + kKeysAt + stage * KeyTile::kBytes}; }
  DEVICE ValueTile values(int stage) const { return {address + kValuesAt + stage * ValueTile::kBytes}; }
  template <class Tile> DEVICE Tile raw(int stage) const { return {address + kRawAt + stage * kRawBytes}; }
  DEVICE Box outbox(int warp) const { return {address + kOutboxesAt + warp * kBoxPitch}; }
  DEVICE Stream key_ring() const { return {address + kRingsAt}; }
  DEVICE Stream value_ring() const { return {address + kRingsAt + Stream::kBytes}; }
  DEVICE Ring<O::kRawStages> raw_ring() const { return {address + kRingsAt + 2 * Stream::kBytes}; }
  DEVICE Ring<1> query_ring(int group, uint32 works_before = 0) const {
    return {address + kQueryRingsAt + group * Ring<1>::kBytes, 0, works_before % 2};
  }
  DEVICE WorkBoard board() const { return {query_ring(O::kGroups).address}; }

  // The whole block calls this.
  DEVICE void create() const {
    constexpr int kComputing = 4 * O::kGroups, kConverting = kWidens ? 4 : kTransposes ? 2 : 0;  // warps
    if (threadIdx.x == 0) {
      key_ring().create(kWidens ? kConverting : 1, kComputing);
      value_ring().create(kConverting ? kConverting : 1, kComputing);
      UNROLL for (int group = 0; group < O::kGroups; ++group) query_ring(group).create(kWidensQueries ? 4 : 1, 4);
      if constexpr (kConverting) raw_ring().create(1, kConverting);
      board().create(kComputing + (kConverting ? 1 + kConverting : 2));
    }
    if constexpr (kGathersQueries) {  // the rows that no query fills
      for (int at = 16 * threadIdx.x; at < QueryTile::kBytes; at += 16 * blockDim.x) store_shared(address + at, Words<4>{});
    }
    publish_shared();
    sync_block();
  }
};

template <class O> DEVICE Corner group_corner(const Work& work, int group) {
  return query_corner<O>(work.sequence, work.head, max(work.first + group * kGroupRows, 0));  // idle groups lie before it
}

template <class O> DEVICE void gather_queries(const Call& call, const Work& work, Ring<1> ring) {
  constexpr int kChunks = O::kKeyColumns / 8, kInFlight = 4;
  const auto tile = ForwardMemory<O>().queries(0);
  const QueryRows<O> rows{work.head * O::kHeadsPerTile, 0};
  const int count = work.sequence.queries * O::kHeadsPerTile * kChunks;
  ROLLED for (int first = 0; first < count; first += 32 * kInFlight) {
    auto own = [&](int i) { return first + 32 * i + lane(); };
    Words<4> chunks[kInFlight];
    UNROLL for (int i = 0; i < kInFlight; ++i) {
      const Row row = rows.in(call.q, work.sequence, own(i) / kChunks);
      chunks[i] = load_chunk<typename O::T, typename O::Q>(row, own(i) % kChunks * 8);
    }
    ring.wait_until_empty();
    UNROLL for (int i = 0; i < kInFlight; ++i) {
      if (own(i) < count) store_shared(tile.unit_address(own(i) / kChunks, own(i) % kChunks * 8), chunks[i]);
    }
  }
  ring.announce();
}

template <class O> DEVICE void deal_and_load_queries(const ForwardCall& given) {
  using Memory = ForwardMemory<O>;
  const Memory memory;
  WorkBoard board = memory.board();
  deal<O>(given.call, board, [&](const Work& work) {
    if constexpr (Memory::kGathersQueries) {
      gather_queries<O>(given.call, work, memory.query_ring(0, board.count - 1));
    } else if constexpr (!Memory::kWidensQueries) {
      // There is no room for these queries until just before they are needed.
      ROLLED for (int group = 0; group < O::kGroups; ++group) {
        if (is_elected()) Memory::QueryTile::prefetch(given.q, group_corner<O>(work, group));
      }
      ROLLED for (int group = 0; group < O::kGroups; ++group) {
        const Corner corner = group_corner<O>(work, group);
        auto load = [&](int, Barrier landed) { memory.queries(group).load(given.q, corner, landed); };
        memory.query_ring(group, board.count - 1).fill(Memory::QueryTile::kBytes, load);
      }
    }
  });
}

// Calls `visit(walk)` at each tile of the work's keys. A warp that `leads` asks for more work in time for its loads.
template <class O, class Visit>
DEVICE void each_key_tile(const Call& call, const WorkBoard& board, const ForwardWork& work, bool leads, Visit visit) {
  const int tiles = uniform(work.tiles.size()), asks_at = min(tiles, O::kAhead);
  KeyWalk<O> walk(call, work.sequence, work.head * O::kHeadsPerTile / call.group, work.tiles.begin * O::kKeys);
  ROLLED for (int left = tiles; left > 0; --left, walk.advance()) {
    if (leads) board.ask(left == asks_at);
    visit(walk);
  }
}

// Memory would idle through the small kernels before a decode. The lengths and the table may not be final yet, so this is
// a guess, which the map's bounds keep harmless. The wait that follows drops what it read from L1.
template <class O> DEVICE void prefetch_first_tiles(const ForwardCall& given) {
  constexpr int kItemBytes = sizeof(typename O::K::Element);
  const ForwardWork work = find_forward_work<O>(given.call, blockIdx.x);
  KeyWalk<O> walk(given.call, work.sequence, work.head * O::kHeadsPerTile / given.call.group, work.tiles.begin * O::kKeys);
  ROLLED for (int left = min(work.tiles.size(), O::kPrefetched); left > 0; --left, walk.advance()) {
    walk.template prefetch<SwizzledTile<O::kKeys, O::kKeyColumns, kItemBytes>>(given.keys<O>());
    walk.template prefetch<SwizzledTile<O::kKeys, O::kValueColumns, kItemBytes>>(given.values<O>());
  }
}

// A warp each for queries, keys and values, so that none waits for room that only another needs.
template <class O> DEVICE void load_halves(const ForwardCall& given) {
  const ForwardMemory<O> memory;
  WorkBoard board = memory.board();
  auto load_all = [&](bool leads, auto ring, auto first, auto array) {
    board.each([&](const ForwardWork& work) {
      auto load = [&](const KeyWalk<O>& walk) { walk.load(ring, first, first.kBytes, array); };
      each_key_tile<O>(given.call, board, work, leads, load);
    });
    ring.drain();
  };
  if (warp() == 0) deal_and_load_queries<O>(given);
  else if (warp() == 1) load_all(true, memory.key_ring(), memory.keys(0), given.keys<O>());
  else if (warp() == 2) load_all(false, memory.value_ring(), memory.values(0), given.values<O>());
}

}  // namespace allsum::attention::hopper
