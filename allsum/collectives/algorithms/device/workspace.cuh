// The memory that ranks share. A workspace is an array of channels, one for each block, and block b of one rank talks
// only to block b of the others. So blocks never wait for each other, and each protocol has fixed slots of its own.
// workspace.py mirrors these structs.
#pragma once

#include "collectives/algorithms/device/parameters.cuh"
#include "collectives/algorithms/device/vocabulary.cuh"

namespace allsum::collectives {

// Round numbers live here and not in the launch, so that a replayed graph advances them.
struct alignas(16) Counters {
  uint32 calls;
  uint32 packet_passes;
  uint64 barriers;
};

// The part of a channel that one peer writes, with a cache line for each thing that is polled.
struct Mailbox {
  alignas(128) Packet headers[2][4];  // by parity of the call: the signature, then a note
  alignas(128) uint64 barriers;
  alignas(128) uint64 chunks_arrived;  // point to point, from that peer
  Signature chunk_signatures[2];
  alignas(128) uint64 chunks_freed;  // of those that we sent to that peer
};

template <int Ranks, uint32 PacketBytes, uint32 StageBytes, uint32 ChunkBytes, uint64 ChannelBytes> struct Geometry {
  static constexpr int kRanks = Ranks;
  static constexpr uint32 kStageBytes = StageBytes, kChunkBytes = ChunkBytes;

  struct alignas(4096) Channel {
    Counters counters;
    uint64 failed;  // stops later calls, which would overwrite what a slow peer still reads
    uint64 chunks_sent[Ranks], chunks_received[Ranks];
    Mailbox from[Ranks];
    alignas(4096) Packet packets[2][2][Ranks][PacketBytes / sizeof(Payload)];  // by parity of the pass, hop and sender
    char stages[2][Ranks][StageBytes];                                         // by parity of the barrier and sender
    char chunks[Ranks][2][ChunkBytes];                                         // by sender and parity of the chunk
  };
  static_assert(sizeof(Channel) == ChannelBytes, "workspace.py disagrees");
};

template <class Geometry> struct Membership : Place {
  using Channel = typename Geometry::Channel;

  Channel* workspaces[Geometry::kRanks];

  DEVICE Channel* own_channels() const { return reinterpret_cast<Channel*>(own); }
};

}  // namespace allsum::collectives
