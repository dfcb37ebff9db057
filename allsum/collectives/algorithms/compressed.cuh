// The staged sums with `compress="int8"`. Spans and windows start on blocks.
//
//   push      Encode each peer's span into our slot in its workspace.
//   reduce    Encode our own span too, sum what all the codes stand for, and encode the sum.
//   collect   Decode each rank's sum into the output.
#pragma once

#include "collectives/algorithms/device/int8.cuh"
#include "collectives/algorithms/device/pipeline.cuh"

namespace allsum::collectives {

template <class T, class Op> struct Compressed : Algorithm {
 protected:
  using Runs = Int8Runs<T>;
  using Coded = typename Runs::Coded;
  using Tile = typename Runs::Tile;
  using Wide = typename Runs::Wide;
  static constexpr int kLanes = Runs::kLanes;
#if __CUDA_ARCH__ >= 1000
  static constexpr int kLoadsOfSum = kLoadsInFlight / 2;  // more would spill
#else
  static constexpr int kLoadsOfSum = kLoadsInFlight;
#endif

  // Pass each run of a tile below `bytes` from `load(run)` to `use(run, loaded)`, with `Depth` loads under way.
  template <int Depth, class Load, class Use> static DEVICE void for_runs(Tile tile, uint32 bytes, Load load, Use use) {
    constexpr uint32 kDepth = Depth >= kLanes ? kLanes : Depth >= 2 ? 2 : 1;
    ROLLED for (uint32 first = 0; first < kLanes; first += kDepth) {
      decltype(load(0)) loaded[kDepth] = {};
      UNROLL for (uint32 k = 0; k < kDepth; ++k) {
        if (tile.has(first + k, bytes)) loaded[k] = load(first + k);
      }
      UNROLL for (uint32 k = 0; k < kDepth; ++k) {
        if (tile.has(first + k, bytes)) use(first + k, loaded[k]);
      }
    }
  }

  template <class Group, class Visit> static DEVICE void for_peers(const Group& group, Visit visit) {
    ROLLED for (uint32 step = 1; step < Group::kRanks; ++step) visit((group.rank() + step) % Group::kRanks);
  }

  template <class Group, class Call> static DEVICE void push(Group& group, const Call& call, Window window) {
    for_peers(group, [&](uint32 peer) {
      auto input = call.outgoing(peer, window);
      Slot slot = group.next_stage(peer, group.rank());
      Runs::for_tiles(input.bytes, window, [&](Tile tile) {
        Wide scale = 0;
        for_runs<kLoadsInFlight / sizeof(T)>(
            tile, input.bytes, [&](uint32 run) { return Runs::load(input, tile.at(run)); },
            [&](uint32 run, const auto& raw) { tile.write_codes(slot, run, Runs::encode(raw), scale); });
        tile.write_scale(slot, scale);
      });
    });
  }

  // The sum goes to `target` as codes, and to the output.
  template <class Group, class Call, class Target> static DEVICE void reduce(Group& group, const Call& call, Window window, Target target) {
    constexpr int kRanks = Group::kRanks;
    auto own = call.outgoing(group.rank(), window);
    auto pushed = group.last_stages();
    Runs::for_tiles(own.bytes, window, [&](Tile tile) {
      Wide scales[kRanks] = {}, scale_of_sum = 0;
      UNROLL for (int sender = 0; sender < kRanks; ++sender) {
        if (sender != group.rank()) scales[sender] = tile.read_scale(pushed(sender));
      }
      auto load = [&](uint32 run) {
        Elements<typename Runs::Codes, kRanks> codes = {};
        UNROLL for (int sender = 0; sender < kRanks; ++sender) {
          if (sender != group.rank()) codes.at[sender] = tile.read_codes(pushed(sender), run);
        }
        return codes;
      };
      for_runs<kLoadsOfSum / kRanks>(tile, own.bytes, load, [&](uint32 run, const auto& codes) {
        Coded ours = Runs::encode(Runs::load(own, tile.at(run))), operands[kRanks];
        UNROLL for (int sender = 0; sender < kRanks; ++sender) {
          Coded theirs = {codes.at[sender], tile.scale_of(run, scales[sender])};
          operands[sender] = sender == group.rank() ? ours : theirs;
        }
        Coded sum = Runs::template reduce<Op>(operands);
        tile.write_codes(target, run, sum, scale_of_sum);
        Runs::store(call.incoming(group.rank(), window), tile.at(run), sum);
      });
      tile.write_scale(target, scale_of_sum);
    });
  }

  template <class Group, class Call> static DEVICE void collect(Group& group, const Call& call, Window window) {
    for_peers(group, [&](uint32 owner) {
      auto output = call.incoming(owner, window);
      Slot slot = published_by(group, owner);
      Runs::for_tiles(output.bytes, window, [&](Tile tile) {
        Wide scale = tile.read_scale(slot);
        for_runs<kLoadsInFlight>(
            tile, output.bytes, [&](uint32 run) { return tile.read_codes(slot, run); },
            [&](uint32 run, const auto& codes) { Runs::store(output, tile.at(run), {codes, tile.scale_of(run, scale)}); });
      });
    });
  }
};

template <class T, class Op> struct CompressedAllReduce : Compressed<T, Op> {
  using Base = Compressed<T, Op>;

  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    return pipeline(
        group, call.windows(), [&](Window window) { Base::push(group, call, window); },
        [&](Window window) { Base::reduce(group, call, window, publication(group)); },
        [&](Window window) { Base::collect(group, call, window); });
  }
};

template <class T, class Op> struct CompressedReduceScatter : Compressed<T, Op> {
  using Base = Compressed<T, Op>;

  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    return pipeline(
        group, call.windows(), [&](Window window) { Base::push(group, call, window); },
        [&](Window window) { Base::reduce(group, call, window, Nowhere{}); });
  }
};

}  // namespace allsum::collectives
