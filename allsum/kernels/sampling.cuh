// Argmax, and sampling without a sort.
//
// Tokens race. Each waits an exponential time that depends only on the seed and its index, and the largest weight per
// wait wins, which draws from the softmax exactly. To draw from the likeliest tokens only, count and weigh those that
// rank ahead of the winner. If they leave it no room, it is out, as is all behind it, and those ahead race again with
// the same waits. The last winner is thus the winner among the kept tokens, however the search got there.
#pragma once

#include "kernels/rows.cuh"

namespace allsum {

// The largest value and its lowest index, as one key. NaN is the largest, and the two zeros are equal.
struct Best {
  uint64 key;

  static DEVICE Best identity() { return {0}; }

  static DEVICE Best of(float value, uint32 index) {
    uint32 bits = bit_cast<uint32>(value != value ? not_a_number() : value + 0.0f);
    return {uint64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~index};
  }

  DEVICE uint32 index() const { return ~uint32(key); }

  DEVICE float value() const {
    uint32 ordered = key >> 32;
    return bit_cast<float>(ordered >> 31 ? ordered ^ 1u << 31 : ~ordered);
  }

  template <int Lanes> DEVICE Best across() const { return {lanes_max<Lanes>(key)}; }
};

// Of the vectors that one thread sees in order, the first that has the largest element. Only that one is searched.
template <class Piece> struct Leader {
  Piece vector;
  uint32 first;
  float peak;

  DEVICE Leader(const Piece& vector, uint32 first) : vector(vector), first(first), peak(vector.largest()) {}

  DEVICE void meet(const Leader& later) {
    if (peak == peak && !(later.peak <= peak)) *this = later;
  }

  template <int Length> DEVICE Best best(int stride) const {
    int position = Length - 1;
    UNROLL for (int i = Length - 2; i >= 0; --i) position = vector[i] < peak || (peak != peak && vector[i] == vector[i]) ? position : i;
    return Best::of(peak, first + position * stride);
  }
};

template <class T> struct Argmax {
  using Reduction = Best;
  Rows<const T> logits;
  Rows<int32> out;

  template <class Row> DEVICE void operator()(Row& row) const {
    auto values = row.load(logits, Padding::kMinusInfinity);
    Leader<Vector<T, Row::kLength>> leader(values[0], row.first_column());
    UNROLL for (int v = 1; v < Row::kVectors; ++v) leader.meet({values[v], uint32(row.first_column() + Row::offset(v, 0))});
    Best best = leader.template best<Row::kLength>(Row::offset(0, 1));
    if (row.reduce(best) && row.leads()) *out[row.index] = best.index();
  }
};

// SplitMix64, used as a counter-based generator: output `n` of a stream is `mix(stream + (n + 1) * kGolden)`.
constexpr uint64 kGolden = 0x9e3779b97f4a7c15ull;

DEVICE uint64 mix(uint64 z) {
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ z >> 27) * 0x94d049bb133111ebull;
  return z ^ z >> 31;
}

// -log(1 - u) for a uniform u. Winners have the shortest waits, where the series keeps the precision that 1 - u loses.
DEVICE float exponential_wait(uint32 bits) {
  float u = fminf((float(bits) + 0.5f) * 0x1p-32f, 1.0f - 0x1p-24f);
  float series = u * (1.0f + u * (1.0f / 2 + u * (1.0f / 3 + u * (1.0f / 4 + u * (1.0f / 5)))));
  return u < 0.0625f ? series : -kLn2 * fast_log2(1.0f - u);
}

// The top token, and a logit that at least k tokens reach.
struct Survey {
  Best best;
  float floor;
  float unused;

  static DEVICE Survey identity() { return {Best::identity(), infinity()}; }
  template <int Lanes> DEVICE Survey across() const { return {best.across<Lanes>(), -lanes_max<Lanes>(-floor)}; }
};

struct Race {
  Best winner;
  float mass;
  uint32 count;

