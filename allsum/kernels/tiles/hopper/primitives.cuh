// The PTX that only sm_90a has, by name: barriers, the copy engine (TMA) and the hand-over of registers.
#pragma once

#include "kernels/tiles/primitives.cuh"
#include "runtime/gpu_clock.cuh"

namespace allsum::tiles {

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
  // At this barrier's place in another block of the cluster.
  DEVICE void arrive_in(uint32 block, bool wanted) const {
    asm volatile(
        "{ .reg .pred p; .reg .b32 remote; setp.ne.u32 p, %2, 0;\n"
        "  @p mapa.shared::cluster.u32 remote, %0, %1; @p mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address),
        "r"(block), "r"(uint32(wanted))
        : "memory");
  }
  DEVICE void arrive_and_expect(uint32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // The phase also lasts until this thread's `copy_async` so far have landed. It counts as no arrival.
  DEVICE void expect_copies() const {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address) : "memory");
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

// Every thread of the cluster calls this, after which the blocks may use each other's new barriers.
DEVICE void share_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  cluster_arrive();
  cluster_wait();
}

// Lets the copy engine and the tensor cores see what this thread has stored in shared memory, or has waited for.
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

// ---- The copy engine

// A CUtensorMap of five axes, from tensor_map.py. What lies outside the array reads as zeros, and takes no writes.
struct alignas(64) TensorMap {
  uint64 opaque[16];
};

// Where a box starts along the axes after the columns.
struct Corner {
  int row, outer[3];
};

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// The cache policy of what is read only once: it is the first to leave L2.
DEVICE uint64 evict_first() {
  uint64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

#define ALLSUM_BOX "l"(&map), "r"(column), "r"(at.row), "r"(at.outer[0]), "r"(at.outer[1]), "r"(at.outer[2])

#define ALLSUM_LOAD "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define ALLSUM_INTO " [%6], [%0, {%1, %2, %3, %4, %5}], [%7]"

template <bool Once> DEVICE void load_box(uint32 address, const TensorMap& map, int column, Corner at, Barrier landed) {
  if constexpr (Once) {
    asm volatile(ALLSUM_LOAD ".L2::cache_hint" ALLSUM_INTO ", %8;" ::ALLSUM_BOX, "r"(address), "r"(landed.address),
                 "l"(evict_first())
                 : "memory");
  } else {
    asm volatile(ALLSUM_LOAD ALLSUM_INTO ";" ::ALLSUM_BOX, "r"(address), "r"(landed.address) : "memory");
  }
}

// Into each block of the cluster that has a bit in `blocks`, at the same address and barrier.
DEVICE void multicast_box(uint32 address, const TensorMap& map, int column, Corner at, Barrier landed, uint16 blocks) {
  asm volatile(ALLSUM_LOAD ".multicast::cluster" ALLSUM_INTO ", %8;" ::ALLSUM_BOX, "r"(address), "r"(landed.address),
               "h"(blocks)
               : "memory");
}
#undef ALLSUM_LOAD
#undef ALLSUM_INTO

DEVICE void prefetch_box(const TensorMap& map, int column, Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::ALLSUM_BOX);
}

DEVICE void send_box(const TensorMap& map, int column, Corner at, uint32 address) {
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

}  // namespace allsum::tiles
