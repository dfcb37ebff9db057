// The frame of every row kernel: load a row into registers, reduce it once, and store. rows.py chooses the tile.
//
// A warp holds one run of the row, as `Vectors` vectors in each lane. Warps, then blocks, hold the runs that follow.
// An operation is a struct of its operands, with a `Reduction` and an `operator()(Row&)` that serves every tile.
#pragma once

#include "kernels/unaligned.cuh"

namespace allsum {

// Who holds a row. One that is too wide for a cluster takes three kernels: its parts are summarized, the summaries
// are combined, and the parts are read again and finished.
enum class Scope { kLanes, kBlock, kCluster, kSummarize, kFinish };

// The rows of an array whose leading axes merge into two. After each run of the inner axis, the address jumps.
template <class T> struct Rows {
  T* data;
  int64 row_bytes, jump_bytes;
  uint64 reciprocal;  // 2^64 / the inner axis's length, rounded up, so that a multiplication divides
  NumberType type;

  DEVICE T* operator[](int64 row) const {
    return (T*)((char*)data + row * row_bytes + int64(__umul64hi(row, reciprocal)) * jump_bytes);
  }
};

// One number for each row, of any type. An absent array has no data.
struct PerRow : Rows<const void> {
  DEVICE float real(int64 row) const { return read_float((*this)[row], type); }

  DEVICE double exact_real(int64 row) const {
    return type == NumberType::kFloat64 ? *(const double*)(*this)[row] : real(row);
  }

