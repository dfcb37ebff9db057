// A checksum of an array's bytes in logical order, which is the same for every layout, device and number of blocks.
//
// It is the sum of a hash of each 8-byte word with its position. The hash is one-to-one, so a change within one word
// always shows. Sums can be taken in any order, and those of arrays with different salts can be added.
#pragma once

#include "collectives/algorithms/device/operands.cuh"

namespace allsum::collectives {

template <class Operand> struct ChecksumCall {
  uint64* sum;  // is added to
  uint64 salt, bytes;
  Operand array;
};

constexpr uint64 kStepOfKeys = 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio

// For a word, or several side by side.
template <class Word> DEVICE Word hash_word(Word word, Word key) {
  word += key;
  word = (word ^ word >> 32) * 0xd6e8feb86659fd93;
  word = (word ^ word >> 32) * 0xd6e8feb86659fd93;
  return word ^ word >> 32;
}

// Of what lies this many bytes into its array.
DEVICE uint64 hash_at(Vector value, uint64 position, uint64 salt) {
  auto [low, high] = bit_cast<PacketHalves>(value);
  uint64 key = salt + position / sizeof(uint64) * kStepOfKeys;
  return hash_word(low, key) + hash_word(high, key + kStepOfKeys);
}

#ifdef __CUDACC__

template <class Call> __global__ __launch_bounds__(kThreads) void checksum(PARAMETERS Call call) {
  constexpr uint32 kLoads = 4, kPassBytes = kThreads * sizeof(Vector), kWindowBytes = kLoads * kPassBytes;
  uint64 sum = 0;
  ROLLED for (uint64 position = uint64(block()) * kWindowBytes; position < call.bytes; position += uint64(blocks()) * kWindowBytes) {
    auto slice = call.array.slice({0, call.bytes}, {position, kWindowBytes});
    auto at = [](uint32 k) { return k * kPassBytes + thread() * uint32(sizeof(Vector)); };
    Vector values[kLoads];
    UNROLL for (uint32 k = 0; k < kLoads; ++k) values[k] = at(k) < slice.bytes ? slice.template load<Vector>(at(k)) : Vector{};
    UNROLL for (uint32 k = 0; k < kLoads; ++k) {
      if (at(k) < slice.bytes) sum += hash_at(values[k], position + at(k), call.salt);
    }
  }
  __shared__ uint64 of_block;
  UNROLL for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
  if (thread() == 0) of_block = 0;
  sync_block();
  if (thread() % 32 == 0) atomicAdd(&of_block, sum);
  sync_block();
  if (thread() == 0) atomicAdd(call.sum, of_block);
}

struct ClosingCall {
  uint64 *sum, *words, addend;
};

// The greatest of all ranks' first words, and of their second, are again complements only if all sums are equal.
__global__ void close_sum(ClosingCall call) {
  uint64 total = *call.sum + call.addend;
  call.words[0] = total, call.words[1] = ~total, *call.sum = 0;
}

#else

// A vector that is wider than the processor's goes through memory, at a quarter of the speed.
#if defined(__AVX512DQ__)
using Words = uint64 __attribute__((vector_size(64)));
#elif defined(__AVX2__)
using Words = uint64 __attribute__((vector_size(32)));
#else
using Words = uint64 __attribute__((vector_size(16)));
#endif

template <class Call> void checksum(Call call) {
  constexpr uint32 kWindowBytes = 1 << 30, kAheadBytes = 2048, kWords = sizeof(Words) / sizeof(uint64);
  Words sums = {}, keys;
  for (uint32 i = 0; i < kWords; ++i) keys[i] = call.salt + i * kStepOfKeys;
  for (uint64 position = 0; position < call.bytes; position += kWindowBytes) {
    auto slice = call.array.slice({0, call.bytes}, {position, kWindowBytes});
    uint32 at = 0;
    for (; at + sizeof(Words) <= slice.bytes; at += sizeof(Words), keys += kWords * kStepOfKeys) {
      if constexpr (slice.kContiguous) __builtin_prefetch(slice.data + at + kAheadBytes);
      sums += hash_word(slice.template load<Words>(at), keys);
    }
    for (; at < slice.bytes; at += sizeof(Vector)) *call.sum += hash_at(slice.template load<Vector>(at), position + at, call.salt);
  }
  for (uint32 i = 0; i < kWords; ++i) *call.sum += sums[i];
}

#endif

}  // namespace allsum::collectives
