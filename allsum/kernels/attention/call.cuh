// What every attention kernel is given, and how a block finds its share of the work.
#pragma once

#include "kernels/attention/primitives.cuh"

#define ROLLED _Pragma("unroll 1")

namespace allsum::attention {

constexpr float kLog2e = 1.4426950408889634f;
DEVICE float infinity() { return bit_cast<float>(0x7f800000u); }
DEVICE int divide_up(int count, int step) { return (count + step - 1) / step; }
DEVICE int clamp(int64 value, int low, int high) { return value < low ? low : value > high ? high : int(value); }

// An array with its strides in bytes, which are 0 along any axis that it lacks. `data` is null if there is no array.
struct Tensor {
  char* data;
  int64 part_stride, batch_stride, head_stride, row_stride, column_stride;

  DEVICE char* row(int batch, int head, int row, int part = 0) const {
    return data + part * part_stride + batch * batch_stride + head * head_stride + row * row_stride;
  }
  template <class T> DEVICE T& at(int batch, int head, int index, int part = 0) const {
    return *reinterpret_cast<T*>(row(batch, head, index, part));
  }
};

// An array of 32-bit or 64-bit integers.
struct Integers {
  const char* data;
  int64 row_stride, column_stride, itemsize;

  DEVICE uint32 low_word(int row, int column) const {
    return __ldg(reinterpret_cast<const uint32*>(data + row * row_stride + column * column_stride));
  }
  DEVICE int64 at(int row) const {
    return itemsize == 8 ? *reinterpret_cast<const int64*>(data + row * row_stride) : int32(low_word(row, 0));
  }
};

// The grid is every tile of every head of every sequence, each cut into `splits`.
struct Schedule {
  int tiles, heads, sequences, splits;
  int section;  // heads that are worked on together: as many as keep their operands in L2
  int spared, sparing;  // see `deal` in hopper/forward_loads.cuh
};

// In step with program.py.
struct Call {
  Tensor q, k, v, output, lse, bias, alibi_slopes, q_scale, k_scale, v_scale;
  Tensor grad_out, dq, dk, dv, statistics, dq_sum;
  Tensor k_new, v_new;
  Integers cu_seqlens_q, cu_seqlens_k, cache_lengths, block_table, device_seed;
  uint64 seed;
  float qk_descale, v_descale;

  int batch, query_heads, group;  // `group` query heads share each key head
  int queries, keys;              // of all sequences when packed; for a cache, the keys it has room for
  int new_keys, pages;
  int left, right, top_left;  // the window; a causal mask has right = 0
  float scale, softcap;
  uint32 drop_below;
  float keep_scale;
  Schedule schedule;
};

enum class Bias { none, additive, boolean };

// Compile-time options, which each kernel's own struct overrides. Formats and tile sizes have no defaults.
struct DefaultOptions {
  static constexpr Bias kBias = Bias::none;
  using BiasElement = float;
  static constexpr bool kAlibi = false, kSoftcap = false, kDropout = false;
  static constexpr bool kFidelity = false;     // a score is the log of its square, so that weights are squares
  static constexpr bool kDescale = false;      // the inputs are float8, with a scale for each head
  static constexpr bool kPlainScores = false;  // a score is a positive multiple of the product, and nothing more
  static constexpr bool kPacked = false, kCached = false;  // lengths come from offsets, or from a cache's own
  static constexpr bool kKeysReadOnce = false;
  static constexpr int kPageSize = 0;      // 0 without a block table
  static constexpr int kHeadsPerTile = 1;  // query heads that take turns along the rows of a tile
};

// One sequence, and the band of scores that its mask keeps: query i sees the keys from i + lower to i + upper.
struct Sequence {
  int batch;
  int first_query, queries, first_key, keys;
  int diagonal, lower, upper;

  DEVICE int keys_begin(int query) const { return max(query + lower, 0); }
  DEVICE int keys_end(int query) const { return min(query + upper + 1, keys); }
  DEVICE int queries_begin(int key) const { return max(key - upper, 0); }
  DEVICE int queries_end(int key) const { return min(key - lower + 1, queries); }
};

// Offsets and lengths are clamped to their arrays, so that no value in them can cause a stray access.
// Packed tokens past the last offset form one more sequence, in which nothing sees anything.
template <class O> DEVICE Sequence find_sequence(const Call& call, int batch) {
  Sequence s{batch, 0, call.queries, 0, call.keys};
  bool padding = O::kPacked && batch == call.batch;
  if constexpr (O::kPacked) {
    s.first_query = clamp(call.cu_seqlens_q.at(batch), 0, call.queries);
    s.first_key = clamp(call.cu_seqlens_k.at(batch), 0, call.keys);
    if (!padding) {
      s.queries = clamp(call.cu_seqlens_q.at(batch + 1), s.first_query, call.queries);
      s.keys = clamp(call.cu_seqlens_k.at(batch + 1), s.first_key, call.keys);
    }
    s.queries -= s.first_query;
    s.keys -= s.first_key;
  } else if constexpr (O::kCached) {
    s.keys = min(clamp(call.cache_lengths.at(batch), 0, call.keys) + call.new_keys, call.keys);
  }
  s.diagonal = call.top_left ? 0 : s.keys - s.queries;
  s.lower = padding ? s.keys : s.diagonal - call.left;
  s.upper = padding ? -s.queries : s.diagonal + call.right;
  return s;
}

// Packed sequence b owns the tiles from offsets[b] / Size + b on. That is always enough, wastes at most one tile of
// each sequence, and needs no lengths on the host.
template <int Size> DEVICE int first_packed_tile(int offset, int batch) { return offset / Size + batch; }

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

enum class Axis { queries, keys };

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

  if constexpr (O::kPacked) {
    const Integers& offsets = Along == Axis::queries ? call.cu_seqlens_q : call.cu_seqlens_k;
    int tokens = Along == Axis::queries ? call.queries : call.keys;
    auto first_tile = [&](int b) { return first_packed_tile<TileSize>(clamp(offsets.at(b), 0, tokens), b); };
    for (int last = call.batch; batch < last;) {
      int middle = (batch + last + 1) / 2;
      if (first_tile(middle) <= tile) batch = middle;
      else last = middle - 1;
    }
    tile -= first_tile(batch);
  }
  Sequence sequence = find_sequence<O>(call, batch);
  int rows = Along == Axis::queries ? sequence.queries * O::kHeadsPerTile : sequence.keys;
  return {sequence, uniform(head % schedule.heads), tile * TileSize, uniform(step % schedule.splits),
          tile >= 0 && tile * TileSize < rows};
}

}  // namespace allsum::attention
