// What every attention kernel is given.
#pragma once

#include "kernels/attention/primitives.cuh"

#define ROLLED _Pragma("unroll 1")

namespace allsum::attention {

constexpr float kLog2e = 1.4426950408889634f;
DEVICE float infinity() { return bit_cast<float>(0x7f800000u); }
DEVICE float not_a_number() { return bit_cast<float>(0x7fffffffu); }
DEVICE int divide_up(int count, int step) { return (count + step - 1) / step; }
DEVICE bool is_up_to(int64 value, int most) { return uint64(value) <= uint32(most); }  // from 0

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

  template <class T> DEVICE const T* address(int row, int column = 0) const {
    return reinterpret_cast<const T*>(data + row * row_stride + column * column_stride);
  }
  DEVICE int64 at(int row) const { return itemsize == 8 ? *address<int64>(row) : *address<int32>(row); }
};

// Where a packed sequence starts, once offsets.cuh has checked it. In step with launches.py.
struct Boundary {
  int query, key;
  bool is_sound;
};

// The grid is every tile of every head of every sequence, each cut into `splits`.
struct Schedule {
  int tiles, heads, sequences, splits;
  int section;  // heads that are worked on together: as many as keep their operands in L2
  int spared, sparing;  // see `deal` in hopper/forward_loads.cuh
};

// In step with launches.py.
struct Call {
  Tensor q, k, v, output, lse, bias, alibi_slopes, sinks, q_scale, k_scale, v_scale;
  Tensor grad_out, dq, dk, dv, statistics, dq_sum, dsinks_parts;
  Tensor k_new, v_new;
  Integers cu_seqlens_q, cu_seqlens_k, cache_lengths, cache_starts, block_table, device_seed;
  Boundary* boundaries;  // null where one warp can hold them all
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
  static constexpr bool kAlibi = false, kSoftcap = false, kDropout = false, kSinks = false;
  static constexpr bool kFidelity = false;     // a score is the log of its square, so that weights are squares
  static constexpr bool kDescale = false;      // the inputs are float8, with a scale for each head
  static constexpr bool kPlainScores = false;  // a score is a positive multiple of the product, and nothing more
  static constexpr bool kPacked = false, kCached = false;  // lengths come from offsets; those of keys, from a cache
  static constexpr bool kCacheStarts = false;
  static constexpr bool kKeysReadOnce = false;
  using Page = uint32;                     // unsigned, so that one comparison checks an entry of the block table
  static constexpr int kPageSize = 0;      // 0 without a block table
  static constexpr int kHeadsPerTile = 1;  // query heads that take turns along the rows of a tile
};

}  // namespace allsum::attention
