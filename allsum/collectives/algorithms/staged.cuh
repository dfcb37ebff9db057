// Staged algorithms, for large arrays that peers cannot address. Windows flow through a workspace that is small
// enough to stay in cache, whatever the message. Each is a few of these phases, with a barrier between two:
//
//   push     Copy each peer's span into our slot in its workspace.
//   reduce   Combine our own span with what the peers pushed.
//   pull     Copy what each rank holds in its own slot to the output.
#pragma once

#include "collectives/algorithms/device/call.cuh"
#include "collectives/algorithms/device/reduction.cuh"
#include "collectives/algorithms/device/slices.cuh"

namespace allsum::collectives {

struct Staged : Algorithm {
 protected:
  template <class Group, class Call> static DEVICE void push(Group& group, const Call& call, Window window) {
    copy_slices<Group::kRanks>(
        window.bytes, [&](int peer) { return unless(peer == group.rank(), call.outgoing(peer, window)); },
        [&](int peer) { return group.next_stage(peer, group.rank()); });
  }

  template <class Reduction, class Group, class Call, class Use>
  static DEVICE void reduce(Group& group, const Call& call, Window window, Use use) {
    uint32 rank = group.rank();
    auto own = call.outgoing(rank, window);
    auto pushed = group.last_stages();
    auto operand = [&](int sender, uint32 at, auto& value) {
      if (sender == rank) load_into(value, own, at);
      else load_into(value, pushed(sender), at);
    };
    reduce_slices<Reduction, Group::kRanks>(own.bytes, operand, use);
  }

  template <class Group, class Call> static DEVICE void pull(Group& group, const Call& call, Window window, bool own_too) {
    copy_slices<Group::kRanks>(
        window.bytes, [&](int owner) { return group.last_stage(owner, owner); },
        [&](int owner) { return unless(owner == group.rank() && !own_too, call.incoming(owner, window)); });
  }

  template <class Group, class Call> static DEVICE bool move(Group& group, const Call& call, Window window) {
    uint32 rank = group.rank();
    push(group, call, window);
    if (!group.barrier()) return false;
    copy_slices<Group::kRanks>(
        window.bytes, [&](int sender) { return group.last_stage(rank, sender); },
        [&](int sender) { return unless(sender == rank, call.incoming(sender, window)); });
    copy_slice(call.outgoing(rank, window), call.incoming(rank, window));
    return true;
  }
};

// all_reduce, and reduce, where only the root has spans to receive.
template <class Reduction> struct StagedAllReduce : Staged {
  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    return for_windows(call.longest_bytes, call.window_bytes, [&](Window window) {
      push(group, call, window);
      if (!group.barrier()) return false;
      auto output = call.incoming(group.rank(), window);
      Slot published = group.next_stage(group.rank(), group.rank());
      reduce<Reduction>(group, call, window, [&](uint32 at, auto result) {
        published.store(at, result);
        if (output.bytes) output.store(at, result);
      });
      if (!group.barrier()) return false;
      pull(group, call, window, false);
      return true;
    });
  }
};

// all_reduce between two processor cores. Each lends the other a slot with its operands, and gets it back with the
// results in their place, so a cache line moves between the cores once each way.
template <class Reduction> struct LendingAllReduce : Algorithm {
  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    static_assert(Group::kRanks == 2);
    uint32 rank = group.rank(), peer = 1 - rank;
    Slot lent = group.loan(rank), borrowed = group.loan(peer);
    return for_windows(call.longest_bytes, call.window_bytes, [&](Window window) {
      copy_slice(call.outgoing(peer, window), lent);
      if (!group.barrier()) return false;
      auto input = call.outgoing(rank, window);
      auto output = call.incoming(rank, window);
      auto operand = [&](int sender, uint32 at, auto& value) {
        if (sender == rank) load_into(value, input, at);
        else load_into(value, borrowed, at);
      };
      reduce_slices<Reduction, 2>(input.bytes, operand, [&](uint32 at, auto result) {
        borrowed.store(at, result);
        output.store(at, result);
      });
      if (!group.barrier()) return false;
      copy_slice(lent, call.incoming(peer, window));
      return true;
    });
  }
};

template <class Reduction> struct StagedReduceScatter : Staged {
  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    return for_windows(call.longest_bytes, call.window_bytes, [&](Window window) {
      push(group, call, window);
      if (!group.barrier()) return false;
      auto output = call.incoming(group.rank(), window);
      reduce<Reduction>(group, call, window, [&](uint32 at, auto result) { output.store(at, result); });
      return true;
    });
  }
};

// all_gather, where each rank fills its own slot, and broadcast, where the root fills every rank's with one piece.
// So the root sends each byte once, however many ranks there are.
struct StagedSpread : Staged {
  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    return for_windows(call.longest_bytes, call.window_bytes, [&](Window window) {
      copy_slices<Group::kRanks>(
          window.bytes, [&](int owner) { return call.outgoing(owner, window); },
          [&](int owner) { return group.next_stage(owner, owner); });
      if (!group.barrier()) return false;
      pull(group, call, window, true);
      return true;
    });
  }
};

// gather, scatter and all_to_all.
struct StagedMove : Staged {
  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    return for_windows(call.longest_bytes, call.window_bytes, [&](Window window) { return move(group, call, window); });
  }
};

// all_to_all with counts. No rank knows the others' counts, so each note says how much the sender has for this
// receiver, and its longest span. A receiver that expects otherwise never enters the first barrier, so no rank writes.
struct StagedUnevenMove : Staged {
  static constexpr uint32 kWindowStepBytes = 512;

  template <class Group, class Call> static DEVICE void announce(Group& group, const Call& call) {
    group.announce([&](uint32 peer) { return Note{call.sends[peer].bytes, call.longest_bytes}; });
  }

  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    BLOCK_SHARED Note notes[Group::kRanks];
    if (thread() == 0) notes[group.rank()] = {call.sends[group.rank()].bytes, call.longest_bytes};
    if (!group.agree_and_read(notes)) return false;
    uint64 longest_bytes = 1;  // even a call that moves nothing takes the barrier
    ROLLED for (int sender = 0; sender < Group::kRanks; ++sender) {
      uint64 sent = notes[sender].first, expected = call.receives[sender].bytes;
      if (sent != expected) return thread() == 0 && group.fail_pair(kCountsMismatch, sender, {sent}, {expected});
      longest_bytes = greater(longest_bytes, notes[sender].second);
    }
    uint64 share_bytes = (longest_bytes / blocks() / kWindowStepBytes + 1) * kWindowStepBytes;
    uint32 window_bytes = lesser<uint64>(share_bytes, Call::Geometry::kStageBytes);
    return for_windows(longest_bytes, window_bytes, [&](Window window) { return move(group, call, window); });
  }
};

}  // namespace allsum::collectives
