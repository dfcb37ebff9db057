// `dispatch`: each token goes to the ranks of its experts, in steps of two phases with a barrier between.
//
//   send      Put a window of tokens in a message, each once. With them go its entries: the expert, and how many earlier
//             entries of this rank name it. The first message also says how many name each expert in all.
//   deliver   The counts of all ranks give each entry its row. Copy each token to its rows here.
//
// Blocks never wait for each other, so each counts all of its rank's entries for itself.
#pragma once

#include "collectives/algorithms/device/pipeline.cuh"
#include "collectives/algorithms/device/tokens.cuh"

namespace allsum::collectives {

// An expert's place is its number among all, sorted by rank. Without a placement, that is its id.
template <class G, bool HasPlacement> struct DispatchCall : HasMembership<G>, Extent {
  Matrix parts[2], outputs[2], ids;  // a token is its values, then its scales from the next whole vector on
  int32* offsets;
  Route<G::kRanks> route;  // with no room for tokens, the call only counts
  Cut cut;
  uint32 tokens, experts, room;
  uint32 entries_at, data_at;        // in a message
  uint32 first_places[G::kRanks + 1];  // of each rank's experts
  uint16 places[HasPlacement ? kMostExperts : 2];

  DEVICE int32 place(int32 id) const { return HasPlacement && id >= 0 ? places[id] : id; }
  DEVICE uint32 experts_of(uint32 rank) const { return first_places[rank + 1] - first_places[rank]; }
};

template <class Group, class Call> class Dispatcher {
  static constexpr int kRanks = Group::kRanks;
  // Between GPUs a message is written to each rank. Otherwise reading costs no more than writing, so all read one.
  static constexpr bool kPushes = Group::Geometry::kPath == Path::kPeer;

  struct Header {
    uint32 tokens, has_bad_id;
    int64 bad_id;
  };

 public:
  struct Tables {
    uint32 counts[kMostExperts];   // of this rank's entries by id, and later of all ranks' by local expert
    uint32 earlier[kMostExperts];  // entries of this rank before the window, by id
    uint32 first_rows[kOnGpu ? 4096 : kRanks * kMostExperts];  // by rank and local expert
    int32 ids[kWindowEntries], rows[kStepEntries<kRanks>];
    RankSet owners[kWindowEntries];
    Header own, headers[kRanks];
  };

  DEVICE Dispatcher(Group& group, const Call& call, Tables& tables) : group_(group), call_(call), tables_(tables) {}

  DEVICE bool run() {
    constexpr bool kSendsAhead = Group::Geometry::kIsLinked;  // as in `pipeline`
    count_entries();
    send_counts();
    send(0);
    ROLLED for (uint32 step = 0, steps = 1; step < steps; ++step) {
      if constexpr (kSendsAhead) {
        sync_block(), group_.arrive();
        send(step + 1);
      }
      if (!(kSendsAhead ? group_.await_peers() : group_.barrier())) return false;
      if (step == 0) {
        if (!find_first_rows()) return false;
        UNROLL for (int rank = 0; rank < kRanks; ++rank) steps = greater(steps, call_.cut.steps(share_of(rank)));
      }
      deliver(step);
      if constexpr (!kSendsAhead) send(step + 1);
    }
    return true;
  }

 private:
  DEVICE char* outgoing(uint32 peer) const { return kPushes ? group_.next_stage(peer, group_.rank()).data : group_.next_pool(group_.rank()); }
  DEVICE const char* incoming(uint32 peer) const { return kPushes ? group_.last_stage(group_.rank(), peer).data : group_.last_pool(peer); }
  DEVICE uint32 count_at(uint32 place, uint32 owner) const { return sizeof(Header) + 4 * (place - kPushes * call_.first_places[owner]); }
  DEVICE uint32 entry_at(uint32 index) const { return call_.entries_at + 8 * index; }
  DEVICE uint32 window_entries() const { return call_.cut.window_tokens * call_.route.k; }

  DEVICE Tokens share(uint32 tokens) const { return call_.cut.share(lesser(tokens, call_.route.most_tokens)); }
  DEVICE Tokens share_of(uint32 rank) const { return share(tables_.headers[rank].tokens); }

  static DEVICE uint32 read(const char* address) { return load<Word, Use::kShared>(address).words[0]; }
  static DEVICE void write(char* address, uint32 word) { store<Use::kShared>(address, Word{word}); }

  DEVICE uint32 owner_of(int32 place) const {
    uint32 owner = 0;
    UNROLL for (int rank = 1; rank < kRanks; ++rank) owner += place >= call_.first_places[rank];
    return owner;
  }

  DEVICE int64 id_of(uint32 entry) const { return id_in(call_.ids, entry / call_.route.k, entry % call_.route.k); }
  DEVICE bool is_expert(int64 id) const { return uint64(id) < call_.experts; }

  DEVICE void count_entries() {
    for_each_index(call_.experts, [&](uint32 id) { tables_.counts[id] = tables_.earlier[id] = 0; });
    if (thread() == 0) tables_.own = {call_.tokens};
    sync_block();
    constexpr int kInFlight = kOnGpu ? 4 : 1;
    const uint32 entries = call_.tokens * call_.route.k, before = share(call_.tokens).first * call_.route.k;
    ROLLED for (uint32 first = thread(); first < entries; first += kInFlight * kThreads) {
      int64 ids[kInFlight];
      UNROLL for (int i = 0; i < kInFlight; ++i) ids[i] = first + i * kThreads < entries ? id_of(first + i * kThreads) : -1;
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        if (is_expert(ids[i])) {
          count_in_block(tables_.counts[ids[i]]);
          if (first + i * kThreads < before) count_in_block(tables_.earlier[ids[i]]);
        } else if (ids[i] != -1 && count_in_block(tables_.own.has_bad_id) == 0) {
          tables_.own.bad_id = ids[i];
        }
      }
    }
    sync_block();
  }

