// The forward pass for sm_90a. Each group of warps keeps 64 queries, and all groups share a stream of keys and values.
// A step starts the scores of one tile and the output of the tile before, then computes weights while the tensor cores
// serve the other groups. Steps run on from one work to the next, so those stay busy while a result is written too.
#pragma once

#include "kernels/attention/hopper/float8_loads.cuh"
#include "kernels/attention/scores.cuh"

namespace allsum::attention::hopper {

template <class O> DEVICE void attend(const Call& call, const TensorMap& output_map) {
  using T = typename O::T;
  const ForwardMemory<O> memory;
  const int group = computing_warp() / 4, own_row = 16 * computing_warp();
  const auto outbox = memory.outbox(computing_warp());
  const Turns<O::kGroups> turns(group);
  auto query_ring = memory.query_ring(group);
  auto key_ring = memory.key_ring(), value_ring = memory.value_ring();
  WorkBoard board = memory.board();

  Work work;
  Span tiles;  // those that are still to be scored
  OnlineSoftmax<O, 16> softmax(call.scale);
  Accumulator<16, O::kKeys> scores;
  Fragments<T, O::kKeys> weights;
  Accumulator<16, O::kValueColumns> output = {};

  auto take_work = [&] {
    query_ring.wait_until_full();
    work = board.take();
    if (!uniform(work.exists)) return false;
    tiles = key_tiles<O>(work);
    tiles = {uniform(tiles.begin), uniform(tiles.end)};
    const bool is_broken = O::kPacked && work.sequence.is_broken;
    softmax = {score_scale<O>(call, work.sequence.batch, work.head / call.group), is_broken};
    return true;
  };
  auto start_scores = [&] {
    const auto keys = rows_of(memory.keys(key_ring.stage));
    start_product<T, O::kKeyColumns, Sum::replace>(scores, rows_of(memory.queries(group)), keys);
  };
  auto start_output = [&] {
    value_ring.wait_until_full();
    const auto values = memory.values(value_ring.stage);
    if constexpr (ForwardMemory<O>::kTransposes) start_product<T, O::kKeys, Sum::add>(output, weights, rows_of(values));
    else start_product<T, O::kKeys, Sum::add>(output, weights, columns_of(values));
  };
  auto rebase = [&] {
    const int first_key = O::kKeys * tiles.begin++;
    key_ring.release();
    query_ring.release(tiles.begin == tiles.end);
    const ScoreBlock<O, 16, O::kKeys> block{call, work.sequence, {work.head, work.first + own_row}, first_key};
    block.apply(scores, softmax.exp.scale);
    return softmax.rebase(scores);
  };
  auto weigh = [&] {
    softmax.weigh(scores);
    weights.round(scores);
  };
  auto step = [&] {
    key_ring.wait_until_full();
    turns.wait();
    start_scores();
    start_output();
    turns.pass();
    await_products<1>(scores);
    const bool outgrown = rebase();
    await_products<0>(output);
    value_ring.release();
    weigh();  // only after the wait does ptxas pack float8 weights as it converts them
    return outgrown;
  };
  auto write_previous = [&](OnlineSoftmax<O, 16> finished) {
    const Work done = board.previous();
    const QueryRows<O> rows{done.head, done.first + own_row};
    if (uniform(rows.first >= 0)) {
      finished.finish(output, call, done, rows);
      const Corner corner = query_corner<O>(done.sequence, done.head, rows.first);
      outbox.template send<typename O::Output::Element>(output, output_map, corner, 0);
    }
    output = {};
  };

  if (!take_work()) return;
  key_ring.wait_until_full();
  start_scores();
  await_products<0>(scores);
  rebase();
  weigh();
  while (true) {
    ROLLED while (tiles.begin < tiles.end) {
      if (step()) softmax.rescale(output);
    }
    const auto finished = softmax;
    if (!take_work()) break;
    step();
    write_previous(finished);
  }
  start_output();
  await_products<0>(output);
  value_ring.release();
  write_previous(softmax);
  outbox.wait();
}

template <class O>
__global__ __launch_bounds__((O::kGroups + 1) * kGroupThreads, 1) void forward(
    const __grid_constant__ ForwardCall given) {
  constexpr bool kWidens = !is_same<typename O::T, typename O::K::Element>, kTransposes = ForwardMemory<O>::kTransposes;
  constexpr int kFillers = kWidens ? 4 : 1;
  if (threadIdx.x == 0) {
    const ForwardMemory<O> memory;
    memory.key_ring().create(kFillers, 4 * O::kGroups);
    memory.value_ring().create(kTransposes ? 2 : kFillers, 4 * O::kGroups);
    UNROLL for (int group = 0; group < O::kGroups; ++group) memory.query_ring(group).create(kFillers, 4);
    if constexpr (kTransposes) memory.raw_ring().create(1, 2);
    publish_shared();
  }
  sync_block();
  wait_for_previous_kernel();
  auto load = [&] {
    if constexpr (kWidens) load_and_widen<O>(given.call);
    else if constexpr (kTransposes) load_and_transpose<O>(given);
    else load_halves<O>(given);
  };
  specialise<O::kGroups, O::kLoadRegisters>(load, [&] { attend<O>(given.call, given.output); });
}

}  // namespace allsum::attention::hopper
