// The gradients of the keys for sm_90a, between the `prepare` and `finish` of the portable family. A block keeps a tile
// of keys and streams queries past it. Scores are transposed, so that P' and dS' are left operands as they stand.
#pragma once

#include "kernels/attention/hopper/backward_loads.cuh"

namespace allsum::attention::hopper {

// A group's block of one step: 64 keys from `own_key` by `Queries` queries from `own_query`.
template <class O, int Queries> struct StepGradients {
  using T = typename O::T;
  using Block = ScoreBlock<O, Queries, 16, true>;
  int stage, own_key, own_query;
  BackwardMemory<O> memory = {};
  typename Block::Scores scores, gradients;
  Fragments<T, Queries> weights, score_gradients;

  DEVICE StepGradients(int stage, int own_key, int own_query) : stage(stage), own_key(own_key), own_query(own_query) {}

  DEVICE void start() {
    start_product<T, O::kKeyColumns, Sum::replace>(scores, rows_of(memory.keys().from(own_key, 0)),
                                                   rows_of(memory.queries(stage).from(own_query, 0)));
    start_product<T, O::kKeyColumns, Sum::replace>(gradients, rows_of(memory.values().from(own_key, 0)),
                                                   rows_of(memory.grads(stage).from(own_query, 0)));
  }

  // Leaves P' in `weights` and dS' in `score_gradients`, for this warp's keys from `warp_row` of the group's.
  DEVICE void finish(const Call& call, int warp_row) {
    const Work& work = memory.work();
    const int first_query = memory.note(stage).first_query + own_query;
    const Block block{call, work.sequence, {0, first_query}, work.first + own_key + warp_row};
    const bool is_on_edge = block.is_on_edge();
    const Exponential<O> exp{call.scale};

    await_products<1>(scores);
    if constexpr (O::kSoftcap) subtract_deltas();
    block.adjust(scores, call.scale, {}, [&](int query, int key, float slope) { gradients.at[key][query] *= slope; });
    if (is_on_edge) block.hide_outside_band(scores);
    scores.each([&](float& score, int, int c) { score = exp(score, statistic(kLevel, c)); });
    if constexpr (!O::kSoftcap) subtract_deltas();
    if (is_on_edge) {
      // A hidden value may be large enough to overflow, and a weight of 0 would not cancel that.
      gradients.each([&](float& gradient, int r, int c) { gradient = scores.at[r][c] == 0 ? 0 : gradient; });
    }
    gradients.each([&](float& gradient, int r, int c) { gradient *= scores.at[r][c]; });
    weights.round(scores);
    score_gradients.round(gradients);
  }

  DEVICE void subtract_deltas() {
    await_products<0>(gradients);
    gradients.each([&](float& gradient, int, int c) { gradient -= statistic(kDelta, c); });
  }

  DEVICE float statistic(int part, int c) const {
    const uint32 own = memory.statistics(stage, part) + sizeof(float) * (own_query + column_of(0));
    const Words<2> neighbours = shared_at<Words<2>>(own + sizeof(float) * 8 * (c / 2));
    return bit_cast<float>(neighbours.at[c % 2]);
  }
};

// Starts 64 rows of dS K, from `row` and `column` on.
template <class O, int Columns> DEVICE void start_dq(Accumulator<16, Columns>& dq, int side, int row, int column) {
  const BackwardMemory<O> memory;
  start_product<typename O::T, O::kKeys, Sum::replace>(dq, columns_of(memory.score_gradients(side).from(0, row)),
                                                       columns_of(memory.keys().from(0, column)));
}

template <class O, int Columns> DEVICE void add_to_dq(Accumulator<16, Columns>& dq, int stage, int row, int column) {
  char* sum = BackwardMemory<O>().note(stage).dq_sum + row * O::kKeyColumns * sizeof(float);
  each_record<O>(dq, sum, column, [](float* record, float* top, float* bottom) {
    add_to_record(record, top[0], top[1], bottom[0], bottom[1]);
  });
}

// Each group owns 64 of 128 keys, and they take turns at the tensor cores. dQ needs the dS of both, so the group that
// goes second computes all of it, in halves.
template <class O, class Sums> DEVICE void sum_over_own_keys(const Call& call, int steps, Sums& dk, Sums& dv) {
  using T = typename O::T;
  const BackwardMemory<O> memory;
  const int group = computing_warp() / 4, warp_row = computing_warp() % 4 * 16;
  const Turns<2> turns(group);
  auto ring = memory.query_ring();
  ROLLED for (int step = 0; step < steps; ++step, ring.release()) {
    StepGradients<O, O::kQueries> own(ring.stage, group * kGroupRows, 0);
    ring.wait_until_full();
    own.start();
    own.finish(call, warp_row);
    if constexpr (O::kAddsQueryGradients) {
      own.score_gradients.store(memory.score_gradients(step % 2), own.own_key + warp_row, 0);
      publish_shared();
    }
    const auto queries = columns_of(memory.queries(own.stage)), grads = columns_of(memory.grads(own.stage));
    auto start_dv = [&] { start_product<T, O::kQueries, Sum::add>(dv, own.weights, grads); };
    auto start_dk = [&] { start_product<T, O::kQueries, Sum::add>(dk, own.score_gradients, queries); };
    turns.wait();
    if (!O::kAddsQueryGradients || group == 0) {
      start_dv();
      start_dk();
      turns.pass();
      await_products<0>(dk, dv);
    } else {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int row = half * (O::kQueries - kGroupRows), column = half * (O::kKeyColumns - 64);
        Accumulator<16, 64> dq;
        start_dq<O>(dq, step % 2, row, column);
        half ? start_dk() : start_dv();  // which hides the additions
        await_products<1>(dq);
        if (half) turns.pass();  // and with it this side of dS
        add_to_dq<O>(dq, own.stage, row + warp_row, column);
      }
      await_products<0>(dk, dv);
    }
  }
}

