// Write and check a repeating pattern in GPU memory, and make a stream late. The word size is an argument, not a
// template parameter: none of this is timed, and one compilation serves every dtype.
#pragma once

#include "runtime/numeric.cuh"

namespace allsum {

struct Pattern {
  void* data;
  int64 count;
  const void* words;  // word i of the data is words[(phase + i) % period]
  int64 period, phase, word_bytes;
  uint64 slack;  // how far a word may be from the pattern, as an integer: for floats, units in the last place
  uint64* wrong;
};

enum class Action { kFill, kCompare };

template <Action A, class Word> DEVICE void apply_to_words(const Pattern& pattern) {
  const int64 step = int64(gridDim.x) * blockDim.x;
  uint64 wrong = 0;
  for (int64 i = int64(blockIdx.x) * blockDim.x + threadIdx.x; i < pattern.count; i += step) {
    Word& word = static_cast<Word*>(pattern.data)[i];
    const Word expected = static_cast<const Word*>(pattern.words)[(pattern.phase + i) % pattern.period];
    if constexpr (A == Action::kFill) word = expected;
    else wrong += uint64(word > expected ? word - expected : expected - word) > pattern.slack;
  }
  if (wrong) atomicAdd(pattern.wrong, wrong);
}

template <Action A> __global__ void apply_pattern(Pattern pattern) {
  if (pattern.word_bytes == 1) apply_to_words<A, uint8>(pattern);
  if (pattern.word_bytes == 2) apply_to_words<A, uint16>(pattern);
  if (pattern.word_bytes == 4) apply_to_words<A, uint32>(pattern);
  if (pattern.word_bytes == 8) apply_to_words<A, uint64>(pattern);
}

struct Delay {
  int64 microseconds;
};

__global__ void delay(Delay delay) {
  for (int64 slept = 0; slept < delay.microseconds; ++slept) __nanosleep(1000);
}

}  // namespace allsum