  DEVICE int64 integer(int64 row) const {
    return type == NumberType::kInt32 ? *(const int32*)(*this)[row] : *(const int64*)(*this)[row];
  }
};

struct RowGrid {
  void* summaries;  // [parts][rows], between the kernels of a split row
  int64 rows, width;
  int64 parts;  // blocks for each row
};

// A `Ragged` row's width is not whole vectors, so it may start anywhere. A wide one is still moved in vectors, by
// unaligned.cuh. A narrow one would be mostly ends, so it is interleaved: a vector's elements lie `Lanes` apart, and
// the team's narrow accesses are neighbours.
template <class T, int Lanes, int Vectors, bool Ragged, Scope RowScope> class Row {
 public:
  static constexpr int kLanes = Lanes, kVectors = Vectors, kLength = kVectorLength<T>;
  static constexpr int kRun = Lanes * Vectors * kLength;
  static constexpr bool kStores = RowScope != Scope::kSummarize;  // an output may be an input that is read again
  static constexpr bool kInterleaved = Ragged && RowScope == Scope::kLanes, kUnaligned = Ragged && !kInterleaved;
  template <class U> using Piece = Vector<U, kLength>;

  template <class U> struct Held {
    Piece<U> vectors[Vectors];
    DEVICE const Piece<U>& operator[](int v) const { return vectors[v]; }
  };

  int64 index;  // teams past the end repeat the last row, and hold nothing of it
  const int64 width;

  DEVICE explicit Row(const RowGrid& grid) : width(grid.width), grid_(grid) {
    part_ = kParted ? blockIdx.x % uint32(grid.parts) : 0;
    first_ = int64(thread() / Lanes) * kRun + thread() % Lanes * (kInterleaved ? 1 : kLength);
    go_to(kParted ? blockIdx.x / uint32(grid.parts) : int64(blockIdx.x) * teams_in_block());
  }

  DEVICE uint32 threads() const { return RowScope == Scope::kLanes ? Lanes : blockDim.x * uint32(grid_.parts); }
  DEVICE uint32 thread() const { return RowScope == Scope::kLanes ? threadIdx.x % Lanes : part_ * blockDim.x + threadIdx.x; }
  DEVICE bool leads() const { return thread() == 0 && remaining_ > 0; }
  DEVICE bool holds(int v) const { return offset(v, 0) < remaining_; }

  // In an unaligned row, a lane that holds nothing may still store its neighbour's last elements.
  DEVICE bool may_skip_stores() const { return remaining_ + (kUnaligned ? int(threadIdx.x % Lanes) * kLength : 0) <= 0; }

  DEVICE bool holds_column(int64 column) const {
    int64 distance = column - first_;
    constexpr int kNeighbours = kInterleaved ? 1 : kLength;
    return distance >= 0 && distance < min(remaining_, kRun) && int(distance) % (Lanes * kNeighbours) < kNeighbours;
  }

  // Element `i` of this thread's vector `v` is in column `first_column() + offset(v, i)`.
  DEVICE int64 first_column() const { return first_; }
  static DEVICE int offset(int v, int i) { return v * Lanes * kLength + i * (kInterleaved ? Lanes : 1); }

  template <class U> DEVICE Held<U> load(Rows<const U> rows, Padding padding = Padding::kZero) const {
    const U* row = rows[index];
    Held<U> held;
    if constexpr (kUnaligned) {
      Run<U>::load(held.vectors, row, first_, remaining_, padding);
    } else {
      UNROLL for (int v = 0; v < Vectors; ++v) held.vectors[v] = load<Access::kPlain>(row + first_, v, padding);
    }
    return held;
  }

  // A function that loads vector `v` of an aligned row that all rows share. Make it before a reduction and call it
  // after. Its loads may pass the stores before them.
  template <class U> DEVICE auto shared_row(const U* row) const {
    const int last = (remaining_ - 1) / (Lanes * kLength) * (Lanes * kLength), count = remaining_ - last;
    Piece<U> tail = Piece<U>::filled(Padding::kZero);
    if (kUnaligned && count > 0 && count < kLength) tail = Piece<U>::gather(row + first_ + last, 1, count, Padding::kZero);
    return [this, row, tail](int v) {
      const U* own = row + late_zero_ + first_;
      if constexpr (!kUnaligned) return load<Access::kConstant>(own, v, Padding::kZero);
      else return tail.template replaced_if<Access::kConstant>(offset(v, kLength) <= remaining_, own + offset(v, 0));
    };
  }

  // Stores `piece(v)` for each vector that this thread holds.
  template <class U, class Function> DEVICE void store_vectors(Rows<U> rows, Function piece) const {
    if constexpr (kUnaligned) {
      if (!may_skip_stores()) Run<U>::store(rows[index], first_, remaining_, piece);
    } else {
      U* own = rows[index] + first_;
      UNROLL for (int v = 0; v < Vectors; ++v) {
        auto is_inside = [&](int i) { return offset(v, i) < remaining_; };
        if constexpr (kInterleaved) piece(v).scatter_if(is_inside, own + offset(v, 0), Lanes);
        else piece(v).store_if(holds(v), own + offset(v, 0));
      }
    }
  }

  // Stores `value(v, i)` for each element that this thread holds.
  template <class U, class Function> DEVICE void store(Rows<U> rows, Function value) const {
    store_vectors(rows, [&](int v) { return Piece<U>::of([&](int i) { return value(v, i); }); });
  }

  // Turns each thread's `value` into the row's. If this returns false, a later kernel finishes the row.
  template <class Reduction> DEVICE bool reduce(Reduction& value) {
    value = value.template across<Lanes>();
    return reduce_runs(value);
  }

  // The same, for a `value` that already covers its warp's run.
  template <class Reduction> DEVICE bool reduce_runs(Reduction& value) {
    Reduction* summaries = static_cast<Reduction*>(grid_.summaries) + index;
    if constexpr (RowScope == Scope::kFinish) value = summaries[0];
    else if constexpr (RowScope != Scope::kLanes) value = team_.combine_warps(value, part_, int(grid_.parts));
    if (RowScope == Scope::kSummarize && threadIdx.x == 0) summaries[part_ * grid_.rows] = value;
    late_zero_ = bit_cast<Vector<uint32, sizeof value / 4>>(value).words[0] & uint32(width >> 63);
    return kStores;
  }

  // Call this after a reduction, on whatever was used before it. The compiler would keep the widened elements, in twice
  // the registers; a zero that it cannot foresee makes it widen them again.
  template <class U> DEVICE void keep_packed(Held<U>& held) const {
    if constexpr (sizeof(U) == 2) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        UNROLL for (int w = 0; w < Piece<U>::kWords; ++w) held.vectors[v].words[w] ^= late_zero_;
      }
    }
  }

  // In a grid with fewer teams than rows, each team moves on to its next row until this returns false.
  DEVICE bool advance() {
    go_to(block_row_ + teams_in_grid());
    return block_row_ < grid_.rows;
  }

  DEVICE void prefetch_next(Rows<const T> rows) const {
    if (index + teams_in_grid() >= grid_.rows) return;
    const T* row = rows[index + teams_in_grid()] + first_;
    UNROLL for (int v = 0; v < Vectors; ++v) {
      if (holds(v)) prefetch_to_l2(row + offset(v, 0));
    }
  }

 private:
  static constexpr bool kParted = RowScope != Scope::kLanes && RowScope != Scope::kBlock;

  template <class U> using Run = UnalignedRun<U, kLength, Vectors>;

  template <Access How, class U> DEVICE Piece<U> load(const U* own, int v, Padding padding) const {
    if constexpr (kInterleaved) return Piece<U>::gather(own + offset(v, 0), Lanes, remaining_ - offset(v, 0), padding);
    else return Piece<U>::template load_if<How>(holds(v), own + offset(v, 0), padding);
  }

  static DEVICE uint32 teams_in_block() { return RowScope == Scope::kLanes ? blockDim.x / Lanes : 1; }

  DEVICE int64 teams_in_grid() const {
    return kParted ? gridDim.x / uint32(grid_.parts) : int64(gridDim.x) * teams_in_block();
  }

  DEVICE void go_to(int64 block_row) {
    block_row_ = block_row;
    index = block_row + (RowScope == Scope::kLanes ? threadIdx.x / Lanes : 0);
    remaining_ = int(min(width - first_, int64(kRun + (kUnaligned ? kLength : 0))));
    if (RowScope == Scope::kLanes && index >= grid_.rows) index = grid_.rows - 1, remaining_ = 0;
  }

  const RowGrid grid_;
  Team<RowScope == Scope::kCluster> team_;
  int64 block_row_, first_;
  uint32 part_, late_zero_ = 0;
  int remaining_;  // columns from `first_` to the end of the row, as far as this thread reaches
};

