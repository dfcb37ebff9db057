// The end of a forward pass: how sums over separate runs of keys combine, and become the output and the lse.
//
// An invariant call cuts the keys into runs at fixed positions. Each run has a softmax of its own, and the runs combine
// from left to right. So it changes no bit whether one block takes them all or splits.cuh merges them.
#pragma once

#include "kernels/attention/scores.cuh"
#include "kernels/tiles/stash.cuh"

namespace allsum::attention {

// Short runs let more blocks share a short cache, and long ones interrupt a prompt less often. In step with tiling.py.
constexpr uint32 kShortRun = 1024, kShortRuns = 4, kLongRun = 2048;

DEVICE int run_of(uint32 key) {
  constexpr uint32 kShortKeys = kShortRuns * kShortRun;
  return key < kShortKeys ? key / kShortRun : kShortRuns + (key - kShortKeys) / kLongRun;
}
DEVICE int first_key_of(uint32 run) { return run * kShortRun + (max(run, kShortRuns) - kShortRuns) * (kLongRun - kShortRun); }

// The first tile of the run after that of `tile`.
template <class O> DEVICE int run_end(int tile) { return first_key_of(run_of(tile * O::kKeys) + 1) / O::kKeys; }

struct ForwardWork : Work {
  Span tiles;      // of keys
  int first_part;  // that this split writes
  int parts;       // that all splits write
};

template <class O> DEVICE ForwardWork with_keys(const Call& call, const Work& work) {
  const QueryRows<O> rows{0, max(work.first, 0)};
  const Span keys = rows.seen_keys(work.sequence, O::kQueries + min(work.first, 0)), tiles = keys.tiles(O::kKeys);
  const int splits = call.schedule.splits;
  if constexpr (!O::kSplit) {
    return {work, tiles};
  } else if constexpr (!O::kInvariant) {
    return {work, tiles.piece(work.split, splits), work.split, min(tiles.size(), splits)};
  } else {
    const Span runs = keys.size() ? Span{run_of(keys.begin), run_of(keys.end - 1) + 1} : Span{};
    const Span own = runs.piece(work.split, splits);
    const Span own_tiles{first_key_of(own.begin) / O::kKeys, first_key_of(own.end) / O::kKeys};
    return {work, {max(own_tiles.begin, tiles.begin), min(own_tiles.end, tiles.end)}, own.begin - runs.begin, runs.size()};
  }
}

template <class O> DEVICE ForwardWork find_forward_work(const Call& call, uint32 index) {
  return with_keys<O>(call, find_work<O, Axis::queries, O::kQueries>(call, index));
}

// Combines an earlier sum with a later one.
struct Blend {
  float earlier, later;

