// The shared memory of the forward pass, the work of each persistent block, and the warps that load it.
#pragma once

#include "kernels/attention/hopper/pipeline.cuh"
#include "kernels/attention/rows.cuh"

namespace allsum::attention::hopper {

struct ForwardCall {
  TensorMap q, k, v, output;
  Call call;
};

// Finding work takes divisions, and a search if it is packed, so a loading warp posts it for the computing ones. They
// read it once its queries have landed, and may look again until they have finished the next work.
struct WorkBoard {
  static constexpr int kSlots = 4;
  uint32 address;
  uint32 count = 0;

  DEVICE Work& slot(uint32 index) const { return shared_at<Work>(address + index % kSlots * sizeof(Work)); }
  DEVICE void post(const Work& work) {
    if (threadIdx.x == 0) slot(count) = work;
    __syncwarp();
    ++count;
  }
  DEVICE Work take() { return slot(count++); }
  DEVICE Work previous() const { return slot(count - 2); }
};

// In step with tiling.py.
template <class O> struct ForwardMemory {
  static constexpr int kElementBytes = sizeof(typename O::T);
  static constexpr bool kTransposes = kElementBytes == 1;  // values, which then land in `raw_values` first
  using QueryTile = SwizzledTile<kGroupRows, O::kKeyColumns, kElementBytes>;
  using KeyTile = SwizzledTile<O::kKeys, O::kKeyColumns, kElementBytes>;
  using RawTile = SwizzledTile<O::kKeys, O::kValueColumns, kElementBytes>;
  using ValueTile = SwizzledTile<kTransposes ? O::kValueColumns : O::kKeys, kTransposes ? O::kKeys : O::kValueColumns,
                                 kElementBytes>;
  using Box = Outbox<(O::kValueColumns > 64 ? 128 : 64)>;
  using Stream = Ring<O::kStages>;
  static constexpr int kKeysAt = O::kGroups * QueryTile::kBytes, kValuesAt = kKeysAt + O::kStages * KeyTile::kBytes;
  static constexpr int kRawAt = kValuesAt + O::kStages * ValueTile::kBytes;
  static constexpr int kOutboxesAt = kRawAt + O::kRawStages * RawTile::kBytes;
  static constexpr int kRingsAt = kOutboxesAt + 4 * O::kGroups * Box::kBytes;
  uint32 address = shared_memory();

  DEVICE QueryTile queries(int group) const { return {address + group * QueryTile::kBytes}; }
  DEVICE KeyTile keys(int stage) const { return {address + kKeysAt + stage * KeyTile::kBytes}; }
  DEVICE ValueTile values(int stage) const { return {address + kValuesAt + stage * ValueTile::kBytes}; }
  DEVICE RawTile raw_values(int stage) const { return {address + kRawAt + stage * RawTile::kBytes}; }
  DEVICE Box outbox(int warp) const { return {address + kOutboxesAt + warp * Box::kBytes}; }
  DEVICE Stream key_ring() const { return {address + kRingsAt}; }
  DEVICE Stream value_ring() const { return {address + kRingsAt + Stream::kBytes}; }
  DEVICE Ring<O::kRawStages> raw_ring() const { return {address + kRingsAt + 2 * Stream::kBytes}; }
  DEVICE Ring<1> query_ring(int group, uint32 works_before = 0) const {
    return {address + kRingsAt + 3 * Stream::kBytes + group * Ring<1>::kBytes, 0, works_before % 2};
  }
  DEVICE WorkBoard board() const { return {query_ring(O::kGroups).address}; }
};

// Which work of the schedule this block takes at each `turn`, or at least `count` once there is none. Work is dealt in
// pairs from the two ends of a section. Under a causal mask those are the longest and the shortest left, so all pairs
// take the same time. What is left after the last round of pairs must be short, so the last `sparing` sections keep
// their `spared` shortest for the end. Packed work has no such order, but neighbours are alike, so it is dealt singly.
template <class O> DEVICE uint32 deal(const Schedule& schedule, uint32 count, uint32 turn) {
  if constexpr (O::kPacked) return turn * gridDim.x + blockIdx.x;
  const uint32 dealt = turn / 2 * 2 * gridDim.x;
  const bool is_enough_for_pairs = dealt + gridDim.x < count;
  const uint32 place = is_enough_for_pairs ? dealt + 2 * blockIdx.x + turn % 2 : turn * gridDim.x + blockIdx.x;
  if (place >= count) return count;

  const uint32 per_section = schedule.tiles * schedule.section;
  const uint32 first_sparing = divide_up(count, per_section) - schedule.sparing;
  auto end_of = [&](uint32 section) { return min((section + 1) * per_section, count); };
  if (const uint32 from_end = count - 1 - place; from_end < schedule.spared * schedule.sparing) {
    return end_of(first_sparing + from_end % schedule.sparing) - 1 - from_end / schedule.sparing;
  }
  const uint32 spared = place < first_sparing * per_section ? 0 : schedule.spared;
  const uint32 even_place = place - first_sparing * spared;  // as if the sections before had spared as much
  const uint32 section = even_place / (per_section - spared), within = even_place % (per_section - spared);
  return within % 2 ? end_of(section) - spared - 1 - within / 2 : section * per_section + within / 2;
}

template <class O, class Visit> DEVICE void each_work(const Call& call, Visit visit) {
  const uint32 count = call.schedule.tiles * call.schedule.heads * call.schedule.sequences;
  ROLLED for (uint32 turn = 0, index; (index = deal<O>(call.schedule, count, turn)) < count; ++turn) {
    Work work = find_work<O, Axis::queries, O::kQueries>(call, index);
    if (!work.exists) continue;
    if constexpr (O::kGroups > 2) {
      // Groups that the sequence leaves over idle in its first tile, which a causal mask makes the shortest.
      const int groups = divide_up(work.sequence.queries, kGroupRows);
      work.first -= (O::kGroups - 1 - (groups - 1) % O::kGroups) * kGroupRows;
    }
    visit(work);
  }
}

// Queries that see nothing get one tile past the last key, which loads as zeros, so that every work has a step.
template <class O> DEVICE Span key_tiles(const Work& work) {
  const Sequence& sequence = work.sequence;
  const int last_query = min(work.first + O::kQueries, sequence.queries) - 1, past = divide_up(sequence.keys, O::kKeys);
  const Span tiles = Span{sequence.keys_begin(max(work.first, 0)), sequence.keys_end(last_query)}.tiles(O::kKeys);
  return tiles.size() ? tiles : Span{past, past + 1};
}

template <class O> DEVICE void load_queries(const Call& call, const TensorMap& map) {
  using Tile = typename ForwardMemory<O>::QueryTile;
  const ForwardMemory<O> memory;
  WorkBoard board = memory.board();
  each_work<O>(call, [&](const Work& work) {
    auto corner = [&](int group) {  // an idle group must not read before the sequence
      return query_corner<O>(work.sequence, work.head, max(work.first + group * kGroupRows, 0));
    };
    board.post(work);
    // There is no room for these queries until just before they are needed.
    ROLLED for (int group = 0; group < O::kGroups; ++group) {
      if (is_elected()) Tile::prefetch(map, corner(group));
    }
    ROLLED for (int group = 0; group < O::kGroups; ++group) {
      auto load = [&](int, Barrier landed) { memory.queries(group).load(map, corner(group), landed); };
      memory.query_ring(group, board.count - 1).fill(Tile::kBytes, load);
    }
  });
  board.post({});
  ROLLED for (int group = 0; group < O::kGroups; ++group) {
    memory.query_ring(group, board.count - 1).fill(0, [](int, Barrier) {});
  }
}

// Calls `visit(corner)` for each tile of keys that this block takes.
template <class O, class Visit> DEVICE void each_key_tile(const Call& call, Visit visit) {
  each_work<O>(call, [&](const Work& work) {
    const Span tiles = key_tiles<O>(work);
    Corner corner = key_corner<O>(work.sequence, work.head / call.group, tiles.begin * O::kKeys);
    ROLLED for (int left = tiles.size(); left > 0; --left, corner.row += O::kKeys) visit(corner);
  });
}

template <int Stages, class Tile>
DEVICE void load_stage(Ring<Stages>& ring, Tile first_stage, const TensorMap& map, Corner corner) {
  ring.fill(Tile::kBytes, [&](int stage, Barrier landed) {
    Tile{first_stage.address + stage * Tile::kBytes}.load(map, corner, landed);
  });
}

// A warp each for queries, keys and values, so that none waits for room that only another needs.
template <class O> DEVICE void load_halves(const ForwardCall& given) {
  const ForwardMemory<O> memory;
  const Call& call = given.call;
  auto key_ring = memory.key_ring(), value_ring = memory.value_ring();
  if (warp() == 0) {
    load_queries<O>(call, given.q);
  } else if (warp() == 1) {
    each_key_tile<O>(call, [&](Corner corner) { load_stage(key_ring, memory.keys(0), given.k, corner); });
  } else if (warp() == 2) {
    each_key_tile<O>(call, [&](Corner corner) { load_stage(value_ring, memory.values(0), given.v, corner); });
    value_ring.drain();
  }
}

}  // namespace allsum::attention::hopper