template <class Op> struct RowCall {
  Op op;
  RowGrid grid;
};

// `Registers` bounds each thread's, and so sets how many bytes a multiprocessor keeps in flight.
template <class Op, class Row, int Registers> __global__ void __maxnreg__(Registers) row_kernel(RowCall<Op> call) {
  allow_next_kernel();
  Row row(call.grid);
  wait_for_earlier_kernels();
  call.op(row);
}

// One block for each split row combines its summaries into the first, 32 at a time, continuing the team's tree.
template <class Op> __global__ void combine_summaries(RowGrid grid) {
  allow_next_kernel();
  wait_for_earlier_kernels();
  auto* summaries = static_cast<typename Op::Reduction*>(grid.summaries) + blockIdx.x;
  for (int64 stride = 1; stride < grid.parts; stride *= kWarp) {
    for (int64 first = threadIdx.x / kWarp * kWarp * stride; first < grid.parts; first += blockDim.x * stride) {
      int count = int(min((grid.parts - first + stride - 1) / stride, int64(kWarp)));
      auto value = combine_slots<kWarp>(summaries + first * grid.rows, count, stride * grid.rows);
      if (threadIdx.x % kWarp == 0) summaries[first * grid.rows] = value;
    }
    __syncthreads();
  }
}

}  // namespace allsum
