// Which piece of a job a block, or a team of threads, works on.
#pragma once

#include <cstdint>

#include "cuda/plan.h"
#include "platform.h"

namespace jax_gemv::cuda {

// The indices first, first + step, and so on.
struct Run {
  int64_t first;
  int count;
  int step;

  __device__ int64_t operator[](int i) const { return first + int64_t{i} * step; }
};

struct Tile {
  int64_t batch;
  int64_t output;  // Counted in tiles.
  int64_t vector;  // The first one.
  int vectors;     // How many of the tile's vectors exist.
  int phase;
  int split;
};

// `value` brought into [0, most].
__device__ inline int Clamp(int64_t value, int most) {
  return value < 0 ? 0 : static_cast<int>(Min(value, most));
}

// The thread's index in the grid.
__device__ inline int64_t GridThread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// Takes the last digit off `number`. Most bases are 1, and a division is slow.
__device__ inline int64_t TakeDigit(int64_t& number, int64_t base) {
  if (base == 1) return 0;
  const int64_t whole = number;
  number = whole < base ? 0 : whole / base;
  return whole - number * base;
}

// Tiles that differ only in their vectors are neighbours, so they run together and share weights
// through L2.
__device__ inline Tile Locate(const Job& job, int64_t index, int vectors_per_tile) {
  Tile tile{};
  tile.vector = TakeDigit(index, job.vector_tiles) * vectors_per_tile;
  tile.vectors = Clamp(job.problem.vectors - tile.vector, vectors_per_tile);
  tile.phase = static_cast<int>(TakeDigit(index, job.phases));
  tile.output = TakeDigit(index, job.output_tiles);
  tile.split = static_cast<int>(TakeDigit(index, job.splits));
  tile.batch = index;
  return tile;
}

// The tile's share of a contraction of `length`. The last shares may be short or empty.
__device__ inline Run ShareOf(const Job& job, const Tile& tile, int64_t length) {
  const int64_t first = int64_t{tile.split} * job.share;
  return {first, Clamp(length - first, job.share), 1};
}

// Where the tile's matrix starts in `a`, and its vector `v` in `x`, in elements.
__device__ inline int64_t MatrixStart(const Problem& p, const Tile& tile) {
  return p.matrix(tile.batch) * p.matrix_stride;
}

__device__ inline int64_t VectorStart(const Problem& p, const Tile& tile, int v) {
  return tile.batch * p.x_batch_stride + (tile.vector + v) * p.depth;
}

// Where a row's scales start, and its offsets.
__device__ inline int64_t ScalesStart(const Problem& p, const Tile& tile, int64_t row) {
  return p.matrix(tile.batch) * p.scale_matrix_stride + row * p.scale_row_stride;
}

template <typename T>
__device__ int Misalignment(const T* address) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(address) % kChunkBytes);
}

}  // namespace jax_gemv::cuda
