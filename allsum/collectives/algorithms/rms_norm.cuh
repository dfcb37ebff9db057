// All-reduce, residual add and RMS normalization as one GPU kernel. A block's window is a few whole rows:
//
//   load        Fetch the residuals and weights, which then travel beside the packets.
//   reduce      All-reduce the window with packets, into the block's shared memory.
//   normalize   Each warp takes runs of 32 vectors. Their squares meet in the tree that kernels/norm.cuh defines.
//
// One multiprocessor issues every instruction for a row, and that sets the latency. So the sizes are constants.
#pragma once

#include "collectives/algorithms/packet.cuh"
#include "kernels/norm.cuh"

namespace allsum::collectives {

// The call's output takes the normalized rows.
template <class Call, class Residual, class Weight, class Total> struct NormCall : Call {
  Residual residual;
  Weight weight;
  Total total;
  float eps;
};

struct InBlock {
  char* data;
  uint32 bytes;

  template <class V> DEVICE void store(uint32 at, V value) const { *reinterpret_cast<V*>(data + at) = value; }
};

template <class Operand> DEVICE auto whole(const Operand& operand, Span span) {
  return operand.slice(span, {0, uint32(span.bytes)});
}

template <class T, int Depth> struct RowsInOneShot : OneShotAllReduce<Reduction<T, Sum>, Depth> {
  template <class Call> DEVICE void preload_rows(const Call& call, Span rows) {
    this->load_batch(whole(call.input, rows), 0, this->mine);
  }

  template <class Group, class Call> DEVICE bool reduce_rows(Group& group, const Call& call, Span rows, InBlock sums) {
    return this->pass(group, whole(call.input, rows), sums);
  }
};

template <class T, int Depth, uint32 PieceBytes> struct RowsInTwoShot : TwoShotAllReduce<Reduction<T, Sum>, Depth> {
  // One window as a call of its own.
  template <class Call> struct Pieces {
    const Call& call;
    Span rows;
    char* sums;

    DEVICE auto outgoing(uint32 peer, Window) const { return call.input.slice(rows, {peer * PieceBytes, PieceBytes}); }
    DEVICE InBlock incoming(uint32 peer, Window) const { return {sums + peer * PieceBytes, outgoing(peer, {}).bytes}; }
  };

  template <class Call> DEVICE void preload_rows(const Call&, Span) {}

  template <class Group, class Call> DEVICE bool reduce_rows(Group& group, const Call& call, Span rows, InBlock sums) {
    return this->pass(group, Pieces<Call>{call, rows, sums.data}, Window{0, PieceBytes});
  }
};

template <class T, class W, uint32 RowBytes, uint32 WindowRows, class Shots> class AllReduceRmsNorm : public Shots {
  static constexpr uint32 kWindowBytes = WindowRows * RowBytes, kWidening = sizeof(W) / sizeof(T);
  static constexpr uint32 kWarps = kThreads / kWarp;
  static constexpr uint32 kRunsInRow = (RowBytes / sizeof(Vector) + kWarp - 1) / kWarp;
  static constexpr uint32 kRunsInWarp = (WindowRows * kRunsInRow + kWarps - 1) / kWarps;
  static constexpr uint32 kColumnsInWarp = kWarps % kRunsInRow ? kRunsInWarp : 1;  // often all its runs share one
  using Values = allsum::Vector<T, kVectorLength<T>>;
  using Weights = allsum::Vector<W, kVectorLength<T>>;

  struct Place {
    uint32 row, column_bytes;
    uint32 at;  // in the window, or past any window's end
  };

  static DEVICE Place place(int k) {
    __builtin_assume(thread() < kThreads);
    uint32 run = thread() / kWarp + k * kWarps, row = run / kRunsInRow;
    uint32 column_bytes = (run % kRunsInRow * kWarp + thread() % kWarp) * sizeof(Vector);
    return {row, column_bytes, column_bytes < RowBytes ? row * RowBytes + column_bytes : ~0u};
  }

  template <class Call> static DEVICE Span rows_at(const Call& call, uint64 position) {
    return {position, WindowRows == 1 ? RowBytes : lesser<uint64>(kWindowBytes, call.longest_bytes - position)};
  }

  template <class Call> DEVICE void load(const Call& call, Span rows) {
    auto weight = whole(call.weight, {0, kWidening * RowBytes});
    UNROLL for (int k = 0; k < kRunsInWarp; ++k) {
      if (place(k).at >= rows.bytes) continue;
      load_into(residuals_[k], whole(call.residual, rows), place(k).at);
      UNROLL for (int i = 0; i < kWidening && k < kColumnsInWarp; ++i) {
        load_into(weights_[k][i], weight, kWidening * place(k).column_bytes + i * sizeof(Vector));
      }
    }
  }

  // The sum over the runs of one row. Each lane starts with a pair of them.
  static DEVICE float row_squares(const float* run_squares, uint32 row) {
    constexpr int kLanes = kRunsInRow <= 16 ? 8 : kWarp;
    auto of = [&](uint32 run) { return run < kRunsInRow && row < WindowRows ? run_squares[row * kRunsInRow + run] : 0.0f; };
    uint32 pair = thread() % kLanes * 2;
    return lanes_sum<kLanes>(of(pair) + of(pair + 1));
  }

  template <class Call> DEVICE void normalize(const Call& call, Span rows, const char* sums) {
    __shared__ float run_squares[kRunsInWarp * kWarps];
    Values totals[kRunsInWarp] = {};
    UNROLL for (int k = 0; k < kRunsInWarp; ++k) {
      if (uint32 at = place(k).at; at < rows.bytes) {
        auto sum = bit_cast<Values>(*reinterpret_cast<const Vector*>(sums + at)), residual = bit_cast<Values>(residuals_[k]);
        totals[k] = Values::of([&](int i) { return sum[i] + residual[i]; });
        whole(call.total, rows).store(at, bit_cast<Vector>(totals[k]));
      }
      float squares = lanes_sum<kWarp>(sum_of_squares(totals[k]));
      if (thread() % kWarp == 0) run_squares[thread() / kWarp + k * kWarps] = squares;
    }
    sync_block();
    UNROLL for (int k = 0; k < kRunsInWarp; ++k) {
      float scale = inverse_rms(row_squares(run_squares, place(k).row), RowBytes / sizeof(T), call.eps);
      if (place(k).at >= rows.bytes) continue;
      Weights weights;
      memcpy(&weights, weights_[k % kColumnsInWarp], sizeof weights);
      whole(call.output, rows).store(place(k).at, bit_cast<Vector>(normalized(totals[k], scale, weights)));
    }
  }

  Vector residuals_[kRunsInWarp] = {}, weights_[kColumnsInWarp][kWidening] = {};

 public:
  template <class Call> DEVICE void preload(const Call& call) {
    Span rows = rows_at(call, uint64(block()) * kWindowBytes);
    this->preload_rows(call, rows);
    load(call, rows);
  }

  template <class Group, class Call> DEVICE bool run(Group& group, const Call& call) {
    __shared__ Vector sums[kWindowBytes / sizeof(Vector)];
    bool preloaded = true;
    return Shots::for_passes(group, call, [&](Window window) {
      Span rows = rows_at(call, window.position);
      if (!preloaded) load(call, rows);
      preloaded = false;
      if (!this->reduce_rows(group, call, rows, {reinterpret_cast<char*>(sums), uint32(rows.bytes)})) return false;
      sync_block();
      normalize(call, rows, reinterpret_cast<char*>(sums));
      return true;
    });
  }
};

}  // namespace allsum::collectives
