// Direct all-reduce, for arrays from `Communicator.empty`. Nothing is copied:
//
//   agree     Each header says where the sender's arrays lie, and shows that they are ready.
//   reduce    Each rank reduces its piece of every input and writes it to every output.
//   barrier   No rank goes on while a peer still reads its input or writes its output.
//
// After a failure, the host moves this rank's output to new pages, where a peer that wakes in mid-call cannot write.
// A rank with an ordinary array runs `Fallback` and sends no addresses. Then all the others run it too.
#pragma once

#include "collectives/algorithms/device/call.cuh"
#include "collectives/algorithms/device/reduction.cuh"
#include "collectives/algorithms/device/slices.cuh"

namespace allsum::collectives {

template <class Reduction, class Fallback> struct DirectAllReduce : Algorithm {
  template <class Group, class Call> static DEVICE void announce(Group& group, const Call& call) {
    group.announce([&](uint32 peer) {
      return Note{call.input_segment.address_at(peer, call.input.data), call.output_segment.address_at(peer, call.output.data)};
    });
  }

  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    using Input = decltype(call.input);
    using Output = decltype(call.output);
    constexpr int kRanks = Group::kRanks;

    BLOCK_SHARED Note arrays[kRanks];
    if (thread() == 0) arrays[group.rank()] = {bit_cast<uint64>(call.input.data), bit_cast<uint64>(call.output.data)};
    if (!group.agree_and_read(arrays)) return group.retract_note();
    bool all_shared = true;
    UNROLL for (Note note : arrays) all_shared &= note.first != 0;
    if (!all_shared) {
      Fallback fallback;
      fallback.preload(call);
      return fallback.run(group, call);
    }

    Span piece = call.direct_piece;
    for_windows(piece.bytes, call.direct_window_bytes, [&](Window window) {
      auto load = [&](int rank, uint32 at, auto& value) {
        load_into(value, bit_cast<Input>(arrays[rank].first).template slice<Use::kShared>(piece, window), at);
      };
      auto store_to_all = [&](uint32 at, auto result) {
        UNROLL for (Note note : arrays) bit_cast<Output>(note.second).slice(piece, window).store(at, result);
      };
      reduce_slices<Reduction, kRanks>(window.bytes_of(piece), load, store_to_all);
      return true;
    });
    sync_block();
    group.arrive();
    return group.await_readers();
  }
};

}  // namespace allsum::collectives