  DEVICE void send_counts() {
    for_each_index(kPushes ? kRanks : 1, [&](uint32 peer) { store<Use::kShared>(outgoing(peer), bit_cast<Vector>(tables_.own)); });
    for_each_index(call_.experts, [&](uint32 id) {
      const uint32 place = call_.place(id), owner = kPushes ? owner_of(place) : 0;
      write(outgoing(owner) + count_at(place, owner), tables_.counts[id]);
    });
  }

  DEVICE void send_entries(Tokens window) {
    const uint32 k = call_.route.k, entries = window.count * k;
    for_each_index(entries, [&](uint32 index) {
      const int64 id = id_of(window.first * k + index);
      tables_.ids[index] = is_expert(id) ? id : kNoExpert;
      tables_.owners[index] = is_expert(id) ? only(owner_of(call_.place(id))) & ~only(group_.rank()) : 0;
    });
    sync_block();
    for_each_index(entries, [&](uint32 index) {
      const int32 id = tables_.ids[index];
      uint32 earlier = id < 0 ? 0 : tables_.earlier[id];
      for (uint32 other = 0; other < index; ++other) earlier += tables_.ids[other] == id;
      UNROLL for (int peer = 0; peer < (kPushes ? kRanks : 1); ++peer) {
        store<Use::kShared>(outgoing(peer) + entry_at(index), Payload{uint32(call_.place(id)), earlier});
      }
    });
    sync_block();
    for_each_index(entries, [&](uint32 index) {
      if (tables_.ids[index] >= 0) count_in_block(tables_.earlier[tables_.ids[index]]);
    });
  }

  // Calls `visit(part, index, piece, at)` for the pieces of `count` tokens in the step's strip, where `at` is in the strip.
  template <class Visit> DEVICE void for_pieces(uint32 count, uint32 step, Visit visit) const {
    const Window strip = call_.cut.strip(step);
    ROLLED for (uint32 part = 0, first = 0; part < 2; ++part) {
      for_each_piece<CopiedPiece>(count, within(strip, first, call_.parts[part].row_bytes), [&](uint32 index, CopiedPiece& piece) {
        visit(part, index, piece, first + piece.window.position - strip.position);
      });
      first = steps_of(call_.parts[0].row_bytes, sizeof(Vector)) * sizeof(Vector);
    }
  }
  DEVICE uint32 token_at(uint32 token) const { return call_.data_at + token * call_.cut.strip_bytes; }

  DEVICE void send(uint32 step) {
    const Tokens window = call_.cut.window(share(call_.tokens), step);
    if (!window.count) return;
    if (step % call_.cut.strips == 0) send_entries(window);
    for_pieces(window.count, step, [&](uint32 part, uint32 token, CopiedPiece& piece, uint32 at) {
      RankSet wanted = 0;
      for (uint32 entry = 0; entry < call_.route.k; ++entry) wanted |= tables_.owners[token * call_.route.k + entry];
      if (!wanted) return;
      piece.load(call_.parts[part], window.first + token);
      ROLLED for (int peer = 0; peer < (kPushes ? kRanks : 1); ++peer) {
        if (!kPushes || wanted & only(peer)) piece.store(outgoing(peer) + token_at(token) + at);
      }
    });
  }

