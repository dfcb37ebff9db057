// Merges the parts that the splits of a forward pass wrote. It has that kernel's options, and its schedule in
// sections of one head, so it finds the same tiles of queries.
// A block takes one row of a tile at a time, with a thread for each column.
#pragma once

#include "kernels/attention/runs.cuh"

namespace allsum::attention {

template <class O> __global__ __launch_bounds__(32 * O::kWarps) void merge_splits(const Call call) {
  constexpr int kInFlight = 18;  // parts. A decode has few rows, so latency is all that its merge costs
  // This kernel starts only after the one before has begun its own work, so all but the parts may be read at once.
  __threadfence();  // as the wait would, this drops what L1 holds from before
  const ForwardWork work = find_forward_work<O>(call, blockIdx.x / O::kRowBlocks * call.schedule.splits);
  const Sequence& sequence = work.sequence;
  const bool is_broken = work.exists && gives_nan<O>(call, sequence);
  wait_for_previous_kernel();
  if (!work.exists) return;

  const QueryRows<O> rows{work.head * O::kHeadsPerTile, work.first};
  const int column = min(int(threadIdx.x), O::Output::kWidth - 1);
  ROLLED for (int row = blockIdx.x % O::kRowBlocks; row < O::kQueries; row += O::kRowBlocks) {
    const Row output = rows.in(call.output, sequence, row);
    if (!output.present) break;
    RowWeight<O> weight{-infinity(), is_broken ? not_a_number() : 0};
    float sum = 0;
    ROLLED for (int first = 0; first < work.parts; first += kInFlight) {
      RowWeight<O> weights[kInFlight];
      float sums[kInFlight];
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        const Row part = rows.in(call.parts, sequence, row, min(first + i, work.parts - 1));
        weights[i] = weight_in<O>(part), sums[i] = reinterpret_cast<const float*>(part.data)[column];
      }
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        const bool exists = first + i < work.parts;
        sum = weight.absorb(exists ? weights[i] : RowWeight<O>{-infinity(), 0})(sum, exists ? sums[i] : 0);
      }
    }
    using Element = typename O::Output::Element;
    const float factor = weight.finish(call, sequence, rows, row, threadIdx.x == 0);
    if (threadIdx.x < O::Output::kWidth) output.at<Element>(column) = narrow<Element>(sum * factor);
  }
}

}  // namespace allsum::attention
