// The PTX that attention needs from sm_80 and later, by name. Shared memory is addressed by 32-bit offsets.
#pragma once

#include "kernels/primitives.cuh"

namespace allsum::attention {

template <int Count> struct alignas(4 * Count) Words {
  uint32 at[Count];
};

DEVICE int lane() { return threadIdx.x % 32; }
// Shows the compiler that all lanes have this value, which it may then keep in a register that they share.
DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }
DEVICE int warp() { return uniform(threadIdx.x / 32); }
DEVICE bool any_lane(bool condition) { return __any_sync(~0u, condition); }
DEVICE uint32 lanes_where(bool condition) { return __ballot_sync(~0u, condition); }
template <class T> DEVICE T exchange(T value, int lane_mask) { return __shfl_xor_sync(~0u, value, lane_mask); }
DEVICE int from_lane(int value, int source) { return __shfl_sync(~0u, value, source); }
DEVICE int max_of_lanes(int value) { return __reduce_max_sync(~0u, value); }
DEVICE void sync_block() { __syncthreads(); }
DEVICE bool sync_block_any(bool condition) { return __syncthreads_or(condition); }

// The largest value of this lane and those before it.
DEVICE int running_max(int value) {
  UNROLL for (int span = 1; span < 32; span *= 2) value = max(value, __shfl_up_sync(~0u, value, span));
  return value;
}

// Neither bound is negative, and either may be past 32.
DEVICE uint32 bits_between(int begin, int end) {
  uint32 bits;
  asm("bmsk.clamp.b32 %0, %1, %2;" : "=r"(bits) : "r"(begin), "r"(max(end - begin, 0)));
  return bits;
}

// Hides where a value came from, so that what follows from it is computed again instead of kept in registers.
DEVICE uint32 afresh(uint32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

// A kernel launched with `overlap` calls this before it touches memory. The next such kernel may then start to wait.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The larger of two floats, of which the first is not negative. Their bits then sort as integers, and from sm_90 one
// instruction takes the largest of three integers.
DEVICE float max_of_positive(float positive, float other) {
  return bit_cast<float>(max(bit_cast<int>(positive), bit_cast<int>(other)));
}

// Good to 11 bits, which is as much as a 16-bit score holds.
DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Two float8 values as two float16 values, exactly.
template <class T> DEVICE uint32 widen_float8_pair(uint16 pair) {
#if __CUDA_ARCH__ >= 890
  uint32 halves;
  if constexpr (is_same<T, float8_e5m2>) asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(pair));
  else asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
#else
  return narrow_pair<float16>(widen(T{uint8(pair)}), widen(T{uint8(pair >> 8)}));
#endif
}

DEVICE uint32 shared_memory() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return shared_address(dynamic_shared);
}

template <class T> DEVICE T& shared_at(uint32 address) {
  return *reinterpret_cast<T*>(__cvta_shared_to_generic(address));
}

DEVICE uint32 load_shared(uint32 address) {
  uint32 word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address));
  return word;
}

template <int Count> DEVICE void store_shared(uint32 address, Words<Count> words) {
  const uint32* w = words.at;
  if constexpr (Count == 1) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(w[0]));
  } else if constexpr (Count == 2) {
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(w[0]), "r"(w[1]));
  } else {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
  }
}

// Copies 16 bytes to shared memory in the background. Unless `present`, it writes zeros and reads nothing.
// What is read `Once` is the first to leave L2.
template <bool Once> DEVICE void copy_async(uint32 address, const void* source, bool present) {
  const uint32 bytes = present ? 16 : 0;
  if constexpr (Once) {
    uint64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(address),
                 "l"(source), "r"(bytes), "l"(policy));
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(source), "r"(bytes));
  }
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }
template <int Pending> DEVICE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(Pending)); }

// Four matrices of 8 rows by 16 bytes. Lane 8i + j names row j of matrix i, and word i of the result is from matrix i.
template <bool Transposed> DEVICE Words<4> load_matrices(uint32 address) {
  Words<4> m;
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3])
                 : "r"(address));
  }
  return m;
}

// Adds the product of a 16-row and an 8-column operand, both 32 bytes deep. Float operands are read as tf32.
template <class T> DEVICE void mma(float& c0, float& c1, float& c2, float& c3, Words<4> a, uint32 b0, uint32 b1) {
#define ALLSUM_MMA(shape, type)                                                                   \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                    \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                  \
               : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)                                           \
               : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<T, float16>) ALLSUM_MMA("m16n8k16", "f16");
  else if constexpr (is_same<T, bfloat16>) ALLSUM_MMA("m16n8k16", "bf16");
  else ALLSUM_MMA("m16n8k8", "tf32");
#undef ALLSUM_MMA
}

// A record holds 4 floats for each lane, in the order in which a warp adds to it with whole sectors.
#if __CUDA_ARCH__ >= 900
constexpr int kRecordLaneStride = 4;

DEVICE Words<4> load_record(const float* own) { return *reinterpret_cast<const Words<4>*>(own); }

DEVICE void add_to_record(float* own, float v0, float v1, float v2, float v3) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(own), "f"(v0), "f"(v1), "f"(v2), "f"(v3));
}
#else
constexpr int kRecordLaneStride = 1;

DEVICE Words<4> load_record(const float* own) {
  const uint32* words = reinterpret_cast<const uint32*>(own);
  return {words[0], words[32], words[64], words[96]};
}

DEVICE void add_to_record(float* own, float v0, float v1, float v2, float v3) {
  const float values[] = {v0, v1, v2, v3};
  UNROLL for (int i = 0; i < 4; ++i) asm volatile("red.global.add.f32 [%0], %1;" ::"l"(own + 32 * i), "f"(values[i]));
}
#endif

}  // namespace allsum::attention
