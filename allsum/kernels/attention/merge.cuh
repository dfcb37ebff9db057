// Combines attention over disjoint sets of keys, or plainly sums the parts of a gradient. A warp takes each row, and
// reads all of it before it writes, so the result may replace one of the parts.
//
// The gradient of the sinks has few rows and many parts, so latency is all that it costs. With `PartLanes` above 1, a warp takes
// only a few columns of a row, and its lanes share the parts, so that every load is in flight at once.
#pragma once

#include "kernels/attention/rows.cuh"

namespace allsum::attention {

// Each of the `Sources` arrays holds `parts` parts. In step with merge.py.
template <int Sources> struct Merge {
  Tensor output, lse;
  Tensor outputs[Sources], lses[Sources];
  int batch, heads, rows, parts;
};

constexpr int kMergeWarps = 4;

template <class From, class To, int Width, int Sources, int PartLanes, bool Weighted>
__global__ __launch_bounds__(32 * kMergeWarps) void merge(const __grid_constant__ Merge<Sources> call) {
  constexpr int kColumnLanes = 32 / PartLanes, kChunks = (Width + kColumnLanes - 1) / kColumnLanes;
  constexpr int kWarpsPerRow = PartLanes > 1 ? kChunks : 1, kOwnColumns = kChunks / kWarpsPerRow;
  constexpr int kInFlight = PartLanes > 1 ? 18 : Sources > 1 ? 1 : 4;
  const int64 own_warp = int64(blockIdx.x) * kMergeWarps + warp(), index = own_warp / kWarpsPerRow;
  const int row = index % call.rows, head = index / call.rows % call.heads, batch = index / call.rows / call.heads;
  auto column = [&](int c) { return (int(own_warp % kWarpsPerRow) + c) * kColumnLanes + lane() % kColumnLanes; };
  wait_for_previous_kernel();
  if (batch >= call.batch) return;

  auto lse_of = [&](int source, int part) { return call.lses[source].template at<float>(batch, head, row, part); };
  float peak = -infinity();
  if constexpr (Weighted) {
    const int last = Sources * call.parts - 1;
    for (int first = lane(); first <= last; first += 4 * 32) {
      UNROLL for (int i = 0; i < 4; ++i) {
        const int each = min(first + 32 * i, last);
        peak = fmaxf(peak, lse_of(each % Sources, each / Sources));
      }
    }
    peak = max_over<32>(peak);
    if (peak == -infinity()) peak = 0;
  }

  float sum[kOwnColumns] = {}, total = 0;
  for (int source = 0; source < Sources; ++source) {
    const Tensor& tensor = call.outputs[source];
    for (int first = lane() / kColumnLanes; first < call.parts; first += kInFlight * PartLanes) {
      float lses[kInFlight], values[kInFlight][kOwnColumns];
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        const int part = min(first + i * PartLanes, call.parts - 1);
        const Row from{tensor.row(batch, head, row, part), tensor.column_stride};
        lses[i] = Weighted ? lse_of(source, part) : 0;
        UNROLL for (int c = 0; c < kOwnColumns; ++c) values[i][c] = widen(from.at<From>(min(column(c), Width - 1)));
      }
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        const float level = Weighted ? (lses[i] - peak) * kLog2e : 0;
        const float weight = first + i * PartLanes < call.parts ? fast_exp2(level) : 0;
        total += weight;
        // A part that saw no key counts for nothing, whatever it holds.
        UNROLL for (int c = 0; c < kOwnColumns; ++c) sum[c] += weight == 0 ? 0 : weight * values[i][c];
      }
    }
  }
  __syncwarp();
  UNROLL for (int mask = kColumnLanes; mask < 32; mask *= 2) {
    sum[0] += exchange(sum[0], mask);
    total += exchange(total, mask);
  }

  if (lane() >= kColumnLanes) return;
  const float factor = !Weighted ? 1 : total == 0 ? 0 : 1 / total;
  const Row to{call.output.row(batch, head, row), call.output.column_stride};
  UNROLL for (int c = 0; c < kOwnColumns; ++c) {
    if (column(c) < Width) to.at<To>(column(c)) = narrow<To>(sum[c] * factor);
  }
  if (Weighted && call.lse.data && column(0) == 0) call.lse.template at<float>(batch, head, row) = peak + logf(total);
}

}  // namespace allsum::attention
