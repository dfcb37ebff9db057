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
  OnlineSoftmax<O, 16> softmax(call.scale);
  Accumulator<16, O::kKeys> scores;
  Fragments<T, O::kKeys> weights;
  Accumulator<16, O::kValueColumns> output = {};
  typename ForwardMemory<O>::Room::Overflow overflow;
  Runs<O, 16, typename ForwardMemory<O>::Room> runs(overflow, outbox.tile.address);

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
  // What lanes have copied reaches the tensor cores only through a fence, which must come after the wait.
  constexpr bool kFences = kGathersKeys<O> && !ForwardMemory<O>::kWidens;
  auto wait_for = [&](const auto&... rings) {
    (rings.wait_until_full(), ...);
    if constexpr (kFences) publish_shared();
  };
  // Sixteen descriptors of queries would stay in registers, unless their address looks new at each step.
  auto own_queries = [&] {
    const auto queries = memory.queries(group);
    return O::kKeyColumns > 128 ? decltype(queries){uint32(uniform(queries.address))} : queries;
  };
  auto start_scores = [&](auto queries) {
    start_product<T, O::kKeyColumns, Sum::replace>(scores, rows_of(queries), rows_of(memory.keys(key_ring.stage)));
  };
  auto start_output = [&] {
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
  // Only after `await_step` does ptxas pack float8 weights as it converts them.
  auto weigh = [&] {
    softmax.weigh(scores);
    weights.round(scores);
  };
  auto start_step = [&] {
    const auto queries = own_queries();
    if constexpr (kFences) wait_for(key_ring, value_ring);
    else wait_for(key_ring);
    turns.wait();
    start_scores(queries);
    if constexpr (!kFences) wait_for(value_ring);
    start_output();
    turns.pass();
  };
  auto await_step = [&] {
    await_products<1>(scores);
    const bool outgrown = rebase();
    await_products<0>(output);
    value_ring.release();
    return outgrown;
  };
  auto step_to_next_run = [&] {
    start_step();
    runs.take_weights(softmax);
    start_run(softmax.exp.scale, false);
    if constexpr (O::kStashInShared > 0) outbox.wait();
    await_step();
    runs.keep(output, call, board.taken(0), rows_in(work));
    weigh();
    output = {};
  };
  auto end_work = [&](const OnlineSoftmax<O, 16>& ended) {
    const ForwardWork done = board.taken(1);
    const QueryRows<O> rows = rows_in(done);
    if (uniform(rows.first >= 0)) {
      runs.finish(ended, output, call, done, rows);
      if constexpr (O::kOutboxes) {
        const Corner corner = query_corner<O>(done.sequence, done.head, rows.first);
        outbox.template send<typename O::Output::Element>(output, output_map, corner, 0);
      } else if constexpr (!O::kSplit) {
        store_output(output, call, done.sequence, rows);
      }
    }
    board.release(1);
    runs.start_work();
    output = {};
  };

  if (!take_work()) return;
  wait_for(key_ring);
  start_scores(own_queries());
  await_products<0>(scores);
  rebase();
  weigh();
  while (true) {
    ROLLED while (tiles.begin < run_stop) {
      start_step();
      const bool outgrown = await_step();
      weigh();
      if (outgrown) softmax.rescale(output);
    }
    if (O::kInvariant && tiles.begin < tiles.end) {
      step_to_next_run();
      continue;
    }
    const auto ended = softmax;
    if (!take_work()) break;
    start_step();
    await_step();
    weigh();
    end_work(ended);
  }
  wait_for(value_ring);
  start_output();
  await_products<0>(output);
  value_ring.release();
  end_work(softmax);
  if constexpr (O::kOutboxes) outbox.wait();
}

template <class O>
__global__ __launch_bounds__((O::kGroups + ForwardMemory<O>::kLoaders) * kGroupThreads, 1) void forward(
    const __grid_constant__ ForwardCall given) {
  using Memory = ForwardMemory<O>;
  if (!kGathersKeys<O> && threadIdx.x == 32) prefetch_map(given.k), prefetch_map(given.v);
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
