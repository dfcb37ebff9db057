// Compares calls on a GPU. For the ballots of opening.py, `vote` writes this rank's, and `tally` merges those that have
// arrived. For the envelopes of messages.py, `seal` writes the sender's, and `check` reads it on the receiver.
//
// A kernel that finds a difference stops all of this communicator's later kernels, and tells the host. It then holds
// the stream until the host lets go, so that NCCL is not given transfers that would not meet.
#pragma once

#include "collectives/algorithms/device/timing.cuh"
#include "collectives/algorithms/device/workspace.cuh"

namespace allsum::collectives {

struct Ballot {
  uint64 digest[2], position, balance, differs, has_payload;
  uint64 least_time;  // of any rank in the last opening, in microseconds, above that rank's number: health/openings.py
};

constexpr int kRankBits = 20;

// An envelope is a ballot at this position. Its digest is the message's signature, and its balance the sender.
constexpr uint64 kMessage = ~uint64(0);

// In the GPU's memory, so that a replayed graph counts too.
struct Gate {
  uint64 stopped, calls, digest[2];
  uint64 opened_at_ns, last_opening_us;
};

// In pinned memory.
struct Dispute {
  uint64 call, is_released, sender;
  Ballot own, arrived;
  uint64 waited_for_us[1];  // one for each rank
};

struct Brake {
  Gate* gate;
  Dispute* dispute;
  char* channels;  // of the workspace through which this machine's ranks talk
  uint64 channel_bytes, channel_count;

  DEVICE void stop_channels() const {
    ROLLED for (uint64 index = 0; index < channel_count; ++index) {
      *reinterpret_cast<uint64*>(channels + index * channel_bytes + sizeof(Counters)) = 1;  // `ChannelState::failed`
    }
  }

  DEVICE void hold(uint64 call, const Ballot& own, const Ballot& arrived, uint64 sender) const {
    stop_channels();
    gate->stopped = 1;
    dispute->sender = sender, dispute->own = own, dispute->arrived = arrived;
    store_release(&dispute->call, call);
    for (Backoff backoff; !load_relaxed(&dispute->is_released);) backoff.pause();
  }
};

struct VoteCall {
  Gate* gate;
  Ballot* target;
  uint64 bytes, digest[2], balance, rank;
  const uint64* later_digest;  // null, or where the host keeps one that was not known at the launch
};

KERNEL void vote(PARAMETERS VoteCall call) {
  for (uint64 word = thread(); word < call.bytes / sizeof(uint64); word += kThreads) reinterpret_cast<uint64*>(call.target)[word] = 0;
  sync_block();
  if (thread()) return;
  Gate& gate = *call.gate;
  gate.digest[0] = call.later_digest ? load_relaxed(call.later_digest) : call.digest[0];
  gate.digest[1] = call.later_digest ? load_relaxed(call.later_digest + 1) : call.digest[1];
  *call.target = {{gate.digest[0], gate.digest[1]}, ++gate.calls, call.balance, gate.stopped, 0, gate.last_opening_us << kRankBits | call.rank};
  gate.opened_at_ns = now_ns();
}

struct TallyCall {
  Brake brake;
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
  Gate& gate = *call.brake.gate;
  Ballot merged = {{gate.digest[0], gate.digest[1]}, gate.calls, 0, 0, 0, ~uint64(0)};
  ROLLED for (uint32 index = 0; index < call.count; ++index) {
    const Ballot& each = *call.ballots[index];
    if (each.position == kMessage && !gate.stopped) call.brake.hold(gate.calls, merged, each, each.balance);
    merged.balance += each.balance;
    merged.least_time = lesser(merged.least_time, each.least_time);
    merged.differs |= each.differs | (each.position ^ merged.position);
    merged.differs |= (each.digest[0] ^ merged.digest[0]) | (each.digest[1] ^ merged.digest[1]);
  }
  *call.target = merged;
  if (call.is_final && !gate.stopped && !merged.differs) count_opening(gate, *call.brake.dispute, merged.least_time);
  if (gate.stopped || !(merged.differs || (call.is_final && merged.balance))) return;
  if (call.is_final) call.brake.hold(gate.calls, merged, merged, 0);
  else call.brake.stop_channels();  // the machine's own kernels may start before the final tally
}

struct EnvelopeCall {
  Brake brake;
  uint64 serial, count;
  struct {
    Ballot* envelope;
    uint64 signature[2], sender;
  } messages[16];
};

KERNEL void seal(PARAMETERS EnvelopeCall call) {
  if (thread()) return;
  ROLLED for (uint32 index = 0; index < call.count; ++index) {
    const auto& each = call.messages[index];
    *each.envelope = {{each.signature[0], each.signature[1]}, kMessage, each.sender, call.brake.gate->stopped};
  }
}

KERNEL void check(PARAMETERS EnvelopeCall call) {
  if (thread()) return;
  ROLLED for (uint32 index = 0; index < call.count && !call.brake.gate->stopped; ++index) {
    const auto& each = call.messages[index];
    const Ballot own = {{each.signature[0], each.signature[1]}, kMessage, each.sender}, &arrived = *each.envelope;
    const uint64 differs = (arrived.digest[0] ^ own.digest[0]) | (arrived.digest[1] ^ own.digest[1]);
    if (differs || arrived.differs || arrived.position != kMessage) call.brake.hold(call.serial, own, arrived, each.sender);
  }
}

}  // namespace allsum::collectives
