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

// The kernel keeps this much at the start of shared memory for itself.
inline constexpr int kHeaderBytes = 128;

// Shared memory holds chunks of [columns, octets], so a lane finds a step's octets at constant
// distances from one address.
struct Columns {
  int terms;
  int count;  // Vectors times terms.
  int pitch;  // An odd number of blocks, which puts neighbouring columns on different banks.

  __device__ int At(int column, int octet) const {
    return kHeaderBytes / kChunkBytes + column * pitch + octet;
  }

  // For formats with offsets, a float for each chunk follows: the sum of its octet of `x`, cut into
  // terms as its elements are. This finds it for the chunk `slot`.
  __device__ int SumOf(int slot) const { return 4 * At(count, 0) + slot - At(0, 0); }

  size_t Bytes(Packing packing) const {
    return (sizeof(Chunk) + (HasOffsets(packing) ? sizeof(float) : 0)) * count * pitch;
  }
};

// A block of `mma`, as its launch has it.
struct Shape {
  int vectors;
  Divisor across;
  int ways;
  int staged;  // The length of the vectors that shared memory holds at once: whole rounds.
  Columns columns;
  bool one_scale;  // Whether no piece of quantized weights spans two groups.
};

// Copies up to an octet of `x`, as it is and padded with zeros, to the chunk `slot` of shared
// memory and for f32 also to the next column's, `pitch` further on.
__device__ inline void CopyOctet(int slot, int pitch, const char* source, AnyFloat type, int step,
                                 int count) {
  const bool wide = type.bytes() == 4;
  if (step == 1 && Misalignment(source) == 0) {
    const int bytes = count * type.bytes();
    CopyAsync(Shared<Chunk>(slot), source, Min(bytes, kChunkBytes));
    if (wide) {
      CopyAsync(Shared<Chunk>(slot + pitch), source + kChunkBytes,
                Clamp(bytes - kChunkBytes, kChunkBytes));
    }
    return;
  }
  uint32_t bits[kOctet];
  const int apart = step * type.bytes();
#pragma unroll
  for (int i = 0; i < kOctet; ++i, source += apart) {
    bits[i] = i < count ? type.LoadBits(source) : 0;
  }
  if (wide) {
    Shared<Chunk>(slot) = {{bits[0], bits[1], bits[2], bits[3]}};
    Shared<Chunk>(slot + pitch) = {{bits[4], bits[5], bits[6], bits[7]}};
  } else {
    Shared<Chunk>(slot) = {{bits[0] | bits[1] << 16, bits[2] | bits[3] << 16,
                            bits[4] | bits[5] << 16, bits[6] | bits[7] << 16}};
  }
}

// Replaces a copied octet with its bf16 terms, paired as `Pair` pairs the weights.
template <Packing kPacking>
__device__ void CutIntoTerms(int slot, Type type, const Columns& columns) {
  constexpr int kApart = kPairs<kPacking>;
  float values[kOctet];
  const Chunk first = Shared<Chunk>(slot);
  if (!IsQuantized(kPacking) || type == Type::kF32) {
    const Chunk second = Shared<Chunk>(slot + columns.pitch);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      values[i] = Element<Packing::kF32>(i < 4 ? first : second, i % 4);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      values[i] =
          type == Type::kF16 ? Element<Packing::kF16>(first, i) : Element<Packing::kBf16>(first, i);
    }
  }
  float sum = ((values[0] + values[1]) + (values[2] + values[3])) +
              ((values[4] + values[5]) + (values[6] + values[7]));
#pragma unroll 1
  for (int term = 0; term < columns.terms; ++term, slot += columns.pitch) {
    if constexpr (HasOffsets(kPacking)) {
      const float part = term + 1 < columns.terms ? Half<Packing::kBf16>(AsBits(sum), true) : sum;
      Shared<float>(columns.SumOf(slot)) = part;
      sum = (sum - part) * kTermScale;
    }
    if (term > 0) {
#pragma unroll
      for (float& value : values) {
        value = (value - Half<Packing::kBf16>(AsBits(value), true)) * kTermScale;
      }
    }
    Chunk chunk;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const int i = pair / kApart * 2 * kApart + pair % kApart;
      chunk.words[pair] = Halves(AsBits(values[i]), AsBits(values[i + kApart]), true);
    }
    Shared<Chunk>(slot) = chunk;
  }
}

// Stages `run` of the tile's vectors, padded with zeros to `length`. The copies need no registers,
// so all are in flight at once. Each thread then cuts up what it copied itself. `place` orders the
// octets.
template <Packing kPacking, typename Order>
__device__ void StageVectors(const Problem& p, const Tile& tile, const Columns& columns, Run run,
                             int length, Order place) {
  const AnyFloat type(p.x_type);
  const int vectors = tile.vectors;
  const auto for_each_octet = [&](auto visit) {
#pragma unroll 1
    for (int octet = Thread(); octet * kOctet < length; octet += Threads()) {
#pragma unroll 1
      for (int v = 0; v < vectors; ++v) {
        visit(columns.At(v * columns.terms, place(octet)), v, octet * kOctet);
      }
    }
  };
  const char* x = type.At(p.x, VectorStart(p, tile, 0) + run.first);
  for_each_octet([&](int slot, int v, int k) {
    CopyOctet(slot, columns.pitch, type.At(x, v * p.depth + int64_t{k} * run.step), type, run.step,
              Clamp(run.count - k, kOctet));
  });
  CommitCopies();
  WaitForCopies<0>();
  if (IsQuantized(kPacking) || columns.terms > 1) {
    for_each_octet([&](int slot, int, int) { CutIntoTerms<kPacking>(slot, p.x_type, columns); });
  }
}

}  // namespace jax_gemv::cuda
