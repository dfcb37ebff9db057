// RMS normalization and its gradients.
//
// The bits of a normalized row depend only on its values, width and dtype. The squares in each 16-byte vector are
// summed in order, and the vectors' sums in one binary tree: 0 with 1, 2 with 3 and so on. So a kernel that holds a row
// of whole vectors in any other way gets the same bits from `sum_of_squares`, that tree, `inverse_rms` and `normalized`.
#pragma once

#include "kernels/rows.cuh"

namespace allsum {

template <class T, int Length> DEVICE float sum_of_squares(const Vector<T, Length>& x) {
  float sum = 0.0f;
  UNROLL for (int i = 0; i < Length; ++i) sum = fmaf(x[i], x[i], sum);
  return sum;
}

DEVICE float inverse_rms(float squares, int64 width, float eps) { return 1.0f / sqrtf(squares / float(width) + eps); }

template <class T, class W, int Length>
DEVICE Vector<T, Length> normalized(const Vector<T, Length>& x, float scale, const Vector<W, Length>& weight) {
  return Vector<T, Length>::of([&](int i) { return x[i] * scale * weight[i]; });
}

template <class Row, class Held, class T, class W>
DEVICE void normalize_row(Row& row, Held x, const W* weight, float eps, Rows<T> out) {
  const auto weights = row.shared_row(weight);
  float sums[Row::kVectors];
  UNROLL for (int v = 0; v < Row::kVectors; ++v) sums[v] = lanes_sum<Row::kLanes>(sum_of_squares(x[v]));
  UNROLL for (int span = 1; span < Row::kVectors; span *= 2) {
    UNROLL for (int v = 0; v < Row::kVectors; v += 2 * span) sums[v] += sums[v + span];
  }
  Sum squares{sums[0]};
  if (!row.reduce_runs(squares)) return;
  row.keep_packed(x);
  float scale = inverse_rms(squares.value, row.width, eps);
  row.store_vectors(out, [&](int v) { return normalized(x[v], scale, weights(v)); });
}

template <class T, class W> struct RmsNorm {
  using Reduction = Sum;
  Rows<const T> x;
  Rows<const W> weight;
  Rows<T> out;
  double eps;

  template <class Row> DEVICE void operator()(Row& row) const {
    normalize_row(row, row.load(x), weight.data, float(eps), out);
  }
};

template <class T, class W> struct AddRmsNorm {
  using Reduction = Sum;
  Rows<const T> x, residual;
  Rows<const W> weight;
  Rows<T> normed, total;
  double eps;

  template <class Row> DEVICE void operator()(Row& row) const {
    auto sums = row.load(x);
    auto residuals = row.load(residual);
    UNROLL for (int v = 0; v < Row::kVectors; ++v) {
      sums.vectors[v] = Vector<T, Row::kLength>::of([&](int i) { return sums[v][i] + residuals[v][i]; });
    }
    if (Row::kStores) row.store_vectors(total, [&](int v) { return sums[v]; });
    normalize_row(row, sums, weight.data, float(eps), normed);
  }
};

// Each team takes many rows and keeps its share of the weight's gradient in registers. `sum_shares` adds those shares
// in a fixed order, where atomics would give other bits on every run.
template <class T, class W> struct RmsNormBackward {
  struct Reduction {
    float squares, product;

    static DEVICE Reduction identity() { return {0.0f, 0.0f}; }
    template <int Lanes> DEVICE Reduction across() const { return {lanes_sum<Lanes>(squares), lanes_sum<Lanes>(product)}; }
  };

  Rows<const T> grad_out, x;
  Rows<const W> weight;
  Rows<T> dx;
  Rows<float> shares;  // one row for each team
  double eps;

  template <class Row> DEVICE void operator()(Row& row) const {
    const Row start = row;
    float share[Row::kVectors][Row::kLength] = {};
    auto weights = row.load(weight);
    do {
      auto values = row.load(x);
      auto grads = row.load(grad_out);
      row.prefetch_next(x);
      row.prefetch_next(grad_out);
      Reduction sums = Reduction::identity();
      UNROLL for (int v = 0; v < Row::kVectors; ++v) {
        sums.squares += sum_of_squares(values[v]);
        UNROLL for (int i = 0; i < Row::kLength; ++i) sums.product += grads[v][i] * values[v][i] * weights[v][i];
      }
      bool reduced = row.reduce(sums);
      row.keep_packed(values), row.keep_packed(grads), row.keep_packed(weights);
      if (!reduced || row.may_skip_stores()) continue;
      float scale = inverse_rms(sums.squares, row.width, float(eps));
      float along_x = sums.product / float(row.width) * scale;
      row.store(dx, [&](int v, int i) {
        float unit = values[v][i] * scale;
        share[v][i] += grads[v][i] * unit;
        return scale * (grads[v][i] * weights[v][i] - unit * along_x);
      });
    } while (row.advance());
    if (Row::kStores) start.store(shares, [&](int v, int i) { return share[v][i]; });
  }
};

template <class W> struct Shares {
  const float* shares;  // [count][width]
  W* out;
  int64 count, width, out_stride;
};

// A block sums blockDim.x columns, with blockDim.y threads for each. Both are powers of two.
template <class W> __global__ void sum_shares(Shares<W> call) {
  __shared__ float sums[1024];
  int64 column = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  float* mine = sums + threadIdx.y * blockDim.x + threadIdx.x;
  float sum = 0.0f;
  wait_for_earlier_kernels();
  if (column < call.width) {
    _Pragma("unroll 8") for (int64 i = threadIdx.y; i < call.count; i += blockDim.y) sum += call.shares[i * call.width + column];
  }
  for (uint32 half = blockDim.y / 2; half; half /= 2) {
    *mine = sum;
    __syncthreads();
    if (threadIdx.y < half) sum += mine[half * blockDim.x];
    __syncthreads();
  }
  if (threadIdx.y == 0 && column < call.width) call.out[column * call.out_stride] = narrow<W>(sum);
}

}  // namespace allsum
