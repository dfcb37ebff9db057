// Staged algorithms for GPUs that form islands, such as two sockets or pairs on a bridge. An island is a subtree of the
// order of summation, so its sum is taken first, and each byte crosses between two islands once.
//
// A rank's counterparts have its place in the other islands. It stands in for them in its own:
//
//   push      Send each neighbour the spans of itself and of its counterparts.
//   combine   Sum the island's operands of those spans, and send each sum, not rounded, to the span's owner.
//   finish    Sum the islands' sums, and send the result to the counterparts.
//   pass on   Send the counterparts' results and our own to the neighbours, and copy them to the output.
//   collect   Copy what the neighbours passed on to the output.
#pragma once

#include "collectives/algorithms/device/pipeline.cuh"
#include "collectives/algorithms/device/reduction.cuh"
#include "collectives/algorithms/device/slices.cuh"

namespace allsum::collectives {

template <class Group, class Call> class IslandPhases {
  static constexpr int kRanks = Group::kRanks, kWidth = Group::Geometry::kIslandRanks, kIslands = kRanks / kWidth;

  DEVICE uint32 place() const { return group.rank() % kWidth; }
  DEVICE uint32 neighbour(uint32 place) const { return group.rank() / kWidth * kWidth + place; }
  DEVICE uint32 counterpart(uint32 island) const { return island * kWidth + place(); }

 public:
  Group& group;
  const Call& call;

  DEVICE void push(Window window) const {
    copy_slices<kRanks>(
        window.bytes, [&](int owner) { return unless(owner % kWidth == place(), call.outgoing(owner, window)); },
        [&](int owner) { return group.next_stage(neighbour(owner % kWidth), counterpart(owner / kWidth)); });
  }

  template <class Reduction> DEVICE void combine(Window window) const {
    constexpr int kWidening = Reduction::kWidening;
    static_assert(kWidening <= kWidth, "the islands' sums must fit in a slot for each rank");
    ROLLED for (int island = 0; island < kIslands; ++island) {
      auto own = call.outgoing(counterpart(island), window);
      auto operand = [&](int sender, uint32 at, auto& value) {
        if (sender == place()) load_into(value, own, at);
        else load_into(value, group.last_stage(group.rank(), island * kWidth + sender), at);
      };
      reduce_slices<typename Reduction::Partial, kWidth>(own.bytes, operand, [&](uint32 at, auto sum) {
        UNROLL for (int i = 0; i < kWidening; ++i) {
          group.next_stage(counterpart(island), group.rank() / kWidth * kWidening + i, kPartials).store(at, sum.at[i]);
        }
      });
    }
  }

  template <class Reduction, class Slice> DEVICE void finish(Window window, Slice target) const {
    reduce_slices<typename Reduction::template Total<kRanks>, kIslands * Reduction::kWidening>(
        call.outgoing(group.rank(), window).bytes,
        [&](int index, uint32 at, auto& value) { load_into(value, group.last_stage(group.rank(), index, kPartials), at); },
        store_in(target));
  }

  DEVICE auto counterparts() const {
    return copies<kIslands>([this](int island) { return group.next_stage(counterpart(island), group.rank(), kResults); });
  }

  DEVICE void pass_on(Window window) const {
    auto output = [&](int island) { return call.incoming(counterpart(island), window); };
    auto result = [&](int island) { return Slot{published_by(group, counterpart(island)).data, output(island).bytes}; };
    copy_slices<kIslands>(window.bytes, result, [&](int island) {
      return copies<kWidth - 1>([this, island](int step) {
        return group.next_stage(neighbour((place() + 1 + step) % kWidth), counterpart(island), kResults);
      });
    });
    copy_slices<kIslands>(window.bytes, result, output);
  }

  DEVICE void collect(Window window) const {
    copy_slices<kRanks>(
        window.bytes, [&](int owner) { return published_by(group, owner); },
        [&](int owner) { return unless(owner % kWidth == place(), call.incoming(owner, window)); });
  }
};

template <class Reduction> struct IslandAllReduce : Algorithm {
  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    IslandPhases<Group, Call> phases = {group, call};
    return pipeline(
        group, call.windows(), [&](Window window) { phases.push(window); },
        [&](Window window) { phases.template combine<Reduction>(window); },
        [&](Window window) { phases.template finish<Reduction>(window, phases.counterparts()); },
        [&](Window window) { phases.pass_on(window); }, [&](Window window) { phases.collect(window); });
  }
};

template <class Reduction> struct IslandReduceScatter : Algorithm {
  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    IslandPhases<Group, Call> phases = {group, call};
    return pipeline(
        group, call.windows(), [&](Window window) { phases.push(window); },
        [&](Window window) { phases.template combine<Reduction>(window); },
        [&](Window window) { phases.template finish<Reduction>(window, call.incoming(group.rank(), window)); });
  }
};

struct IslandAllGather : Algorithm {
  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    IslandPhases<Group, Call> phases = {group, call};
    return pipeline(
        group, call.windows(), [&](Window window) { copy_slice(call.outgoing(group.rank(), window), phases.counterparts()); },
        [&](Window window) { phases.pass_on(window); }, [&](Window window) { phases.collect(window); });
  }
};

}  // namespace allsum::collectives
