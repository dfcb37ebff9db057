// The inline PTX of the elementwise, row, sampling and optimizer kernels, each instruction under a name.
#pragma once

#include "runtime/numeric.cuh"

namespace allsum {

// ---- Global memory, in 16 bytes. The condition is part of the instruction, so a run of accesses has no branch in it.

// No cache hint: L1::no_allocate costs a kernel that also stores 4% of its speed.
DEVICE void load_words(uint32* words, const void* address, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
               : "l"(address), "r"(uint32(wanted)));
}

// For data that no block reads again, in a kernel that stores little: it leaves L1 to the rest.
DEVICE void load_once(uint32* words, const void* address, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
               : "l"(address), "r"(uint32(wanted)));
}

// For data that the kernel does not write. The assembler may move this load ahead of stores, and also ahead of
// `wait_for_earlier_kernels`, so its address must depend on something that was loaded after that.
DEVICE void load_constant(uint32* words, const void* address, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
               : "l"(address), "r"(uint32(wanted)));
}

DEVICE void store_words(void* address, const uint32* words, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%4], {%0, %1, %2, %3}; }"
               :
               : "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(address), "r"(uint32(wanted))
               : "memory");
}

DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Whole 16-byte vectors, aligned. Before sm_90 no kernel starts early, so there is nothing to gain.
DEVICE void prefetch_to_l2(const void* address, uint32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// ---- From sm_90, a kernel launched with `overlap` starts once every block of the one before it has allowed that.
// It must then wait before it reads or writes global memory.

DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// ---- Arithmetic. The fast functions are within 2 units of the last place, and flush subnormals.

// Hides where a value came from, so that what follows from it is computed again instead of kept in registers.
DEVICE uint32 afresh(uint32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// This one keeps subnormals.
DEVICE float fast_sqrt(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

// The same for each half of two words of 16-bit floats.
template <class T> DEVICE uint32 max_or_nan_pairs(uint32 a, uint32 b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (is_same<T, bfloat16>) asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  return narrow_pair<T>(max_or_nan(widen(T{uint16(a)}), widen(T{uint16(b)})),
                        max_or_nan(widen(T{uint16(a >> 16)}), widen(T{uint16(b >> 16)})));
#endif
}

// ---- Clusters, from sm_90. A mailbox is an mbarrier that counts the bytes that blocks send to its own block.

DEVICE uint32 shared_address(const void* pointer) { return uint32(__cvta_generic_to_shared(pointer)); }

DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

DEVICE void open_mailbox(uint64* mailbox) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(mailbox)) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void expect_bytes(uint64* mailbox, uint32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(mailbox)), "r"(bytes)
               : "memory");
}

// `slot` and `mailbox` are named by this block's own copies of them.
DEVICE void send_word(uint32 block, uint32* slot, uint64* mailbox, uint32 word) {
  asm volatile(
      "{ .reg .b32 slot, mailbox;\n"
      "  mapa.shared::cluster.u32 slot, %1, %0;\n"
      "  mapa.shared::cluster.u32 mailbox, %2, %0;\n"
      "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [slot], %3, [mailbox]; }" ::"r"(block),
      "r"(shared_address(slot)), "r"(shared_address(mailbox)), "r"(word)
      : "memory");
}

DEVICE bool mail_arrived(uint64* mailbox, uint32 parity) {
  uint32 arrived;
  asm volatile(
      "{ .reg .pred done;\n"
      "  mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;\n"
      "  selp.u32 %0, 1, 0, done; }"
      : "=r"(arrived)
      : "r"(shared_address(mailbox)), "r"(parity)
      : "memory");
  return arrived;
}

}  // namespace allsum