  // Rows are ordered by expert and then by rank. Returns false if some rank has an id out of range.
  DEVICE bool find_first_rows() {
    const uint32 rank = group_.rank(), experts = call_.experts_of(rank);
    for_each_index(kRanks * (experts + 1), [&](uint32 index) {
      if (const uint32 peer = index - kRanks * experts; peer < kRanks) {
        tables_.headers[peer] = bit_cast<Header>(load<Vector, Use::kShared>(incoming(peer)));
      } else {
        tables_.first_rows[index] = read(incoming(index / experts) + count_at(call_.first_places[rank] + index % experts, rank));
      }
    });
    sync_block();
    uint32 has_bad_id = 0;
    UNROLL for (const Header& header : tables_.headers) has_bad_id |= header.has_bad_id;
    ROLLED for (int peer = 0; has_bad_id; ++peer) {
      const Header& header = tables_.headers[peer];
      if (header.has_bad_id) return thread() == 0 && group_.fail_pair(kBadExpert, peer, {uint64(header.bad_id)}, {call_.experts});
    }
    for_each_index(experts, [&](uint32 expert) {
      uint32 total = 0;
      UNROLL for (int peer = 0; peer < kRanks; ++peer) total += tables_.first_rows[peer * experts + expert];
      tables_.counts[expert] = total;
    });
    sync_block();
    uint32 summed = 0, offset = 0;
    for_each_index(experts + 1, [&](uint32 expert) {
      for (; summed < expert; ++summed) offset += tables_.counts[summed];
      if (block() == 0) call_.offsets[expert] = offset;
      if (block() == 0 && expert == experts) call_.route.head->rows = offset, call_.route.head->number = group_.call_number();
      if (expert == experts) return;
      uint32 counts[kRanks], row = offset;
      UNROLL for (int peer = 0; peer < kRanks; ++peer) counts[peer] = tables_.first_rows[peer * experts + expert];
      UNROLL for (int peer = 0; peer < kRanks; ++peer) tables_.first_rows[peer * experts + expert] = row, row += counts[peer];
    });
    if (block() == 0) for_each_index(kRanks, [&](uint32 peer) { call_.route.head->tokens[peer] = tables_.headers[peer].tokens; });
    sync_block();
    return true;
  }

  DEVICE void find_rows(uint32 step) {
    const uint32 rank = group_.rank(), experts = call_.experts_of(rank), entries = window_entries();
    for_each_index(kRanks * entries, [&](uint32 index) {
      const uint32 peer = index / call_.route.k / call_.cut.window_tokens, entry = index - peer * entries;
      const Tokens window = call_.cut.window(share_of(peer), step);
      int32 row = kNoExpert;
      if (entry < window.count * call_.route.k) {
        const int32 place = read(incoming(peer) + entry_at(entry));
        const uint32 earlier = read(incoming(peer) + entry_at(entry) + 4), expert = place - call_.first_places[rank];
        row = place < 0 ? kNoExpert : expert < experts ? int32(tables_.first_rows[peer * experts + expert] + earlier) : kElsewhere;
        if (row >= int32(call_.room)) row = kNoExpert;  // only if the ids have changed since they were counted
        if (block() % call_.cut.column_shares == 0) call_.route.rows(peer, window.first)[entry] = row;
      }
      tables_.rows[index] = row;
    });
    sync_block();
  }

  DEVICE void deliver(uint32 step) {
    if (step % call_.cut.strips == 0) find_rows(step);
    const uint32 k = call_.route.k;
    const Divisor& tokens = call_.cut.window_tokens;
    for_pieces(kRanks * tokens, step, [&](uint32 part, uint32 index, CopiedPiece& piece, uint32 at) {
      const uint32 peer = index / tokens, token = index % tokens;
      bool is_loaded = false;
      ROLLED for (const int32 *row = tables_.rows + index * k, *end = row + k; row < end; ++row) {
        if (*row < 0) continue;
        if (!is_loaded && peer == group_.rank()) piece.load(call_.parts[part], call_.cut.window(share_of(peer), step).first + token);
        else if (!is_loaded) piece.load(incoming(peer) + token_at(token) + at);
        is_loaded = true;
        piece.store(call_.outputs[part], *row);
      }
    });
  }

  Group& group_;
  const Call& call_;
  Tables& tables_;
};

struct Dispatch : Algorithm {
  template <class Group, class Call> static DEVICE bool run(Group& group, const Call& call) {
    BLOCK_SHARED typename Dispatcher<Group, Call>::Tables tables;
    return Dispatcher<Group, Call>(group, call, tables).run();
  }
};

}  // namespace allsum::collectives
