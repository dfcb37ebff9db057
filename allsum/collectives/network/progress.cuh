// Shows the host that a graph's replay has begun.
#pragma once

#include "runtime/numeric.cuh"

namespace allsum {

struct Mark {
  volatile uint64* word;  // in pinned memory. The host clears it
  uint64 value;
};

__global__ void mark_replay(Mark mark) { *mark.word = mark.value; }

}  // namespace allsum
