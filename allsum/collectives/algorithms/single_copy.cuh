// The direct algorithm for moving host arrays. Linux lets a process read a peer's ordinary memory, in one copy:
//
//   agree     Each header says where the receiver's span lies, and shows that it is ready.
//   read      Each rank reads its spans from the peers' inputs into its output.
//   barrier   No rank goes on while a peer still reads its input.
//
// A rank whose arrays do not allow that runs `Fallback` and sends no process. Then all the others run it too.
#pragma once

#include <sys/uio.h>
#include <unistd.h>

#include "collectives/algorithms/device/call.cuh"

namespace allsum::collectives {

template <class Fallback> struct SingleCopyMove : Algorithm {
  template <class Group, class Call> static void announce(Group& group, const Call& call) {
    uint64 process = getpid() * kShortcutValues + kSingleCopy;
    group.announce([&](uint32 peer) { return Note{process, bit_cast<uint64>(call.input.data + call.sends[peer].offset)}; });
  }

  template <class Group, class Call> static bool run(Group& group, const Call& call) {
    Note sources[Group::kRanks];
    if (!group.agree_and_read(sources)) return false;
    uint32 rank = group.rank();
    for (uint32 peer = 0; peer < Group::kRanks; ++peer) {
      if (peer != rank && sources[peer].first % kShortcutValues != kSingleCopy) return Fallback().run(group, call);
    }

    auto target = [&](uint32 peer) { return call.output.data + call.receives[peer].offset; };
    for (uint32 step = 1; step < Group::kRanks; ++step) {
      uint32 peer = (rank + step) % Group::kRanks;
      // A read fails when the peer has died, and the wait then says so.
      auto missing = [&] { return read(sources[peer], target(peer), call.receives[peer].bytes) ? 0 : only(peer); };
      if (!group.wait(missing)) return false;
    }
    group.arrive();
    const char* own = call.input.data + call.sends[rank].offset;
    if (own != target(rank) && call.sends[rank].bytes) copy_bytes(target(rank), own, call.receives[rank].bytes);
    return group.await_peers() || group.retract_arrival();
  }

 private:
  static bool read(Note source, char* target, uint64 bytes) {
    for (uint64 done = 0; done < bytes;) {  // one call reads at most 2 GiB
      iovec ours = {target + done, bytes - done}, theirs = {bit_cast<char*>(source.second + done), bytes - done};
      ssize_t count = process_vm_readv(source.first / kShortcutValues, &ours, 1, &theirs, 1, 0);
      if (count <= 0) return false;
      done += count;
    }
    return true;
  }
};

}  // namespace allsum::collectives
