// The PTX that only attention needs, by name.
#pragma once

#include "kernels/tiles/primitives.cuh"

namespace allsum::attention {

using namespace tiles;

// The largest value of this lane and those before it.
DEVICE int running_max(int value) {
  UNROLL for (int span = 1; span < 32; span *= 2) value = max(value, __shfl_up_sync(~0u, value, span));
  return value;
}

// The sum of this lane's value and of those before it.
DEVICE int running_sum(int value) {
  UNROLL for (int span = 1; span < 32; span *= 2) {
    const int before = __shfl_up_sync(~0u, value, span);
    value += lane() >= span ? before : 0;
  }
  return value;
}

// Neither bound is negative, and either may be past 32.
DEVICE uint32 bits_between(int begin, int end) {
  uint32 bits;
  asm("bmsk.clamp.b32 %0, %1, %2;" : "=r"(bits) : "r"(begin), "r"(max(end - begin, 0)));
  return bits;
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
