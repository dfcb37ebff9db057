// What `dispatch` and `combine` share: matrices of any layout, the route, and how blocks cut the tokens.
// An entry is one of a token's k expert ids. experts.py packs these structs.
#pragma once

#include "collectives/algorithms/device/operands.cuh"
#include "collectives/algorithms/device/reduction.cuh"
#include "collectives/algorithms/device/workspace.cuh"

namespace allsum::collectives {

constexpr uint32 kMostExperts = 2048;
constexpr uint32 kWindowEntries = 512;  // the most of one rank's that a step takes

// The most entries of all ranks in a step. Shared memory holds a row for each.
template <int Ranks> constexpr uint32 kStepEntries = kOnGpu ? 2048 : Ranks * kWindowEntries;

// Divides numbers below 2^31 by a multiplication. A call on few tokens is dozens of divisions, one after another.
struct Divisor {
  uint32 value, multiplier, shift;

  DEVICE operator uint32() const { return value; }
};
DEVICE uint32 operator/(uint32 number, const Divisor& by) { return uint32(uint64(2 * number) * by.multiplier >> 32) >> by.shift; }
DEVICE uint32 operator%(uint32 number, const Divisor& by) { return number - number / by * by.value; }

template <class Step> DEVICE uint32 steps_of(uint32 count, Step step) { return (count + uint32(step) - 1) / step; }

template <class Visit> DEVICE void for_each_index(uint32 count, Visit visit) {
  ROLLED for (uint32 index = thread(); index < count; index += kThreads) visit(index);
}

template <class G> struct HasMembership {
  using Geometry = G;
  Membership<G> membership;
};

struct Matrix {
  char* data;
  int64 row_stride, column_stride;
  uint32 row_bytes, item_bits;  // an element has 2^item_bits bytes
  uint32 has_vectors;           // each row is whole vectors, aligned
  uint32 has_elements;          // each element is aligned

  DEVICE char* byte(uint64 row, uint32 at) const {
    return data + int64(row) * row_stride + int64(at >> item_bits) * column_stride + (at & ((1 << item_bits) - 1));
  }
  DEVICE bool is_run(uint32 at, uint32 bytes) const { return !kOnGpu && column_stride == 1 << item_bits && at + bytes <= row_bytes; }

  template <class V> OUTLINED V gather(uint64 row, uint32 at) const {
    if (is_run(at, sizeof(V))) return load<V, Use::kOnce>(byte(row, at));
    Grains<V, uint8> value = {};
    UNROLL for (uint32 i = 0; i < sizeof(V); ++i) value.grains[i] = at + i < row_bytes ? *byte(row, at + i) : 0;
    return bit_cast<V>(value);
  }

  OUTLINED void scatter(uint64 row, uint32 at, Vector whole) const {
    if (is_run(at, sizeof whole)) return store<Use::kOnce>(byte(row, at), whole);
    auto value = bit_cast<Grains<Vector, uint8>>(whole);
    UNROLL for (uint32 i = 0; i < sizeof whole; ++i) {
      if (at + i < row_bytes) *byte(row, at + i) = value.grains[i];
    }
  }

