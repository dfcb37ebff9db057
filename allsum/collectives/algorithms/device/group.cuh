// One block's part in a collective call: agreeing on the call, barriers, and the slots that are safe to use.
//
// Slots come in two sets that alternate, and no call ends with a barrier that it does not need. That is safe because
// a rank cannot start step n + 2, which reuses the set of step n, until every peer has entered step n + 1. Headers
// show that for calls and for a call's first pass of packets; barriers show it for everything else. Across a link the
// stages have a third set, which a rank may fill before it has seen the peers arrive.
#pragma once

#include "collectives/algorithms/device/member.cuh"
#include "collectives/algorithms/device/operands.cuh"

namespace allsum::collectives {

// Two words that travel beside the signature. They may differ for each peer.
struct Note {
  uint64 first, second;
};

// An algorithm that needs something of every rank's arrays names itself in the low bits of its notes' first word.
enum Shortcut : uint64 { kNoShortcut, kWritingAllReduce, kReadingOneShot, kReadingTwoShot, kReadingReduceScatter, kReadingAllGather, kSingleCopy };
constexpr uint64 kShortcutValues = 16;

template <class G> class Group : public Member<G> {
  using Base = Member<G>;

 public:
  using Geometry = G;
  using Base::kRanks, Base::channel, Base::state, Base::at_peer, Base::mailbox_at, Base::rank, Base::status, Base::vote;

  DEVICE Group(const Membership<Geometry>& membership, const Signature& signature)
      : Base(membership), signature_(signature), counters_(bit_cast<Counters>(load<Vector, Use::kShared>(reinterpret_cast<char*>(&state().counters)))) {
    ++counters_.calls;
  }

  // Send this call's header. Data may follow at once; outputs must wait for `agree`.
  template <class NoteFor> DEVICE void announce(NoteFor note_for) {
    for_watched([&](uint32 peer) { send_header(peer, signature_, note_for(peer)); });
  }

  DEVICE void announce() {
    if constexpr (Geometry::kPath != Path::kHost) return announce([](uint32) { return Note{}; });
    for_signature_words([&](uint32 peer, uint32 index, uint64 word) {
      store_packet(mailbox_at(peer).headers[counters_.calls % 2] + index, Packet::of(bit_cast<Payload>(word), counters_.calls));
    });
  }

  // The watchers await every header and compare it with ours. The next vote carries their answer.
  template <int Words = 2> DEVICE void listen(Note* notes = nullptr) {
    if (listened_) return;
    listened_ = true;
    if (!is_watcher()) return;
    bool differs = false;
    bool complete = this->template wait<Needs::kAllRanks>([&] {
      RankSet missing = 0;
      if constexpr (Geometry::kPath == Path::kHost && Words == 2) {
        for_signature_words([&](uint32 peer, uint32 index, uint64 word) {
          Packet packet = load_packet(channel().from[peer].headers[counters_.calls % 2] + index);
          if (packet.is_from(counters_.calls)) differs |= bit_cast<uint64>(packet.payload()) != word;
          else missing |= only(peer);
        });
      } else {
        for_watched([&](uint32 peer) {
          uint64 words[Words];
          if (!read_header(peer, words)) {
            missing |= only(peer);
            return;
          }
          differs |= Signature{words[0], words[1]} != signature_;
          if constexpr (Words == 4) notes[peer] = {words[2], words[3]};
        });
      }
      return missing;
    });
    if (any_watcher(!complete)) return;
    // No sooner: on a shared GPU its blocks could take the room that a peer still needs. Two ranks gain nothing by this.
    if constexpr (kRanks > 2) admit_next_kernel();
    if (any_watcher(differs) && is_first_watcher()) report_mismatch(signature_);
  }

  // Whether all ranks make the same call, and every wait so far has ended well.
  DEVICE bool agree() {
    listen();
    if (!vote()) return false;
    admit_next_kernel();
    return true;
  }

  // `announce` and `agree`, for a signature that is a checksum of `count` others. If ranks differ in no more than that,
  // which they show by agreeing under `head_mask`, block 0 goes on to trade those in turn, and reports the first that differs.
  DEVICE bool agree_on_parts(const Signature* parts, uint32 count, uint64 head_mask) {
    listened_ = true;
    if (is_watcher()) {
      ROLLED for (uint32 step = 0; step <= count + 1; ++step, ++counters_.calls) {
        Signature own = step && step <= count ? parts[step - 1] : signature_, difference = {};
        if (!trade_headers(own, difference)) break;
        bool differs = any_watcher(difference != Signature{});
        if (step == 0 && !differs) break;
        this->give_up();
        if (block() != 0) break;
        if (step == 0 ? any_watcher(difference.low & head_mask) : differs) {
          if (is_first_watcher()) report_mismatch(own);
          break;
        }
      }
    }
    return agree();
  }

  DEVICE bool agree_and_read(Note (&notes)[kRanks]) {
    if constexpr (Geometry::kPath == Path::kHost) {  // where only the same call is sure to send a note
      if (!agree()) return false;
      listened_ = false;
    }
    listen<4>(notes);
    return agree();
  }

  // After a failure, so that a rank that comes late does not act on the note. Returns false.
  DEVICE bool retract_note() const {
    for_watched([&](uint32 peer) {
      store_packet(mailbox_at(peer).headers[counters_.calls % 2] + 2, Packet::of({}, counters_.calls - 1));
    });
    return false;
  }

  // What any rank wrote before its barrier, all ranks see after theirs.
  DEVICE bool barrier() {
    if (!vote()) return false;
    arrive();
    return await_peers();
  }

  // A barrier for ranks that have only read each other's memory.
  DEVICE bool barrier_after_loads() {
    sync_block();
    uint64 round = ++counters_.barriers;
    for_watched([&](uint32 peer) { store_after_loads(&mailbox_at(peer).barriers, round); });
    return await_peers();
  }

  // The two halves of a barrier, without its opening vote.
  DEVICE void arrive() { signal(++counters_.barriers); }

  DEVICE bool await_peers() {
    uint64 round = counters_.barriers;
    listen();
    if (is_watcher()) {
      this->wait([&] {
        RankSet missing = 0;
        for_watched([&](uint32 peer) { missing |= load_acquire(&channel().from[peer].barriers) < round ? only(peer) : 0; });
        return missing;
      });
    }
    return agree();
  }

  // After a failure, for peers that read this rank's own array. Its caller may now change the array. So it takes its
  // arrival back, and a slow peer fails too rather than return what it read. Returns false.
  DEVICE bool retract_arrival() const {
    signal(counters_.barriers - 1);
    return false;
  }

  // A slot of `owner` to write before the next barrier, and one that was written before the last.
  DEVICE Slot next_stage(uint32 owner, uint32 sender, Hop hop = kOperands) const { return stage(counters_.barriers, owner, sender, hop); }
  DEVICE Slot last_stage(uint32 owner, uint32 sender, Hop hop = kOperands) const { return stage(counters_.barriers - 1, owner, sender, hop); }

  // All of those slots of `owner` as one, for an algorithm that divides it in another way than by sender.
  DEVICE char* next_pool(uint32 owner) const { return pool(counters_.barriers, owner); }
  DEVICE char* last_pool(uint32 owner) const { return pool(counters_.barriers - 1, owner); }

  DEVICE uint32 call_number() const { return counters_.calls; }

  // A slot that stays with `owner` between calls. No other algorithm of two CPU ranks uses a rank's slot for itself.
  DEVICE Slot loan(uint32 owner) const { return stage(0, owner, owner, kOperands); }

  // `last_stage(rank(), sender)` as a function of the sender that is cheap in an inner loop.
  DEVICE auto last_stages() const {
    if constexpr (kOnGpu) {
      return [first = last_stage(rank(), 0).data](int sender) { return Slot{first + sender * Geometry::kStageBytes}; };
    } else {
      Slot slots[kRanks];
      for (int sender = 0; sender < kRanks; ++sender) slots[sender] = last_stage(rank(), sender);
      return [slots](int sender) { return slots[sender]; };
    }
  }

  DEVICE uint32 packet_round() const { return counters_.packet_passes + 1; }
  DEVICE Packet* packets_from(uint32 peer, int hop) const { return channel().packets[packet_round() % 2][hop][peer]; }

  // Round numbers wrap, so a packet left from 2^32 passes ago would look new. The last two passes of every 2^31
  // stamp their whole set with the round that has just ended.
  DEVICE void end_packet_pass() {
    uint32 round = packet_round();
    if ((round + 2) % (1u << 31) < 2) {
      sync_block();
      constexpr uint32 kPackets = sizeof(channel().packets[0]) / sizeof(Packet);
      Packet* packets = packets_from(0, 0);
      ROLLED for (uint32 i = thread(); i < kPackets; i += kThreads) store_packet(packets + i, Packet::of({}, round));
    }
    ++counters_.packet_passes;
  }

  DEVICE void leave() {
    if (!listened_ && !agree()) return;  // a call with no data must be agreed on too
    if (thread() == 0) state().counters = counters_;
  }

  template <class Visit> DEVICE void for_watched(Visit visit) const {
    for_watched_ranks<kRanks>([&](uint32 peer) {
      if (peer != rank()) visit(peer);
    });
  }

 private:
  // On the host's link each access is a transaction, and those to one cache line wait for each other. So there two
  // neighbouring watchers handle a signature in one access, and a call that has no note sends none.
  template <class Visit> DEVICE void for_signature_words(Visit visit) const {
    for_watched_ranks<2 * kRanks>([&](uint32 lane) {
      if (lane / 2 != rank()) visit(lane / 2, lane % 2, lane % 2 ? signature_.low : signature_.high);
    });
  }

  DEVICE void signal(uint64 round) const {
    for_watched([&](uint32 peer) { store_release(&mailbox_at(peer).barriers, round); });
  }

  DEVICE Slot stage(uint64 barriers, uint32 owner, uint32 sender, Hop hop) const {
    // Between processor cores, a pair trades its two slots at each use. A core then writes the lines that it read last,
    // which halves the traffic between caches.
    bool traded = !kOnGpu && barriers / 2 % 2;
    char* slot = channel().stages[barriers % Geometry::kStageSets][hop][traded ? owner : sender];
    return {at_peer(traded ? sender : owner, slot), Geometry::kStageBytes};
  }

  DEVICE char* pool(uint64 barriers, uint32 owner) const {
    if constexpr (is_pair_of_cores<Geometry>) return stage(barriers, owner, 1 - owner, kOperands).data;  // the other is a loan
    else return at_peer(owner, channel().stages[barriers % Geometry::kStageSets][kOperands][0]);
  }

  DEVICE void send_header(uint32 peer, const Signature& signature, Note note) const {
    uint64 words[] = {signature.high, signature.low, note.first, note.second};
    Packet* header = mailbox_at(peer).headers[counters_.calls % 2];
    UNROLL for (int i = 0; i < 4; ++i) store_packet(header + i, Packet::of(bit_cast<Payload>(words[i]), counters_.calls));
  }

  // For the watchers. Sets the bits in which a watched peer's signature differs, and returns whether all have come.
  DEVICE bool trade_headers(const Signature& own, Signature& difference) {
    for_watched([&](uint32 peer) { send_header(peer, own, {}); });
    return !any_watcher(!this->template wait<Needs::kAllRanks>([&] {
      RankSet missing = 0;
      for_watched([&](uint32 peer) {
        uint64 words[2];
        if (!read_header(peer, words)) missing |= only(peer);
        else difference.high |= words[0] ^ own.high, difference.low |= words[1] ^ own.low;
      });
      return missing;
    }));
  }

  template <int Words> DEVICE bool read_header(uint32 peer, uint64 (&words)[Words]) const {
    Packet packets[Words];
    const Packet* header = channel().from[peer].headers[counters_.calls % 2];
    UNROLL for (int i = 0; i < Words; ++i) packets[i] = i == 3 ? acquire_packet(header + i) : load_packet(header + i);
    bool arrived = true;
    UNROLL for (int i = 0; i < Words; ++i) {
      arrived &= packets[i].is_from(counters_.calls);
      words[i] = bit_cast<uint64>(packets[i].payload());
    }
    return arrived;
  }

  DEVICE void report_mismatch(const Signature& own) {
    ROLLED for (uint32 peer = 0; peer < kRanks; ++peer) {
      uint64 words[2];
      read_header(peer, words);
      status().signatures[peer] = peer == rank() ? own : Signature{words[0], words[1]};
    }
    this->fail(kMismatch);
  }

  const Signature& signature_;
  Counters counters_;
  bool listened_ = false;
};

}  // namespace allsum::collectives
