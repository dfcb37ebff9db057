// All-reduce, residual add and RMS normalization as one GPU kernel. A block's window is a few whole rows:
//
//   load        Fetch the residuals and weights, which then travel beside the sums.
//   reduce      All-reduce the window, with packets into the block's shared memory, or else through the stages.
//   normalize   Each warp takes runs of 32 vectors. Their squares meet in the tree that kernels/norm.cuh defines.
//
// One multiprocessor issues every instruction for a row, and that sets the latency. So the sizes are constants.
#pragma once

#include "collectives/algorithms/packet.cuh"
#include "collectives/algorithms/staged.cuh"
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

// One window as a call of its own.
template <class Call> struct RowPieces {
  const Call& call;
  Span rows;
  uint32 piece_bytes;
  char* sums;

  DEVICE auto outgoing(uint32 peer, Window) const { return call.input.slice(rows, {peer * piece_bytes, piece_bytes}); }
  DEVICE InBlock incoming(uint32 peer, Window) const { return {sums + peer * piece_bytes, outgoing(peer, {}).bytes}; }
};

template <class T, int Depth, uint32 PieceBytes> struct RowsInTwoShot : TwoShotAllReduce<Reduction<T, Sum>, Depth> {
  template <class Call> DEVICE void preload_rows(const Call&, Span) {}

  template <class Group, class Call> DEVICE bool reduce_rows(Group& group, const Call& call, Span rows, InBlock sums) {
    return this->pass(group, RowPieces<Call>{call, rows, PieceBytes, sums.data}, Window{0, PieceBytes});
  }
};

// As many rows as a block holds in its registers.
template <class T, class W, uint32 RowBytes, uint32 BatchRows> class RowBatch {
  static constexpr uint32 kWidening = sizeof(W) / sizeof(T);
  static constexpr uint32 kWarps = kThreads / kWarp;
  static constexpr uint32 kRunsInRow = (RowBytes / sizeof(Vector) + kWarp - 1) / kWarp;
  static constexpr uint32 kRunsInWarp = (BatchRows * kRunsInRow + kWarps - 1) / kWarps;
  static constexpr uint32 kColumnsInWarp = kWarps % kRunsInRow ? kRunsInWarp : 1;  // often all its runs share one
  using Values = allsum::Vector<T, kVectorLength<T>>;
  using Weights = allsum::Vector<W, kVectorLength<T>>;

  struct Place {
    uint32 row, column_bytes;
    uint32 at;  // in the batch, or past any batch's end
  };

  static DEVICE Place place(int k) {
    __builtin_assume(thread() < kThreads);
    uint32 run = thread() / kWarp + k * kWarps, row = run / kRunsInRow;
    uint32 column_bytes = (run % kRunsInRow * kWarp + thread() % kWarp) * sizeof(Vector);
    return {row, column_bytes, column_bytes < RowBytes ? row * RowBytes + column_bytes : ~0u};
  }

  // The sum over the runs of one row. Each lane starts with a pair of them.
  static DEVICE float row_squares(const float* run_squares, uint32 row) {
    constexpr int kLanes = kRunsInRow <= 16 ? 8 : kWarp;
    auto of = [&](uint32 run) { return run < kRunsInRow && row < BatchRows ? run_squares[row * kRunsInRow + run] : 0.0f; };
    uint32 pair = thread() % kLanes * 2;
    return lanes_sum<kLanes>(of(pair) + of(pair + 1));
  }

  Vector residuals_[kRunsInWarp] = {}, weights_[kColumnsInWarp][kWidening] = {};

 public:
  static constexpr uint32 kBytes = BatchRows * RowBytes;

  static DEVICE Span rows_at(uint64 position, uint64 end) {
    return {position, BatchRows == 1 ? RowBytes : lesser<uint64>(kBytes, end - position)};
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

  // `sum_at` gives the vector at a place in the batch. A block barrier must separate two calls.
  template <class Call, class SumAt> DEVICE void normalize(const Call& call, Span rows, SumAt sum_at) {
    __shared__ float run_squares[kRunsInWarp * kWarps];
    Vector sums[kRunsInWarp] = {};
    UNROLL for (int k = 0; k < kRunsInWarp; ++k) {
      if (place(k).at < rows.bytes) sums[k] = sum_at(place(k).at);
    }
    Values totals[kRunsInWarp] = {};
    UNROLL for (int k = 0; k < kRunsInWarp; ++k) {
      if (uint32 at = place(k).at; at < rows.bytes) {
        auto sum = bit_cast<Values>(sums[k]), residual = bit_cast<Values>(residuals_[k]);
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
};

// A window is one batch.
template <class Batch, class Shots> class PacketRmsNorm : public Shots {
  Batch batch_;

 public:
  template <class Call> DEVICE void preload(const Call& call) {
    Span rows = Batch::rows_at(uint64(block()) * Batch::kBytes, call.longest_bytes);
    this->preload_rows(call, rows);
    batch_.load(call, rows);
  }

  template <class Group, class Call> DEVICE bool run(Group& group, const Call& call) {
    __shared__ Vector sums[Batch::kBytes / sizeof(Vector)];
    bool preloaded = true;
    return Shots::for_passes(group, call, [&](Window window) {
      Span rows = Batch::rows_at(window.position, call.longest_bytes);
      if (!preloaded) batch_.load(call, rows);
      preloaded = false;
      if (!this->reduce_rows(group, call, rows, {reinterpret_cast<char*>(sums), uint32(rows.bytes)})) return false;
      sync_block();
      batch_.normalize(call, rows, [&](uint32 at) { return sums[at / sizeof(Vector)]; });
      return true;
    });
  }
};

// A window is cut in one piece for each rank, with no regard to rows. The sums never reach the GPU's main memory.
// Through the host, a block keeps its own piece, of at most `KeptBytes`, and need not read it back.
template <class T, class Batch, uint32 KeptBytes> struct StagedRmsNorm : Staged {
  static constexpr uint32 kPieceStepBytes = 512;

  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    __shared__ Vector kept[greater<uint32>(KeptBytes / sizeof(Vector), 1)];
    const uint32 piece_bytes = ((call.window_bytes - 1) / (Group::kRanks * kPieceStepBytes) + 1) * kPieceStepBytes;
    auto pieces = [&](Window window) {
      return RowPieces<Call>{call, {window.position, window.bytes_of({0, call.longest_bytes})}, piece_bytes};
    };
    auto reduce_and_publish = [&](Window window) {
      auto published = publication(group);
      reduce<Reduction<T, Sum>>(group, pieces(window), {0, piece_bytes}, [&](uint32 at, Vector sum) {
        published.store(at, sum);
        if constexpr (KeptBytes > 0) kept[at / sizeof(Vector)] = sum;
      });
    };
    auto normalize = [&](Window window) {
      ROLLED for (uint32 first = 0, end = pieces(window).rows.bytes; first < end; first += Batch::kBytes) {
        Span rows = Batch::rows_at(window.position + first, window.position + end);
        Batch batch;
        batch.load(call, rows);
        batch.normalize(call, rows, [&](uint32 at) {
          uint32 owner = (first + at) / piece_bytes, within = first + at - owner * piece_bytes;
          if (KeptBytes > 0 && owner == group.rank()) return kept[within / sizeof(Vector)];
          return published_by(group, owner).template load<Vector>(within);
        });
        sync_block();
      }
    };
    return pipeline(group, call.windows(), [&](Window window) { push(group, pieces(window), {0, piece_bytes}); }, reduce_and_publish, normalize);
  }
};

}  // namespace allsum::collectives
