// Reads any matrix in aligned 16-byte chunks, whatever its stride and address.
//
// Every 1st, 2nd, 4th or 8th row starts equally far from a chunk's boundary, and a tile takes all
// its rows from one such phase. So the tile sees an aligned matrix, shifted along the rows by a few
// weights. What whole chunks can't cover is left to element loads, as a head and a tail of the
// contraction:
//  - Along a row, those are the weights before its first whole chunk and after its last.
//  - Down the columns, a chunk may overhang its row, since that only spoils outputs that are thrown
//    away. But the first and the last row might overhang the buffer, so they are head and tail.
//
// A cutoff simply makes the matrix smaller: a slice holds only the outputs and the terms that
// count.
#pragma once

#include <cstdint>

#include "cuda/kernels/formats.h"
#include "cuda/kernels/tile.h"

namespace jax_gemv::cuda {

struct Slice {
  const Chunk* chunks;  // The first chunk of the first output and of `body`.
  int64_t pitch;        // Chunks from one of the tile's rows to the next.
  Run outputs;          // Down the columns, the first few may be negative.
  Run body;             // The tile's share of the contraction.
  Run head;             // This and the tail are empty but in the first split.
  Run tail;
};

template <Packing kPacking, bool kTransposed>
__device__ Slice SliceOf(const Job& job, const Tile& tile, int outputs_per_tile) {
  constexpr int kCount = kPerChunk<kPacking>;
  constexpr bool kFloat = !IsQuantized(kPacking);  // Quantized rows are whole, aligned chunks.
  const Problem& p = job.problem;
  const int phase_bits = kFloat ? job.phase_bits : 0;
  const int phases = 1 << phase_bits;
  const int64_t outputs = CountedOutputs(p, tile);
  const int64_t depth = CountedDepth(p, tile);
  const int64_t rows = ((kTransposed ? depth : outputs) - tile.phase + phases - 1) >> phase_bits;

  const int64_t start = MatrixStart(p, tile) + tile.phase * p.row_stride;
  const char* address = static_cast<const char*>(p.a) + start * Bits(kPacking) / 8;
  const int misalignment = kFloat ? Misalignment(address) : 0;
  const int skew = misalignment * 8 / Bits(kPacking);
  const int64_t output = int64_t{tile.output} * outputs_per_tile;

  Slice slice{};
  slice.chunks = reinterpret_cast<const Chunk*>(address - misalignment);
  slice.pitch = p.row_stride * phases / kCount;
  const int64_t length = kTransposed ? rows : depth;
  int head = 0;
  int tail = 0;
  if constexpr (kTransposed) {
    head = skew > 0;
    tail = kFloat && (skew + p.outputs) % kCount != 0 && rows > head;
  } else if constexpr (kFloat) {
    head = (kCount - skew) % kCount;
    tail = length > head ? static_cast<int>((length - head) % kCount) : 0;
  }
  const Run share = ShareOf(job, tile, length - head - tail);
  if constexpr (kTransposed) {
    slice.outputs = {output - skew, Clamp(outputs + skew - output, outputs_per_tile), 1};
    slice.chunks += (head + share.first) * slice.pitch + output / kCount;
  } else {
    slice.outputs = {tile.phase + output * phases, Clamp(rows - output, outputs_per_tile), phases};
    slice.chunks += output * slice.pitch + (skew > 0) + share.first / kCount;
  }

  const int origin = kTransposed ? tile.phase : 0;
  const int step = kTransposed ? phases : 1;
  slice.body = {origin + (head + share.first) * step, share.count, step};
  slice.head = {origin, tile.split == 0 ? Clamp(length, head) : 0, step};
  slice.tail = {origin + (length - tail) * step, tile.split == 0 ? tail : 0, step};
  return slice;
}

}  // namespace jax_gemv::cuda
