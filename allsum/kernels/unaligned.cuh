// A warp's run of a row that may start and end anywhere, moved in aligned vectors.
//
// Lanes hold the columns that they would hold of an aligned row, so a row's bits do not depend on its address. Each
// such vector straddles two aligned ones, and neighbouring lanes pass each other the words that they lack. Only the two
// ends go element by element, so no byte outside the row is touched. All lanes of a warp call these functions together.
#pragma once

#include "kernels/team.cuh"

namespace allsum {

template <class U, int Length, int Vectors> class UnalignedRun {
  using Piece = Vector<U, Length>;
  static constexpr int kRun = kWarp * Vectors * Length, kWords = Piece::kWords;

 public:
  // This lane's first column is `column`, and the row has `remaining` more from there.
  static DEVICE void load(Piece (&pieces)[Vectors], const U* row, int64 column, int remaining, Padding padding) {
    const int shift = misalignment(row);
    const UnalignedRun run{row + column - shift, column ? 0 : shift, min(shift + remaining, kRun + Length - in_run())};
    Piece aligned[Vectors + 1];
    UNROLL for (int v = 0; v <= Vectors; ++v) aligned[v] = Piece::load_if(run.is_whole(v), run.address(v), padding);
    if (run.has_head()) aligned[0] = run.gather(0, padding);
    if (run.has_tail()) {
      const Piece tail = run.gather(run.tail(), padding);
      UNROLL for (int v = 0; v <= Vectors; ++v) aligned[v] = select(v == run.tail(), tail, aligned[v]);
    }
    cut(pieces, shift, [&](int v, int w) {
      if (w < kWords) return aligned[v].words[w];
      const uint32 own = aligned[v].words[w - kWords], later = aligned[v + 1].words[w - kWords];
      return __shfl_sync(~0u, lane() == 0 ? later : own, lane() + 1);
    });
  }

  // Writes each `piece(v)`, up to the end of the run or of the row. The elements on either side are another warp's.
  template <class Function> static DEVICE void store(U* row, int64 column, int remaining, Function piece) {
    constexpr int kTogether = kWords == 4 ? Vectors + 1 : 1;  // wider pieces would not all fit in registers
    const int shift = misalignment(row - 1) + 1;              // from 1 to Length
    const UnalignedRun run{row + column - shift, lane() ? 0 : shift, shift + min(remaining, kRun - in_run())};
    Piece own[kTogether + 1] = {}, aligned[kTogether], tail = {};
    UNROLL for (int first = 0; first <= Vectors; first += kTogether) {
      own[0] = own[kTogether];
      UNROLL for (int i = 0; i < kTogether; ++i) own[i + 1] = first + i < Vectors ? piece(first + i) : own[i];
      cut(aligned, Length - shift, [&](int i, int w) {
        if (w >= kWords) return own[i + 1].words[w - kWords];
        const uint32 earlier = own[i].words[w], same = own[i + 1].words[w];
        return __shfl_sync(~0u, lane() == kWarp - 1 ? earlier : same, lane() + kWarp - 1);
      });
      UNROLL for (int i = 0; i < kTogether; ++i) {
        aligned[i].store_if(run.is_whole(first + i), run.address(first + i));
        tail = select(first + i == run.tail(), aligned[i], tail);
      }
      if (first == 0 && run.has_head()) run.scatter(0, aligned[0]);
    }
    if (run.has_tail()) run.scatter(run.tail(), tail);
    __syncwarp();  // a lane may go on to overwrite an element that its neighbour stored
  }

 private:
  // `own` is this lane's first aligned vector. Counted from there, it may touch the elements from `begin` up to `end`.
  DEVICE UnalignedRun(const U* own, int begin, int end) : own_(const_cast<U*>(own)), begin_(begin), end_(end) {}

  static DEVICE int lane() { return threadIdx.x % kWarp; }
  static DEVICE int in_run() { return lane() * Length; }
  static DEVICE int position(int v) { return v * kWarp * Length; }
  static DEVICE int misalignment(const U* address) { return uint32(uint64(address)) / sizeof(U) % Length; }

  // Each of `pieces` becomes the elements from `first` on of a pair of vectors, whose words are `word(index, w)`.
  // Registers cannot be indexed, so each distance in words has a branch, which asks only for the words that it needs.
  template <int Skipped = 0, int Count, class Word> static DEVICE void cut(Piece (&pieces)[Count], int first, Word word) {
    constexpr bool kStraddles = sizeof(U) < 4;  // a word may start in the middle of another
    const uint32 bytes = first * sizeof(U);
    if constexpr (Skipped + 1 < kWords) {
      if (bytes / 4 != Skipped) return cut<Skipped + 1>(pieces, first, word);
    }
    // Floats shift by 0 bits. Were the compiler to see that, it would spill to keep them in their registers.
    const uint32 bits = afresh(8 * bytes);
    UNROLL for (int index = 0; index < Count; ++index) {
      uint32 words[kWords + 1];
      UNROLL for (int w = 0; w < kWords + kStraddles; ++w) words[w] = word(index, Skipped + w);
      UNROLL for (int w = 0; w < kWords; ++w) {
        pieces[index].words[w] = __funnelshift_r(words[w], words[w + kStraddles], bits);
      }
    }
  }

  static DEVICE Piece select(bool condition, const Piece& chosen, Piece other) {
    UNROLL for (int w = 0; w < kWords; ++w) other.words[w] = condition ? chosen.words[w] : other.words[w];
    return other;
  }

  DEVICE U* address(int v) const { return own_ + position(v); }
  DEVICE bool is_whole(int v) const { return (v > 0 || begin_ == 0) && position(v) + Length <= end_; }

  // Whether this lane has the partial vector at either end, and which of its vectors the last one is.
  DEVICE bool has_head() const { return uint32(begin_) % Length; }
  DEVICE bool has_tail() const { return end_ > 0 && uint32(end_) % (kWarp * Length) - 1 < Length - 1; }
  DEVICE int tail() const { return uint32(end_) / (kWarp * Length); }

  DEVICE auto inside(int v) const {
    auto bits_before = [&](int element) { return (1u << min(max(element - position(v), 0), Length)) - 1; };
    return [bits = bits_before(end_) & ~bits_before(begin_)](int i) { return bits & 1u << i; };
  }
  DEVICE Piece gather(int v, Padding padding) const { return Piece::gather_if(inside(v), address(v), 1, padding); }
  DEVICE void scatter(int v, const Piece& piece) const { piece.scatter_if(inside(v), address(v), 1); }

  U* own_;
  int begin_, end_;
};

}  // namespace allsum
