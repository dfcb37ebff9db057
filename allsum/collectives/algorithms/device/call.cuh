// The parameters of a collective, and the kernel that runs any algorithm on them. selection.py packs them.
#pragma once

#include "collectives/algorithms/device/group.cuh"

namespace allsum::collectives {

// Blocks take the windows of a span in turn.
struct Windows {
  uint64 longest_bytes;  // of any span
  uint32 bytes;

  DEVICE uint64 start() const { return uint64(block()) * bytes; }
  DEVICE uint64 stride() const { return uint64(blocks()) * bytes; }
};

template <class Input, class Output> struct Operands {
  Input input;
  Output output;
};

template <class G, class Input, class Output> struct Call : Operands<Input, Output>, Extent {
  using Geometry = G;
  static constexpr int kRanks = G::kRanks;

  Membership<G> membership;
  Span sends[kRanks];     // the part of the input that goes to each rank
  Span receives[kRanks];  // the part of the output that comes from each rank

  DEVICE Windows windows() const { return {longest_bytes, window_bytes}; }
  DEVICE auto outgoing(uint32 peer, Window window) const { return this->input.slice(sends[peer], window); }
  DEVICE auto incoming(uint32 peer, Window window) const { return this->output.slice(receives[peer], window); }
};

// Stops, and returns false, when `step` does.
template <class Step> DEVICE bool for_windows(Windows windows, Step step) {
  ROLLED for (uint64 position = windows.start(); position < windows.longest_bytes; position += windows.stride()) {
    if (!step(Window{position, windows.bytes})) return false;
  }
  return true;
}

// An algorithm has `run`, and may replace these.
struct Algorithm {
  template <class Call> static DEVICE const Signature& signature(const Call& call) { return call.signature; }
  // Start loads that need no round number, so that they travel while it does.
  template <class Call> DEVICE void preload(const Call&) {}
  template <class Group, class Call> static DEVICE void announce(Group& group, const Call&) { group.announce(); }
};

template <class Algorithm, class Call> KERNEL void collective(PARAMETERS Call call) {
  await_previous_kernel();
  const Signature& signature = Algorithm::signature(call);
  Group<typename Call::Geometry> group(call.membership, signature);
  Algorithm algorithm;
  algorithm.preload(call);
  if (!group.may_start()) return;
  algorithm.announce(group, call);
  if (algorithm.run(group, call)) group.leave();
}

}  // namespace allsum::collectives
