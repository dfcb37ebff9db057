// The PTX that tiles need from sm_80 and later, by name. Shared memory is addressed by 32-bit offsets.
#pragma once

#include "kernels/primitives.cuh"

#define ROLLED _Pragma("unroll 1")

namespace allsum::tiles {

DEVICE int divide_up(int count, int step) { return (count + step - 1) / step; }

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
template <class T> DEVICE T from_lane(T value, int source) { return __shfl_sync(~0u, value, source); }
DEVICE int max_of_lanes(int value) { return __reduce_max_sync(~0u, value); }
DEVICE void sync_block() { __syncthreads(); }
DEVICE bool sync_block_any(bool condition) { return __syncthreads_or(condition); }

// A kernel launched with `overlap` calls this before it touches memory. The next such kernel may then start to wait.
DEVICE void wait_for_previous_kernel() {
  wait_for_earlier_kernels();
  allow_next_kernel();
}

// These leave each value in its register. Around a branch the compiler would copy whole accumulators, and run out.
DEVICE void add_in_place(float& sum, float other) { asm volatile("add.rn.f32 %0, %1, %0;" : "+f"(sum) : "f"(other)); }
DEVICE void copy_in_place(float& to, float from) { asm volatile("mov.f32 %0, %1;" : "+f"(to) : "f"(from)); }

// Adds `*other` to four sums if it `adds`, or puts them there if it `keeps`. -0 adds nothing.
DEVICE void add_or_keep(float* sums, Words<4>* other, bool adds, bool keeps) {
  asm volatile(
      "{ .reg .pred a, k; .reg .f32 w, x, y, z; setp.ne.u32 a, %5, 0; setp.ne.u32 k, %6, 0;\n"
      "mov.f32 w, 0f80000000; mov.f32 x, w; mov.f32 y, w; mov.f32 z, w;\n"
      "@k st.v4.f32 [%4], {%0, %1, %2, %3}; @a ld.v4.f32 {w, x, y, z}, [%4];\n"
      "add.rn.f32 %0, w, %0; add.rn.f32 %1, x, %1; add.rn.f32 %2, y, %2; add.rn.f32 %3, z, %3; }"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "l"(other), "r"(uint32(adds)), "r"(uint32(keeps))
      : "memory");
}

// Two float8 values as two 16-bit floats, exactly.
template <class To, class From> DEVICE uint32 widen_float8_pair(uint16 pair) {
#if __CUDA_ARCH__ >= 890
  uint32 halves;
  if constexpr (is_same<From, float8_e5m2>) asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(pair));
  else asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  if constexpr (is_same<To, float16>) return halves;
  auto as_float = [](uint16 half) { return bit_cast<uint32>(widen(float16{half})); };
  return __byte_perm(as_float(halves), as_float(halves >> 16), 0x7632);  // their lower halves hold nothing
#else
  return narrow_pair<To>(widen(From{uint8(pair)}), widen(From{uint8(pair >> 8)}));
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

DEVICE Words<4> load_shared_vector(uint32 address) {
  Words<4> v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.at[0]), "=r"(v.at[1]), "=r"(v.at[2]), "=r"(v.at[3])
               : "r"(address));
  return v;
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

// The address is from `__cvta_generic_to_local`.
DEVICE Words<4> load_local_vector(uint32 address) {
  Words<4> v;
  asm volatile("ld.local.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.at[0]), "=r"(v.at[1]), "=r"(v.at[2]), "=r"(v.at[3])
               : "r"(address));
  return v;
}

DEVICE void store_local(uint32 address, Words<4> words) {
  const uint32* w = words.at;
  asm volatile("st.local.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
}

// Copies 16 bytes to shared memory in the background. Unless `present`, it writes zeros and reads nothing.
// It takes no cache policy: with one, ptxas of CUDA 13.0 can emit an illegal instruction.
DEVICE void copy_async(uint32 address, const void* source, bool present) {
  const uint32 bytes = present ? 16 : 0;
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(source), "r"(bytes));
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

}  // namespace allsum::tiles
