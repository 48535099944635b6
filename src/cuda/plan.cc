#include "cuda/plan.h"

#include <bit>
#include <limits>
#include <numeric>

#include "cuda/chunk.h"

namespace jax_gemv::cuda {
namespace {

constexpr int kMostSplits = 1 << 16;
constexpr int kLongestShare = 1 << 30;  // So that a kernel can count along it in 32 bits.
constexpr int kMostShared = 1 << 20;    // Beyond any device. The launch checks the real limit.

bool IsAligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kChunkBytes == 0;
}

int Phases(const Problem& p) {
  const int64_t row_bytes = p.row_stride * Bits(p.format) / 8;
  return static_cast<int>(Min(kChunkBytes / std::gcd(row_bytes, kChunkBytes), p.rows()));
}

// The most weights by which a row starts after a chunk does.
int MostSkew(const Problem& p) {
  const int per_chunk = 8 * kChunkBytes / Bits(p.format);
  const bool aligned = IsAligned(p.a) && (p.rows() == 1 || p.row_stride % per_chunk == 0) &&
                       (p.stack == 1 || p.matrix_stride % per_chunk == 0);
  return aligned ? 0 : per_chunk - 1;
}

}  // namespace

Parameters::Parameters(const Call& call, size_t count) : call_(call) {
  Require(call.launch.size() == count, "kernel '", call.kernel, "' takes ", count,
          " launch parameters, not ", call.launch.size());
}

int Parameters::Take(const char* name, int least, int most) {
  const int64_t value = call_.launch[next_++];
  Require(least <= value && value <= most, "kernel '", call_.kernel, "' needs ", name, " from ",
          least, " to ", most, ", not ", value);
  return static_cast<int>(value);
}

int Parameters::TakePowerOfTwo(const char* name, int most) {
  const int value = Take(name, 1, most);
  Require(std::has_single_bit(static_cast<unsigned>(value)), "kernel '", call_.kernel, "' needs ",
          name, " to be a power of two, not ", value);
  return value;
}

int Parameters::TakeSplits() { return Take("splits", 1, kMostSplits); }

Job MakeJob(const Call& call, const Tiling& tiling) {
  const Problem& p = call.problem;
  Require(!IsQuantized(p.format) || IsAligned(p.a), "quantized codes must be aligned to ",
          kChunkBytes, " bytes");

  // Phases divide the rows: those are outputs, or else parts of the contraction.
  const int phases = tiling.chunked ? Phases(p) : 1;
  const int64_t rows = CeilDiv(p.rows(), phases);
  const int64_t outputs = p.transposed ? p.outputs + (tiling.chunked ? MostSkew(p) : 0) : rows;
  const int64_t share = RoundUp(CeilDiv(p.transposed ? rows : p.depth, tiling.splits), tiling.step);
  Require(share <= kLongestShare, "a contraction of ", p.depth, " needs more than ", tiling.splits,
          " splits");

  Job job{};
  job.problem = p;
  job.output_tiles = CeilDiv(outputs, tiling.outputs);
  job.vector_tiles = CeilDiv(p.vectors, tiling.vectors);
  job.phases = phases;
  job.splits = tiling.splits;
  job.tiles = p.batch * job.output_tiles * job.vector_tiles * phases * tiling.splits;
  job.share = static_cast<int>(share);
  job.parts = tiling.splits * (p.transposed ? phases : 1);
  if (job.parts > 1) {
    const int64_t sums = p.batch * p.vectors * p.outputs * job.parts;
    const int64_t bytes = sums * (p.format == Format::kF64 ? 8 : 4);
    Require(call.scratch_bytes >= bytes, job.parts, " partial sums of each output need ", bytes,
            " bytes of scratch, not ", call.scratch_bytes);
    job.partials = call.scratch;
  }
  return job;
}

Grid::Grid(int64_t blocks, int threads, int64_t shared_bytes)
    : blocks(static_cast<int>(blocks)),
      threads(threads),
      shared_bytes(static_cast<int>(shared_bytes)) {
  Require(blocks <= std::numeric_limits<int>::max(), "a grid can't have ", blocks, " blocks");
  Require(shared_bytes <= kMostShared, "a block can't have ", shared_bytes,
          " bytes of shared memory");
}

}  // namespace jax_gemv::cuda
