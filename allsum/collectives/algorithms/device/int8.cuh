// The arithmetic of `compress="int8"`, which fixes the bits of every compressed result. validation/compression.py
// states it in NumPy.
//
// A block is 64 consecutive elements. Its scale is its largest finite magnitude, and a code counts 126ths of that. The
// three codes that are left stand for the infinities and NaN, so those spoil no other element.
#pragma once

#include "collectives/algorithms/device/operands.cuh"
#include "collectives/algorithms/device/reduction.cuh"

namespace allsum::collectives {

// A run is one thread's share of a block, and `kLanes` neighbours hold a whole one. A warp takes that many runs at
// once, its tile. Each lane then has one of the tile's scales to move, and together they fill whole cache lines.
template <class T> struct Int8Runs {
  using Wide = If<is_same<T, float64>, float64, float32>;
  static constexpr uint32 kBlockLength = 64, kLanes = kOnGpu ? 4 : 1, kLength = kBlockLength / kLanes;
  static constexpr uint32 kBlockBytes = kBlockLength * sizeof(T), kBytes = kLength * sizeof(T);
  static constexpr uint32 kWarp = kOnGpu ? 32 : 1, kTileBytes = kWarp * kBlockBytes;

  using Raw = Elements<Vector, kBytes / sizeof(Vector)>;
  using Values = Elements<Wide, kLength>;
  using Codes = Elements<Vector, kLength / sizeof(Vector)>;

  struct Coded {
    Codes codes;
    Wide scale;
  };

  // One thread's part in a tile. In a slot, the codes of a window come first, and then its scales.
  struct Tile {
    uint32 start, window_bytes;

    DEVICE uint32 at(uint32 run) const { return start + (run * kWarp + thread() % kWarp) * kBytes; }

    // All the runs of a block take part, or none.
    DEVICE bool has(uint32 run, uint32 bytes) const { return at(run) - at(run) % kBlockBytes < bytes; }

    template <class Slot> DEVICE Codes read_codes(Slot slot, uint32 run) const {
      Codes codes;
      UNROLL for (uint32 i = 0; i < kLength; i += sizeof(Vector)) load_into(codes.at[i / sizeof(Vector)], slot, at(run) / sizeof(T) + i);
      return codes;
    }

    // Keeps the scale, if it is this lane's to move.
    template <class Slot> DEVICE void write_codes(Slot slot, uint32 run, const Coded& coded, Wide& kept) const {
      UNROLL for (uint32 i = 0; i < kLength; i += sizeof(Vector)) slot.store(at(run) / sizeof(T) + i, coded.codes.at[i / sizeof(Vector)]);
      if (run == thread() % kLanes) kept = coded.scale;
    }

    template <class Slot> DEVICE Wide read_scale(Slot slot) const { return bit_cast<Wide>(slot.template load<Scale>(scale_at())); }
    template <class Slot> DEVICE void write_scale(Slot slot, Wide kept) const { slot.store(scale_at(), bit_cast<Scale>(kept)); }
    static DEVICE Wide scale_of(uint32 run, Wide kept) { return from_lane<kLanes>(kept, run); }

   private:
    using Scale = If<sizeof(Wide) == 4, Word, Payload>;

    DEVICE uint32 scale_at() const { return window_bytes / sizeof(T) + (start / kBlockBytes + thread() % kWarp) * sizeof(Wide); }
  };

  template <class Visit> static DEVICE void for_tiles(uint32 bytes, Window window, Visit visit) {
    ROLLED for (uint32 start = thread() / kWarp * kTileBytes; start < bytes; start += kThreads / kWarp * kTileBytes) {
      visit(Tile{start, window.bytes});
    }
  }

  // Past the end of a slice, elements are zeros.
  template <class Slice> static DEVICE Raw load(Slice slice, uint32 at) {
    Raw raw = {};
    UNROLL for (uint32 i = 0; i < kBytes; i += sizeof(Vector)) {
      if (at + i < slice.bytes) load_into(raw.at[i / sizeof(Vector)], slice, at + i);
    }
    return raw;
  }

  template <class Slice> static DEVICE void store(Slice slice, uint32 at, const Coded& coded) {
    Values values = decode(coded);
    Elements<T, kLength> elements;
    EACH_ELEMENT for (uint32 i = 0; i < kLength; ++i) {
      if constexpr (is_small_float<T>) elements.at[i] = narrow<T>(values.at[i]);
      else elements.at[i] = values.at[i];
    }
    Raw raw = bit_cast<Raw>(elements);
    UNROLL for (uint32 i = 0; i < kBytes; i += sizeof(Vector)) {
      if (at + i < slice.bytes) slice.store(at + i, raw.at[i / sizeof(Vector)]);
    }
  }

  static DEVICE Coded encode(const Raw& raw) {
    auto elements = bit_cast<Elements<T, kLength>>(raw);
    Values values;
    EACH_ELEMENT for (uint32 i = 0; i < kLength; ++i) {
      if constexpr (is_small_float<T>) values.at[i] = widen(elements.at[i]);
      else values.at[i] = elements.at[i];
    }
    return encode(values);
  }

  static DEVICE Coded encode(const Values& values) {
    // Magnitudes have the order of their bits.
    Bits largest = 0;
    EACH_ELEMENT for (Wide value : values.at) largest = greater(largest, magnitude(value) < kInfinity ? magnitude(value) : 0);
    UNROLL for (uint32 distance = 1; distance < kLanes; distance *= 2) {
      largest = greater(largest, from_lane<kLanes>(largest, thread() ^ distance));
    }
    Wide scale = bit_cast<Wide>(largest);
    Wide boost = scale < Wide(0x1p-64) ? Wide(0x1p64) : Wide(1);  // or the factor would overflow
    Wide factor = scale > 0 ? kSteps / (scale * boost) : 0;
    Elements<int8, kLength> codes;
    EACH_ELEMENT for (uint32 i = 0; i < kLength; ++i) {
      Wide value = values.at[i];
      int32 special = magnitude(value) > kInfinity ? kNanCode : value > 0 ? kInfinityCode : -kInfinityCode;
      codes.at[i] = magnitude(value) < kInfinity ? nearest_whole(product(product(value, boost), factor)) : special;
    }
    return {bit_cast<Codes>(codes), scale};
  }

  static DEVICE Values decode(const Coded& coded) {
    auto codes = bit_cast<Elements<int8, kLength>>(coded.codes);
    Values values;
    EACH_ELEMENT for (uint32 i = 0; i < kLength; ++i) {
      int32 code = codes.at[i];
      Bits scale = code == kNanCode ? kSignless : code == kInfinityCode || code == -kInfinityCode ? kInfinity : bit_cast<Bits>(coded.scale);
      values.at[i] = product(product(Wide(code), 1 / kSteps), bit_cast<Wide>(scale));
    }
    return values;
  }

  template <class Op, int Ranks> static DEVICE Coded reduce(const Coded (&operands)[Ranks]) {
    return encode(Reduction<Wide, Op>::template of_each<Values, Ranks>([&](int rank) { return decode(operands[rank]); }));
  }

 private:
  using Bits = If<sizeof(Wide) == 4, uint32, uint64>;
  static constexpr Wide kSteps = 126;
  static constexpr int32 kInfinityCode = 127, kNanCode = -128;
  static constexpr Bits kSignless = ~Bits(0) >> 1, kInfinity = Bits(sizeof(Wide) == 4 ? 0x7f800000 : 0x7ff0000000000000);

  static DEVICE Bits magnitude(Wide value) { return bit_cast<Bits>(value) & kSignless; }
};

}  // namespace allsum::collectives