  static DEVICE Race identity() { return {Best::identity(), 0.0f, 0}; }

  template <int Lanes> DEVICE Race across() const {
    return {winner.across<Lanes>(), lanes_sum<Lanes>(mass), lanes_sum<Lanes>(count)};
  }
};

// What all the races of one row have in common.
struct Track {
  uint64 stream;
  float peak, sharpness;
  float own_peak;  // of this thread's tokens
};

// One thread's part of a race.
struct Entrants {
  float mass = 0.0f, best_score = 0.0f;
  uint32 count = 0, best_token = 0;

  // Token `2 * pair + half`. The two of a pair share one output of the generator.
  DEVICE void add(const Track& track, float logit, uint32 pair, uint32 half) {
    uint64 bits = mix(track.stream + (uint64(pair) + 1) * kGolden);
    float weight = fast_exp2((logit - track.peak) * track.sharpness);
    float score = weight * fast_reciprocal(exponential_wait(uint32(half ? bits >> 32 : bits)));
    count += logit > -infinity();
    mass += weight;
    if (score > best_score) best_score = score, best_token = 2 * pair + half;
  }

  template <class Row> DEVICE Race finish(Row& row) const {
    Race race{Best::of(best_score, best_token), mass, count};
    row.reduce(race);
    return race;
  }
};

