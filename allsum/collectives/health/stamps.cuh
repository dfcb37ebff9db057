// Kernels of one thread that count and time the calls which run no kernel of allsum's own, and read the GPU's clock.
#pragma once

#include "collectives/algorithms/device/timing.cuh"

namespace allsum::collectives {

__global__ void count_replay(uint64* replays) { atomicAdd(replays, 1); }

// Calls on different streams may overlap, so each remembers its place in the ring.
struct Stamp {
  Trace* trace;
  uint64* count;
  uint64 serial;  // 0 at the end of the call
};

__global__ void stamp_call(Stamp call) {
  uint64 time_ns = now_ns();
  if (call.serial) *call.count = atomicAdd(&call.trace->count, 1) + 1;
  Timing& timing = call.trace->timings[*call.count & call.trace->mask];
  if (call.serial) timing = {0, 0, 0, time_ns, call.serial, *call.count};
  else timing.end_ns = time_ns;
}

// `Header` of launch/trace_rings.py.
struct GpuClock {
  int64 offset_ns;  // what the host's clock is ahead of the GPU's
  uint64 probed_at_ns;
};

struct Probe {
  volatile GpuClock* clock;
  uint64 launched_at_ns;
};

// A kernel runs after its launch, so each gives a least offset, and the promptest comes within microseconds of the true
// one. An earlier probe counts for less as time passes, since the two clocks drift.
__global__ void probe_clock(Probe probe) {
  constexpr uint64 kNsPerDriftedNs = 20'000;
  int64 offset_ns = probe.launched_at_ns - now_ns();
  if (uint64 last_ns = probe.clock->probed_at_ns) {
    offset_ns = greater<int64>(offset_ns, probe.clock->offset_ns - (probe.launched_at_ns - last_ns) / kNsPerDriftedNs);
  }
  probe.clock->offset_ns = offset_ns;
  __threadfence_system();
  probe.clock->probed_at_ns = probe.launched_at_ns;
}

}  // namespace allsum::collectives
