// Lays the vectors out in shared memory as the 8-column operand of `mma`.
//
// The tensor cores want both operands in one 16-bit type. A wider `x` is cut into bf16 terms that
// add up to it exactly, each in a column of its own, so `x` is never rounded. A block does that
// once for all its rows, and its loop over the weights knows nothing of x's type or alignment.
#pragma once

#include "cuda/kernels/formats.h"
#include "cuda/kernels/tile.h"

namespace jax_gemv::cuda {

// A lane's share of a block of 32 along the contraction.
inline constexpr int kOctet = kBlock / 4;

// Each term is stored this many times too large for the one before, so that none underflows.
inline constexpr float kTermScale = 256;

inline int Terms(Type x, Type operand) { return x == operand ? 1 : x == Type::kF32 ? 3 : 2; }

// Shared memory holds chunks of [blocks, columns, 4 octets], so a warp's load is contiguous.
struct Columns {
  int terms;
  int count;  // Vectors times terms.

  // An odd pitch keeps the stores of neighbouring blocks on different banks.
  JAX_GEMV_SHARED int pitch() const { return 4 * (count | 1); }
  __device__ int At(int octet, int column) const {
    return octet / 4 * pitch() + 4 * column + octet % 4;
  }
};

// Stores an octet's terms, paired as `Pair` pairs the weights.
template <Format kFormat, Type kOperand>
__device__ void StoreTerms(float (&values)[kOctet], const Columns& columns, int octet, int v) {
  constexpr int kApart = kPairs<kFormat>;
#pragma unroll 1
  for (int term = 0; term < columns.terms; ++term) {
    if (term > 0) {
#pragma unroll
      for (float& value : values)
        value = (value - AsFloat(AsBits(value) & 0xffff0000)) * kTermScale;
    }
    Chunk chunk;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const int i = pair / kApart * 2 * kApart + pair % kApart;
      chunk.words[pair] = kOperand == Type::kF16
                              ? Halves(ToF16(values[i]), ToF16(values[i + kApart]), false)
                              : Halves(AsBits(values[i]), AsBits(values[i + kApart]), true);
    }
    Shared<Chunk>(columns.At(octet, v * columns.terms + term)) = chunk;
  }
}

// Stages `run` of the tile's vectors, padded with zeros to `length`. A thread loads from `kAtOnce`
// vectors before it waits.
template <Format kFormat, Type kOperand, int kAtOnce>
__device__ void StageVectors(const Problem& p, const Tile& tile, const Columns& columns, Run run,
                             int length) {
  const int bytes = Bytes(p.x_type);
  const char* x = static_cast<const char*>(p.x) + (VectorStart(p, tile, 0) + run.first) * bytes;
  const int64_t stride = p.depth * bytes;
  const bool aligned =
      run.step == 1 && Misalignment(x) == 0 && (tile.vectors == 1 || stride % kChunkBytes == 0);

#pragma unroll 1
  for (auto k = static_cast<int>(threadIdx.x * kOctet); k < length;
       k += static_cast<int>(blockDim.x * kOctet)) {
    float values[kOctet];
    if (!aligned || k + kOctet > run.count) {
#pragma unroll 1
      for (int v = 0; v < tile.vectors; ++v) {
        uint32_t bits[kOctet];
#pragma unroll
        for (int i = 0; i < kOctet; ++i) {
          const int64_t at = int64_t{k + i} * run.step;
          bits[i] = k + i < run.count ? LoadBits(x + v * stride, p.x_type, at) : 0;
        }
#pragma unroll
        for (int i = 0; i < kOctet; ++i) values[i] = Widen(bits[i], p.x_type);
        StoreTerms<kFormat, kOperand>(values, columns, k / kOctet, v);
      }
      continue;
    }
#pragma unroll 1
    for (int first = 0; first < tile.vectors; first += kAtOnce) {
      Chunk chunks[kAtOnce][2] = {};
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        const auto* from = reinterpret_cast<const Chunk*>(
            x + Min(first + j, tile.vectors - 1) * stride + int64_t{k} * bytes);
        chunks[j][0] = Load(from);
        if (p.x_type == Type::kF32) chunks[j][1] = Load(from + 1);
      }
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        if (first + j >= tile.vectors) break;
#pragma unroll
        for (int i = 0; i < kOctet; ++i) {
          values[i] = p.x_type == Type::kF32   ? Element<Format::kF32>(chunks[j][i / 4], i % 4)
                      : p.x_type == Type::kF16 ? Element<Format::kF16>(chunks[j][0], i)
                                               : Element<Format::kBf16>(chunks[j][0], i);
        }
        StoreTerms<kFormat, kOperand>(values, columns, k / kOctet, first + j);
      }
    }
  }
}

}  // namespace jax_gemv::cuda
