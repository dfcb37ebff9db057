// The shared memory of the backward pass, and the warp that loads it.
#pragma once

#include "kernels/attention/backward.cuh"
#include "kernels/attention/hopper/corners.cuh"

namespace allsum::attention::hopper {

struct BackwardCall {
  TensorMap q, k, v, grad_out, dk, dv;  // float32 parts of dK and dV have none
  Call call;
};

// What the computing warps would otherwise need registers to work out at each step.
struct alignas(16) StepNote {
  char* dq_sum;
  int first_query;
};

// In step with tiling.py.
template <class O> struct BackwardMemory {
  static constexpr bool kSharesKeys = O::kKeys == kGroupRows;
  using KeyTile = SwizzledTile<O::kKeys, O::kKeyColumns>;
  using QueryTile = SwizzledTile<O::kQueries, O::kKeyColumns>;
  using ScoreTile = SwizzledTile<O::kKeys, O::kQueries>;
  static constexpr int kStatisticBytes = O::kQueries * sizeof(float);
  static constexpr int kQueriesAt = 2 * KeyTile::kBytes, kScoresAt = kQueriesAt + 2 * O::kStages * QueryTile::kBytes;
  static constexpr int kStatisticsAt = kScoresAt + (kSharesKeys ? 4 : 2) * ScoreTile::kBytes;
  static constexpr int kNotesAt = kStatisticsAt + 2 * O::kStages * kStatisticBytes;
  static constexpr int kRingsAt = kNotesAt + O::kStages * sizeof(StepNote);
  uint32 address = shared_memory();

  DEVICE KeyTile keys() const { return {address}; }
  DEVICE KeyTile values() const { return {address + KeyTile::kBytes}; }
  DEVICE QueryTile queries(int stage) const { return {address + kQueriesAt + stage * QueryTile::kBytes}; }
  DEVICE QueryTile grads(int stage) const { return queries(O::kStages + stage); }
  // Two sides of each, since one group may write a step's while the other still reads those of the step before.
  DEVICE ScoreTile score_gradients(int side) const { return {address + kScoresAt + side * ScoreTile::kBytes}; }
  DEVICE ScoreTile weights(int side) const { return score_gradients(2 + side); }
  DEVICE uint32 statistics(int stage, int part) const {
    return address + kStatisticsAt + (2 * stage + part) * kStatisticBytes;
  }
  DEVICE StepNote& note(int stage) const { return shared_at<StepNote>(address + kNotesAt + stage * sizeof(StepNote)); }
  DEVICE Ring<1> key_ring() const { return {address + kRingsAt}; }
  DEVICE Ring<O::kStages> query_ring() const { return {address + kRingsAt + Ring<1>::kBytes}; }
  DEVICE Work& work() const { return shared_at<Work>(query_ring().address + Ring<O::kStages>::kBytes); }
};

// A work's steps are the tiles of queries that see its keys, for each head of the group in turn.
template <class O> DEVICE Span steps_of(const Call& call, const Work& work) {
  return Span{0, tiles_that_see<O>(work).size() * call.group}.piece(work.split, call.schedule.splits);
}

template <class O> DEVICE void load_backward(const BackwardCall& given) {
  using Memory = BackwardMemory<O>;
  const Memory memory;
  const Call& call = given.call;
  const Work& work = memory.work();
  memory.key_ring().fill(2 * Memory::KeyTile::kBytes, [&](int, Barrier landed) {
    const Corner corner = key_corner<O>(work.sequence, work.head, work.first);
    memory.keys().load(given.k, corner, landed);
    memory.values().load(given.v, corner, landed);
  });
  auto ring = memory.query_ring();
  const Span tiles = tiles_that_see<O>(work), steps = steps_of<O>(call, work);
  ROLLED for (uint32 step = steps.begin; step < steps.end; ++step) {
    const QueryRows<O> rows{work.head * call.group + int(step / tiles.size()),
                            (tiles.begin + int(step % tiles.size())) * O::kQueries};
    ring.wait_until_empty();
    if (is_elected()) {
      memory.note(ring.stage) = {workspace_row<O>(call.dq_sum, work.sequence, rows.first_head, rows.first), rows.first};
    }
    ring.fill(2 * (Memory::QueryTile::kBytes + Memory::kStatisticBytes), [&](int stage, Barrier landed) {
      const Corner corner = query_corner<O>(work.sequence, rows.first_head, rows.first);
      memory.queries(stage).load(given.q, corner, landed);
      memory.grads(stage).load(given.grad_out, corner, landed);
      UNROLL for (int part = kLevel; part <= kDelta; ++part) {
        const float* source = statistics_of(call, work.sequence, rows, part);
        load_bytes(memory.statistics(stage, part), source, Memory::kStatisticBytes, landed);
      }
    });
  }
  ring.drain();
}

}  // namespace allsum::attention::hopper
