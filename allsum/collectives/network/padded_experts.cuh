// `dispatch` and `combine` for a graph through NCCL, whose messages have sizes that no replay can change. Each rank gets
// all ranks' tokens and ids, padded to `max_tokens`, and sends back a row for each entry of each.
#pragma once

#include "collectives/algorithms/device/tokens.cuh"

namespace allsum::collectives {

// The table has each entry's row here, or `kNoExpert`, or `kElsewhere` less the rank that has its expert.

struct PadCall {
  Matrix ids;
  int64* padded;
  uint32 k, entries, room;
};

KERNEL void pad_ids(PARAMETERS PadCall call) {
  const uint32 entry = block() * kThreads + thread();
  if (entry < call.room) call.padded[entry] = entry < call.entries ? id_in(call.ids, entry / call.k, entry % call.k) : kNoExpert;
}

// In pinned memory.
struct StrayId {
  uint64 experts, rank;
  int64 id;
};

struct PlaceCall {
  const int64* ids;
  int32 *table, *offsets;
  StrayId* stray;
  uint32 entries, entries_of_rank, experts, unused;
  int16 homes[kMostExperts];  // by id: its number among this rank's experts, or else as in the table

  DEVICE int32 home(uint32 entry) const { return uint64(ids[entry]) < experts ? homes[ids[entry]] : kNoExpert; }
};

// A block for each of this rank's experts, and a last one for all other entries. A thread takes consecutive entries.
KERNEL void place_entries(PARAMETERS PlaceCall call) {
  BLOCK_SHARED uint32 lower[kThreads], same[kThreads], strays;
  const uint32 each = steps_of(call.entries, kThreads), first = lesser(thread() * each, call.entries), end = lesser(first + each, call.entries);
  lower[thread()] = same[thread()] = strays = 0;
  for (uint32 entry = first; entry < end; ++entry) {
    lower[thread()] += uint32(call.home(entry)) < block(), same[thread()] += call.home(entry) == block();
  }
  sync_block();
  uint32 row = 0;
  for (uint32 other = 0; other < kThreads; ++other) row += lower[other] + (other < thread() ? same[other] : 0);
  if (thread() == 0) call.offsets[block()] = row;
  for (uint32 entry = first; entry < end; ++entry) {
    const int32 home = call.home(entry);
    if (home == block()) call.table[entry] = row++;
    if (home >= 0 || block() + 1 < blocks()) continue;
    call.table[entry] = home;
    if (home == kNoExpert && call.ids[entry] != kNoExpert && count_in_block(strays) == 0) {
      call.stray->rank = entry / call.entries_of_rank, call.stray->id = call.ids[entry];
      store_release(&call.stray->experts, call.experts);
    }
  }
}

constexpr uint32 kBlockRows = 4;

// Calls `visit(row, piece)` for the pieces of this block's share of `count` rows like those of `matrix`.
template <class AnyPiece, class Visit> DEVICE void for_own_pieces(uint32 count, const Matrix& matrix, Visit visit) {
  const uint32 first = block() * kBlockRows;
  const Window whole{0, uint32(steps_of(matrix.row_bytes, sizeof(Vector)) * sizeof(Vector))};
  for_each_piece<AnyPiece>(lesser(count - first, kBlockRows), whole, [&](uint32 index, AnyPiece& piece) { visit(first + index, piece); });
}

struct MoveCall {
  Matrix from, to;
  const int32* table;  // null to copy rows to the same places
  uint32 count, k;     // with a k, tokens go to their entries' rows. Without, rows go to their entries' places
};

KERNEL void move_rows(PARAMETERS MoveCall call) {
  for_own_pieces<CopiedPiece>(call.count, call.from, [&](uint32 entry, CopiedPiece& piece) {
    const int32 row = call.table ? call.table[entry] : entry;
    if (row < 0) return;
    piece.load(call.from, call.k ? entry / call.k : row);
    piece.store(call.to, call.k ? row : entry);
  });
}

struct SumCall {
  Matrix arrived, weights, output;
  const int32* table;
  uint32 tokens, k, entries_of_rank, rank;
};

template <class T> KERNEL void sum_entries(PARAMETERS SumCall call) {
  constexpr uint32 kCount = sizeof(Vector) / sizeof(T);
  for_own_pieces<Piece<1>>(call.tokens, call.output, [&](uint32 token, Piece<1>& piece) {
    WeightedSum<T, kCount> total;
    for (uint32 column = 0, entry = token * call.k; column < call.k; ++column, ++entry) {
      const int32 row = call.table[call.rank * call.entries_of_rank + entry];
      if (row == kNoExpert) continue;
      piece.load(call.arrived, (row >= 0 ? call.rank : kElsewhere - row) * call.entries_of_rank + entry);
      total.add(weight_in(call.weights, token, column), bit_cast<Elements<T, kCount>>(piece.vectors));
    }
    piece.vectors = bit_cast<decltype(piece.vectors)>(total.rounded());
    piece.store(call.output, token);
  });
}

}  // namespace allsum::collectives
