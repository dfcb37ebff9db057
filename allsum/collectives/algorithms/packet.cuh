// Packet algorithms, for small messages. Data travels with its round number, so a hop needs no fence or barrier.
//
//   one-shot   Push packets into each peer's slot, then poll our own slots and use what arrives.
//   two-shot   Push each rank its piece; reduce ours and push the result to all; collect the other pieces.
//
// A thread polls `Depth` packets of each peer at a time.
#pragma once

#include "collectives/algorithms/device/call.cuh"
#include "collectives/algorithms/device/reduction.cuh"

namespace allsum::collectives {

constexpr uint32 kBlockPayloadBytes = kThreads * sizeof(Payload);

template <int Depth> struct Packets : Algorithm {
 protected:
  static constexpr uint32 kBatchBytes = Depth * kBlockPayloadBytes;
  static constexpr int kPollsOfAll = 3;

  // Where this thread's packet `k` of the batch that starts at `first` lies in its slice.
  static DEVICE uint32 place(uint32 first, int k) { return first + k * kBlockPayloadBytes + thread() * sizeof(Payload); }

  // Warps with no packets skip what they can: their instructions would delay those of the others.
  static DEVICE bool has_work(uint32 first, uint32 bytes) { return place(first, 0) < bytes; }

  template <class Slice, class Visit> static DEVICE void for_batch(Slice slice, uint32 first, Visit visit) {
    UNROLL for (int k = 0; k < Depth; ++k) {
      if (place(first, k) < slice.bytes) visit(k, place(first, k));
    }
  }

  template <class Slice> static DEVICE void load_batch(Slice slice, uint32 first, Payload (&payloads)[Depth]) {
    for_batch(slice, first, [&](int k, uint32 at) { payloads[k] = slice.template load<Payload>(at); });
  }

  // A message longer than the slots takes several passes.
  template <class Group, class Call, class Pass> static DEVICE bool for_passes(Group& group, const Call& call, Pass pass) {
    bool first = true;
    return for_windows(call.windows(), [&](Window window) {
      if (!first && !group.barrier()) return false;
      first = false;
      if (!pass(window)) return false;
      group.end_packet_pass();
      return true;
    });
  }

  template <class Group> static DEVICE void push(Group& group, uint32 peer, int hop, uint32 at, Payload payload, bool condition) {
    Packet* slot = group.at_peer(peer, group.packets_from(group.rank(), hop) + at / sizeof(Payload));
    store_packet(slot, Packet::of(payload, group.packet_round()), condition && peer != group.rank());
  }

  template <class Group> static DEVICE void push_to_all(Group& group, int hop, uint32 at, Payload payload) {
    UNROLL for (int peer = 0; peer < Group::kRanks; ++peer) push(group, peer, hop, at, payload, true);
  }

  // Send each peer its own span.
  template <class Group, class Call> static DEVICE void scatter(Group& group, const Call& call, Window window) {
    auto outgoing = [&](int peer) { return unless(peer == group.rank(), call.outgoing(peer, window)); };
    ROLLED for (uint32 first = 0; has_work(first, window.bytes); first += kBatchBytes) {
      Payload payloads[Group::kRanks][Depth] = {};
      UNROLL for (int peer = 0; peer < Group::kRanks; ++peer) load_batch(outgoing(peer), first, payloads[peer]);
      UNROLL for (int peer = 0; peer < Group::kRanks; ++peer) {
        UNROLL for (int k = 0; k < Depth; ++k) {
          push(group, peer, 0, place(first, k), payloads[peer][k], place(first, k) < outgoing(peer).bytes);
        }
      }
    }
  }

  // Reduce `own` with what the peers sent in the first hop, and pass each result to `use(at, result)`.
  template <class Reduction, class Group, class Slice, class Use>
  static DEVICE bool reduce(Group& group, Window window, Slice own, Use use) {
    ROLLED for (uint32 first = 0; first < window.bytes; first += kBatchBytes) {
      Payload mine[Depth] = {}, operands[Depth][Group::kRanks];
      load_batch(own, first, mine);
      if (!receive(group, 0, first, own.bytes, [&](int) { return own; }, mine, operands)) return false;
      for_batch(own, first, [&](int k, uint32 at) { use(at, Reduction::of(operands[k])); });
    }
    return true;
  }

  // Store what each peer sent in the part of the output that comes from it, and `own` in ours.
  template <class Group, class Call, class Slice>
  static DEVICE bool collect(Group& group, const Call& call, Window window, int hop, Slice own) {
    auto incoming = [&](int peer) { return unless(peer == group.rank() && !own.bytes, call.incoming(peer, window)); };
    ROLLED for (uint32 first = 0; first < window.bytes; first += kBatchBytes) {
      Payload mine[Depth] = {}, payloads[Depth][Group::kRanks];
      load_batch(own, first, mine);
      if (!receive(group, hop, first, window.bytes, incoming, mine, payloads)) return false;
      if (!has_work(first, window.bytes)) continue;
      UNROLL for (int peer = 0; peer < Group::kRanks; ++peer) {
        for_batch(incoming(peer), first, [&](int k, uint32 at) { incoming(peer).store(at, payloads[k][peer]); });
      }
    }
    return true;
  }

  // Await one batch from every peer, as far as `slice_of(peer)` reaches. `mine` stands in for our own.
  // Headers are polled beside the data, so agreeing on the call adds no trip to memory.
  template <class Group, class SliceOf>
  static DEVICE bool receive(Group& group, int hop, uint32 first, uint32 longest_bytes, SliceOf slice_of,
                             const Payload (&mine)[Depth], Payload (&payloads)[Depth][Group::kRanks]) {
    const Packet nothing = Packet::of({}, group.packet_round());
    auto missing_packets = [&] {
      Packet packets[Depth][Group::kRanks];
      UNROLL for (int k = 0; k < Depth; ++k) {
        UNROLL for (int peer = 0; peer < Group::kRanks; ++peer) {
          bool expected = peer != group.rank() && place(first, k) < slice_of(peer).bytes;
          const Packet* slot = group.packets_from(peer, hop) + place(first, k) / sizeof(Payload);
          packets[k][peer] = load_packet(slot, expected, nothing);
        }
      }
      RankSet missing = 0;
      UNROLL for (int k = 0; k < Depth; ++k) {
        UNROLL for (int peer = 0; peer < Group::kRanks; ++peer) {
          missing |= packets[k][peer].is_from(group.packet_round()) ? 0 : only(peer);
          payloads[k][peer] = peer == group.rank() ? mine[k] : packets[k][peer].payload();
        }
      }
      return missing;
    };
    group.listen();
    bool is_due = has_work(first, longest_bytes);
    if constexpr (Group::Geometry::kPath == Path::kHost) {
      // Every poll takes room on the link. So only the watchers wait for a peer that is late.
      ROLLED for (int poll = 0; is_due && poll < kPollsOfAll; ++poll) is_due = missing_packets();
      if (!group.vote()) return false;
    }
    if (is_due) group.wait(missing_packets);
    return group.agree();
  }
};

template <class Reduction, int Depth> struct OneShotAllReduce : Packets<Depth> {
  using Base = Packets<Depth>;

  Payload mine[Depth] = {};
  bool preloaded = true;

  template <class Call> DEVICE void preload(const Call& call) {
    Window window = {uint64(block()) * call.window_bytes, call.window_bytes};
    Base::load_batch(call.input.slice({0, call.longest_bytes}, window), 0, mine);
  }

  template <class Group, class Call> DEVICE bool run(Group& group, const Call& call) {
    Span whole = {0, call.longest_bytes};
    return Base::for_passes(group, call, [&](Window window) {
      return pass(group, call.input.slice(whole, window), call.output.slice(whole, window));
    });
  }

  template <class Group, class Input, class Output> DEVICE bool pass(Group& group, Input input, Output output) {
    ROLLED for (uint32 first = 0; first < input.bytes; first += Base::kBatchBytes) {
      if (!preloaded) Base::load_batch(input, first, mine);
      preloaded = false;
      Base::for_batch(input, first, [&](int k, uint32 at) { Base::push_to_all(group, 0, at, mine[k]); });
      Payload operands[Depth][Group::kRanks];
      if (!Base::receive(group, 0, first, input.bytes, [&](int) { return input; }, mine, operands)) return false;
      Base::for_batch(input, first, [&](int k, uint32 at) { output.store(at, Reduction::of(operands[k])); });
    }
    return true;
  }
};

template <class Reduction, int Depth> struct TwoShotAllReduce : Packets<Depth> {
  using Base = Packets<Depth>;

  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    return Base::for_passes(group, call, [&](Window window) { return pass(group, call, window); });
  }

