// How the warps of a block work together. The first four load, and each later group of four computes.
#pragma once

#include "kernels/tiles/hopper/tiles.cuh"

namespace allsum::tiles {

// Stages of shared memory, which loading warps fill and computing warps use, in turn. Each warp has its own copy.
template <int Stages> struct Ring {
  static constexpr int kBytes = 2 * Stages * Barrier::kBytes;
  uint32 address;
  uint32 stage = 0, parity = 0;

  DEVICE Barrier full() const { return {address + stage * Barrier::kBytes}; }
  DEVICE Barrier empty() const { return {address + (Stages + stage) * Barrier::kBytes}; }

  DEVICE void advance() {
    stage = stage + 1 == Stages ? 0 : stage + 1;
    parity ^= stage == 0;
  }

  DEVICE void create(int filling_warps, int using_warps) const {
    UNROLL for (uint32 each = 0; each < Stages; ++each) {
      Ring{address, each}.full().create(filling_warps);
      Ring{address, each}.empty().create(using_warps);
    }
  }

  DEVICE void wait_until_full() const { full().wait(parity); }

  DEVICE void release(bool wanted = true) {
    empty().arrive(wanted && lane() == 0);
    if (wanted) advance();
  }

  // A loading warp outlives the others, so this one deadline covers every wait of the block. It also counts polls,
  // because the clock runs on while a debugger or another process has the GPU.
  DEVICE void wait_until_empty() const {
    constexpr uint64 kPatienceNanoseconds = 5'000'000'000;
    constexpr uint32 kFewestPolls = 1024;
    if (Stages == 1) return empty().wait(parity ^ 1);  // which takes a whole work, however long that is
    uint64 start = 0;
    for (uint32 polls = 0; !empty().has_ended(parity ^ 1); ++polls) {
      if (polls == kFewestPolls) start = now_ns();
      if (polls > 2 * kFewestPolls && now_ns() - start > kPatienceNanoseconds) __trap();
    }
  }

  // One lane calls `load(stage, landed)`, which must start copies of exactly `bytes`.
  template <class Load> DEVICE void fill(uint32 bytes, Load load) {
    wait_until_empty();
    if (is_elected()) {
      full().arrive_and_expect(bytes);
      load(stage, full());
    }
    advance();
  }

  // The same, where every lane calls `load`.
  template <class Load> DEVICE void fill_together(uint32 bytes, Load load) {
    wait_until_empty();
    if (is_elected()) full().arrive_and_expect(bytes);
    __syncwarp();
    load(stage, full());
    __syncwarp();
    advance();
  }

  // Every lane calls `copy(stage)`, which uses `copy_async`. Whoever gives that to the tensor cores must publish it.
  template <class Copy> DEVICE void fill_by_lanes(Copy copy) {
    wait_until_empty();
    copy(stage);
    full().expect_copies();
    __syncwarp();
    full().arrive(lane() == 0);
    advance();
  }

  // In place of `fill`, by each warp that has stored its share of the stage.
  DEVICE void announce() {
    publish_shared();
    __syncwarp();
    full().arrive(lane() == 0);
    advance();
  }

  DEVICE void drain() {
    ROLLED for (int each = 0; each < Stages; ++each) {
      wait_until_empty();
      advance();
    }
  }
};

DEVICE int computing_warp() { return warp() - 4; }

// The groups start their products in rotation, so that one's exponentials run beside another's products.
template <int Groups> struct Turns {
  int group;

  DEVICE Turns(int group) : group(group) {
    if (group == Groups - 1) pass();
  }
  DEVICE void wait() const {
    if constexpr (Groups > 1) sync_at<2 * kGroupThreads>(1 + group);
  }
  DEVICE void pass() const {
    if constexpr (Groups > 1) pass_by<2 * kGroupThreads>(group == Groups - 1 ? 1 : 2 + group);
  }
};

// Runs `load()` or `compute()`. The loading warps keep `LoadRegisters`, and hand the rest of theirs to the others.
// A second loading group comes after the computing ones.
template <int Groups, int LoadRegisters, int Loaders = 1, class Load, class Compute>
DEVICE void specialise(Load load, Compute compute) {
  constexpr int kAll = Groups + Loaders, kAtLaunch = 512 / kAll / 8 * 8;
  constexpr bool kHandsOver = kAll > 2;  // two groups already have all that a thread can use
  if (computing_warp() < 0 || (Loaders > 1 && computing_warp() >= 4 * Groups)) {
    if constexpr (kHandsOver) shed_registers<LoadRegisters>();
    load();
  } else {
    if constexpr (kHandsOver) gain_registers<(kAtLaunch * kAll - Loaders * LoadRegisters) / Groups / 8 * 8>();
    compute();
  }
}

}  // namespace allsum::tiles
