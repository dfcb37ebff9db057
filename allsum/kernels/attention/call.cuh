// What every attention kernel is given.
#pragma once

#include "kernels/attention/primitives.cuh"
#include "kernels/tiles/rows.cuh"

namespace allsum::attention {

constexpr float kLog2e = 1.4426950408889634f;
DEVICE float infinity() { return bit_cast<float>(0x7f800000u); }
DEVICE float not_a_number() { return bit_cast<float>(0x7fffffffu); }
DEVICE bool is_up_to(int64 value, int most) { return uint64(value) <= uint32(most); }  // from 0

// An array of 32-bit or 64-bit integers.
struct Integers {
  const char* data;
  int64 row_stride, column_stride, itemsize;

  template <class T> DEVICE const T* address(int row, int column = 0) const {
    return reinterpret_cast<const T*>(data + row * row_stride + column * column_stride);
  }
  DEVICE int64 at(int row) const { return itemsize == 8 ? *address<int64>(row) : *address<int32>(row); }
};

// Where a packed sequence starts, once offsets.cuh has checked it. In step with launches.py.
struct Boundary {
  int query, key;
  bool is_sound;
  int long_tiles;  // of the long sequences before it
};

// The grid is every tile of every head of every sequence, each cut into `splits`.
struct Schedule {
  int tiles, heads, sequences, splits;
  int section;  // heads that are worked on together: as many as keep their operands in L2
  int pairs, spared, sparing, yielding;  // see hopper/dealing.cuh
};

// In step with launches.py.
struct Call {
  Tensor q, k, v, output, lse, bias, alibi_slopes, sinks, q_scale, k_scale, v_scale;
  Tensor grad_out, dq, dk, dv, statistics, dq_sum, dsinks_parts;
  Tensor k_new, v_new, parts;
  Integers cu_seqlens_q, cu_seqlens_k, cache_lengths, cache_starts, block_table, device_seed;
  Boundary* boundaries;  // null where one warp can hold them all
  uint32* tickets;       // counts the works that persistent blocks have taken. Null where they take turns
  uint64 seed;
  float qk_descale, v_descale;

  int batch, query_heads, group;  // `group` query heads share each key head
  int queries, keys;              // of all sequences when packed; for a cache, the keys it has room for
  int new_keys, pages;
  int short_queries;          // the most that a short sequence has
  int left, right, top_left;  // the window; a causal mask has right = 0
  float scale, softcap;
  uint32 drop_below;
  float keep_scale;
  Schedule schedule;
};

enum class Bias { none, additive, boolean };

// Packed queries over a cache go to two kernels, since a prompt and a single token need different tiles.
enum class Takes { all, short_sequences, long_sequences };

// Compile-time options, which each kernel's own struct overrides. Formats and tile sizes have no defaults.
struct DefaultOptions {
  static constexpr Bias kBias = Bias::none;
  using BiasElement = float;
  static constexpr bool kAlibi = false, kSoftcap = false, kDropout = false, kSinks = false;
  static constexpr bool kFidelity = false;     // a score is the log of its square, so that weights are squares
  static constexpr bool kDescale = false;      // the inputs are float8, with a scale for each head
  static constexpr bool kPlainScores = false;  // a score is a positive multiple of the product, and nothing more
  static constexpr bool kPacked = false, kCached = false;  // lengths come from offsets; those of keys, from a cache
  static constexpr bool kCacheStarts = false;
  static constexpr bool kSplit = false;      // blocks share a tile's keys, and write parts for splits.cuh to merge
  static constexpr bool kInvariant = false;  // keys are summed in the runs of runs.cuh
  static constexpr Takes kTakes = Takes::all;
  using Page = uint32;                     // unsigned, so that one comparison checks an entry of the block table
  static constexpr int kPageSize = 0;      // 0 without a block table
  static constexpr int kHeadsPerTile = 1;  // query heads that take turns along the rows of a tile
};

}  // namespace allsum::attention
