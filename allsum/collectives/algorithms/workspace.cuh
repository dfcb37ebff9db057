// The memory that ranks share. A workspace is an array of lanes, one for each block, and block b of one rank talks
// only to block b of the others. So blocks never wait for each other, and each protocol has fixed slots of its own.
// workspace.py mirrors these structs.
#pragma once

#include "collectives/algorithms/vocabulary.cuh"

namespace allsum::collectives {

constexpr int kMostRanks = 64;

// What a rank passed to a call. Kernels only compare it; signature.py gives it meaning.
struct Signature {
  uint64 high, low;

  DEVICE bool operator!=(const Signature& other) const { return high != other.high || low != other.low; }
};

enum Failure : uint64 { kNone, kMismatch, kPairMismatch, kCountsMismatch, kTimeout, kLost, kAborted, kInterrupted };

// In host memory, private to one rank.
struct Status {
  // From the host.
  uint64 timeout_ns;
  uint64 abort;  // nonzero ends every wait
  uint64 gone;   // the set of ranks whose sockets have closed
  // From the kernel.
  uint64 failure;
  uint64 waited_ns[kMostRanks];      // for each rank that a long or failed wait is missing
  Signature signatures[kMostRanks];  // kMismatch: every rank's. Of a pair: the sender's, then the receiver's
  uint64 call;                       // kMismatch: the call's number
  uint64 sender;                     // kPairMismatch, and kCountsMismatch, whose signatures are counts of bytes
};

// Round numbers live here and not in the launch, so that a replayed graph advances them.
struct alignas(16) Counters {
  uint32 calls;
  uint32 packet_passes;
  uint64 barriers;
};

// The part of a lane that one peer writes, with a cache line for each thing that is polled.
struct Mailbox {
  alignas(128) Packet headers[2][4];  // by parity of the call: the signature, then a note
  alignas(128) uint64 barriers;
  alignas(128) uint64 chunks_arrived;  // point to point, from that peer
  Signature chunk_signatures[2];
  alignas(128) uint64 chunks_freed;  // of those that we sent to that peer
};

template <int Ranks, uint32 PacketBytes, uint32 StageBytes, uint32 ChunkBytes, uint64 LaneBytes> struct Geometry {
  static constexpr int kRanks = Ranks;
  static constexpr uint32 kStageBytes = StageBytes, kChunkBytes = ChunkBytes;

  struct alignas(4096) Lane {
    Counters counters;
    uint64 failed;  // stops later calls, which would overwrite what a slow peer still reads
    uint64 chunks_sent[Ranks], chunks_received[Ranks];
    Mailbox from[Ranks];
    alignas(4096) Packet packets[2][2][Ranks][PacketBytes / sizeof(Payload)];  // by parity of the pass, hop and sender
    char stages[2][Ranks][StageBytes];                                         // by parity of the barrier and sender
    char chunks[Ranks][2][ChunkBytes];                                         // by sender and parity of the chunk
  };
  static_assert(sizeof(Lane) == LaneBytes, "workspace.py disagrees");
};

// One rank's view of its communicator. It opens every kernel's parameters.
template <class Geometry> struct Membership {
  using Lane = typename Geometry::Lane;

  Lane* own;
  Status* status;
  uint32 rank, lanes;
  Lane* workspaces[Geometry::kRanks];
};

}  // namespace allsum::collectives
