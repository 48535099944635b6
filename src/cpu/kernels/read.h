// The streaming read that the benchmarks take as memory's limit. Like the kernels it follows a few
// streams and prefetches each, since one plain stream is slower than they are.
#pragma once

#include "cpu/kernels/vector.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

inline uint32_t Read(const uint32_t* words, int64_t count) {
  const int64_t kStreams = getenv("RS") ? atoi(getenv("RS")) : 4;
  const int64_t kLength = getenv("RL") ? atoi(getenv("RL")) : 2048;  // Of a stream, in words.
  constexpr int64_t kLine = kCacheLine / sizeof(uint32_t);
  const int64_t kTile = kStreams * kLength;
  Words lanes{};
  int64_t done = 0;
  for (; done + kTile <= count; done += kTile) {
    for (int64_t i = 0; i < kLength; i += kLine) {
      for (int64_t stream = 0; stream < kStreams; ++stream) {
        const uint32_t* line = words + done + stream * kLength + i;
        Prefetch(line, kTile * sizeof(uint32_t));
        JAX_GEMV_UNROLL
        for (int64_t j = 0; j < kLine; j += kLanes<uint32_t>) lanes += Load<Words>(line + j);
      }
    }
  }
  uint32_t sum = 0;
  for (; done < count; ++done) sum += words[done];
  for (int64_t lane = 0; lane < kLanes<uint32_t>; ++lane) sum += lanes[lane];
  return sum;
}

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
