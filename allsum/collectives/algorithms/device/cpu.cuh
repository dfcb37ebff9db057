// The vocabulary on a CPU, where a rank is one block of one thread. It runs with the GIL released.
#pragma once

#include <sched.h>
#include <time.h>

#include "runtime/float_mode.cuh"

#define KERNEL
#define PARAMETERS const
#define BLOCK_SHARED
#define OUTLINED __attribute__((noinline))
#define INLINED __attribute__((always_inline))  // for a lambda
#define ROLLED _Pragma("GCC unroll 1")
#define EACH_ELEMENT ROLLED  // left as a loop, it becomes vector instructions

namespace allsum::collectives {

using RankSet = uint64;
constexpr bool kOnGpu = false;
constexpr uint32 kThreads = 1, kLanes = 1;
constexpr int kLoadsInFlight = 1;  // the processor reorders by itself

DEVICE uint32 thread() { return 0; }
DEVICE uint32 block() { return 0; }
DEVICE uint32 blocks() { return 1; }

DEVICE bool is_watcher() { return true; }
DEVICE bool is_first_watcher() { return true; }
template <int Ranks, class Visit> DEVICE void for_watched_ranks(Visit visit) {
  for (uint32 rank = 0; rank < Ranks; ++rank) visit(rank);
}
DEVICE bool any_watcher(bool condition) { return condition; }

DEVICE uint32 count_in_block(uint32& counter) { return counter++; }
DEVICE void sync_block() {}
DEVICE bool all_threads(bool condition) { return condition; }

// Not memcpy, whose inlined accesses ThreadSanitizer does not see.
template <class V> struct __attribute__((packed, may_alias)) Unaligned {
  V value;
};

template <class V, Use> DEVICE V load(const char* address) { return reinterpret_cast<const Unaligned<V>*>(address)->value; }
template <Use, class V> DEVICE void store(char* address, V value) { reinterpret_cast<Unaligned<V>*>(address)->value = value; }

// A copy beyond the size of the caches would only evict what they hold, and would read each line before writing it.
// So its stores go straight to memory.
inline void copy_bytes(char* target, const char* source, uint64 bytes) {
  uint64 at = 0;
#ifdef __x86_64__
  constexpr uint64 kBeyondCachesBytes = 8 << 20;
  using Pair = long long __attribute__((vector_size(16)));
  if (bytes >= kBeyondCachesBytes) {
    __builtin_memcpy(target, source, at = -bit_cast<uint64>(target) % sizeof(Line));
    for (; at + sizeof(Pair) <= bytes; at += sizeof(Pair)) {
      asm volatile("movntdq %1, %0" : "=m"(*reinterpret_cast<Pair*>(target + at)) : "x"(load<Pair, Use::kOnce>(source + at)));
    }
    asm volatile("sfence" ::: "memory");
  }
#endif
  __builtin_memcpy(target + at, source + at, bytes - at);
}

DEVICE uint64 load_acquire(const uint64* address) { return __atomic_load_n(address, __ATOMIC_ACQUIRE); }
DEVICE void store_release(uint64* address, uint64 value) { __atomic_store_n(address, value, __ATOMIC_RELEASE); }
DEVICE uint64 load_relaxed(const uint64* address) { return __atomic_load_n(address, __ATOMIC_RELAXED); }
DEVICE void store_relaxed(uint64* address, uint64 value) { __atomic_store_n(address, value, __ATOMIC_RELAXED); }

// On a GPU the end of a kernel orders one call's accesses before the next call's packets. Here the packets must.
DEVICE Packet load_packet(const Packet* address, bool condition = true, Packet otherwise = {}) {
  if (!condition) return otherwise;
  const auto* halves = reinterpret_cast<const PacketHalves*>(address);
  return bit_cast<Packet>(PacketHalves{load_acquire(&halves->low), load_acquire(&halves->high)});
}

DEVICE void store_packet(Packet* address, Packet packet, bool condition = true) {
  if (!condition) return;
  auto* halves = reinterpret_cast<PacketHalves*>(address);
  __atomic_store_n(&halves->low, bit_cast<PacketHalves>(packet).low, __ATOMIC_RELEASE);
  __atomic_store_n(&halves->high, bit_cast<PacketHalves>(packet).high, __ATOMIC_RELEASE);
}

DEVICE Packet acquire_packet(const Packet* address) { return load_packet(address); }
DEVICE void store_after_loads(uint64* address, uint64 value) { store_release(address, value); }

template <class T> DEVICE T product(T a, T b) { return a * b; }

// Adding a number whose last place is 1 rounds to nearest even, and leaves the result in the low bits.
DEVICE int32 nearest_whole(float32 value) { return int16(bit_cast<uint32>(value + 0x1.8p23f)); }
DEVICE int32 nearest_whole(float64 value) { return int16(bit_cast<uint64>(value + 0x1.8p52)); }

template <int Lanes, class T> DEVICE T from_lane(T value, uint32) { return value; }

// The way into a kernel from Python.
template <class Call> void run_on_host(void (&kernel)(Call), const void* parameters) {
  IeeeScope scope;
  kernel(*static_cast<const Call*>(parameters));
}

// Spin while a peer is likely running, then give the core away, then sleep.
class Backoff {
  static constexpr uint32 kSpins = 48, kYields = 8192, kShortSleeps = 256;
  static constexpr long kShortSleepNs = 20'000, kLongSleepNs = 500'000;
  uint64 polls_ = 0;

 public:
  DEVICE bool pause() {
    if (++polls_ >= kSpins) return give_way(polls_);
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    asm volatile("yield");
#endif
    return false;
  }

 private:
  static OUTLINED bool give_way(uint64 polls) {
    if (polls < kYields) {
      sched_yield();
    } else {
      timespec nap = {0, polls < kYields + kShortSleeps ? kShortSleepNs : kLongSleepNs};
      nanosleep(&nap, nullptr);
    }
    return true;
  }
};

// Taking the GIL can be slow, so a wait looks for Ctrl-C only when it is long, and then once for each tick of the clock.
DEVICE bool interrupted(bool (*handler_raised)(), uint64 time_ns, uint64 waited_ns) {
  constexpr uint64 kLongNs = 30'000'000;
  static thread_local uint64 looked_at_ns;
  if (waited_ns < kLongNs || time_ns == looked_at_ns) return false;
  looked_at_ns = time_ns;
  return handler_raised();
}

DEVICE void await_previous_kernel() {}
DEVICE void admit_next_kernel() {}

}  // namespace allsum::collectives
