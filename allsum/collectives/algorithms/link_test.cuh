// The test of the links at start-up, with the same accesses as every algorithm: packets in the headers, stores,
// flags, and loads from a peer's memory. The output gets what each rank pushed here, and then what this rank pushed
// to each, as read back from there.
#pragma once

#include "collectives/algorithms/staged.cuh"

namespace allsum::collectives {

struct LinkTest : Staged {
  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    uint32 rank = group.rank();
    auto read = [&](Window window) {
      ROLLED for (uint32 peer = 0; peer < Group::kRanks; ++peer) {
        if (peer == rank) continue;
        Span pushed = call.receives[peer], returned = {call.input_bytes + pushed.offset, pushed.bytes};
        copy_slice(group.last_stage(rank, peer), call.output.slice(pushed, window));
        copy_slice(group.last_stage(peer, rank), call.output.slice(returned, window));
      }
    };
    return pipeline(group, call.windows(), [&](Window window) { push(group, call, window); }, read);
  }
};

}  // namespace allsum::collectives
