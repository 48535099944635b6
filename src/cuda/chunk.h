// The widest load, which both versions of platform.h hand out.
#pragma once

#include <cstdint>

namespace jax_gemv::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kChunkBytes = 16;

struct alignas(kChunkBytes) Chunk {
  uint32_t words[4];
};

}  // namespace jax_gemv::cuda
