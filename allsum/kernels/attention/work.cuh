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

// The sequence that owns `tile`. Tokens past the last offset form one more, which is blind.
template <Axis Along, int TileSize, int RowsPerQuery = 1> DEVICE Sequence packed_sequence(const Call& call, int tile) {
  auto starts_by_tile = [&](const Boundary& boundary, int batch) {
    const int first = Along == Axis::queries ? boundary.query * RowsPerQuery : boundary.key;
    return first_packed_tile<TileSize>(first, batch) <= tile;
  };
  int batch = 0;
  Boundary begin, end;
  if (call.boundaries) {
    for (int last = call.batch; batch < last;) {
      const int middle = (batch + last + 1) / 2;
      if (starts_by_tile(call.boundaries[middle], middle)) batch = middle;
      else last = middle - 1;
    }
    begin = call.boundaries[batch], end = call.boundaries[batch + 1];
  } else {
    const Boundary own = check_in_warp(call, lane());
    batch = __popc(lanes_where(lane() <= call.batch && starts_by_tile(own, lane()))) - 1;
    begin = from_lane(own, batch), end = from_lane(own, batch + 1);
  }
  const bool is_broken = !begin.is_sound || !end.is_sound;
  const Sequence s{batch, begin.query, end.query - begin.query, begin.key, end.key - begin.key, is_broken};
  return s.with_band(call, is_broken || batch == call.batch);
}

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

struct Work {
  Sequence sequence;
  int head;
  int first;  // row of the sequence
  int split;
  bool exists;
};

// Within a section of heads, tiles go longest first under a causal mask: the last queries, or the first keys.
template <class O, Axis Along, int TileSize> DEVICE Work find_work(const Call& call, uint32 index) {
  const Schedule& schedule = call.schedule;
  uint32 per_section = schedule.section * schedule.tiles * schedule.splits;
  uint32 first_head = index / per_section * schedule.section, within = index % per_section;
  uint32 width = min(schedule.section, schedule.sequences * schedule.heads - int(first_head));
  uint32 head = first_head + within % width, step = within / width;
  int batch = uniform(head / schedule.heads), tile = uniform(step / schedule.splits);
  if constexpr (Along == Axis::queries) tile = schedule.tiles - 1 - tile;

  Sequence sequence =
      O::kPacked ? packed_sequence<Along, TileSize, O::kHeadsPerTile>(call, tile) : unpacked_sequence<O>(call, batch);
  if constexpr (O::kPacked) {
    if constexpr (O::kCached) sequence = with_cached_keys(call, sequence);
    const int first = Along == Axis::queries ? sequence.first_query * O::kHeadsPerTile : sequence.first_key;
    tile -= first_packed_tile<TileSize>(first, sequence.batch);
  }
  int rows = Along == Axis::queries ? sequence.queries * O::kHeadsPerTile : sequence.keys;
  return {sequence, uniform(head % schedule.heads), tile * TileSize, uniform(step % schedule.splits),
          tile * TileSize < rows};
}

}  // namespace allsum::attention
