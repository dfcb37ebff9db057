// How a block finds its share of the work: a sequence, a head, a tile and a split.
#pragma once

#include "kernels/attention/offsets.cuh"

namespace allsum::attention {

// One sequence, and the band of scores that its mask keeps: query i sees the keys from i + lower to i + upper.
struct Sequence {
  int batch;
  int first_query, queries, first_key, keys;
  bool is_broken;  // its offsets or its length are out of range, so it reads nothing and its results are NaN
  int diagonal, lower, upper;

  DEVICE int keys_begin(int query) const { return max(query + lower, 0); }
  DEVICE int keys_end(int query) const { return min(query + upper + 1, keys); }
  DEVICE int queries_begin(int key) const { return max(key - upper, 0); }
  DEVICE int queries_end(int key) const { return min(key - lower + 1, queries); }

  // In a `blind` sequence, no query sees any key.
  DEVICE Sequence with_band(const Call& call, bool blind = false) const {
    Sequence s = *this;
    s.diagonal = call.top_left ? 0 : keys - queries;
    s.lower = blind ? keys : s.diagonal - call.left;
    s.upper = blind ? -queries : s.diagonal + call.right;
    return s;
  }
};

// A factor of the gradients, or NaN for those of a broken sequence.
template <class O> DEVICE float unless_broken(const Sequence& sequence, float factor) {
  return O::kPacked && sequence.is_broken ? not_a_number() : factor;
}

template <class O> DEVICE Sequence unpacked_sequence(const Call& call, int batch) {
  Sequence s{batch, 0, call.queries, 0, call.keys};
  if constexpr (O::kCached) {
    const int64 length = call.cache_lengths.at(batch), start = O::kCacheStarts ? call.cache_starts.at(batch) : 0;
    s.is_broken = !is_up_to(length, call.keys - call.new_keys) || !is_up_to(start, int(length) + call.new_keys);
    s.first_key = s.is_broken ? 0 : int(start);
    s.keys = s.is_broken ? 0 : int(length) + call.new_keys - int(start);
  }
  return s.with_band(call);
}

// Packed queries whose keys are in a cache. The padding after them has no keys.
DEVICE Sequence with_cached_keys(const Call& call, Sequence s) {
  const int64 length = s.batch < call.batch ? call.cache_lengths.at(s.batch) : 0;
  s.is_broken |= !is_up_to(length, call.keys);
  s.first_key = 0, s.keys = s.is_broken ? 0 : int(length);
  return s.with_band(call);
}

enum class Axis { queries, keys };

// Packed sequence b owns the tiles from offsets[b] / Size + b on. That is always enough, wastes at most one tile of
// each sequence, and needs no lengths on the host.
template <int Size> DEVICE int first_packed_tile(int offset, int batch) { return offset / Size + batch; }

// The last sequence for which `starts_by(boundary, batch)` holds, from `first` to `last`. Tokens past the last offset
// form one more, which is blind.
template <class Test> DEVICE Sequence packed_sequence(const Call& call, int first, int last, Test starts_by) {
  int batch = first;
  Boundary begin, end;
  if (call.boundaries) {
    while (batch < last) {
      const int middle = (batch + last + 1) / 2;
      if (starts_by(call.boundaries[middle], middle)) batch = middle;
      else last = middle - 1;
    }
    begin = call.boundaries[batch], end = call.boundaries[batch + 1];
  } else {
    const Boundary own = check_in_warp(call, lane());
    batch = __popc(lanes_where(lane() <= last && starts_by(own, lane()))) - 1;
    begin = boundary_in_lane(own, batch), end = boundary_in_lane(own, batch + 1);
  }
  const bool is_broken = !begin.is_sound || !end.is_sound;
  const Sequence s{batch, begin.query, end.query - begin.query, begin.key, end.key - begin.key, is_broken};
  return s.with_band(call, is_broken || batch == call.batch);
}

// The sequence of a packed batch that owns `tile`, which then counts from that sequence's first.
template <class O, Axis Along, int TileSize> DEVICE Sequence owner_of(const Call& call, int batch, int& tile) {
  if constexpr (O::kTakes == Takes::short_sequences) {
    return packed_sequence(call, batch, batch, [](const Boundary&, int) { return true; });
  } else {
    auto first_tile = [](const Boundary& boundary, int batch) {
      if constexpr (O::kTakes == Takes::long_sequences) return boundary.long_tiles;
      else return first_packed_tile<TileSize>(Along == Axis::queries ? boundary.query : boundary.key, batch);
    };
    auto starts_by_tile = [&](const Boundary& boundary, int batch) { return first_tile(boundary, batch) <= tile; };
    const Sequence s = packed_sequence(call, 0, call.batch, starts_by_tile);
    constexpr bool kIsCounted = O::kTakes == Takes::long_sequences;
    tile -= first_tile(kIsCounted ? call.boundaries[s.batch] : Boundary{s.first_query, s.first_key}, s.batch);
    return s;
  }
}

// Only the device knows the tiles of the long sequences.
template <class O> DEVICE Schedule schedule_of(const Call& call) {
  Schedule schedule = call.schedule;
  if constexpr (O::kTakes == Takes::long_sequences) schedule.tiles = call.boundaries[call.batch + 1].long_tiles;
  return schedule;
}

DEVICE uint32 work_count(const Schedule& s) { return s.tiles * s.heads * s.sequences * s.splits; }

struct Work {
  Sequence sequence;
  int head;
  int first;  // row of the sequence
  int split;
  bool exists;
};

// Within a section of heads, tiles go longest first under a causal mask: the last queries, or the first keys.
template <class O, Axis Along, int TileSize> DEVICE Work find_work(const Call& call, uint32 index) {
  const Schedule schedule = schedule_of<O>(call);
  if (O::kTakes == Takes::long_sequences && index >= work_count(schedule)) return {};
  uint32 per_section = schedule.section * schedule.tiles * schedule.splits;
  uint32 first_head = index / per_section * schedule.section, within = index % per_section;
  uint32 width = min(schedule.section, schedule.sequences * schedule.heads - int(first_head));
  uint32 head = first_head + within % width, step = within / width;
  int batch = uniform(head / schedule.heads), tile = uniform(step / schedule.splits);
  if constexpr (Along == Axis::queries) tile = schedule.tiles - 1 - tile;

  Sequence sequence = O::kPacked ? owner_of<O, Along, TileSize>(call, batch, tile) : unpacked_sequence<O>(call, batch);
  if constexpr (O::kPacked && O::kCached) sequence = with_cached_keys(call, sequence);
  const int rows = Along == Axis::queries ? sequence.queries * O::kHeadsPerTile : sequence.keys;
  const bool is_taken = O::kTakes != Takes::short_sequences || sequence.queries <= call.short_queries;
  return {sequence, uniform(head % schedule.heads), tile * TileSize, uniform(step % schedule.splits),
          is_taken && tile * TileSize < rows};
}

}  // namespace allsum::attention
