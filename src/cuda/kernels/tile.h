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
  int batch;
  int output;      // Counted in tiles.
  int64_t vector;  // The first one.
  int vectors;     // How many of the tile's vectors exist.
  int phase;
  int split;
};

__device__ inline int Thread() { return static_cast<int>(threadIdx.x); }
__device__ inline int Threads() { return static_cast<int>(blockDim.x); }
__device__ inline int Block() { return static_cast<int>(blockIdx.x); }

// The tensor cores' layouts speak of a warp's lanes as 4g + t.
__device__ inline int LaneG() { return static_cast<int>(threadIdx.x % kWarp / 4); }
__device__ inline int LaneT() { return static_cast<int>(threadIdx.x % 4); }

// A thread's place in a grid that is cut into teams of `lanes` neighbours.
struct Seat {
  __device__ explicit Seat(Divisor lanes) : team(Thread()), lane(lanes.TakeDigit(team)) {
    team += Block() * lanes.Divide(Threads());
  }

  int team;
  int lane;
};

// Tiles that differ only in their vectors are neighbours, so they run together and share weights
// through L2.
__device__ inline Tile Locate(const Job& job, int index, int vectors_per_tile) {
  Tile tile{};
  tile.vector = int64_t{job.vector_tiles.TakeDigit(index)} * vectors_per_tile;
  tile.vectors = Clamp(job.problem.vectors - tile.vector, vectors_per_tile);
  tile.phase = index & ((1 << job.phase_bits) - 1);
  index >>= job.phase_bits;
  tile.output = job.output_tiles.TakeDigit(index);
  tile.split = job.splits.TakeDigit(index);
  tile.batch = index;
  return tile;
}

// How many outputs of the tile's matrix count, and how much of its contraction.
__device__ inline int64_t CountedOutputs(const Problem& p, const Tile& tile) {
  return p.cuts_depth ? p.outputs : p.cutoff(tile.batch);
}

__device__ inline int64_t CountedDepth(const Problem& p, const Tile& tile) {
  return p.cuts_depth ? p.cutoff(tile.batch) : p.depth;
}

// The tile's share of a contraction of `length`. The last shares may be short or empty. A cut-off
// contraction is shared out anew, as `MakeJob` would have, so that no split stands idle.
__device__ inline Run ShareOf(const Job& job, const Tile& tile, int64_t length) {
  int share = job.share;
  if (job.problem.cuts_depth) {
    share = (job.splits.Divide(Clamp(length - 1, INT32_MAX)) | (job.step - 1)) + 1;
  }
  const int64_t first = int64_t{tile.split} * share;
  return {first, Clamp(length - first, share), 1};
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

// The group of a quantized row that holds `column`.
__device__ inline int GroupOf(const Job& job, int64_t column) {
  return job.blocks_per_group.Divide(static_cast<int>(static_cast<uint64_t>(column) / kBlock));
}

template <typename T>
__device__ int Misalignment(const T* address) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(address) % kChunkBytes);
}

}  // namespace jax_gemv::cuda
