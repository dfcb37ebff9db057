// A warp's run of a row that may start and end anywhere, moved in aligned vectors.
//
// Lanes hold the columns that they would hold of an aligned row, so a row's bits do not depend on its address. Each
// such vector straddles two aligned ones, and neighbouring lanes pass each other the second. Only the two ends go
// element by element, so no byte outside the row is touched. All lanes of the warp call these functions together.
#pragma once

#include "kernels/team.cuh"

namespace allsum {

template <class U, int Length, int Vectors> class UnalignedRun {
  using Piece = Vector<U, Length>;
  static constexpr int kRun = kWarp * Vectors * Length;

 public:
  // The row has `count` elements from `first` on, and more before it unless the run `starts_row`.
  static DEVICE void load(Piece (&pieces)[Vectors], const U* first, int count, bool starts_row, Padding padding) {
    const int shift = misalignment(first);
    const UnalignedRun run{first - shift, starts_row ? shift : 0, min(shift + count, kRun + Length)};
    Piece aligned[Vectors + 1];
    UNROLL for (int v = 0; v <= Vectors; ++v) aligned[v] = Piece::load_if(run.is_whole(v), run.address(v), padding);
    if (run.has_head()) aligned[0] = run.gather(0, padding);
    if (run.has_tail()) {
      const Piece tail = run.gather(run.tail(), padding);
      UNROLL for (int v = 0; v <= Vectors; ++v) aligned[v] = select(v == run.tail(), tail, aligned[v]);
    }
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const Piece next = from_lane(select(lane() == 0, aligned[v + 1], aligned[v]), lane() + 1);
      pieces[v] = Piece::window(aligned[v], next, shift);
    }
  }

  // Writes each `piece(v)`, up to the run's or the row's end. The elements on either side are another warp's.
  template <class Function> static DEVICE void store(U* first, int count, Function piece) {
    const int shift = misalignment(first - 1) + 1;  // from 1 to Length
    const UnalignedRun run{first - shift, shift, shift + min(count, kRun)};
    Piece own = {}, tail = {};
    UNROLL for (int v = 0; v <= Vectors; ++v) {
      const Piece earlier = own;
      if (v < Vectors) own = piece(v);
      const Piece previous = from_lane(select(lane() == kWarp - 1, earlier, own), lane() + kWarp - 1);
      const Piece aligned = Piece::window(previous, own, Length - shift);
      aligned.store_if(run.is_whole(v), run.address(v));
      if (v == 0 && run.has_head()) run.scatter(0, aligned);
      tail = select(v == run.tail(), aligned, tail);
    }
    if (run.has_tail()) run.scatter(run.tail(), tail);
    __syncwarp();  // a lane may go on to overwrite an element that its neighbour stored
  }

 private:
  // The elements from `begin` up to `end` may be touched. `origin` is aligned.
  DEVICE UnalignedRun(const U* origin, int begin, int end) : origin_(const_cast<U*>(origin)), begin_(begin), end_(end) {}

  static DEVICE int lane() { return threadIdx.x % kWarp; }
  static DEVICE int misalignment(const U* address) { return uint32(uint64(address)) / sizeof(U) % Length; }
  static DEVICE int position(int v) { return (v * kWarp + lane()) * Length; }

  static DEVICE Piece select(bool condition, const Piece& chosen, Piece other) {
    UNROLL for (int w = 0; w < Piece::kWords; ++w) other.words[w] = condition ? chosen.words[w] : other.words[w];
    return other;
  }

  static DEVICE Piece from_lane(Piece piece, int source) {
    UNROLL for (uint32& word : piece.words) word = __shfl_sync(~0u, word, source);
    return piece;
  }

  DEVICE U* address(int v) const { return origin_ + position(v); }
  DEVICE bool is_whole(int v) const { return (v > 0 || position(0) >= begin_) && position(v) + Length <= end_; }

  // Whether this lane has the partial vector at either end, and which of its vectors the last one is.
  DEVICE bool has_head() const { return lane() == 0 && begin_ % Length; }
  DEVICE bool has_tail() const { return end_ > begin_ && end_ % Length && end_ / Length % kWarp == lane(); }
  DEVICE int tail() const { return end_ / (Length * kWarp); }

  DEVICE auto inside(int v) const {
    return [begin = begin_ - position(v), end = end_ - position(v)](int i) { return i >= begin && i < end; };
  }
  DEVICE Piece gather(int v, Padding padding) const { return Piece::gather_if(inside(v), address(v), 1, padding); }
  DEVICE void scatter(int v, const Piece& piece) const { piece.scatter_if(inside(v), address(v), 1); }

  U* origin_;
  int begin_, end_;
};

}  // namespace allsum
