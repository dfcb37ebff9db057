// The ballots of opening.py on a GPU. `vote` writes this rank's, and `tally` merges those that have arrived.
//
// When the final tally finds that ranks differ, it stops all of this communicator's later kernels, and tells the host.
// It then holds the stream until the host lets go, so that NCCL is not given transfers that would not meet.
#pragma once

#include "collectives/algorithms/device/timing.cuh"
#include "collectives/algorithms/device/workspace.cuh"

namespace allsum::collectives {

struct Ballot {
  uint64 digest[2], position, balance, differs, has_payload;
  uint64 least_time;  // of any rank in the last opening, in microseconds, above that rank's number: health/openings.py
};

constexpr int kRankBits = 20;

// In the GPU's memory, so that a replayed graph counts too.
struct Gate {
  uint64 stopped, calls, digest[2];
  uint64 opened_at_ns, last_opening_us;
};

// In pinned memory.
struct Dispute {
  uint64 call, digest[2], is_released;
  uint64 waited_for_us[1];  // one for each rank
};

struct VoteCall {
  Gate* gate;
  Ballot* target;
  uint64 bytes, digest[2], balance, rank;
};

KERNEL void vote(PARAMETERS VoteCall call) {
  for (uint64 word = thread(); word < call.bytes / sizeof(uint64); word += kThreads) reinterpret_cast<uint64*>(call.target)[word] = 0;
  sync_block();
  if (thread()) return;
  Gate& gate = *call.gate;
  gate.digest[0] = call.digest[0], gate.digest[1] = call.digest[1];
  *call.target = {{call.digest[0], call.digest[1]}, ++gate.calls, call.balance, gate.stopped, 0, gate.last_opening_us << kRankBits | call.rank};
  gate.opened_at_ns = now_ns();
}

struct TallyCall {
  Gate* gate;
  Dispute* dispute;
  char* channels;  // of the workspace through which this machine's ranks talk
  uint64 channel_bytes, channel_count;
  Ballot* target;
  uint32 count, is_final;
  const Ballot* ballots[16];  // `RADIX`
};

DEVICE void count_opening(Gate& gate, Dispute& dispute, uint64 least_time) {
  uint64 waited_us = gate.last_opening_us - (least_time >> kRankBits), *total = dispute.waited_for_us + least_time % (1 << kRankBits);
  gate.last_opening_us = (now_ns() - gate.opened_at_ns) / 1000;
  if (waited_us * 1000 > kLeastCountedNs) store_relaxed(total, load_relaxed(total) + waited_us);
}

KERNEL void tally(PARAMETERS TallyCall call) {
  if (thread()) return;
  Gate& gate = *call.gate;
  Ballot merged = {{gate.digest[0], gate.digest[1]}, gate.calls, 0, 0, 0, ~uint64(0)};
  ROLLED for (uint32 index = 0; index < call.count; ++index) {
    const Ballot& each = *call.ballots[index];
    merged.balance += each.balance;
    merged.least_time = lesser(merged.least_time, each.least_time);
    merged.differs |= each.differs | (each.position ^ merged.position);
    merged.differs |= (each.digest[0] ^ merged.digest[0]) | (each.digest[1] ^ merged.digest[1]);
  }
  *call.target = merged;
  if (call.is_final && !gate.stopped && !merged.differs) count_opening(gate, *call.dispute, merged.least_time);
  if (gate.stopped || !(merged.differs || (call.is_final && merged.balance))) return;

  // The machine's own kernels may start before the final tally.
  ROLLED for (uint64 index = 0; index < call.channel_count; ++index) {
    *reinterpret_cast<uint64*>(call.channels + index * call.channel_bytes + sizeof(Counters)) = 1;  // `Channel::failed`
  }
  if (!call.is_final) return;
  gate.stopped = 1;
  call.dispute->digest[0] = gate.digest[0], call.dispute->digest[1] = gate.digest[1];
  store_release(&call.dispute->call, gate.calls);
  for (Backoff backoff; !load_relaxed(&call.dispute->is_released);) backoff.pause();
}

}  // namespace allsum::collectives
