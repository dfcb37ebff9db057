// `combine`: the experts' outputs go back, and each token's are summed in the order of its entries.
//
//   push   Copy each row that is for a peer's window of tokens into that peer's pool, at the place of its entry. No two
//          ranks have the same entry, so the pool fills alike for any routing.
//   sum    Weigh and add each token's entries, from the pool or from this rank's own outputs.
#pragma once

#include "collectives/algorithms/device/pipeline.cuh"
#include "collectives/algorithms/device/tokens.cuh"

namespace allsum::collectives {

template <class G> struct CombineCall : HasMembership<G>, Extent {
  Matrix expert_outputs, weights, output;
  Route<G::kRanks> route;
  Cut cut;
  uint32 number_at;  // the bit of the signature from which the route's number belongs
};

template <class T, class Group, class Call> class Combiner {
  static constexpr int kRanks = Group::kRanks;

  struct Leaving {
    int32 row;
    uint16 peer, entry;
  };
  struct OwnEntry {
    int32 row;
    float weight;
  };

 public:
  struct Tables {
    Tokens shares[kRanks];
    Leaving leaving[kStepEntries<kRanks>];
    uint32 count;                      // of those
    OwnEntry own[2][kWindowEntries];  // by parity of the step, since a push may come before the last step's sum
  };

  DEVICE Combiner(Group& group, const Call& call, Tables& tables) : group_(group), call_(call), tables_(tables) {}

  DEVICE bool run() {
    for_each_index(kRanks, [&](uint32 rank) { tables_.shares[rank] = call_.cut.share(call_.route.head->tokens[rank]); });
    sync_block();
    uint32 steps = 0;
    UNROLL for (int rank = 0; rank < kRanks; ++rank) steps = greater(steps, call_.cut.steps(tables_.shares[rank]));
    auto step_of = [](Window window) { return uint32(window.position) / blocks(); };
    return pipeline(
        group_, Windows{steps * blocks(), 1}, [&](Window window) { push(step_of(window)); }, [&](Window window) { sum(step_of(window)); });
  }

 private:
  DEVICE Window strip(uint32 step) const { return within(call_.cut.strip(step), 0, call_.output.row_bytes); }
  DEVICE uint32 in_pool(uint32 entry, Window piece, uint32 step) const {
    return entry * call_.cut.strip_bytes + (piece.position - call_.cut.strip(step).position);
  }

  DEVICE void push(uint32 step) {
    const Divisor& k = call_.route.k;
    const uint32 entries = call_.cut.window_tokens * k;
    if (thread() == 0) tables_.count = 0;
    sync_block();
    for_each_index(kRanks * entries, [&](uint32 index) {
      const uint32 peer = index / k / call_.cut.window_tokens, entry = index - peer * entries;
      const Tokens window = call_.cut.window(tables_.shares[peer], step);
      if (entry >= window.count * k) return;
      const int32 row = call_.route.rows(peer, window.first)[entry];
      if (peer == group_.rank()) {
        tables_.own[step % 2][entry] = {row, weight_in(call_.weights, window.first + entry / k, entry % k)};
      } else if (row >= 0) {
        tables_.leaving[count_in_block(tables_.count)] = {row, uint16(peer), uint16(entry)};
      }
    });
    sync_block();
    for_each_piece<CopiedPiece>(tables_.count, strip(step), [&](uint32 index, CopiedPiece& piece) {
      const Leaving leaving = tables_.leaving[index];
      piece.load(call_.expert_outputs, leaving.row);
      piece.store(group_.next_pool(leaving.peer) + in_pool(leaving.entry, piece.window, step));
    });
  }

  DEVICE void sum(uint32 step) {
    constexpr uint32 kDepth = kOnGpu ? 1 : 64, kCount = kDepth * sizeof(Vector) / sizeof(T);
    using Summed = Piece<kDepth>;
    const uint32 k = call_.route.k;
    const Tokens window = call_.cut.window(tables_.shares[group_.rank()], step);
    const char* pool = group_.last_pool(group_.rank());
    for_each_piece<Summed>(window.count, strip(step), [&](uint32 token, Summed& result) {
      WeightedSum<T, kCount> total{kOnGpu ? kCount : uint32(result.window.bytes / sizeof(T))};
      ROLLED for (uint32 first = token * k, end = first + k; first < end; first += kLoadsInFlight) {
        auto own = [&](uint32 i) { return first + i < end ? tables_.own[step % 2][first + i] : OwnEntry{kNoExpert}; };
        Elements<T, kCount> terms[kLoadsInFlight];
        UNROLL for (uint32 i = 0; i < kLoadsInFlight; ++i) {
          Summed term(result.window);
          if (own(i).row >= 0) term.load(call_.expert_outputs, own(i).row);
          else if (own(i).row == kElsewhere) term.load(pool + in_pool(first + i, result.window, step));
          terms[i] = bit_cast<Elements<T, kCount>>(term.vectors);
        }
        UNROLL for (uint32 i = 0; i < kLoadsInFlight; ++i) {
          const OwnEntry entry = own(i);
          if (entry.row != kNoExpert) total.add(entry.weight, terms[i]);
        }
      }
      result.vectors = bit_cast<decltype(result.vectors)>(total.rounded());
      result.store(call_.output, window.first + token);
    });
  }

  Group& group_;
  const Call& call_;
  Tables& tables_;
};

template <class T> struct Combine : Algorithm {
  // Ranks must pass the route of one dispatch, whose number only the device knows once a graph has replayed it.
  template <class Call> static DEVICE Signature signature(const Call& call) {
    const uint64 number = call.route.head->number % (1u << 24);
    Signature whole = call.signature;
    if (call.number_at < 64) whole.low |= number << call.number_at;
    whole.high |= call.number_at < 64 ? number >> 1 >> (63 - call.number_at) : number << (call.number_at - 64);
    return whole;
  }

  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    BLOCK_SHARED typename Combiner<T, Group, Call>::Tables tables;
    return Combiner<T, Group, Call>(group, call, tables).run();
  }
};

}  // namespace allsum::collectives
