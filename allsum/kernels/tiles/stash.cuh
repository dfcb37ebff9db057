// Holds an accumulator that a kernel needs seldom, and has too few registers for.
#pragma once

#include "kernels/tiles/tiles.cuh"

namespace allsum::tiles {

// Of a thread's vectors of four floats, the first `InRegisters` stay there and the next `InShared` go to its warp's
// shared memory. The rest go to local memory, whose stores are several times slower.
template <int Rows, int Columns, int InRegisters = 0, int InShared = 0> class Stash {
  static constexpr int kPerRow = Columns / 16, kCount = Rows / 8 * kPerRow, kFirstLocal = InRegisters + InShared;

 public:
  static constexpr int kSharedBytes = 32 * sizeof(Words<4>) * InShared;

  // A variable of its own, because all of an object goes to local memory once any of it does.
  struct Overflow {
    Words<4> vectors[kCount > kFirstLocal ? kCount - kFirstLocal : 1];
  };

  DEVICE Stash(Overflow& overflow, uint32 shared = 0)
      : shared_(shared), local_(kCount > kFirstLocal ? __cvta_generic_to_local(&overflow) : 0) {}

  DEVICE void put(const Accumulator<Rows, Columns>& values) {
    const uint32 shared = own_shared();
    UNROLL for (int i = 0; i < kCount; ++i) {
      Words<4> vector;
      UNROLL for (int c = 0; c < 4; ++c) vector.at[c] = bit_cast<uint32>(values.at[i / kPerRow][i % kPerRow * 4 + c]);
      if (i < InRegisters) registers_[i] = vector;
      else if (i < kFirstLocal) store_shared(in_shared(shared, i), vector);
      else store_local(in_local(i), vector);
    }
  }

  // Each of `values` becomes `combine(what was put there, that value, its r)`. The slowest loads start first.
  template <class Combine> DEVICE void combine_into(Accumulator<Rows, Columns>& values, Combine combine) const {
    const uint32 shared = own_shared();
    UNROLL for (int i = kCount - 1; i >= 0; --i) {
      const Words<4> vector = i < InRegisters   ? registers_[i]
                              : i < kFirstLocal ? load_shared_vector(in_shared(shared, i))
                                                : load_local_vector(in_local(i));
      float* own = values.at[i / kPerRow] + i % kPerRow * 4;
      UNROLL for (int c = 0; c < 4; ++c) own[c] = combine(bit_cast<float>(vector.at[c]), own[c], i / kPerRow);
    }
  }

 private:
  DEVICE uint32 own_shared() const { return afresh(shared_ + sizeof(Words<4>) * lane()); }
  static DEVICE uint32 in_shared(uint32 own, int i) { return own + 32 * sizeof(Words<4>) * (i - InRegisters); }
  DEVICE uint32 in_local(int i) const { return local_ + sizeof(Words<4>) * (i - kFirstLocal); }

  Words<4> registers_[InRegisters ? InRegisters : 1] = {};
  uint32 shared_, local_;
};

}  // namespace allsum::tiles
