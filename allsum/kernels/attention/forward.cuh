// The forward pass for sm_80 and later. A block keeps a tile of queries and streams past it the keys they can see,
// or one split of those keys. Each warp owns whole rows, so weights go from one product to the next in registers.
#pragma once

#include "kernels/attention/runs.cuh"

namespace allsum::attention {

template <class O> __global__ __launch_bounds__(32 * O::kWarps, O::kResident) void forward(const Call call) {
  using T = typename O::T;
  constexpr int kRows = O::kQueries / O::kWarps;
  wait_for_previous_kernel();
  const ForwardWork work = find_forward_work<O>(call, blockIdx.x);
  if (!work.exists || (O::kSplit && !work.tiles.size())) return;
  const Sequence& sequence = work.sequence;
  const QueryRows<O> rows{work.head * O::kHeadsPerTile, work.first};
  const int key_head = rows.first_head / call.group, own_row = warp() * kRows;

  const SharedTile<T, O::kQueries, O::kKeyColumns> queries{shared_memory()};
  const KeyValueStages<O> stages{queries.address + queries.kBytes};
  auto query_rows = [&](int row) { return rows.in(call.q, sequence, row); };
  load_tile<typename O::Q, O::kWarps, (O::kHeadsPerTile > 1)>(queries, query_rows);

  const float scale = score_scale<O>(call, sequence.batch, key_head);
  OnlineSoftmax<O, kRows> softmax(scale, !O::kSplit && gives_nan<O>(call, sequence));
  Accumulator<kRows, O::kValueColumns> output = {};
  typename Runs<O, kRows>::Overflow overflow;
  Runs<O, kRows> runs(overflow);

  auto load = [&](int tile, int stage) { stages.load(stage, call, sequence, key_head, tile * O::kKeys); };
  auto attend = [&](int tile, int stage) {
    if (O::kInvariant && tile > work.tiles.begin && run_end<O>(tile - 1) == tile) {
      runs.take_weights(softmax);
      runs.keep(output, call, work, rows.from(own_row));
      softmax = {scale}, output = {};
    }
    const ScoreBlock<O, kRows, O::kKeys> block{call, sequence, rows.from(own_row), tile * O::kKeys};
    if (block.is_outside_band()) return;
    const Flags<kRows> allowed = block.allowed();
    if (O::kBias == Bias::boolean && !any_lane(allowed.any())) return;

    Accumulator<kRows, O::kKeys> scores = {};
    multiply_add<O::kKeyColumns>(scores, rows_of(queries.from(own_row, 0)), rows_of(stages.keys(stage)));
    block.apply(scores, scale, allowed);
    if (softmax.rebase(scores)) softmax.rescale(output);
    softmax.weigh(scores);
    if constexpr (O::kDropout) {
      const Flags<kRows> kept = block.kept();
      scores.each([&](float& weight, int r, int c) { weight = kept.at(r, c) ? weight : 0; });
    }
    multiply_add<O::kKeys>(output, rounded_to<T>(scores), columns_of(stages.values(stage)));
  };
  pipeline<O::kStages>(work.tiles, load, attend);
  // Finding the work again is cheaper than keeping it in registers throughout.
  const ForwardWork done = find_forward_work<O>(call, afresh(blockIdx.x));
  const QueryRows<O> own{done.head * O::kHeadsPerTile, done.first + int(afresh(threadIdx.x) / 32) * kRows};
  runs.finish(softmax, output, call, done, own);
  if constexpr (!O::kSplit) store_output(output, call, done.sequence, own);
}

// Writes new keys and values into the caches, a warp for each row. Where it cannot, `forward` gives NaN.
template <class O> __global__ void append(const Call call) {
  wait_for_previous_kernel();
  const int heads = call.query_heads / call.group;
  const int64 index = int64(blockIdx.x) * O::kWarps + warp();
  if (index >= int64(call.batch) * call.new_keys * heads) return;
  const int head = index % heads, row = index / heads % call.new_keys, batch = index / heads / call.new_keys;
  const Sequence sequence = unpacked_sequence<O>(call, batch);
  if (sequence.is_broken) return;
  const int key = sequence.keys - call.new_keys + row;  // negative if it lies before the sequence's start

  auto copy = [&](const Tensor& cache, const Tensor& fresh, int width) {
    using Element = typename O::K::Element;
    const Row to = key_row<O>(call, cache, sequence, head, key), from{fresh.row(batch, head, row), fresh.column_stride};
    for (int column = lane(); to.present && column < width; column += 32) {
      to.at<Element>(column) = from.at<Element>(column);
    }
  };
  copy(call.k, call.k_new, O::K::kWidth);
  copy(call.v, call.v_new, O::V::kWidth);
}

}  // namespace allsum::attention
