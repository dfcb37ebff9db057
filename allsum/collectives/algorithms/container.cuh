// One kernel for a container of arrays. The parts with the same arithmetic form a bundle, which an ordinary algorithm
// takes for one flat array. Ranks agree on all the parts before any data moves. container.py packs the parameters.
#pragma once

#include "collectives/algorithms/device/call.cuh"
#include "collectives/algorithms/device/parts.cuh"

namespace allsum::collectives {

template <int Ranks> struct Bundle : Extent {
  Span sends[Ranks], receives[Ranks];
  uint32 first_part, part_count;
};

// What an algorithm uses of a `Call`.
template <class G, class Operand> struct BundleCall {
  using Geometry = G;

  const Bundle<G::kRanks>& bundle;
  Parts<Operand, 0> input;
  Parts<Operand, 1> output;
  uint64 longest_bytes;
  uint32 window_bytes;

  DEVICE Windows windows() const { return {longest_bytes, window_bytes}; }
  DEVICE auto outgoing(uint32 peer, Window window) const { return input.slice(bundle.sends[peer], window); }
  DEVICE auto incoming(uint32 peer, Window window) const { return output.slice(bundle.receives[peer], window); }
};

template <class G, class Operand, int Bundles, int PartCapacity, int SignatureCapacity> struct ContainerCall {
  using Geometry = G;

  Membership<G> membership;
  Extent whole;  // for its signature alone
  uint64 head_mask, signature_count;
  Bundle<G::kRanks> bundles[Bundles];
  Part<Operand> parts[PartCapacity];
  Signature signatures[SignatureCapacity];

  DEVICE BundleCall<G, Operand> call_for(int index) const {
    const auto& bundle = bundles[index];
    const Part<Operand>* first = parts + bundle.first_part;
    return {bundle, {first, bundle.part_count}, {first, bundle.part_count}, bundle.longest_bytes, bundle.window_bytes};
  }
};

// A barrier frees the slots of one bundle for the next, as a header does between calls.
template <int Index, class Algorithm, class... Later, class Group, class Call> DEVICE bool run_bundles(Group& group, const Call& container) {
  auto call = container.call_for(Index);
  Algorithm algorithm;
  algorithm.preload(call);
  if (!algorithm.run(group, call)) return false;
  if constexpr (sizeof...(Later) == 0) return true;
  else return group.barrier() && run_bundles<Index + 1, Later...>(group, container);
}

template <class Call, class... Algorithms> KERNEL void container(PARAMETERS Call call) {
  await_previous_kernel();
  Group<typename Call::Geometry> group(call.membership, call.whole.signature);
  if (!group.may_start() || !group.agree_on_parts(call.signatures, call.signature_count, call.head_mask)) return;
  if constexpr (sizeof...(Algorithms) > 0) {
    if (!run_bundles<0, Algorithms...>(group, call)) return;
  }
  group.leave();
}

}  // namespace allsum::collectives
