// Point-to-point transfers. Each ordered pair of ranks has two slots in every channel, and counts chunks of its own.
//
// A block serves whichever transfer can move a chunk, so all of a call's transfers progress together and no pattern
// of sends and receives deadlocks. Every chunk carries its message's signature, and every channel carries at least one
// chunk, so each block of a receiver checks the message before it writes.
#pragma once

#include "collectives/algorithms/device/member.cuh"
#include "collectives/algorithms/device/slices.cuh"

namespace allsum::collectives {

template <class Operand> struct Transfer : Message {
  Operand array;
};

template <class G, class Operand, int Capacity> struct Exchange {
  using Geometry = G;
  static constexpr int kCapacity = Capacity;

  Membership<G> membership;
  uint64 count;
  Transfer<Operand> transfers[Capacity];
};

template <class Call> class Exchanger : Member<typename Call::Geometry> {
  using Base = Member<typename Call::Geometry>;
  using Base::channel, Base::at_peer, Base::mailbox_at, Base::rank, Base::vote;
  static constexpr uint64 kDone = ~uint64(0);

 public:
  // What thread 0 decides for the block.
  struct Progress {
    uint64 positions[Call::kCapacity];
    uint32 chosen, unfinished;
    uint64 chunk;
  };

  DEVICE Exchanger(const Call& call, Progress& progress) : Base(call.membership), call_(call), progress_(progress) {}

  DEVICE void run() {
    if (!this->may_start()) return;
    if (thread() == 0) start();
    for (bool last = false; !last;) {
      if (thread() == 0) choose();
      if (!vote()) return;
      last = move_chunk();
      sync_block();
      if (thread() == 0) publish();
    }
  }

 private:
  DEVICE void start() {
    progress_.chosen = 0;
    progress_.unfinished = call_.count;
    ROLLED for (uint32 i = 0; i < call_.count; ++i) progress_.positions[i] = uint64(block()) * call_.transfers[i].window_bytes;
  }

  // Wait for a transfer that has a free slot or an arrived chunk, taking them in turn.
  DEVICE void choose() {
    bool found = this->template wait<Needs::kAnyRank>([&] {
      RankSet missing = 0;
      ROLLED for (uint32 turn = 0, i = progress_.chosen; turn < call_.count; ++turn) {
        i = i + 1 < call_.count ? i + 1 : 0;
        const auto& transfer = call_.transfers[i];
        if (progress_.positions[i] == kDone) continue;
        if (transfer.after >= 0 && progress_.positions[transfer.after] != kDone) continue;
        const Mailbox& mailbox = channel().from[transfer.peer];
        uint64 chunk = transfer.sending ? channel().chunks_sent[transfer.peer] : channel().chunks_received[transfer.peer];
        if (chunk < (transfer.sending ? load_acquire(&mailbox.chunks_freed) + 2 : load_acquire(&mailbox.chunks_arrived))) {
          progress_.chosen = i;
          progress_.chunk = chunk;
          return RankSet(0);
        }
        missing |= only(transfer.peer);
      }
      return missing;
    });
    const auto& transfer = call_.transfers[progress_.chosen];
    if (!found || transfer.sending) return;
    Signature sent = channel().from[transfer.peer].chunk_signatures[progress_.chunk % 2];
    if (sent != transfer.signature) this->fail_pair(kPairMismatch, transfer.peer, sent, transfer.signature);
  }

  DEVICE uint64 next_position() const {
    const auto& transfer = call_.transfers[progress_.chosen];
    uint64 position = progress_.positions[progress_.chosen] + uint64(blocks()) * transfer.window_bytes;
    return position < transfer.bytes ? position : kDone;
  }

  // Returns whether this chunk is the call's last.
  DEVICE bool move_chunk() const {
    constexpr uint32 kSlotBytes = Call::Geometry::kChunkBytes;
    const auto& transfer = call_.transfers[progress_.chosen];
    uint32 parity = progress_.chunk % 2;
    auto slice = transfer.array.slice({0, transfer.bytes}, {progress_.positions[progress_.chosen], transfer.window_bytes});
    if (transfer.sending) copy_slice(slice, Slot{at_peer(transfer.peer, channel().chunks[rank()][parity]), kSlotBytes});
    else copy_slice(Slot{channel().chunks[transfer.peer][parity], kSlotBytes}, slice);
    return progress_.unfinished == 1 && next_position() == kDone;
  }

  DEVICE void publish() {
    const auto& transfer = call_.transfers[progress_.chosen];
    Mailbox& mailbox = mailbox_at(transfer.peer);
    if (transfer.sending) {
      mailbox.chunk_signatures[progress_.chunk % 2] = transfer.signature;
      store_release(&mailbox.chunks_arrived, ++channel().chunks_sent[transfer.peer]);
    } else {
      store_release(&mailbox.chunks_freed, ++channel().chunks_received[transfer.peer]);
    }
    progress_.positions[progress_.chosen] = next_position();
    progress_.unfinished -= progress_.positions[progress_.chosen] == kDone;
  }

  const Call& call_;
  Progress& progress_;
};

template <class Call> KERNEL void exchange(PARAMETERS Call call) {
  BLOCK_SHARED typename Exchanger<Call>::Progress progress;
  await_previous_kernel();
  Exchanger<Call>(call, progress).run();
}

}  // namespace allsum::collectives
