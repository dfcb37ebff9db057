// A checksum of an array's bytes in logical order, which is the same for every layout, device and number of blocks.
//
// It is the sum of a hash of each 8-byte word with its position. The hash is one-to-one, so a change within one word
// always shows. Sums can be taken in any order.
#pragma once

#include "collectives/algorithms/device/operands.cuh"

namespace allsum::collectives {

template <class Operand> struct ChecksumCall {
  uint64* sum;  // is added to
  uint64 bytes;
  Operand array;
};

constexpr uint64 kStepOfKeys = 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio

DEVICE uint64 hash_word(uint64 word, uint64 key) {
  word += key;
  word = (word ^ word >> 32) * 0xd6e8feb86659fd93;
  word = (word ^ word >> 32) * 0xd6e8feb86659fd93;
  return word ^ word >> 32;
}

template <class V> struct Words {
  static constexpr uint32 kCount = sizeof(V) / sizeof(uint64);
  uint64 words[kCount];

  // `value` lies this many bytes into its array.
  DEVICE void add_hashes(V value, uint64 position) {
    uint64 key = position / sizeof(uint64) * kStepOfKeys;
    Words each = bit_cast<Words>(value);
    EACH_ELEMENT for (uint32 i = 0; i < kCount; ++i) words[i] += hash_word(each.words[i], key + i * kStepOfKeys);
  }

  DEVICE uint64 sum() const {
    uint64 total = 0;
    UNROLL for (uint32 i = 0; i < kCount; ++i) total += words[i];
    return total;
  }
};

#ifdef __CUDACC__

template <class Call> __global__ __launch_bounds__(kThreads) void checksum(PARAMETERS Call call) {
  constexpr uint32 kLoads = 4, kPassBytes = kThreads * sizeof(Vector), kWindowBytes = kLoads * kPassBytes;
  Words<Vector> sums = {};
  ROLLED for (uint64 position = uint64(block()) * kWindowBytes; position < call.bytes; position += uint64(blocks()) * kWindowBytes) {
    auto slice = call.array.slice({0, call.bytes}, {position, kWindowBytes});
    auto at = [](uint32 k) { return k * kPassBytes + thread() * uint32(sizeof(Vector)); };
    Vector values[kLoads];
    UNROLL for (uint32 k = 0; k < kLoads; ++k) values[k] = at(k) < slice.bytes ? slice.template load<Vector>(at(k)) : Vector{};
    UNROLL for (uint32 k = 0; k < kLoads; ++k) {
      if (at(k) < slice.bytes) sums.add_hashes(values[k], position + at(k));
    }
  }
  __shared__ uint64 of_block;
  uint64 sum = sums.sum();
  UNROLL for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
  if (thread() == 0) of_block = 0;
  sync_block();
  if (thread() % 32 == 0) atomicAdd(&of_block, sum);
  sync_block();
  if (thread() == 0) atomicAdd(call.sum, of_block);
}

struct Delivery {
  uint64 *sums, *on_host, count;
};

// It leaves the sums at zero for the next call.
__global__ void deliver_sums(Delivery call) {
  for (uint32 i = thread(); i < call.count; i += blockDim.x) call.on_host[i] = call.sums[i], call.sums[i] = 0;
}

#else

template <class Call> void checksum(Call call) {
  constexpr uint32 kWindowBytes = 1 << 30, kAheadBytes = 2048;
  Words<Line> lines = {};
  Words<Vector> rest = {};
  for (uint64 position = 0; position < call.bytes; position += kWindowBytes) {
    auto slice = call.array.slice({0, call.bytes}, {position, kWindowBytes});
    uint32 at = 0;
    for (; at + sizeof(Line) <= slice.bytes; at += sizeof(Line)) {
      if constexpr (slice.kContiguous) __builtin_prefetch(slice.data + at + kAheadBytes);
      lines.add_hashes(slice.template load<Line>(at), position + at);
    }
    for (; at < slice.bytes; at += sizeof(Vector)) rest.add_hashes(slice.template load<Vector>(at), position + at);
  }
  *call.sum += lines.sum() + rest.sum();
}

#endif

}  // namespace allsum::collectives
