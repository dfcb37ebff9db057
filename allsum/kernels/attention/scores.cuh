// From products to weights: the options that change a score, the masks, dropout and the online softmax.
// All work on one warp's accumulator, whichever instruction filled it.
#pragma once

#include "kernels/attention/rows.cuh"

namespace allsum::attention {

// The finalisers of MurmurHash3 and SplitMix64. docs/attention.md defines the dropout mask in terms of them.
DEVICE uint32 mix32(uint32 x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

DEVICE uint64 mix64(uint64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}

// One bit for each of a lane's values in an accumulator of at most 128 columns.
template <int Rows> struct Flags {
  uint32 words[Rows / 8];

  DEVICE bool at(int r, int c) const { return words[r] >> c & 1; }
  DEVICE bool any() const {
    uint32 all = 0;
    UNROLL for (uint32 word : words) all |= word;
    return all;
  }
};

// Plain scores stay unscaled, and the scale joins the multiplication that exp2 needs anyway. Other scores are kept in
// natural units, since a bias may be the lowest finite float. A level is a score in the units of its subtraction.
template <class O> struct Exponential {
  static constexpr float kLog2PerLevel = O::kPlainScores ? 1 : kLog2e;
  static constexpr float kLevelsPerNat = kLog2e / kLog2PerLevel;
  float scale;

  DEVICE float level(float score) const { return O::kPlainScores ? score * (scale * kLog2e) : score; }
  DEVICE float operator()(float score, float base_level) const {
    return fast_exp2(O::kPlainScores ? fmaf(score, scale * kLog2e, -base_level) : (score - base_level) * kLog2e);
  }
};

// The factor that an optional array of scales holds for a head of keys. Padding after packed sequences has none.
DEVICE float head_scale(const Call& call, const Tensor& scales, int batch, int head) {
  const float scale = scales.data && batch < call.batch ? scales.at<float>(batch, head, 0) : 1;
  return scale >= 0 ? scale : not_a_number();
}

template <class O> DEVICE float score_scale(const Call& call, int batch, int key_head) {
  if constexpr (!O::kDescale) return call.scale;
  float scale = call.scale * call.qk_descale * head_scale(call, call.q_scale, batch, key_head) *
                head_scale(call, call.k_scale, batch, key_head);
  return scale == 0 ? 1e-30f : scale;  // 0 would turn a hidden score's -inf into NaN
}

// A warp's block of scores: `Rows` queries by `Columns` keys. A `Transposed` accumulator has a row for each key.
template <class O, int Rows, int Columns, bool Transposed = false> struct ScoreBlock {
  using Scores = Accumulator<Transposed ? Columns : Rows, Transposed ? Rows : Columns>;
  const Call& call;
  const Sequence& sequence;
  QueryRows<O> rows;
  int first_key;

  // Here `r` counts a lane's own queries and `c` its own keys, whichever way the accumulator lies.
  DEVICE int tile_row(int r) const { return Transposed ? column_of(r) : row_of(r); }
  DEVICE int query(int r) const { return rows.query(tile_row(r)); }
  DEVICE int head(int r) const { return rows.head(tile_row(r)); }
  DEVICE int key(int c) const { return first_key + (Transposed ? row_of(c) : column_of(c)); }

  template <class Visit> static DEVICE void each(Scores& scores, Visit visit) {
    scores.each([&](float& score, int r, int c) { visit(score, Transposed ? c : r, Transposed ? r : c); });
  }

  DEVICE bool is_outside_band() const {
    Span seen = rows.seen_keys(sequence, Rows);
    return max(seen.begin, first_key) >= min(seen.end, first_key + Columns);
  }

  DEVICE bool is_on_edge() const {
    return sequence.keys_begin(rows.query(Rows - 1)) > first_key ||
           sequence.keys_end(rows.query(0)) < first_key + Columns;
  }

  template <class T> DEVICE T bias(int r, int c) const {
    Row row = rows.in(call.bias, sequence, tile_row(r));
    return row.present && key(c) < sequence.keys ? row.at<T>(sequence.first_key + key(c)) : T{};
  }

  template <class Test> DEVICE Flags<Rows> flags(Test test) const {
    static_assert(Columns <= 128 && !Transposed);
    Flags<Rows> found = {};
    UNROLL for (int r = 0; r < Scores::kOwnRows; ++r) {
      UNROLL for (int c = 0; c < Scores::kOwnColumns; ++c) found.words[r] |= uint32(test(r, c)) << c;
    }
    return found;
  }

  // What a boolean mask keeps. It is read before the products, which it may make needless.
  DEVICE Flags<Rows> allowed() const {
    if constexpr (O::kBias != Bias::boolean) return {};
    else return flags([&](int r, int c) { return bias<uint8>(r, c) != 0; });
  }

  // What dropout keeps: a function of the seed and the position alone, so that every tiling agrees.
  DEVICE Flags<Rows> kept() const {
    uint64 seed = mix64(call.device_seed.data ? call.device_seed.at(0) : call.seed);
    return flags([&](int r, int c) {
      uint64 stream = mix64(seed + (uint64(sequence.batch) * call.query_heads + head(r) + 1) * 0x9e3779b97f4a7c15ull);
      return mix32(mix32(query(r) + uint32(stream)) ^ mix32(key(c) + uint32(stream >> 32))) >= call.drop_below;
    });
  }

  // Turns products into scores. `on_slope(r, c, slope)` gets the soft cap's derivative.
  template <class OnSlope>
  DEVICE void adjust(Scores& scores, float scale, const Flags<Rows>& allowed, OnSlope on_slope) const {
    if constexpr (!O::kPlainScores) {
      float factor = O::kSoftcap ? scale / call.softcap : scale;
      each(scores, [&](float& score, int r, int c) {
        score *= factor;
        if constexpr (O::kFidelity) score = 2 * logf(fabsf(score));
        if constexpr (O::kSoftcap) {
          float bent = sizeof(typename O::T) == 4 ? tanhf(score) : fast_tanh(score);
          on_slope(r, c, 1 - bent * bent);
          score = call.softcap * bent;
        }
        if constexpr (O::kAlibi) {
          float distance = float(query(r) + sequence.diagonal - key(0)) - float(key(c) - key(0));
          score -= call.alibi_slopes.at<float>(sequence.batch, head(r), 0) * fabsf(distance);
        }
        if constexpr (O::kBias == Bias::additive) {
          float added = widen(bias<typename O::BiasElement>(r, c));
          score = added == -infinity() ? added : score + added;  // even where the product overflowed
        }
        if constexpr (O::kBias == Bias::boolean) score = allowed.at(r, c) ? score : -infinity();
      });
    }
  }

  // The columns of the accumulator that the band keeps in row `r`, counted from this lane's first.
  DEVICE Span band(int r) const {
    if constexpr (!Transposed) return {sequence.keys_begin(query(r)) - key(0), sequence.keys_end(query(r)) - key(0)};
    else if (key(r) >= sequence.keys) return {0, 0};
    else return {sequence.queries_begin(key(r)) - query(0), sequence.queries_end(key(r)) - query(0)};
  }

  // Bits are tested several at a time, so they cost a third as much as two comparisons for each score.
  DEVICE void hide_outside_band(Scores& scores) const {
    auto own_before = [](int column, int word) { return max(2 * (column >> 3) + min(column & 7, 2) - 32 * word, 0); };
    UNROLL for (int r = 0; r < Scores::kOwnRows; ++r) {
      const Span kept = band(r);
      UNROLL for (int c = 0; c < Scores::kOwnColumns; ++c) {
        const uint32 bits = bits_between(own_before(kept.begin, c / 32), own_before(kept.end, c / 32));
        if (!(bits & 1u << c % 32)) scores.at[r][c] = -infinity();
      }
    }
  }

  // Turns products into scores, with -inf for the hidden ones.
  DEVICE void apply(Scores& scores, float scale, const Flags<Rows>& allowed = {}) const {
    adjust(scores, scale, allowed, [](int, int, float) {});
    if (is_on_edge()) hide_outside_band(scores);
  }
};

// A softmax over one block of keys after another.
template <class O, int Rows> struct OnlineSoftmax {
  using Exp = Exponential<O>;
  static constexpr int kOwnRows = Rows / 8;
  // A row's base trails its maximum until weights would pass 2^8, which float16 still holds with room to spare.
  // After the first block or two, that leaves almost nothing to rescale.
  static constexpr float kSlack = 8 / Exp::kLog2PerLevel;
  // Float8 has so few exponents that the largest weight starts at 2^6, or the small ones would vanish.
  static constexpr float kLift = sizeof(typename O::T) == 1 ? 6 / Exp::kLog2PerLevel : 0;

  Exp exp;
  float base[kOwnRows], total[kOwnRows], correction[kOwnRows];  // `total` is this lane's share
  bool zero_fits = false;  // whether all of the warp's bases would do for a score of 0

  // A total that starts as NaN makes NaN of the output and the lse, and of any merge that they enter.
  DEVICE OnlineSoftmax(float scale, bool is_broken = false) : exp{scale} {
    UNROLL for (int r = 0; r < kOwnRows; ++r) base[r] = -infinity(), total[r] = is_broken ? not_a_number() : 0;
  }

  DEVICE float finite_base(int r) const { return base[r] == -infinity() ? 0 : base[r]; }

  // Makes room for these scores. If it returns true, sums over the earlier weights need `rescale`.
  template <int Columns> DEVICE bool rebase(Accumulator<Rows, Columns>& scores) {
    float peak[kOwnRows] = {};
    if (zero_fits) scores.each([&](float score, int r, int) { peak[r] = max_of_positive(peak[r], score); });
    else scores.each([&](float score, int r, int c) { peak[r] = c ? fmaxf(peak[r], score) : score; });
    bool outgrown = false;
    UNROLL for (int r = 0; r < kOwnRows; ++r) {
      peak[r] = exp.level(peak[r]);
      outgrown |= peak[r] > base[r] + kSlack;
    }
    outgrown = any_lane(outgrown);
    if (outgrown) {
      bool is_low = false;
      UNROLL for (int r = 0; r < kOwnRows; ++r) {
        float before = base[r], level = max_over<4>(peak[r]);
        base[r] = level > before + kSlack ? level - kLift : before;
        correction[r] = fast_exp2((before - finite_base(r)) * Exp::kLog2PerLevel);
        total[r] *= correction[r];
        is_low |= base[r] + kSlack < 0;
      }
      zero_fits = !any_lane(is_low);
    }
    return outgrown;
  }

  // Turns scores into weights, after `rebase`.
  template <int Columns> DEVICE void weigh(Accumulator<Rows, Columns>& scores) {
    scores.each([&](float& score, int r, int) {
      score = exp(score, finite_base(r));
      total[r] += score;
    });
  }

  template <int Columns> DEVICE void rescale(Accumulator<Rows, Columns>& sum) const {
    sum.each([&](float& value, int r, int) { value *= correction[r]; });
  }
};

}  // namespace allsum::attention
