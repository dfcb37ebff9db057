// The memory that ranks share. A workspace is an array of channels, one for each block, and block b of one rank talks
// only to block b of the others. So blocks never wait for each other, and each protocol has fixed slots of its own.
// workspace.py mirrors these structs.
#pragma once

#include "collectives/algorithms/device/parameters.cuh"
#include "collectives/algorithms/device/vocabulary.cuh"

namespace allsum::collectives {

// What lies between a rank and its peers' workspaces.
enum class Path {
  kMemory,  // nothing: the ranks share a GPU, or are processor cores
  kPeer,    // a link between GPUs, on which writing is faster than reading
  kHost,    // the link to the host, which holds every workspace. So reading our own crosses it too
};

// The slots of the staged algorithms. Only those that a path needs exist.
enum Hop { kOperands, kResults, kPartials };

constexpr uint32 kChunkSlots = 4;  // for one chunk to be filled, one announced, one emptied and one given back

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
  Signature chunk_signatures[kChunkSlots];
  alignas(128) uint64 chunks_freed;  // of those that we sent to that peer
};

// Consecutive `IslandRanks` have faster links to each other than to the rest.
template <Path P, int Ranks, int IslandRanks, uint32 PacketBytes, uint32 StageBytes, uint32 ChunkBytes, uint64 ChannelBytes>
struct Geometry {
  static constexpr Path kPath = P;
  static constexpr bool kIsLinked = P != Path::kMemory;
  static constexpr int kRanks = Ranks, kIslandRanks = IslandRanks;
  static constexpr uint32 kStageBytes = StageBytes, kChunkBytes = ChunkBytes;
  static constexpr uint32 kStageSets = kIsLinked ? 3 : 2;
  static constexpr uint32 kStageHops = P != Path::kPeer ? 1 : IslandRanks == Ranks ? 2 : 3;

  struct alignas(4096) Channel {
    Mailbox from[Ranks];
    alignas(4096) Packet packets[2][2][Ranks][PacketBytes / sizeof(Payload)];  // by parity of the pass, hop and sender
    char stages[kStageSets][kStageHops][Ranks][StageBytes];                    // by barrier, hop and sender
    char chunks[Ranks][kChunkSlots][ChunkBytes];                               // by sender and chunk
  };
  static_assert(sizeof(Channel) == ChannelBytes, "workspace.py disagrees");

  // What no peer touches. It stays in the rank's own memory, wherever the workspace is.
  struct alignas(128) ChannelState {
    Counters counters;
    uint64 failed;  // stops later calls, which would overwrite what a slow peer still reads
    uint64 chunks_sent[Ranks], chunks_received[Ranks];
  };
};

// Two processor cores trade their slots for each other, and keep their own for loans.
template <class Geometry> constexpr bool is_pair_of_cores = !kOnGpu && !Geometry::kIsLinked && Geometry::kRanks == 2;

template <class Geometry> struct Membership : Place {
  using Channel = typename Geometry::Channel;
  using ChannelState = typename Geometry::ChannelState;

  Channel* workspaces[Geometry::kRanks];

  DEVICE Channel* own_channels() const { return reinterpret_cast<Channel*>(own); }
  DEVICE ChannelState* channel_states() const { return reinterpret_cast<ChannelState*>(states); }
};

}  // namespace allsum::collectives
