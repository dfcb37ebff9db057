// How a kernel tells the host whom it waited for, and for a trace when it ran. A call that neither waits long nor is
// traced touches none of this memory, which on a GPU lies across PCIe.
#pragma once

#include "collectives/algorithms/device/parameters.cuh"
#include "collectives/algorithms/device/vocabulary.cuh"

#ifdef __CUDACC__
#include "runtime/gpu_clock.cuh"
#endif

namespace allsum::collectives {

#ifndef __CUDACC__
inline uint64 now_ns() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * uint64(1'000'000'000) + time.tv_nsec;
}
#endif

#ifdef ALLSUM_UNCOUNTED  // for the benchmark of what all this costs
constexpr bool kCounts = false;
#else
constexpr bool kCounts = true;
#endif

// A wait is timed from this poll on, a few microseconds in. Ranks that arrive together need fewer.
constexpr uint32 kFirstTimedPoll = kOnGpu ? 8 : 48;
// Adding to a total takes a GPU a trip to the host's memory, which is not worth it for less.
constexpr uint64 kLeastCountedNs = kOnGpu ? 20'000 : 0;

DEVICE Timing& current_timing(const Trace& trace) { return trace.timings[trace.count & trace.mask]; }

// The thread that stamps a call. It is no watcher, and small messages give its warp no data.
DEVICE bool is_timekeeper() { return kCounts && kOnGpu && block() == 0 && thread() == kThreads - 64; }

DEVICE void stamp_start(Trace& trace, uint64 serial) {
  uint64 start_ns = now_ns();
  Trace next = {trace.timings, trace.mask, trace.count + 1, 0};
  trace = next;
  current_timing(next) = {0, 0, 0, start_ns, serial, next.count};
}

DEVICE void note_start(const Place& place) {
  if (place.trace) stamp_start(*place.trace, place.serial);
  if (place.replays) store_relaxed(place.replays, load_relaxed(place.replays) + 1);
}

DEVICE void stamp_end(const Trace& trace) { store_relaxed(&current_timing(trace).end_ns, now_ns()); }

// The ranks of `last` came together, and share the blame.
template <int Ranks> DEVICE void count_wait(Status& status, Trace* trace, RankSet last, uint64 waited_ns) {
  uint32 sharers = 0, highest = 0;
  ROLLED for (uint32 peer = 0; peer < Ranks; ++peer) {
    if (last >> peer & 1) ++sharers, highest = peer;
  }
  ROLLED for (uint32 peer = 0; peer < Ranks && waited_ns >= kLeastCountedNs; ++peer) {
    uint64* total_ns = &status.waited_for_ns[peer];
    if (last >> peer & 1) store_relaxed(total_ns, load_relaxed(total_ns) + uint64(float(waited_ns) * (1.0f / sharers)));
  }
  if (!trace) return;
  store_relaxed(&current_timing(*trace).last_rank, sharers == 1 ? highest + 1 : 0);
  store_relaxed(&current_timing(*trace).waited_ns, trace->waited_ns += waited_ns);
}

// For all watchers together, each with how often it polled and whom it missed last. Returns the ranks that came last
// of all to one of the watchers that missed them, and nothing to the others.
template <int Ranks> DEVICE RankSet last_to_arrive(uint32 polls, RankSet missed) {
  if constexpr (!kOnGpu) return missed;
  ROLLED for (uint32 bit = 1u << 31; bit; bit >>= 1) {
    if (any_watcher(missed && polls & bit) && !(polls & bit)) missed = 0;
  }
  RankSet last = 0;
  UNROLL for (uint32 peer = 0; peer < Ranks; ++peer) last |= RankSet(any_watcher(missed >> peer & 1)) << peer;
  return missed & last & -last ? last : 0;
}

}  // namespace allsum::collectives
