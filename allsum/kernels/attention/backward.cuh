// The backward pass for sm_80 and later, with P the weights and dS = P * (dO V' - rowsum(dO * O)):
//   prepare         each query's lse and rowsum(dO * O), a zeroed float32 sum for dQ, and the parts of the sinks'
//                   gradient
//   key_gradients   a block keeps a tile of keys and streams queries past it: dV = P' dO, dK = dS' Q, and dS K is
//                   added to the sum for dQ
//   finish          rounds that sum
// The order of those additions varies. For the same bits on every run, `query_gradients` computes dQ by itself.
#pragma once

#include "kernels/attention/scores.cuh"

namespace allsum::attention {

// The parts of `Call::statistics`. A query's level is its lse in the units of `Exponential`, or +inf where there is no
// query or it sees nothing, which makes its weights 0. Its delta is rowsum(dO * O).
enum Statistic { kLevel, kDelta };

// The workspaces give each sequence whole tiles of `kPaddedQueries` rows, so that they need no bounds checks.
template <class O>
DEVICE char* workspace_row(const Tensor& workspace, const Sequence& sequence, int head, int query, int part = 0) {
  int first_tile = O::kPacked ? first_packed_tile<O::kPaddedQueries>(sequence.first_query, sequence.batch) : 0;
  return workspace.row(sequence.batch, head, first_tile * O::kPaddedQueries + query, part);
}

template <class O>
DEVICE float* statistics_of(const Call& call, const Sequence& sequence, QueryRows<O> rows, int part) {
  return reinterpret_cast<float*>(workspace_row<O>(call.statistics, sequence, rows.first_head, rows.first, part));
}

// The sum for dQ holds each 16 by 8 piece as a record, in the order in which a warp has it.
template <class O, int Rows, int Columns, class Visit>
DEVICE void each_record(Accumulator<Rows, Columns>& piece, char* first_row, int first_column, Visit visit) {
  float* first = reinterpret_cast<float*>(first_row) + 16 * first_column + kRecordLaneStride * lane();
  UNROLL for (int r = 0; r < piece.kOwnRows; r += 2) {
    UNROLL for (int c = 0; c < piece.kOwnColumns; c += 2) {
      visit(first + 8 * r * O::kKeyColumns + 64 * c, piece.at[r] + c, piece.at[r + 1] + c);
    }
  }
}

// The block sums its threads' shares of a sink's gradient into its own part. A merge adds the parts in a fixed order.
template <class O> DEVICE void write_sink_gradient(const Call& call, const Work& work, float share) {
  __shared__ float of_warps[O::kWarps];
  share = sum_over<32>(share);
  if (lane() == 0) of_warps[threadIdx.x / 32] = share;
  sync_block();
  if (threadIdx.x) return;
  UNROLL for (int other = 1; other < O::kWarps; ++other) share += of_warps[other];
  // With sections of one head, the blocks of a head are consecutive.
  const int tiles = call.schedule.tiles, sequence = blockIdx.x / tiles / call.schedule.heads;
  call.dsinks_parts.at<float>(0, work.head, 0, sequence * tiles + blockIdx.x % tiles) = share;
}

template <class O> __global__ __launch_bounds__(32 * O::kWarps) void prepare(const Call call) {
  using T = typename O::T;
  constexpr int kLanesPerRow = 8, kChunk = 16 / sizeof(T);
  struct Chunk {
    T at[kChunk];
  };
  wait_for_previous_kernel();
  const Work work = find_work<O, Axis::queries, O::kPaddedQueries>(call, blockIdx.x);
  if (!work.exists) {
    if constexpr (O::kSinks) write_sink_gradient<O>(call, work, 0);
    return;
  }
  const Sequence& sequence = work.sequence;
  const QueryRows<O> rows{work.head, work.first};
  const float sink = O::kSinks ? call.sinks.at<float>(0, work.head, 0) : 0;
  float sink_gradient = 0;

  // Every load comes before the first store, which could otherwise alias it, so that all are in flight at once.
  constexpr int kRowsPerPass = 32 * O::kWarps / kLanesPerRow, kPasses = O::kPaddedQueries / kRowsPerPass;
  auto own_row = [&](int pass) { return pass * kRowsPerPass + threadIdx.x / kLanesPerRow; };
  float lses[kPasses], deltas[kPasses] = {};
  UNROLL for (int pass = 0; pass < kPasses; ++pass) {
    const int row = own_row(pass);
    const Row saved = rows.in(call.lse, sequence, row);
    lses[pass] = saved.present ? saved.at<float>(0) : -infinity();
    UNROLL for (int first = 0; first < O::Output::kWidth; first += kLanesPerRow * kChunk) {
      int column = first + lane() % kLanesPerRow * kChunk;
      auto output = bit_cast<Chunk>(load_chunk<T, typename O::Output>(rows.in(call.output, sequence, row), column));
      auto grad = bit_cast<Chunk>(load_chunk<T, typename O::GradOut>(rows.in(call.grad_out, sequence, row), column));
      UNROLL for (int i = 0; i < kChunk; ++i) deltas[pass] += widen(output.at[i]) * widen(grad.at[i]);
    }
  }
  UNROLL for (int pass = 0; pass < kPasses; ++pass) {
    const float level = lses[pass] == -infinity() ? infinity() : lses[pass] * Exponential<O>::kLevelsPerNat;
    const float delta = sum_over<kLanesPerRow>(deltas[pass]);
    if (lane() % kLanesPerRow) continue;
    statistics_of(call, sequence, rows, kLevel)[own_row(pass)] = level;
    statistics_of(call, sequence, rows, kDelta)[own_row(pass)] = delta;
    if (O::kSinks && lses[pass] != -infinity()) sink_gradient -= expf(sink - lses[pass]) * delta;
  }
  if constexpr (O::kSinks) write_sink_gradient<O>(call, work, sink_gradient);
  if (call.dq_sum.data) {
    auto* sum = reinterpret_cast<Words<4>*>(workspace_row<O>(call.dq_sum, sequence, work.head, work.first));
    for (int i = threadIdx.x; i < O::kPaddedQueries * O::kKeyColumns / 4; i += 32 * O::kWarps) sum[i] = {};
  }
}

template <class O> __global__ __launch_bounds__(2 * O::kPaddedQueries) void finish(const Call call) {
  wait_for_previous_kernel();
  const Work work = find_work<O, Axis::queries, O::kPaddedQueries>(call, blockIdx.x);
  if (!work.exists) return;
  const QueryRows<O> rows{work.head, work.first + 16 * warp()};
  const float scale = unless_broken<O>(work.sequence, call.scale);
  Accumulator<16, O::kKeyColumns> dq;
  char* sum = workspace_row<O>(call.dq_sum, work.sequence, work.head, rows.first);
  each_record<O>(dq, sum, 0, [&](float* record, float* top, float* bottom) {
    const Words<4> values = load_record(record);
    UNROLL for (int i = 0; i < 4; ++i) (i < 2 ? top : bottom)[i % 2] = bit_cast<float>(values.at[i]) * scale;
  });
  store_rows<typename O::GradQ>(dq, [&](int row) { return rows.in(call.dq, work.sequence, row); });
}

// Recomputes a block's weights, after dropout, and the gradient of its scores. Their constant factors come last of all.
template <class O, int Rows, int Columns> struct BlockGradients {
  Accumulator<Rows, Columns> weights = {}, score_gradients = {};

  template <class Queries, class Grads, class Keys, class Values>
  DEVICE void compute(const ScoreBlock<O, Rows, Columns>& block, const Flags<Rows>& allowed, Queries queries,
                      Grads grads, Keys keys, Values values) {
    const Call& call = block.call;
    float levels[Rows / 8], deltas[Rows / 8];
    UNROLL for (int r = 0; r < Rows / 8; ++r) {
      levels[r] = statistics_of(call, block.sequence, block.rows, kLevel)[row_of(r)];
      deltas[r] = statistics_of(call, block.sequence, block.rows, kDelta)[row_of(r)];
    }

    multiply_add<O::kKeyColumns>(weights, rows_of(queries), rows_of(keys));
    multiply_add<O::kValueColumns>(score_gradients, rows_of(grads), rows_of(values));

    Flags<Rows> kept = {};
    if constexpr (O::kDropout) kept = block.kept();
    score_gradients.each([&](float& gradient, int r, int c) {
      if constexpr (O::kDropout) gradient = kept.at(r, c) ? gradient * call.keep_scale : 0;
      gradient -= deltas[r];
    });
    block.adjust(weights, call.scale, allowed, [&](int r, int c, float slope) { score_gradients.at[r][c] *= slope; });
    if (block.is_on_edge()) block.hide_outside_band(weights);
    if (O::kBias != Bias::none || block.is_on_edge()) {
      // A hidden value may be large enough to overflow, and a weight of 0 would not cancel that.
      weights.each([&](float score, int r, int c) {
        if (score == -infinity()) score_gradients.at[r][c] = 0;
      });
    }
    const Exponential<O> exp{call.scale};
    weights.each([&](float& weight, int r, int c) {
      weight = exp(weight, levels[r]);
      score_gradients.at[r][c] *= weight;
      if (O::kDropout && !kept.at(r, c)) weight = 0;
    });
  }
};

template <class O, class KeySums, class ValueSums>
DEVICE void scale_key_gradients(KeySums& dk, ValueSums& dv, const Call& call, const Sequence& sequence) {
  const float key_factor = unless_broken<O>(sequence, call.scale);
  const float value_factor = unless_broken<O>(sequence, O::kDropout ? call.keep_scale : 1);
  dk.each([&](float& value, int, int) { value *= key_factor; });
  if constexpr (O::kDropout || O::kPacked) dv.each([&](float& value, int, int) { value *= value_factor; });
}

// The tiles of queries that see any of a work's keys.
template <class O> DEVICE Span tiles_that_see(const Work& work) {
  const int last_key = min(work.first + O::kKeys, work.sequence.keys) - 1;
  return Span{work.sequence.queries_begin(work.first), work.sequence.queries_end(last_key)}.tiles(O::kQueries);
}

struct PieceSize {
  int rows, columns;
};

// Cuts a product among the warps: into the smallest pieces, and of those the squarest, which read the least.
DEVICE constexpr PieceSize piece_size(int all_rows, int all_columns, int warps) {
  PieceSize best{all_rows, all_columns};
  for (int rows = 16; rows <= all_rows; rows += 16) {
    for (int columns = 16; columns <= all_columns; columns += 16) {
      if (all_rows % rows || all_columns % columns || all_rows / rows * (all_columns / columns) > warps) continue;
      int saved_area = best.rows * best.columns - rows * columns;
      if (saved_area > 0 || (saved_area == 0 && rows + columns < best.rows + best.columns)) best = {rows, columns};
    }
  }
  return best;
}

template <int Rows, int Columns, int Warps> struct WarpPiece {
  static constexpr PieceSize kSize = piece_size(Rows, Columns, Warps);
  static constexpr int kRows = kSize.rows, kColumns = kSize.columns;
  static constexpr int kDown = Rows / kRows, kCount = kDown * (Columns / kColumns);
  using Values = Accumulator<kRows, kColumns>;

  int row = warp() % kDown * kRows, column = warp() / kDown * kColumns;
  DEVICE bool exists() const { return kCount == Warps || column < Columns; }
};

template <class O> __global__ __launch_bounds__(32 * O::kWarps, O::kResident) void key_gradients(const Call call) {
  using T = typename O::T;
  using QueryTile = SharedTile<T, O::kQueries, O::kKeyColumns>;
  using GradTile = SharedTile<T, O::kQueries, O::kValueColumns>;
  using ScoreTile = SharedTile<T, O::kQueries, O::kKeys>;
  using ScorePiece = WarpPiece<O::kQueries, O::kKeys, O::kWarps>;
  using QueryPiece = WarpPiece<O::kQueries, O::kKeyColumns, O::kWarps>;
  using KeyPiece = WarpPiece<O::kKeys, O::kKeyColumns, O::kWarps>;
  using ValuePiece = WarpPiece<O::kKeys, O::kValueColumns, O::kWarps>;
  constexpr int kRows = ScorePiece::kRows, kColumns = ScorePiece::kColumns;

  const Work work = find_work<O, Axis::keys, O::kKeys>(call, blockIdx.x);
  if (!work.exists) return;
  const Sequence& sequence = work.sequence;
  const KeyValueStages<O> resident{shared_memory()};
  const ScoreTile weights{resident.address + resident.kStageBytes}, score_gradients{weights.address + weights.kBytes};
  auto queries_in = [&](int stage) {
    return QueryTile{score_gradients.address + ScoreTile::kBytes + stage * (QueryTile::kBytes + GradTile::kBytes)};
  };
  auto grads_in = [&](int stage) { return GradTile{queries_in(stage).address + QueryTile::kBytes}; };
  resident.load(0, call, sequence, work.head, work.first);

  // The steps are the tiles of queries that see these keys, for each head of the group in turn.
  const Span tiles = tiles_that_see<O>(work);
  auto rows_at = [&](uint32 step) {
    return QueryRows<O>{work.head * call.group + int(step / tiles.size()),
                        (tiles.begin + int(step % tiles.size())) * O::kQueries};
  };
  auto load = [&](int step, int stage) {
    const QueryRows<O> rows = rows_at(step);
    load_tile<typename O::Q, O::kWarps>(queries_in(stage), [&](int row) { return rows.in(call.q, sequence, row); });
    load_tile<typename O::GradOut, O::kWarps>(grads_in(stage),
                                              [&](int row) { return rows.in(call.grad_out, sequence, row); });
  };

  const ScorePiece s;
  const QueryPiece q;
  const KeyPiece k;
  const ValuePiece v;
  typename KeyPiece::Values dk = {};
  typename ValuePiece::Values dv = {};
  auto accumulate = [&](int step, int stage) {
    const QueryRows<O> rows = rows_at(step);
    const QueryTile queries = queries_in(stage);
    const GradTile grads = grads_in(stage);
    const ScoreBlock<O, kRows, kColumns> block{call, sequence, rows.from(s.row), work.first + s.column};
    const Flags<kRows> allowed = block.allowed();
    if (O::kBias == Bias::boolean && !sync_block_any(s.exists() && allowed.any())) return;

    if (s.exists()) {
      BlockGradients<O, kRows, kColumns> piece;
      piece.compute(block, allowed, queries.from(s.row, 0), grads.from(s.row, 0), resident.keys(0).from(s.column, 0),
                    resident.values(0).from(s.column, 0));
      store_tile(weights.from(s.row, s.column), piece.weights);
      store_tile(score_gradients.from(s.row, s.column), piece.score_gradients);
    }
    sync_block();
    if (O::kAddsQueryGradients && q.exists()) {  // first, so that the other products hide its additions
      typename QueryPiece::Values dq = {};
      multiply_add<O::kKeys>(dq, rows_of(score_gradients.from(q.row, 0)),
                             columns_of(resident.keys(0).from(0, q.column)));
      const QueryRows<O> again = rows_at(afresh(step));
      char* sum = workspace_row<O>(call.dq_sum, sequence, again.first_head, again.first + q.row);
      each_record<O>(dq, sum, q.column, [](float* record, float* top, float* bottom) {
        add_to_record(record, top[0], top[1], bottom[0], bottom[1]);
      });
    }
    if (v.exists()) {
      multiply_add<O::kQueries>(dv, columns_of(weights.from(0, v.row)), columns_of(grads.from(0, v.column)));
    }
    if (k.exists()) {
      multiply_add<O::kQueries>(dk, columns_of(score_gradients.from(0, k.row)), columns_of(queries.from(0, k.column)));
    }
  };
  pipeline<O::kStages>(Span{0, tiles.size() * call.group}.piece(work.split, call.schedule.splits), load, accumulate);

  scale_key_gradients<O>(dk, dv, call, sequence);
  auto row_in = [&](const Tensor& tensor, int row) {
    return key_row<O>(call, tensor, sequence, work.head, work.first + row, work.split);
  };
  if (k.exists()) store_rows<typename O::GradK>(dk, [&](int row) { return row_in(call.dk, k.row + row); }, k.column);
  if (v.exists()) store_rows<typename O::GradV>(dv, [&](int row) { return row_in(call.dv, v.row + row); }, v.column);
}

template <class O> __global__ __launch_bounds__(32 * O::kWarps, O::kResident) void query_gradients(const Call call) {
  using T = typename O::T;
  constexpr int kRows = O::kQueries / O::kWarps;
  static_assert(O::kPaddedQueries % kRows == 0);
  const Work work = find_work<O, Axis::queries, O::kQueries>(call, blockIdx.x);
  if (!work.exists) return;
  const Sequence& sequence = work.sequence;
  const QueryRows<O> rows{work.head, work.first};
  const int key_head = work.head / call.group, own_row = warp() * kRows;

  const SharedTile<T, O::kQueries, O::kKeyColumns> queries{shared_memory()};
  const SharedTile<T, O::kQueries, O::kValueColumns> grads{queries.address + queries.kBytes};
  const KeyValueStages<O> stages{grads.address + grads.kBytes};
  load_tile<typename O::Q, O::kWarps>(queries, [&](int row) { return rows.in(call.q, sequence, row); });
  load_tile<typename O::GradOut, O::kWarps>(grads, [&](int row) { return rows.in(call.grad_out, sequence, row); });

  Accumulator<kRows, O::kKeyColumns> dq = {};
  auto load = [&](int tile, int stage) { stages.load(stage, call, sequence, key_head, tile * O::kKeys); };
  auto accumulate = [&](int tile, int stage) {
    const ScoreBlock<O, kRows, O::kKeys> block{call, sequence, rows.from(own_row), tile * O::kKeys};
    if (block.is_outside_band()) return;
    const Flags<kRows> allowed = block.allowed();
    if (O::kBias == Bias::boolean && !any_lane(allowed.any())) return;
    BlockGradients<O, kRows, O::kKeys> piece;
    piece.compute(block, allowed, queries.from(own_row, 0), grads.from(own_row, 0), stages.keys(stage),
                  stages.values(stage));
    multiply_add<O::kKeys>(dq, rounded_to<T>(piece.score_gradients), columns_of(stages.keys(stage)));
  };
  pipeline<O::kStages>(rows.seen_keys(sequence, O::kQueries).tiles(O::kKeys), load, accumulate);

  dq.each([&](float& value, int, int) { value *= unless_broken<O>(sequence, call.scale); });
  store_rows<typename O::GradQ>(dq, [&](int row) { return rows.in(call.dq, sequence, own_row + row); });
}

}  // namespace allsum::attention
