// The rounding mode and the flushing of subnormals on a CPU, which are state of each thread.
#pragma once

#include "runtime/numeric.cuh"

namespace allsum {

// Sets IEEE arithmetic for one call: other libraries turn on flushing of subnormals.
class IeeeScope {
#if defined(__x86_64__)
  static constexpr uint64 kFlushAndRounding = 0xe040;
  static uint64 float_mode() { return __builtin_ia32_stmxcsr(); }
  static void set_float_mode(uint64 mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64 kFlushAndRounding = 0x1c00000;
  static uint64 float_mode() {
    uint64 mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set_float_mode(uint64 mode) { asm volatile("msr fpcr, %0" ::"r"(mode)); }
#else
#error "allsum runs on x86-64 and AArch64"
#endif

  const uint64 callers_mode_ = float_mode();

 public:
  IeeeScope() {
    if (callers_mode_ & kFlushAndRounding) set_float_mode(callers_mode_ & ~kFlushAndRounding);
  }
  ~IeeeScope() {
    if (callers_mode_ & kFlushAndRounding) set_float_mode(callers_mode_);
  }
};

}  // namespace allsum
