// What the host tells a kernel, and what a kernel tells the host. The compiled call path fills these same structs.
#pragma once

#include "runtime/numeric.cuh"

namespace allsum::collectives {

constexpr int kMostRanks = 64;

// A run of an array's bytes, in logical C order.
struct Span {
  uint64 offset, bytes;
};

// What a rank passed to a call. Kernels only compare it; signature.py gives it meaning.
struct Signature {
  uint64 high, low;

  DEVICE bool operator!=(const Signature& other) const { return high != other.high || low != other.low; }
};

enum Failure : uint64 { kNone, kMismatch, kPairMismatch, kCountsMismatch, kTimeout, kLost, kAborted, kInterrupted, kHalted, kBadExpert };

// `halted` has copies, this many words apart. Loads of one word by every warp would queue up.
constexpr uint32 kHaltCopies = 32, kHaltStride = 32;

// In host memory, private to one rank.
struct Status {
  // From the host.
  uint64 clock_ns;  // it stands still while the process is suspended
  uint64 timeout_ns;
  uint64 abort;              // nonzero ends every wait
  uint64 gone;               // the set of ranks whose sockets have closed
  bool (*handler_raised)();  // on the CPU: runs Python's signal handlers
  // From the kernel.
  uint64 failure;
  uint64 serial;                     // of the call that failed, or has waited long
  uint64 waited_ns[kMostRanks];      // for each rank that a long or failed wait is missing
  Signature signatures[kMostRanks];  // kMismatch: every rank's. Of a pair: the sender's, then the receiver's
  uint64 sender;                     // of a pair, or of a bad expert id. kCountsMismatch and kBadExpert have numbers for signatures
  uint64 waited_for_ns[kMostRanks];  // in all, by the rank that was the last to arrive
};

// One traced call, in the memory that the launcher reads. launch/trace_rings.py mirrors it.
struct alignas(16) Timing {
  uint64 end_ns, waited_ns;
  uint64 last_rank;  // to arrive, plus one. 0 if that is not known
  uint64 start_ns, serial;
  uint64 count;  // of the timings so far, which tells this one from the last in its place
};

// In the memory of the kernels' own device, so that a replayed graph advances it.
struct alignas(16) Trace {
  Timing* timings;  // a ring
  uint64 mask, count;
  uint64 waited_ns;  // by the current call
};

// One rank's place in its communicator. Every rank's workspace follows it.
struct Place {
  char* own;
  char* states;  // of its channels
  Status* status;
  uint64* halted;  // on a GPU: set by a failure in any communicator of this rank, until the host has raised it
  uint64 serial;   // the host's name for this call
  uint32 rank, channels;
  Trace* trace;     // or null
  uint64* replays;  // of a call in a graph, which counts them. Otherwise null
};

// Memory that peers can address. A table on its own device gives the address of `base` in each rank's process.
struct Segment {
  const uint64* addresses;  // the table may be missing, or hold zeros, while peers have not mapped the memory
  const char* base;

  DEVICE uint64 address_at(uint32 peer, const char* data) const {
    uint64 address = addresses ? addresses[peer] : 0;
    return address ? address + (data - base) : 0;
  }
};

// The part of a collective's parameters that changes with its arrays.
struct Extent {
  Segment input_segment, output_segment;  // these two and the direct_ fields serve the direct algorithms
  uint64 input_bytes, direct_piece_bytes;
  Signature signature;
  uint64 longest_bytes;  // of any span of any rank
  uint32 window_bytes, direct_window_bytes;

  DEVICE Span direct_piece(uint32 rank) const {
    uint64 offset = rank * direct_piece_bytes, left = offset < input_bytes ? input_bytes - offset : 0;
    return {offset, left < direct_piece_bytes ? left : direct_piece_bytes};
  }
};

// One send or receive. Its array follows it.
struct Message {
  Signature signature;
  uint64 bytes;
  uint32 window_bytes;
  uint32 peer;
  uint32 sending;
  int32 after;  // the previous transfer with this peer and direction, or -1
};

}  // namespace allsum::collectives
