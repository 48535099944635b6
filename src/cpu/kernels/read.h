// The streaming read that the benchmarks compare products with. It reads bands side by side, as
// the kernels do, since one plain stream is slower than they are.
#pragma once

#include "cpu/kernels/matrix.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

inline uint32_t Read(const uint32_t* words, int64_t count) {
  constexpr int64_t kLine = kCacheLine / sizeof(uint32_t);
  const int64_t length = count / (kStreams * kLine) * kLine;
  Words lanes{};
  for (int64_t i = 0; i < length; i += kLine) {
    JAX_GEMV_UNROLL
    for (int64_t band = 0; band < kStreams; ++band) {
      const uint32_t* line = words + band * length + i;
      Prefetch(line, kPrefetchBytes);
      JAX_GEMV_UNROLL
      for (int64_t j = 0; j < kLine; j += kLanes<uint32_t>) lanes += Load<Words>(line + j);
    }
  }
  uint32_t sum = 0;
  for (int64_t i = kStreams * length; i < count; ++i) sum += words[i];
  for (int64_t lane = 0; lane < kLanes<uint32_t>; ++lane) sum += lanes[lane];
  return sum;
}

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