  // `V` is as large as an element.
  template <class V> DEVICE V element(uint32 row, uint32 column) const {
    const uint32 at = column * sizeof(V);
    return has_elements ? load<V, Use::kOnce>(byte(row, at)) : gather<V>(row, at);
  }
};

DEVICE int64 id_in(const Matrix& ids, uint32 token, uint32 column) {
  if (ids.item_bits == 3) return bit_cast<int64>(ids.element<Payload>(token, column));
  return bit_cast<int32>(ids.element<Word>(token, column));
}

DEVICE float weight_in(const Matrix& weights, uint32 token, uint32 column) {
  return weights.data ? bit_cast<float>(weights.element<Word>(token, column)) : 1;
}

// Of a token's entries, in their order. It starts at 0, and each product is rounded to float32 before it is added.
template <class T, uint32 Most> struct WeightedSum {
  uint32 count = Most;
  float at[Most] = {};

  DEVICE void add(float weight, const Elements<T, Most>& terms) {
    EACH_ELEMENT for (uint32 e = 0; e < count; ++e) at[e] += product(weight, widen(terms.at[e]));
  }
  DEVICE Elements<T, Most> rounded() const {
    Elements<T, Most> result;
    EACH_ELEMENT for (uint32 e = 0; e < count; ++e) result.at[e] = narrow<T>(at[e]);
    return result;
  }
};

// A run of a row, in the registers of a warp.
template <uint32 Depth> struct Piece {
  static constexpr uint32 kBytes = Depth * kLanes * sizeof(Vector);
  Window window;  // of the row, in whole vectors
  Elements<Vector, Depth> vectors;

  DEVICE explicit Piece(Window window) : window(window) {
    if constexpr (kOnGpu) each([](Vector& vector, uint32) { vector = {}; }, kBytes);  // or the last piece would stay alive
  }

  template <class Visit> DEVICE void each(Visit visit, uint32 bytes) {
    UNROLL for (uint32 i = 0, at = thread() % kLanes * sizeof(Vector); i < Depth; ++i, at += kLanes * sizeof(Vector)) {
      if (at < bytes) visit(vectors.at[i], at);
      else if (!kOnGpu) break;
    }
  }

  // `run` is where the window lies in a workspace.
  DEVICE void load(const char* run) {
    each([&](Vector& vector, uint32 at) { vector = collectives::load<Vector, Use::kShared>(run + at); }, window.bytes);
  }
  DEVICE void store(char* run) {
    each([&](Vector& vector, uint32 at) { collectives::store<Use::kShared>(run + at, vector); }, window.bytes);
  }

  DEVICE void load(const Matrix& matrix, uint32 row) {
    const char* run = matrix.data + row * matrix.row_stride + window.position;
    if (matrix.has_vectors) each([&](Vector& vector, uint32 at) { vector = collectives::load<Vector, Use::kOnce>(run + at); }, window.bytes);
    else each([&](Vector& vector, uint32 at) { vector = matrix.gather<Vector>(row, window.position + at); }, window.bytes);
  }
  DEVICE void store(const Matrix& matrix, uint32 row) {
    char* run = matrix.data + row * matrix.row_stride + window.position;
    if (matrix.has_vectors) each([&](Vector& vector, uint32 at) { collectives::store<Use::kOnce>(run + at, vector); }, window.bytes);
    else each([&](Vector& vector, uint32 at) { matrix.scatter(row, window.position + at, vector); }, window.bytes);
  }
};

using CopiedPiece = Piece<kOnGpu ? kLoadsInFlight : 256>;

// The warps share the pieces of `count` rows, within `strip`. `visit(index, piece)` gets one that holds nothing yet.
template <class AnyPiece, class Visit> DEVICE void for_each_piece(uint32 count, Window strip, Visit visit) {
  const uint32 pieces = steps_of(strip.bytes, AnyPiece::kBytes);
  ROLLED for (uint32 task = thread() / kLanes; task < count * pieces; task += kThreads / kLanes) {
    const uint32 index = task / pieces, skipped = task % pieces * AnyPiece::kBytes;
    AnyPiece piece({strip.position + skipped, lesser(strip.bytes - skipped, AnyPiece::kBytes)});
    visit(index, piece);
  }
}

// What lies in both a strip and the whole vectors of `bytes` from `first` on, counted from `first`.
DEVICE Window within(Window strip, uint32 first, uint32 bytes) {
  const uint32 begin = greater<uint32>(strip.position, first);
  const uint32 end = lesser<uint32>(strip.position + strip.bytes, first + steps_of(bytes, sizeof(Vector)) * sizeof(Vector));
  return {begin - first, end > begin ? end - begin : 0};
}

struct Tokens {
  uint32 first, count;
};

// A block has a share of every rank's tokens, and a share of the columns. A step takes a window of those tokens, and a
// strip of those columns. All the strips of one window come before the next.
struct Cut {
  Divisor token_shares, column_shares, window_tokens, strips;
  uint32 strip_bytes;

  DEVICE Tokens share(uint32 tokens) const {
    const uint32 each = steps_of(tokens, token_shares), first = lesser(block() / column_shares * each, tokens);
    return {first, lesser(each, tokens - first)};
  }
  DEVICE uint32 steps(Tokens share) const { return steps_of(share.count, window_tokens) * strips; }
  DEVICE Tokens window(Tokens share, uint32 step) const {
    const uint32 done = lesser(step / strips * window_tokens, share.count);
    return {share.first + done, lesser<uint32>(window_tokens, share.count - done)};
  }
  DEVICE Window strip(uint32 step) const { return {(block() % column_shares * strips + step % strips) * strip_bytes, strip_bytes}; }
};

// What `combine` needs of a dispatch: for each entry of each rank, its row here or one of these.
enum : int32 { kNoExpert = -1, kElsewhere = -2 };

template <int Ranks> struct Route {
  struct Head {
    uint32 number;  // the same on every rank, and another for each dispatch
    uint32 rows, tokens[Ranks];
  }* head;
  uint32 most_tokens;
  Divisor k;

  DEVICE int32* rows(uint32 rank, uint32 token) const {
    return reinterpret_cast<int32*>(head + 1) + (uint64(rank) * most_tokens + token) * k;
  }
};

}  // namespace allsum::collectives
