// The forward pass for sm_90a. Each group of warps keeps 64 queries, and all groups share a stream of keys and values.
// A step starts the scores of one tile and the output of the tile before, then computes weights while the tensor cores
// serve the other groups. Steps run on from one work to the next, so those stay busy while a result is written too.
// A decode has one group, whose rows are the queries of all heads that share the keys.
#pragma once

#include "kernels/attention/hopper/float8_loads.cuh"

namespace allsum::attention::hopper {

template <class O> DEVICE void attend(const Call& call, const TensorMap& output_map) {
  using T = typename O::T;
  constexpr int kWidest = O::kGroups + ForwardMemory<O>::kLoaders > 3 ? 128 : 256;
  const ForwardMemory<O> memory;
  const int group = computing_warp() / 4, own_row = 16 * computing_warp();
  const auto outbox = memory.outbox(computing_warp());
  const Turns<O::kGroups> turns(group);
  auto query_ring = memory.query_ring(group);
  auto key_ring = memory.key_ring(), value_ring = memory.value_ring();
  WorkBoard board = memory.board();

  Work work;
  Span tiles = {};   // those that are still to be scored
  int run_stop = 0;  // the tile after this run's last
  int run = 0;       // of the work, to which `output` belongs
  OnlineSoftmax<O, 16> softmax(call.scale);
  Accumulator<16, O::kKeys> scores;
  Fragments<T, O::kKeys> weights;
  Accumulator<16, O::kValueColumns> output = {};
  EarlierRuns<O, 16, typename ForwardMemory<O>::Room> earlier;
  if constexpr (O::kStashesInOutbox) earlier.stash = {outbox.tile.address};

  auto rows_in = [&](const Work& own) { return QueryRows<O>{own.head * O::kHeadsPerTile, own.first + own_row}; };
  auto start_run = [&](float scale, bool is_broken) {
    run_stop = O::kInvariant ? min(run_end<O>(tiles.begin), tiles.end) : tiles.end;
    softmax = {scale, is_broken};
  };
  auto take_work = [&] {
    const ForwardWork& next = board.take();
    if (!uniform(next.exists)) return false;
    work = next, tiles = {uniform(next.tiles.begin), uniform(next.tiles.end)};
    const float scale = score_scale<O>(call, work.sequence.batch, rows_in(work).first_head / call.group);
    start_run(scale, (O::kPacked || O::kCached) && work.sequence.is_broken);
    query_ring.wait_until_full();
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
    else start_product<T, O::kKeys, Sum::add, kWidest>(output, weights, columns_of(values));
  };
  auto rebase = [&] {
    const int first_key = O::kKeys * tiles.begin++;
    key_ring.release();
    query_ring.release(tiles.begin == tiles.end);
    const ScoreBlock<O, 16, O::kKeys> block{call, work.sequence, rows_in(work), first_key};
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
  auto end_run = [&](const OnlineSoftmax<O, 16>& ended, bool is_last) {
    const ForwardWork done = board.taken(is_last);
    const QueryRows<O> rows = rows_in(done);
    if (O::kStashesInOutbox && !is_last) outbox.wait();
    if (uniform(rows.first >= 0) && earlier.end_run(ended, output, call, done, rows, run, is_last)) {
      if constexpr (O::kOutboxes) {
        const Corner corner = query_corner<O>(done.sequence, done.head, rows.first);
        outbox.template send<typename O::Output::Element>(output, output_map, corner, 0);
      } else {
        store_output(output, call, done.sequence, rows);
      }
    }
    if (is_last) board.release(1);
    run = is_last ? 0 : run + 1;
    output = {};
  };

  if (!take_work()) return;
  key_ring.wait_until_full();
  start_scores();
  await_products<0>(scores);
  rebase();
  weigh();
  while (true) {
    ROLLED while (tiles.begin < run_stop) {
      if (step()) softmax.rescale(output);
    }
    const auto ended = softmax;
    const bool is_last = !O::kInvariant || tiles.begin == tiles.end;
    if (!is_last) start_run(softmax.exp.scale, false);
    else if (!take_work()) break;
    step();
    end_run(ended, is_last);
  }
  start_output();
  await_products<0>(output);
  value_ring.release();
  end_run(softmax, true);
  if constexpr (O::kOutboxes) outbox.wait();
}

template <class O>
__global__ __launch_bounds__((O::kGroups + ForwardMemory<O>::kLoaders) * kGroupThreads, 1) void forward(
    const __grid_constant__ ForwardCall given) {
  using Memory = ForwardMemory<O>;
  if (threadIdx.x == 32) prefetch_map(given.k), prefetch_map(given.v);
  Memory().create();
  if constexpr (O::kPrefetched > 0) {
    if (warp() == 0) prefetch_first_tiles<O>(given);
  }
  wait_for_previous_kernel();
  auto load = [&] {
    if constexpr (Memory::kWidens) load_and_widen<O>(given);
    else if constexpr (Memory::kTransposes) load_and_transpose<O>(given);
    else load_halves<O>(given);
  };
  specialise<O::kGroups, O::kLoadRegisters, Memory::kLoaders>(load, [&] { attend<O>(given.call, given.output); });
}

}  // namespace allsum::attention::hopper