  template <class Group, class Call> static DEVICE bool pass(Group& group, const Call& call, Window window) {
    auto input = call.outgoing(group.rank(), window);
    auto output = call.incoming(group.rank(), window);
    Base::scatter(group, call, window);
    auto share = [&](uint32 at, Payload result) {
      Base::push_to_all(group, 1, at, result);
      output.store(at, result);
    };
    return Base::template reduce<Reduction>(group, window, input, share) && Base::collect(group, call, window, 1, Slot{});
  }
};

// reduce_scatter, and reduce, where the root's span is everything.
template <class Reduction, int Depth> struct PacketReduceScatter : Packets<Depth> {
  using Base = Packets<Depth>;

  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    return Base::for_passes(group, call, [&](Window window) {
      auto input = call.outgoing(group.rank(), window);
      auto output = call.incoming(group.rank(), window);
      Base::scatter(group, call, window);
      return Base::template reduce<Reduction>(group, window, input, [&](uint32 at, Payload result) {
        output.store(at, result);
      });
    });
  }
};

// Every collective that only moves data.
template <int Depth> struct PacketMove : Packets<Depth> {
  using Base = Packets<Depth>;

  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    return Base::for_passes(group, call, [&](Window window) {
      Base::scatter(group, call, window);
      return Base::collect(group, call, window, 0, call.outgoing(group.rank(), window));
    });
  }
};

}  // namespace allsum::collectives