// At the widest dimension, the gradients of 64 keys fill the registers of both groups. Each scores half of the queries,
// and sums half of the columns.
template <class O, class Sums> DEVICE void sum_over_shared_keys(const Call& call, int steps, Sums& dk, Sums& dv) {
  using T = typename O::T;
  const BackwardMemory<O> memory;
  const int group = computing_warp() / 4, warp_row = computing_warp() % 4 * 16, column = group * Sums::kColumns;
  auto ring = memory.query_ring();
  ROLLED for (int step = 0; step < steps; ++step, ring.release()) {
    const auto weights = memory.weights(step % 2), score_gradients = memory.score_gradients(step % 2);
    StepGradients<O, O::kQueries / 2> own(ring.stage, 0, group * O::kQueries / 2);
    ring.wait_until_full();
    own.start();
    own.finish(call, warp_row);
    own.weights.store(weights, warp_row, own.own_query);
    own.score_gradients.store(score_gradients, warp_row, own.own_query);
    publish_shared();
    sync_at<2 * kGroupThreads>(1);

    Sums dq;
    if constexpr (O::kAddsQueryGradients) start_dq<O>(dq, step % 2, 0, column);
    const auto queries = memory.queries(own.stage).from(0, column), grads = memory.grads(own.stage).from(0, column);
    start_product<T, O::kQueries, Sum::add>(dv, rows_of(weights), columns_of(grads));
    start_product<T, O::kQueries, Sum::add>(dk, rows_of(score_gradients), columns_of(queries));
    if constexpr (O::kAddsQueryGradients) {
      await_products<2>(dq);
      add_to_dq<O>(dq, own.stage, warp_row, column);
    }
    await_products<0>(dk, dv);
  }
}

template <class O> DEVICE void differentiate(const BackwardCall& given) {
  constexpr bool kSharesKeys = BackwardMemory<O>::kSharesKeys;
  constexpr int kColumns = O::kKeyColumns / (kSharesKeys ? 2 : 1);
  const BackwardMemory<O> memory;
  const Call& call = given.call;
  const int steps = uniform(steps_of<O>(call, memory.work()).size());
  Accumulator<16, kColumns> dk = {}, dv = {};
  memory.key_ring().wait_until_full();
  if constexpr (kSharesKeys) sum_over_shared_keys<O>(call, steps, dk, dv);
  else sum_over_own_keys<O>(call, steps, dk, dv);

  const Work work = memory.work();
  scale_key_gradients<O>(dk, dv, call, work.sequence);
  const int first = work.first + 16 * computing_warp() % O::kKeys;
  const int column = kSharesKeys ? computing_warp() / 4 * kColumns : 0;
  if constexpr (sizeof(typename O::GradK::Element) == 4) {
    auto row_in = [&](const Tensor& parts, int row) {
      return key_row<O>(call, parts, work.sequence, work.head, first + row, work.split);
    };
    store_rows<typename O::GradK>(dk, [&](int row) { return row_in(call.dk, row); }, column);
    store_rows<typename O::GradV>(dv, [&](int row) { return row_in(call.dv, row); }, column);
  } else {
    // Once both groups are done with them, the keys and values make room for their gradients.
    using Box = Outbox<kColumns>;
    const Corner corner = key_corner<O>(work.sequence, work.head, first);
    const uint32 own = computing_warp() * Box::kBytes;
    sync_at<2 * kGroupThreads>(3);
    Box{memory.keys().address + own}.template send<typename O::T>(dk, given.dk, corner, column);
    Box{memory.values().address + own}.template send<typename O::T>(dv, given.dv, corner, column);
    Box::wait();
  }
}

template <class O>
__global__ __launch_bounds__(3 * kGroupThreads, 1) void key_gradients(const __grid_constant__ BackwardCall given) {
  const BackwardMemory<O> memory;
  wait_for_previous_kernel();
  const Work work = find_work<O, Axis::keys, O::kKeys>(given.call, blockIdx.x);
  if (!work.exists) return;
  if (threadIdx.x == 0) {
    memory.work() = work;
    memory.key_ring().create(1, 8);
    memory.query_ring().create(1, 8);
    publish_shared();
  }
  sync_block();
  auto load = [&] {
    if (warp() == 0) load_backward<O>(given);
  };
  specialise<2, 24>(load, [&] { differentiate<O>(given); });
}

}  // namespace allsum::attention::hopper
