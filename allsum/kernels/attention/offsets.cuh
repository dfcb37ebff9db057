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

DEVICE Boundary from_lane(Boundary own, int source) {
  return {from_lane(own.query, source), from_lane(own.key, source), bool(lanes_where(own.is_sound) >> source & 1)};
}

// One block fills `call.boundaries`, ahead of the other kernels.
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
}

}  // namespace allsum::attention
