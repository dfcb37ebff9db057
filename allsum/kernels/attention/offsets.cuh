// Checks the offsets of a packed batch, which the host never sees.
//
// An offset is wrong if it lies outside the tokens, is below an earlier one, or is the first and not 0. The largest
// sound offset before it takes its place. So whatever the offsets hold, each token is in exactly one sequence, and a
// sequence between two sound boundaries has the tokens that it was given. A last boundary ends the padding.
#pragma once

#include "kernels/attention/call.cuh"

namespace allsum::attention {

// -1 if it is out of range.
DEVICE int read_offset(const Integers& offsets, int index, int batch, int tokens) {
  const int64 offset = index <= batch ? offsets.at(index) : tokens;
  return is_up_to(offset, index ? tokens : 0) ? int(offset) : -1;
}

// Raises a boundary to at least `query` and `key`.
DEVICE Boundary raised(Boundary boundary, int query, int key) {
  return {max(boundary.query, query), max(boundary.key, key),
          boundary.is_sound && boundary.query >= query && boundary.key >= key};
}

// Neighbouring lanes pass neighbouring indices, and each gets its boundary as checked against the lanes before it.
DEVICE Boundary check_in_warp(const Call& call, int index) {
  const int query = read_offset(call.cu_seqlens_q, index, call.batch, call.queries);
  const int key = read_offset(call.cu_seqlens_k, index, call.batch, call.keys);
  return raised({query, key, true}, running_max(max(query, 0)), running_max(max(key, 0)));
}

DEVICE Boundary boundary_in_lane(Boundary own, int source) {
  return {from_lane(own.query, source), from_lane(own.key, source), bool(lanes_where(own.is_sound) >> source & 1)};
}

// Numbers the tiles of the long sequences, so that their kernel spends nothing on the short ones.
template <class O> DEVICE void count_long_tiles(const Call& call) {
  __shared__ int of_warp[O::kWarps];
  int reached = 0;
  for (int first = 0; first <= call.batch; first += 32 * O::kWarps) {
    const int index = first + threadIdx.x;
    const int queries = index <= call.batch ? call.boundaries[index + 1].query - call.boundaries[index].query : 0;
    const int so_far = running_sum(queries > call.short_queries ? divide_up(queries, O::kQueries) : 0);
    if (lane() == 31) of_warp[threadIdx.x / 32] = so_far;
    sync_block();
    const int by_warps = running_sum(of_warp[lane()]), before = from_lane(by_warps - of_warp[lane()], warp());
    if (index <= call.batch) call.boundaries[index + 1].long_tiles = reached + before + so_far;
    reached += from_lane(by_warps, 31);
    sync_block();
  }
}

// One block of 32 warps fills `call.boundaries`, ahead of the other kernels.
template <class O> __global__ __launch_bounds__(32 * O::kWarps) void check_offsets(const Call call) {
  __shared__ Boundary last_of_warp[O::kWarps];
  wait_for_previous_kernel();
  Boundary reached = {};
  auto reached_by = [&](int warps) {
    const Boundary last = lane() < warps ? last_of_warp[lane()] : reached;
    return raised(reached, max_of_lanes(last.query), max_of_lanes(last.key));
  };
  for (int first = 0; first < call.batch + 2; first += 32 * O::kWarps) {
    const int index = first + threadIdx.x;
    const Boundary own = check_in_warp(call, index);
    if (lane() == 31) last_of_warp[threadIdx.x / 32] = own;
    sync_block();
    const Boundary before = reached_by(warp());
    if (index < call.batch + 2) call.boundaries[index] = raised(own, before.query, before.key);
    reached = reached_by(O::kWarps);
    sync_block();
  }
  if constexpr (O::kTakes == Takes::long_sequences) count_long_tiles<O>(call);
}

}  // namespace allsum::attention
