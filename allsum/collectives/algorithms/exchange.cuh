// Point-to-point transfers. Each ordered pair of ranks has a few slots in every channel, and counts chunks of its own.
//
// A block serves whichever transfer can move a chunk, so all of a call's transfers progress together and no pattern
// of sends and receives deadlocks. Every channel carries at least one chunk of a message, the first with its signature,
// so each block of a receiver checks the message before it writes.
//
// A chunk takes three steps, each as long as a trip to memory, and three chunks take theirs at once:
//
//   choose    One thread finds a transfer that has a free slot or an arrived chunk.
//   move      Most of the block copies the chunk.
//   publish   Another thread tells the peer.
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
  using Base::channel, Base::state, Base::at_peer, Base::mailbox_at, Base::rank, Base::vote;
  static constexpr uint64 kDone = ~uint64(0);
  static constexpr uint32 kMovers = kOnGpu ? kThreads - 64 : 1;  // the last two warps choose and publish

  static DEVICE bool is_chooser() { return thread() == kThreads - 1; }
  static DEVICE bool is_publisher() { return thread() == (kOnGpu ? kMovers : 0); }

  struct Chunk {
    uint64 position, number;
    uint32 transfer;
    bool exists, is_last;
  };

 public:
  // What the chooser decides for the block.
  struct Progress {
    uint64 positions[Call::kCapacity];
    uint32 latest, unfinished;
    Chunk chosen[2];  // by parity of the step
  };

  DEVICE Exchanger(const Call& call, Progress& progress) : Base(call.membership), call_(call), progress_(progress) {}

  DEVICE void run() {
    if (!this->may_start()) return;
    if (is_chooser()) start();
    Chunk chunk = {};
    ROLLED for (uint32 step = 0; !chunk.is_last; ++step) {
      // The peer that we wait for may itself need the chunk that is now moving. So the chooser waits only without one.
      if (is_chooser()) progress_.chosen[step % 2] = choose(!chunk.exists);
      bool healthy = vote();
      if (is_publisher() && chunk.exists) publish(chunk);
      if (!healthy) return;
      chunk = progress_.chosen[step % 2];
      if (thread() < kMovers && chunk.exists) move(chunk);
    }
    sync_block();
    if (is_publisher()) publish(chunk);
  }

 private:
  DEVICE uint64 first_position(const Message& message) const { return uint64(block()) * message.window_bytes; }

  DEVICE void start() {
    progress_.latest = 0;
    progress_.unfinished = call_.count;
    ROLLED for (uint32 i = 0; i < call_.count; ++i) progress_.positions[i] = first_position(call_.transfers[i]);
  }

  // The transfers take turns.
  DEVICE Chunk choose(bool waits) {
    Chunk chunk = {};
    this->template wait<Needs::kAnyRank>([&] {
      RankSet missing = 0;
      ROLLED for (uint32 turn = 0, i = progress_.latest; turn < call_.count; ++turn) {
        i = i + 1 < call_.count ? i + 1 : 0;
        const Message& message = call_.transfers[i];
        if (progress_.positions[i] == kDone) continue;
        if (message.after >= 0 && progress_.positions[message.after] != kDone) continue;
        const Mailbox& mailbox = channel().from[message.peer];
        uint64 number = chunks_so_far(message);
        if (number < (message.sending ? load_acquire(&mailbox.chunks_freed) + kChunkSlots : load_acquire(&mailbox.chunks_arrived))) {
          chunk = take(i, number);
          return RankSet(0);
        }
        missing |= only(message.peer);
      }
      return waits ? missing : 0;
    });
    const Message& message = call_.transfers[chunk.transfer];
    if (chunk.exists && !message.sending && chunk.position == first_position(message)) {
      Signature sent = channel().from[message.peer].chunk_signatures[chunk.number % kChunkSlots];
      if (sent != message.signature) this->fail_pair(kPairMismatch, message.peer, sent, message.signature);
    }
    return chunk;
  }

  DEVICE uint64& chunks_so_far(const Message& message) const {
    return (message.sending ? state().chunks_sent : state().chunks_received)[message.peer];
  }

  DEVICE Chunk take(uint32 transfer, uint64 number) {
    const Message& message = call_.transfers[transfer];
    uint64 position = progress_.positions[transfer], next = position + uint64(blocks()) * message.window_bytes;
    chunks_so_far(message) = number + 1;
    progress_.latest = transfer;
    progress_.positions[transfer] = next < message.bytes ? next : kDone;
    progress_.unfinished -= next >= message.bytes;
    return {position, number, transfer, true, progress_.unfinished == 0};
  }

  DEVICE void move(const Chunk& chunk) const {
    constexpr uint32 kSlotBytes = Call::Geometry::kChunkBytes;
    const auto& transfer = call_.transfers[chunk.transfer];
    uint32 slot = chunk.number % kChunkSlots;
    auto slice = transfer.array.slice({0, transfer.bytes}, {chunk.position, transfer.window_bytes});
    if (transfer.sending) copy_slice<kMovers>(slice, Slot{at_peer(transfer.peer, channel().chunks[rank()][slot]), kSlotBytes});
    else copy_slice<kMovers>(Slot{channel().chunks[transfer.peer][slot], kSlotBytes}, slice);
  }

  DEVICE void publish(const Chunk& chunk) const {
    const Message& message = call_.transfers[chunk.transfer];
    Mailbox& mailbox = mailbox_at(message.peer);
    if (!message.sending) return store_after_loads(&mailbox.chunks_freed, chunk.number + 1);
    if (chunk.position == first_position(message)) mailbox.chunk_signatures[chunk.number % kChunkSlots] = message.signature;
    store_release(&mailbox.chunks_arrived, chunk.number + 1);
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
