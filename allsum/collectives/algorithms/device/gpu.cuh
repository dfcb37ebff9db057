// The vocabulary on a GPU. All inline PTX of the collectives is here.
// Whatever a peer may race with has .sys scope, and no global access is a read-modify-write or a non-coherent load.
#pragma once

#ifndef ALLSUM_THREADS
#define ALLSUM_THREADS 512
#endif

#define KERNEL __global__ __launch_bounds__(kThreads, 1)
#define PARAMETERS const __grid_constant__
#define BLOCK_SHARED __shared__
#define OUTLINED __device__ __noinline__
#define INLINED
#define ROLLED _Pragma("unroll 1")
#define EACH_ELEMENT UNROLL

namespace allsum::collectives {

using RankSet = uint32;
constexpr bool kOnGpu = true;
constexpr uint32 kThreads = ALLSUM_THREADS, kLanes = 32;
constexpr int kLoadsInFlight = 8;  // for each thread. Sixteen are no faster, and spill

DEVICE uint32 thread() { return threadIdx.x; }
DEVICE uint32 block() { return blockIdx.x; }
DEVICE uint32 blocks() { return gridDim.x; }

// The last warp watches the peers, one each. Small messages give it no data, so it polls beside the warps that have.
constexpr uint32 kFirstWatcher = kThreads - 32;
DEVICE bool is_watcher() { return thread() >= kFirstWatcher; }
DEVICE bool is_first_watcher() { return thread() == kFirstWatcher; }
template <int Ranks, class Visit> DEVICE void for_watched_ranks(Visit visit) {
  if (thread() - kFirstWatcher < Ranks) visit(thread() - kFirstWatcher);
}
DEVICE bool any_watcher(bool condition) { return __any_sync(~0u, condition); }

// Returns the count before. The counter is in shared memory.
DEVICE uint32 count_in_block(uint32& counter) { return atomicAdd(&counter, 1); }

DEVICE void sync_block() { __syncthreads(); }
DEVICE bool all_threads(bool condition) { return __syncthreads_count(condition) == kThreads; }  // none may have left

template <class V, Use use> DEVICE V load(const char* address) {
  V value;
  uint32* w = value.words;
  if constexpr (is_same<V, Word>) {
    asm volatile("ld.global.cg.b32 %0, [%1];" : "=r"(w[0]) : "l"(address) : "memory");
  } else if constexpr (is_same<V, Payload>) {
    asm volatile("ld.global.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(address) : "memory");
  } else if constexpr (use == Use::kOnce) {
    asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(address) : "memory");
  } else {
    asm volatile("ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(address) : "memory");
  }
  return value;
}

template <Use use, class V> DEVICE void store(char* address, V value) {
  const uint32* w = value.words;
  if constexpr (is_same<V, Word>) {
    asm volatile("st.global.b32 [%0], %1;" : : "l"(address), "r"(w[0]) : "memory");
  } else if constexpr (is_same<V, Payload>) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" : : "l"(address), "r"(w[0]), "r"(w[1]) : "memory");
  } else if constexpr (use == Use::kOnce) {
    asm volatile("st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};"
                 : : "l"(address), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]) : "memory");
  } else {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                 : : "l"(address), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]) : "memory");
  }
}

// These two take their condition with them. Under an `if`, the compiler works out each address again in each branch.
DEVICE Packet load_packet(const Packet* address, bool condition = true, Packet otherwise = {}) {
  auto [low, high] = bit_cast<PacketHalves>(otherwise);
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.relaxed.sys.global.v2.b64 {%0, %1}, [%2]; }"
               : "+l"(low), "+l"(high)
               : "l"(address), "r"(int(condition))
               : "memory");
  return bit_cast<Packet>(PacketHalves{low, high});
}

DEVICE void store_packet(Packet* address, Packet packet, bool condition = true) {
  auto [low, high] = bit_cast<PacketHalves>(packet);
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.relaxed.sys.global.v2.b64 [%0], {%1, %2}; }"
               :
               : "l"(address), "l"(low), "l"(high), "r"(int(condition))
               : "memory");
}

DEVICE Packet acquire_packet(const Packet* address) {
  PacketHalves halves;
  asm volatile("ld.acquire.sys.global.v2.b64 {%0, %1}, [%2];" : "=l"(halves.low), "=l"(halves.high) : "l"(address) : "memory");
  return bit_cast<Packet>(halves);
}

DEVICE uint64 load_acquire(const uint64* address) {
  uint64 value;
  asm volatile("ld.acquire.sys.global.b64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

DEVICE void store_release(uint64* address, uint64 value) {
  asm volatile("st.release.sys.global.b64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

DEVICE uint64 load_relaxed(const uint64* address) {
  uint64 value;
  asm volatile("ld.relaxed.sys.global.b64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

DEVICE void store_relaxed(uint64* address, uint64 value) {
  asm volatile("st.relaxed.sys.global.b64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

// It follows a block barrier, before which every thread has stored what it loaded. So no load is still under way, and
// a release, which costs more than a trip to memory, would order nothing.
DEVICE void store_after_loads(uint64* address, uint64 value) { store_relaxed(address, value); }

// Never fused with an addition.
DEVICE float32 product(float32 a, float32 b) { return __fmul_rn(a, b); }
DEVICE float64 product(float64 a, float64 b) { return __dmul_rn(a, b); }

DEVICE int32 nearest_whole(float32 value) { return __float2int_rn(value); }
DEVICE int32 nearest_whole(float64 value) { return __double2int_rn(value); }

// Among each `Lanes` neighbouring threads, which must all call it.
template <int Lanes, class T> DEVICE T from_lane(T value, uint32 lane) {
  return __shfl_sync(((1u << Lanes) - 1) << (thread() % 32 / Lanes * Lanes), value, lane, Lanes);
}

class Backoff {
  static constexpr uint32 kPollsPerCheck = 4096;  // about 2 ms. A check reads host memory, which is slow
  uint32 polls_ = 0;

 public:
  // Pause after a poll that failed, and say whether it is time to check the deadline.
  DEVICE bool pause() { return ++polls_ % kPollsPerCheck == 0; }
};

DEVICE bool interrupted(bool (*)(), uint64, uint64) { return false; }

DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace allsum::collectives
