// Turn a span of an array into the int8 codes of int8.cuh and back, for sums that an engine carries. Each tile is one
// record, of its codes and then its scales.
#pragma once

#include "collectives/algorithms/device/int8.cuh"

namespace allsum::collectives {

template <class Operand> struct Transcoding {
  Operand array;
  Span span;
  char* records;
  const uint64* stopped;  // null, or a word that is set once ranks have disagreed
};

template <class T, class Operand, class Visit> DEVICE void for_records(const Transcoding<Operand>& call, Visit visit) {
  using Runs = Int8Runs<T>;
  constexpr uint32 kRecordBytes = Runs::kWarp * (Runs::kBlockLength + sizeof(typename Runs::Wide)), kWarps = kThreads / Runs::kWarp;
  if (call.stopped && load_relaxed(call.stopped)) return;
  ROLLED for (uint64 index = block() * kWarps + thread() / Runs::kWarp; index * Runs::kTileBytes < call.span.bytes; index += blocks() * kWarps) {
    auto elements = call.array.slice(call.span, {index * Runs::kTileBytes, Runs::kTileBytes});
    visit(typename Runs::Tile{0, Runs::kTileBytes}, elements, Slot{call.records + index * kRecordBytes});
  }
}

template <class T, class Operand> KERNEL void encode(PARAMETERS Transcoding<Operand> call) {
  using Runs = Int8Runs<T>;
  for_records<T>(call, [](auto tile, auto elements, Slot record) {
    typename Runs::Wide scale = 0;
    ROLLED for (uint32 run = 0; run < Runs::kLanes; ++run) tile.write_codes(record, run, Runs::encode(Runs::load(elements, tile.at(run))), scale);
    tile.write_scale(record, scale);
  });
}

template <class T, class Operand> KERNEL void decode(PARAMETERS Transcoding<Operand> call) {
  using Runs = Int8Runs<T>;
  for_records<T>(call, [](auto tile, auto elements, Slot record) {
    auto scale = tile.read_scale(record);
    ROLLED for (uint32 run = 0; run < Runs::kLanes; ++run) {
      Runs::store(elements, tile.at(run), {tile.read_codes(record, run), tile.scale_of(run, scale)});
    }
  });
}

}  // namespace allsum::collectives