  DEVICE float operator()(float first, float second) const { return fmaf(second, later, first * earlier); }
};

// A row's total weight over some keys, and the level that those weights are relative to.
template <class O> struct alignas(8) RowWeight {
  using Exp = Exponential<O>;
  float base, total;

  DEVICE float finite_base() const { return base == -infinity() ? 0 : base; }

  // Takes in more keys. The sums of their values must be blended too.
  DEVICE Blend absorb(RowWeight more) {
    const float before = base;
    base = fmaxf(before, more.base);
    auto shrink = [&](float level) { return fast_exp2((level - finite_base()) * Exp::kLog2PerLevel); };
    const Blend blend{shrink(before), shrink(more.base)};
    total = blend(total, more.total);
    return blend;
  }

  // Writes the row's lse if it `leads`, and returns the factor that turns its sum of values into its output.
  DEVICE float finish(const Call& call, const Sequence& sequence, QueryRows<O> rows, int row, bool leads) {
    float factor = O::kDropout ? call.keep_scale : 1;
    if constexpr (O::kDescale) {
      factor *= call.v_descale * head_scale(call, call.v_scale, sequence.batch, rows.first_head / call.group);
    }
    if (O::kSinks && sequence.batch < call.batch) {  // padding after packed sequences has none
      factor *= absorb({call.sinks.at<float>(0, rows.head(row), 0) * Exp::kLevelsPerNat, 1}).earlier;
    }
    const Row lse = rows.in(call.lse, sequence, row);
    if (call.lse.data && lse.present && leads) {
      lse.at<float>(0) = finite_base() * (1 / Exp::kLevelsPerNat) + fast_log2(total) * (1 / kLog2e);
    }
    return total == 0 ? 0 : factor * fast_reciprocal(total);
  }
};

// A row of a part is its sum of values, and then its weight.
template <class O> DEVICE RowWeight<O>& weight_in(Row part) {
  return *reinterpret_cast<RowWeight<O>*>(part.data + O::kValueColumns * sizeof(float));
}

// What a warp keeps of the runs that its work has ended. The last one ends with `finish`, and each other with
// `take_weights` and then `keep`. A split keeps nothing, and writes a part for each run.
template <class O, int Rows, class Room = Stash<Rows, O::kValueColumns>> class Runs {
  using Sums = Accumulator<Rows, O::kValueColumns>;
  static constexpr bool kCombines = O::kInvariant && !O::kSplit;

 public:
  using Overflow = typename Room::Overflow;

  DEVICE Runs(Overflow& overflow, uint32 shared = 0) : stash_(overflow, shared) {}

  // This needs no sums, so it can run while the tensor cores still add to them.
  DEVICE void take_weights(const OnlineSoftmax<O, Rows>& softmax) {
    UNROLL for (int r = 0; r < Sums::kOwnRows; ++r) {
      const RowWeight<O> latest{softmax.base[r], sum_over<4>(softmax.total[r])};
      if constexpr (kCombines) {
        if (ended_ == 0) weights_[r] = {-infinity(), 0};
        blends_[r] = weights_[r].absorb(latest);
      } else {
        weights_[r] = latest;
      }
    }
  }

  DEVICE void keep(Sums& sums, const Call& call, const ForwardWork& work, QueryRows<O> rows) {
    if constexpr (O::kSplit) {
      write_part(sums, call, work, rows);
    } else {
      take_in(sums);
      stash_.put(sums);
    }
    ++ended_;
  }

  // Unless this is a split, `sums` becomes the output.
  DEVICE void finish(const OnlineSoftmax<O, Rows>& softmax, Sums& sums, const Call& call, const ForwardWork& work,
                     QueryRows<O> rows) {
    take_weights(softmax);
    if constexpr (O::kSplit) {
      write_part(sums, call, work, rows);
    } else {
      take_in(sums);
      UNROLL for (int r = 0; r < Sums::kOwnRows; ++r) {
        const float factor = weights_[r].finish(call, work.sequence, rows, row_of(r), lane() % 4 == 0);
        UNROLL for (float& sum : sums.at[r]) sum *= factor;
      }
    }
  }

  DEVICE void start_work() { ended_ = 0; }

 private:
  DEVICE void take_in(Sums& sums) const {
    if (!kCombines || ended_ == 0) return;
    stash_.combine_into(sums, [&](float earlier, float later, int r) { return blends_[r](earlier, later); });
  }

  DEVICE void write_part(const Sums& sums, const Call& call, const ForwardWork& work, QueryRows<O> rows) const {
    auto part = [&](int row) { return rows.in(call.parts, work.sequence, row, work.first_part + ended_); };
    store_rows<Format<float, O::kValueColumns, true>>(sums, part);
    UNROLL for (int r = 0; r < Sums::kOwnRows; ++r) {
      if (const Row own = part(row_of(r)); own.present && lane() % 4 == 0) weight_in<O>(own) = weights_[r];
    }
  }

  Room stash_;
  RowWeight<O> weights_[Sums::kOwnRows] = {};
  Blend blends_[Sums::kOwnRows];
  int ended_ = 0;
};

template <class O, int Rows, int Columns>
DEVICE void store_output(const Accumulator<Rows, Columns>& output, const Call& call, const Sequence& sequence,
                         QueryRows<O> rows) {
  store_rows<typename O::Output>(output, [&](int row) { return rows.in(call.output, sequence, row); });
}

}  // namespace allsum::attention