// The row stays in cache between races, so any width fits any team.
template <class T> struct Sample {
  static constexpr int kGroup = 8;  // tokens that a thread takes at a time
  static constexpr int kGroupsInFlight = 4;  // their tokens are the 32 bits of a word
  using Group = Vector<T, kGroup>;

  Rows<const T> logits;
  PerRow seeds, temperatures, ks, ps;
  Rows<int32> out;
  double temperature;
  int64 k;
  double p;

  template <class Row> DEVICE void operator()(Row& row) const {
    double own_temperature = temperatures.data ? temperatures.exact_real(row.index) : temperature;
    int64 own_k = ks.data ? ks.integer(row.index) : k;
    double own_p = ps.data ? ps.exact_real(row.index) : p;
    // Options on the device are out of the host's sight. One that is out of range gives -1, which is no token.
    bool is_valid = own_temperature >= 0 && own_temperature < infinity() && own_k >= 1 && own_p > 0 && own_p <= 1;
    float heat = float(own_temperature), share = float(own_p);
    uint32 most = is_valid ? uint32(min(own_k, row.width)) : 0;
    uint64 stream = mix(seeds.integer(row.index) + kGolden);

    Leader<Group> own = own_leader(row);
    // A share is one of the whole row, so then every token must race.
    Survey survey{own.template best<kGroup>(1), share < 1.0f || !is_valid ? -infinity() : floor_of(row, own.peak, most)};
    row.reduce(survey);
    float peak = survey.best.value();
    uint32 token = is_valid ? survey.best.index() : ~0u;
    if (heat > 0.0f && fabsf(peak) <= kLargest && most > 1) {
      const Track track{stream, peak, fminf(fmaxf(kLog2E / heat, kSmallestNormal), kLargest), own.peak};
      Race race = survey.floor == -infinity() ? race_all(row, track) : race_ahead_of(row, track, survey.floor, ~0u);
      float most_mass = share < 1.0f ? share * race.mass : infinity();
      token = race.winner.index();
      while ((race.count > most || race.mass > most_mass) && token != survey.best.index()) {
        race = race_ahead_of(row, track, widen(logits[row.index][token]), token);
        if (race.count < most && race.mass < most_mass) break;
        token = race.winner.index();
      }
    }
    if (row.leads()) *out[row.index] = token;
  }

 private:
  static DEVICE Group load_group(const T* row, uint32 first, uint32 width) {
    bool inside = first < width;
    if (!inside || (uint64(row) % 16 == 0 && width - first >= kGroup)) {
      return Group::load_if(inside, row + first, Padding::kMinusInfinity);
    }
    return gather_group(row + first, int(width - first));
  }

  // Out of line, since a kernel this short spends much of its time fetching instructions.
  static __device__ __noinline__ Group gather_group(const T* first, int count) {
    return Group::gather(first, 1, count, Padding::kMinusInfinity);
  }

  // Calls `visit(groups, first, stride)` on this thread's tokens in order. Group `g` starts at `first + g * stride`.
  template <class Row, class Visit> DEVICE void scan(Row& row, Visit visit) const {
    const T* values = logits[row.index];
    uint32 width = row.width, stride = row.threads() * kGroup;
    for (uint32 first = row.thread() * kGroup; first < width; first += kGroupsInFlight * stride) {
      Group groups[kGroupsInFlight];
      UNROLL for (int g = 0; g < kGroupsInFlight; ++g) groups[g] = load_group(values, first + g * stride, width);
      visit(groups, first, stride);
    }
  }

  template <class Row> DEVICE Leader<Group> own_leader(Row& row) const {
    Leader<Group> leader(Group::filled(Padding::kMinusInfinity), row.thread() * kGroup);
    scan(row, [&](const Group* groups, uint32 first, uint32 stride) {
      UNROLL for (int g = 0; g < kGroupsInFlight; ++g) leader.meet({groups[g], first + g * stride});
    });
    return leader;
  }

  // The least of these over a team is a logit that `most` tokens reach. The higher it is, the fewer races follow.
  template <class Row> static DEVICE float floor_of(Row& row, float peak, uint32 most) {
    if (most > row.threads()) return -infinity();
    for (uint32 span = 1; span < kWarp && row.threads() / (2 * span) >= most; span *= 2) {
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, span));
    }
    if (row.threads() == kWarp || row.threads() / kWarp < most) return peak;

    // Warps are to spare, so each block finds the logit that its share of `most` reach among its warps' peaks.
    __shared__ float peaks[kWarp];
    peaks[threadIdx.x / kWarp] = peak;
    __syncthreads();
    uint32 warps = blockDim.x / kWarp, reached = 0;
    peak = peaks[min(threadIdx.x % kWarp, warps - 1)];
    for (uint32 warp = 0; warp < warps; ++warp) reached += peaks[warp] >= peak;
    return lanes_max<kWarp>(reached * (row.threads() / blockDim.x) >= most ? peak : -infinity());
  }

  template <class Row> DEVICE Race race_all(Row& row, const Track& track) const {
    Entrants entrants;
    for (uint32 first = row.thread() * kGroup; first < uint32(row.width); first += row.threads() * kGroup) {
      Group group = load_group(logits[row.index], first, row.width);
      UNROLL for (int i = 0; i < kGroup; ++i) entrants.add(track, group[i], first / 2 + i / 2, i % 2);
    }
    return entrants.finish(row);
  }

  // The race of the tokens whose logit is above `bar`, or equal to it at an index below `before`. They are few, so a
  // thread first marks its own, and a warp then takes only as many turns as its busiest lane needs.
  template <class Row> DEVICE Race race_ahead_of(Row& row, const Track& track, float bar, uint32 before) const {
    Entrants entrants;
    auto visit = [&](const Group* groups, uint32 first, uint32 stride) {
      uint32 marks = 0;
      UNROLL for (int g = 0; g < kGroupsInFlight; ++g) {
        UNROLL for (int i = 0; i < kGroup; ++i) marks |= uint32(groups[g][i] >= bar) << (g * kGroup + i);
      }
      for (; marks; marks &= marks - 1) {
        uint32 mark = __ffs(marks) - 1, token = first + mark / kGroup * stride + mark % kGroup;
        float logit = widen(logits[row.index][token]);  // `bar` is finite, so no padding is marked
        if (logit > bar || token < before) entrants.add(track, logit, token / 2, token % 2);
      }
    };
    if (track.own_peak >= bar) scan(row, visit);
    return entrants.finish(row);
  }
};

}  // namespace allsum
