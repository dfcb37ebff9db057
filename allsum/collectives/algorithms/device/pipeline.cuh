// The steps of an algorithm that moves windows through the workspace in phases, with a barrier between two.
#pragma once

#include "collectives/algorithms/device/call.cuh"

namespace allsum::collectives {

// Each phase takes the window before that of the phase before it. The last goes first.
template <class Phase, class... Later> DEVICE void run_lagging(int64 position, Windows windows, Phase phase, Later... later) {
  position -= windows.stride();
  if constexpr (sizeof...(Later) > 0) run_lagging(position, windows, later...);
  if (uint64(position) < windows.longest_bytes) phase(Window{uint64(position), windows.bytes});
}

// A phase reads what ranks wrote in the phase before, for the same window. The first writes no output.
//
// Within one memory, a block finishes a window before it starts the next, so that the slots in use stay in cache.
// Across a link, all phases share one barrier, each on a window of its own. And the first runs while that barrier is
// under way, so the link stays busy. That takes the third set of slots.
template <class Group, class First, class... Later> DEVICE bool pipeline(Group& group, Windows windows, First first, Later... later) {
  if constexpr (!Group::Geometry::kIsLinked) {
    return for_windows(windows, [&](Window window) {
      first(window);
      return ((group.barrier() && (later(window), true)) && ...);
    });
  } else {
    if (windows.start() >= windows.longest_bytes) return true;
    uint64 end = windows.longest_bytes + sizeof...(Later) * windows.stride();
    ROLLED for (uint64 position = windows.start(); position < end; position += windows.stride()) {
      bool has_begun = position > windows.start();
      if (has_begun) sync_block(), group.arrive();
      if (position < windows.longest_bytes) first(Window{position, windows.bytes});
      if (has_begun && !group.await_peers()) return false;
      run_lagging(position, windows, later...);
    }
    return true;
  }
}

// Where a rank puts what every rank is to read in the next phase. Between GPUs it writes a copy to each, or to `Only`.
// Otherwise reading costs no more than writing, so it writes one copy, in its own slot.
template <int Only = -1, class Group> DEVICE auto publication(const Group& group) {
  if constexpr (Group::Geometry::kPath != Path::kPeer) {
    return group.next_stage(group.rank() ^ is_pair_of_cores<typename Group::Geometry>, group.rank());
  } else if constexpr (Only >= 0) {
    return group.next_stage(Only, group.rank(), kResults);
  } else {
    return copies<Group::kRanks>([&group](int peer) { return group.next_stage(peer, group.rank(), kResults); });
  }
}

template <class Group> DEVICE Slot published_by(const Group& group, uint32 owner) {
  if constexpr (Group::Geometry::kPath == Path::kPeer) return group.last_stage(group.rank(), owner, kResults);
  else return group.last_stage(owner ^ is_pair_of_cores<typename Group::Geometry>, owner);
}

}  // namespace allsum::collectives
