// The few words in which every algorithm is written. gpu.cuh and cpu.cuh each define all of them:
//
//   thread(), block(), blocks(), kThreads     where this thread stands; a CPU rank is one block of one thread
//   kLanes, count_in_block                    the threads that move a run together, and a counter that a block shares
//   load<V>, store                            plain accesses of a Vector, a Payload or a Word
//   load_packet, store_packet                 relaxed accesses that another device may race with
//   load_acquire, store_release               flags that publish other data, as does acquire_packet
//   store_after_loads                         a flag that only says that the block has finished reading
//   load_relaxed, store_relaxed               words shared with the host
//   sync_block, all_threads, any_watcher      barriers and votes inside a block
//   is_watcher, for_watched_ranks             which peers' flags this thread writes and polls
//   product, nearest_whole                    arithmetic that must round alike on both
//   from_lane                                 a value of a neighbouring thread
//   Backoff, interrupted                      how to pause in a wait
//   await_previous_kernel, admit_next_kernel  overlap of consecutive launches
#pragma once

#include "runtime/numeric.cuh"

namespace allsum::collectives {

struct alignas(16) Vector {
  uint32 words[4];
};

// What a CPU's loops take at a time, so that the compiler can use its widest registers.
struct Line {
  uint32 words[16];
};

struct alignas(8) Payload {
  uint32 words[2];
};

struct Word {
  uint32 words[1];
};

// Only 8 aligned bytes are sure to cross a link whole, so each half has a round number of its own.
struct alignas(16) Packet {
  uint32 low, low_round, high, high_round;

  static DEVICE Packet of(Payload payload, uint32 round) { return {payload.words[0], round, payload.words[1], round}; }
  DEVICE bool is_from(uint32 round) const { return low_round == round && high_round == round; }
  DEVICE Payload payload() const { return {{low, high}}; }
};

struct PacketHalves {
  uint64 low, high;
};

// A rank's own array is touched once, so it leaves L2 first and the workspaces stay. What ranks share bypasses L1,
// which is not coherent.
enum class Use { kOnce, kShared };

template <class T> DEVICE constexpr T lesser(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE constexpr T greater(T a, T b) { return a < b ? b : a; }

}  // namespace allsum::collectives

#ifdef __CUDACC__
#include "collectives/algorithms/device/gpu.cuh"
#else
#include "collectives/algorithms/device/cpu.cuh"
#endif
