// The GPU's clock, for the deadlines of waits.
#pragma once

#include "runtime/numeric.cuh"

namespace allsum {

DEVICE uint64 now_ns() {
  uint64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

}  // namespace allsum
