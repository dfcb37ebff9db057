// Staged algorithms, for large arrays that peers cannot address. Windows flow through a workspace that is small
// enough to stay in cache, whatever the message. Each is a pipeline of a few of these phases:
//
//   push      Copy each peer's span into our slot in its workspace.
//   reduce    Combine our own span with what the peers pushed, and perhaps publish the result.
//   collect   Copy what each peer has published to the output.
//   deliver   Copy what each peer has pushed to the output.
#pragma once

#include "collectives/algorithms/device/pipeline.cuh"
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

  template <class Group, class Call, class Skips> static DEVICE void collect(Group& group, const Call& call, Window window, Skips skips) {
    copy_slices<Group::kRanks>(
        window.bytes, [&](int owner) { return published_by(group, owner); },
        [&](int owner) { return unless(skips(owner), call.incoming(owner, window)); });
  }

  template <class Group, class Call> static DEVICE void collect(Group& group, const Call& call, Window window) {
    collect(group, call, window, [&](int owner) { return owner == group.rank(); });
  }

  template <class Group, class Call> static DEVICE bool move(Group& group, const Call& call, Windows windows) {
    auto deliver = [&](Window window) {
      uint32 rank = group.rank();
      copy_slices<Group::kRanks>(
          window.bytes, [&](int sender) { return group.last_stage(rank, sender); },
          [&](int sender) { return unless(sender == rank, call.incoming(sender, window)); });
      copy_slice(call.outgoing(rank, window), call.incoming(rank, window));
    };
    return pipeline(group, windows, [&](Window window) { push(group, call, window); }, deliver);
  }
};

// all_reduce, and reduce, where only the root has spans to receive.
template <class Reduction, int Root = -1> struct StagedAllReduce : Staged {
  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    auto reduce_and_publish = [&](Window window) {
      auto output = call.incoming(group.rank(), window);
      auto published = publication<Root>(group);
      reduce<Reduction>(group, call, window, [&](uint32 at, auto result) {
        published.store(at, result);
        if (output.bytes) output.store(at, result);
      });
    };
    return pipeline(
        group, call.windows(), [&](Window window) { push(group, call, window); }, reduce_and_publish,
        [&](Window window) { collect(group, call, window); });
  }
};

// all_reduce between two processor cores. Each lends the other a slot with its operands, and gets it back with the
// results in their place, so a cache line moves between the cores once each way.
template <class Reduction> struct LendingAllReduce : Algorithm {
  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    static_assert(is_pair_of_cores<typename Group::Geometry>);
    uint32 rank = group.rank(), peer = 1 - rank;
    Slot lent = group.loan(rank), borrowed = group.loan(peer);
    auto reduce = [&](Window window) {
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
    };
    return pipeline(
        group, call.windows(), [&](Window window) { copy_slice(call.outgoing(peer, window), lent); }, reduce,
        [&](Window window) { copy_slice(lent, call.incoming(peer, window)); });
  }
};

// reduce_scatter. For two ranks also reduce and all_reduce, whose spans are everything.
template <class Reduction> struct StagedReduceScatter : Staged {
  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    return pipeline(
        group, call.windows(), [&](Window window) { push(group, call, window); },
        [&](Window window) { reduce<Reduction>(group, call, window, store_in(call.incoming(group.rank(), window))); });
  }
};

// all_gather, where each rank fills its own slot, and broadcast, where the root fills every rank's with one piece.
// So each byte is written once, however many ranks read it.
struct StagedSpread : Staged {
  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    static_assert(Group::Geometry::kPath != Path::kPeer && !is_pair_of_cores<typename Group::Geometry>);
    auto fill = [&](Window window) {
      copy_slices<Group::kRanks>(
          window.bytes, [&](int owner) { return call.outgoing(owner, window); },
          [&](int owner) { return group.next_stage(owner, owner); });
    };
    auto empty = [&](Window window) {
      // What this rank wrote need not come back over a link.
      auto is_ours = [&](int owner) { return Group::Geometry::kIsLinked && call.outgoing(owner, window).bytes; };
      collect(group, call, window, is_ours);
      ROLLED for (int owner = 0; owner < Group::kRanks; ++owner) {
        if (is_ours(owner)) copy_slice(call.outgoing(owner, window), call.incoming(owner, window));
      }
    };
    return pipeline(group, call.windows(), fill, empty);
  }
};

// broadcast between GPUs. The root pushes each rank a piece, which that rank passes on to all.
template <int Root> struct StagedRelay : Staged {
  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    auto pass_on = [&](Window window) {
      Slot piece = {group.last_stage(group.rank(), Root).data, call.incoming(group.rank(), window).bytes};
      if (group.rank() == Root) copy_slice(call.outgoing(Root, window), publication(group));
      else copy_slice(piece, publication(group));
    };
    return pipeline(
        group, call.windows(), [&](Window window) { push(group, call, window); }, pass_on,
        [&](Window window) { collect(group, call, window, [](int) { return false; }); });
  }
};

// Any collective that only moves data, straight from each sender to each receiver.
struct StagedMove : Staged {
  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) { return move(group, call, call.windows()); }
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
    return move(group, call, {longest_bytes, uint32(lesser<uint64>(share_bytes, Call::Geometry::kStageBytes))});
  }
};

}  // namespace allsum::collectives
