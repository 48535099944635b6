// From a kernel's sums to the result: reductions, the rare slow sums, and alpha, beta and y.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "cuda/kernels/formats.h"
#include "cuda/kernels/layered_block.h"
#include "cuda/kernels/slice.h"
#include "cuda/kernels/tile.h"

namespace jax_gemv::cuda {

// Adds up each of `sums` over the lanes whose indices differ only in the bits from `least` up to
// `end`, both powers of two. Every lane gets the totals.
template <typename T, int kCount>
__device__ void SumAcrossLanes(T (&sums)[kCount], int least, int end) {
#pragma unroll 1
  for (int bit = least; bit < end; bit *= 2) {
#pragma unroll
    for (T& sum : sums) sum += ShuffleXor(sum, bit);
  }
}

template <Packing kPacking, bool kLayered>
__device__ Sum<kPacking> WeightAt(const Job& job, const Tile& tile, int64_t row, int64_t column) {
  if constexpr (kLayered) {
    return LayeredBlock<kPacking>::Weight(job, tile, row, column);
  } else {
    const Problem& p = job.problem;
    auto weight = LoadElement<kPacking>(p.a, MatrixStart(p, tile) + row * p.row_stride + column);
    if constexpr (IsQuantized(kPacking)) {
      const AnyFloat factor(p.scale_type);
      const int64_t group = ScalesStart(p, tile, row) + GroupOf(job, column);
      const float offset = HasOffsets(kPacking) ? factor.Read(p.offsets, group) : 0;
      weight = fmaf(weight, factor.Read(p.scales, group), offset);
    }
    return weight;
  }
}

// The sum over a run of the contraction, by one thread and one element at a time.
template <Packing kPacking, typename Total, bool kLayered = false>
__device__ Total PlainSum(const Job& job, const Tile& tile, int v, int64_t output, Run run) {
  const Problem& p = job.problem;
  Total total = 0;
#pragma unroll 1
  for (int i = 0; i < run.count && total == total; ++i) {
    const int64_t row = p.transposed ? run[i] : output;
    const int64_t column = p.transposed ? output : run[i];
    const auto weight = WeightAt<kPacking, kLayered>(job, tile, row, column);
    const int64_t k = VectorStart(p, tile, v) + run[i];
    if constexpr (kTypedX<kPacking>) {
      total += Total{weight} * LoadElement<kSumPacking<kPacking>>(p.x, k);
    } else {
      total += Total{weight} * AnyFloat(p.x_type).Read(p.x, k);
    }
  }
  return total;
}

// Splitting a value into terms, or adding offsets apart, can turn an infinity into NaN and a large
// sum into infinity. It never hides either, so only such sums need a second look.
template <Packing kPacking, bool kLayered = false>
__device__ float Repair(float sum, const Job& job, const Tile& tile, int v, int64_t output,
                        Run run) {
  if (IsFinite(sum)) return sum;
  return static_cast<float>(PlainSum<kPacking, double, kLayered>(job, tile, v, output, run));
}

// The part of a sum that a slice's chunks leave out.
template <Packing kPacking>
__device__ Sum<kPacking> HeadAndTail(const Job& job, const Tile& tile, int v, int64_t output,
                                     const Slice& slice) {
  if constexpr (IsQuantized(kPacking)) {
    return 0;
  } else {
    return PlainSum<kPacking, Sum<kPacking>>(job, tile, v, output, slice.head) +
           PlainSum<kPacking, Sum<kPacking>>(job, tile, v, output, slice.tail);
  }
}

template <typename T>
__device__ T LoadY(const Problem& p, int64_t i) {
  if constexpr (std::is_same_v<T, float>) {
    if (p.y_type != Type::kF32) {
      return AnyFloat(p.y_type).Widen(LoadMutable(static_cast<const uint16_t*>(p.y) + i));
    }
  }
  return LoadMutable(static_cast<const T*>(p.y) + i);
}

template <typename T>
__device__ void StoreRounded(const Problem& p, int64_t i, T sum) {
  if constexpr (std::is_same_v<T, float>) {
    if (p.out_type != Type::kF32) {
      Store(static_cast<uint16_t*>(p.out) + i, p.out_type == Type::kF16 ? ToF16(sum) : ToBf16(sum));
      return;
    }
  }
  Store(static_cast<T*>(p.out) + i, sum);
}

// Writes alpha · sum + beta · y. `vector` counts through all batches.
template <typename T>
__device__ void StoreResult(const Problem& p, int64_t vector, int64_t output, T sum) {
  const int64_t i = vector * p.outputs + output;
  if (p.alpha != nullptr) {
    const T alpha = Load(static_cast<const T*>(p.alpha) + vector * p.scalar_stride);
    const T beta = p.beta ? Load(static_cast<const T*>(p.beta) + vector * p.scalar_stride) : 0;
    const T addend = beta == 0 ? 0 : beta * LoadY<T>(p, i);
    sum = alpha == 0 ? addend : std::fma(alpha, sum, addend);
  }
  StoreRounded(p, i, sum);
}

// Where the tile's part of an output's sum goes. `vector` counts through all batches.
template <typename T>
__device__ T* PartOf(const Job& job, const Tile& tile, int64_t vector, int64_t output) {
  const Problem& p = job.problem;
  const int part = p.transposed ? (tile.split << job.phase_bits) + tile.phase : tile.split;
  return static_cast<T*>(job.partials) + (part * p.batch * p.vectors + vector) * p.outputs + output;
}

// Hands in a tile's sum for one output of its vector `v`: as the result, or as one of its parts.
template <typename T>
__device__ void Finish(const Job& job, const Tile& tile, int v, int64_t output, T sum) {
  const Problem& p = job.problem;
  const int64_t vector = tile.batch * p.vectors + tile.vector + v;
  if (job.parts == 1) {
    StoreResult(p, vector, output, sum);
  } else {
    Store(PartOf<T>(job, tile, vector, output), sum);
  }
}

// Hands in zeros for those of a tile's `width` outputs that lie beyond the cutoff, and so follow
// `counted`. It is shared among `threads`.
template <typename T>
__device__ void ClearUncounted(const Job& job, const Tile& tile, Run counted, int width, int thread,
                               int threads) {
  const Problem& p = job.problem;
  if (p.cutoffs == nullptr) return;
#pragma unroll 1
  for (int i = counted.count + thread; i < width && counted[i] < p.outputs; i += threads) {
#pragma unroll 1
    for (int v = 0; v < tile.vectors; ++v) {
      const int64_t vector = tile.batch * p.vectors + tile.vector + v;
      if (job.parts == 1) {
        StoreRounded(p, vector * p.outputs + counted[i], T{0});
      } else {
        Store(PartOf<T>(job, tile, vector, counted[i]), T{0});
      }
    }
  }
}

}  // namespace jax_gemv::cuda
