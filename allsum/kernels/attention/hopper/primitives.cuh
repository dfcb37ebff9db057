// The PTX that only sm_90a has, by name: barriers, the copy engine (TMA) and the hand-over of registers.
#pragma once

#include "kernels/attention/primitives.cuh"
#include "runtime/gpu_clock.cuh"

namespace allsum::attention::hopper {

// ---- Warps

DEVICE bool is_elected() {
  uint32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

template <int Count> DEVICE void shed_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count)); }
template <int Count> DEVICE void gain_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count)); }

// Barrier 0 is that of `sync_block`.
template <int Threads> DEVICE void sync_at(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(Threads) : "memory");
}
template <int Threads> DEVICE void pass_by(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(Threads) : "memory");
}

// ---- Barriers in shared memory. A phase ends once all arrivals, and all the bytes that they announced, have come.

struct Barrier {
  static constexpr int kBytes = 8;
  uint32 address;

  DEVICE void create(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  DEVICE void arrive(bool wanted) const {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(address),
                 "r"(uint32(wanted))
                 : "memory");
  }
  DEVICE void arrive_and_expect(uint32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // A new barrier counts as having ended a phase of parity 1.
  DEVICE bool has_ended(uint32 parity) const {
    uint32 ended;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(address), "r"(parity)
                 : "memory");
    return ended;
  }
  // For a whole warp. Saying that it branches as one lets the compiler keep descriptors in the warp's own registers.
  DEVICE void wait(uint32 parity) const {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra.uni again; }"
                 :
                 : "r"(address), "r"(parity)
                 : "memory");
  }
};

// Lets the copy engine and the tensor cores see what this thread has stored in shared memory.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The inverse of `load_matrices<false>`.
DEVICE void store_matrices(uint32 address, Words<4> m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(m.at[0]),
               "r"(m.at[1]), "r"(m.at[2]), "r"(m.at[3])
               : "memory");
}

// Four values as e4m3, the first in the lowest byte.
DEVICE uint32 narrow_to_float8(const float* values) {
  uint32 word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
  return word;
}

DEVICE Words<2> load_or_zeros(const void* source, bool present) {
  Words<2> words = {};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.u32 {%0, %1}, [%2]; }"
               : "+r"(words.at[0]), "+r"(words.at[1])
               : "l"(source), "r"(uint32(present)));
  return words;
}

// ---- The copy engine

// A CUtensorMap of five axes, from tensor_map.py. What lies outside the array reads as zeros, and takes no writes.
struct alignas(64) TensorMap {
  uint64 opaque[16];
};

struct Corner {
  int row, head, batch, laps;
};

#define ALLSUM_BOX "l"(&map), "r"(column), "r"(corner.row), "r"(corner.head), "r"(corner.batch), "r"(corner.laps)

DEVICE void load_box(uint32 address, const TensorMap& map, int column, Corner corner, Barrier landed) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%6], [%0, {%1, %2, %3, %4, %5}], [%7];" ::ALLSUM_BOX,
      "r"(address), "r"(landed.address)
      : "memory");
}

DEVICE void prefetch_box(const TensorMap& map, int column, Corner corner) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::ALLSUM_BOX);
}

DEVICE void send_box(const TensorMap& map, int column, Corner corner, uint32 address) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];" ::ALLSUM_BOX,
               "r"(address)
               : "memory");
}
#undef ALLSUM_BOX

DEVICE void load_bytes(uint32 address, const void* source, uint32 bytes, Barrier landed) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(address),
               "l"(source), "r"(bytes), "r"(landed.address)
               : "memory");
}

DEVICE void commit_sends() { asm volatile("cp.async.bulk.commit_group;"); }
// Until the copy engine has read all that this thread committed.
DEVICE void wait_for_sends() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

}  // namespace allsum::attention::hopper
