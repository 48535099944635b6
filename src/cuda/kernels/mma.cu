// `mma`: 16-bit and quantized weights go from global memory straight into the tensor cores.
//
// The weights are the 16-row operand (mma_weights.h), and up to 24 columns of vectors the other
// (mma_vectors.h). A block's warps are `across` sets of outputs by `ways` along the contraction.
// Each loads a step of weights, multiplies it, and loads its next; the first loads are in flight
// while the block stages the vectors. One instruction does 2048 multiplications, so several vectors
// cost little more than one, and a quantized weight costs little more than its decoding.
//
// Tensor cores truncate, so their sum starts from zero in each block of 32 weights. The ordinary
// addition that follows also applies the block's scale.
//
// What a warp does with a step is in mma_plain.h, or for layered formats in mma_layered.h.
#include <algorithm>
#include <array>

#include "cuda/kernels/finish.h"
#include "cuda/kernels/mma_layered.h"
#include "cuda/kernels/mma_plain.h"

namespace jax_gemv::cuda {
namespace {

constexpr int kMostWarps = 16;
constexpr int kMostSteps = 1 << 10;
constexpr int kRegistersPerBlock = 1 << 16;

// What a block works on. It waits in shared memory, since the loops need all the registers.
struct Header {
  Tile tile;
  Slice slice;
};
static_assert(sizeof(Header) <= kHeaderBytes);

// A warp's place in its block. The shuffle tells the compiler that its lanes loop together.
struct Place {
  __device__ explicit Place(const Shape& shape)
      : way(Shuffle(Thread() / kWarp, 0, kWarp)), across(shape.across.TakeDigit(way)) {}

  int way;
  int across;
};

template <Packing kPacking, Type kOperand, bool kTransposed, int kColumns, bool kLayered>
using Warp = std::conditional_t<kLayered, LayeredWarp<kPacking, kColumns>,
                                PlainWarp<kPacking, kOperand, kTransposed, kColumns>>;

// The sums end in shared memory as [ways, columns, pitch], padded to spread over the banks.
template <typename Ours>
JAX_GEMV_SHARED int SumsPitch(const Shape& shape) {
  using Weights = typename Ours::Weights;
  return shape.across.value() * Weights::kOutputs + (std::is_same_v<Weights, DownColumns> ? 1 : 4);
}

// A way's sum for one column and one of the block's outputs. These replace the staged vectors.
template <typename Ours>
__device__ float& PartialSum(const Shape& shape, int way, int column, int output) {
  const int row = way * shape.columns.count + column;
  return Shared<float>(kHeaderBytes / 4 + row * SumsPitch<Ours>(shape) + output);
}

template <typename Ours>
__device__ void ShareSums(Ours& warp, const Shape& shape) {
  const Place place(shape);
  const int first_output = place.across * Ours::Weights::kOutputs;
  warp.ForEachSum([&](int column, int output, float sum) {
    if (column < shape.columns.count) {
      PartialSum<Ours>(shape, place.way, column, first_output + output) = sum;
    }
  });
}

// Adds up the ways and the terms, the smallest first.
template <Packing kPacking, bool kLayered, typename Ours>
__device__ void FinishOutputs(const Job& job, const Shape& shape) {
  const auto [tile, slice] = Shared<Header>(0);
  const int terms = shape.columns.terms;
#pragma unroll 1
  for (int j = Thread(); j < tile.vectors * slice.outputs.count; j += Threads()) {
    const int v = j / slice.outputs.count;
    const int i = j % slice.outputs.count;
    const int64_t output = slice.outputs[i];
    if (output < 0) continue;
    float sum = 0;
#pragma unroll 1
    for (int term = terms - 1; term >= 0; --term) {
      sum *= 1 / kTermScale;
#pragma unroll 4
      for (int way = 0; way < shape.ways; ++way) {
        sum += PartialSum<Ours>(shape, way, v * terms + term, i);
      }
    }
    sum = Repair<kPacking, kLayered>(sum * kSumScale<kPacking>, job, tile, v, output, slice.body);
    Finish(job, tile, v, output, sum + HeadAndTail<kPacking>(job, tile, v, output, slice));
  }
}

template <Packing kPacking, Type kOperand, bool kTransposed, int kColumns, bool kLayered>
__global__ void __maxnreg__((Warp<kPacking, kOperand, kTransposed, kColumns, kLayered>::kRegisters))
    MmaKernel(Job job, Shape shape) {
  using Ours = Warp<kPacking, kOperand, kTransposed, kColumns, kLayered>;
  using Weights = typename Ours::Weights;
  const Tile tile = Locate(job, Block(), shape.vectors);
  const int width = shape.across.value() * Weights::kOutputs;
  const Slice slice = SliceOf<Ours::kLike, kTransposed>(job, tile, width);
  ClearUncounted<float>(job, tile, slice.outputs, width, Thread(), Threads());
  if (slice.outputs.count == 0) return;

  const Place place(shape);
  const Course course{place.across * Weights::kOutputs, place.way * Weights::kStep,
                      shape.ways * Weights::kStep};
  Weights weights(job, tile, slice, course);
  weights.Load();
  if (Thread() == 0) Shared<Header>(0) = {tile, slice};
  __syncthreads();

  Ours warp;
  const Header& header = Shared<Header>(0);
#pragma unroll 1
  for (int start = 0; start < header.slice.body.count; start += shape.staged) {
    const int length = Min(header.slice.body.count - start, shape.staged);
    const Run run{header.slice.body[start], length, kTransposed ? header.slice.body.step : 1};
    StageVectors<Ours::kLike>(job.problem, header.tile, shape.columns, run,
                              RoundUp(length, Weights::kPiece),
                              [&](int octet) { return Ours::PlaceOfOctet(shape, octet); });
    __syncthreads();
    const int first = Place(shape).way * Weights::kStep;  // Anew, which frees a register.
#pragma unroll 1
    for (int k = first; k < length; k += course.stride) {
#pragma unroll
      for (int piece = 0; piece < Weights::kStep / Weights::kPiece; ++piece) {
        if (piece > 0 && k + piece * Weights::kPiece >= length) break;
        warp.MultiplyPiece(weights, piece, shape,
                           static_cast<int>(static_cast<unsigned>(k) / kOctet));
      }
      weights.Load();
    }
    __syncthreads();
  }

  ShareSums(warp, shape);
  __syncthreads();
  FinishOutputs<kPacking, kLayered, Ours>(job, shape);
}

// `kWidths` are the columns that its instances take, in ascending order.
template <Packing kPacking, Type kOperand, bool kTransposed, bool kLayered, int... kWidths>
void RunLayout(const Call& call, Stream stream) {
  const Problem& p = call.problem;
  const int terms = Terms(p.x_type, kOperand);
  Parameters parameters(call, 5);
  const int vectors = parameters.Take("vectors", 1, std::max({kWidths...}) / terms);
  const int across = parameters.Take("across", 1, kMostWarps);
  const int ways = parameters.Take("ways", 1, kMostWarps / across);
  const int steps = parameters.Take("steps", 1, kMostSteps);
  const int splits = parameters.TakeSplits();
  const std::array widths{kWidths...};
  const int enough = *std::lower_bound(widths.begin(), widths.end(), vectors * terms);

  Select<kWidths...>(enough, "too many columns", [&](auto width) {
    using Ours = Warp<kPacking, kOperand, kTransposed, width.value, kLayered>;
    using Weights = typename Ours::Weights;
    constexpr int kFitting = kRegistersPerBlock / (kWarp * Ours::kRegisters);
    Require(across * ways <= kFitting, "kernel 'mma' has registers for ", kFitting,
            " warps here, not ", across * ways);
    const int staged = steps * ways * Weights::kStep;
    const Columns columns{terms, vectors * terms, 4 * (staged / kBlock | 1)};
    const bool one_scale = p.group_size % Weights::kPiece == 0 || p.group_size == p.row_stride;
    const Shape shape{vectors, Divisor(across), ways, staged, columns, one_scale};
    const Job job = MakeJob(call, {.outputs = across * Weights::kOutputs,
                                   .vectors = vectors,
                                   .splits = splits,
                                   .step = Weights::kStep,
                                   .chunked = true});
    const size_t sums_bytes = sizeof(float) * ways * columns.count * SumsPitch<Ours>(shape);
    const Grid grid{job.tiles, across * ways * kWarp,
                    kHeaderBytes + std::max(columns.Bytes(Ours::kLike), sums_bytes)};
    Launch<MmaKernel<kPacking, kOperand, kTransposed, width.value, kLayered>>(grid, stream, job,
                                                                              shape);
    CombineParts(job, stream);
  });
}

template <Packing kPacking, Type kOperand>
void RunPlain(const Call& call, Stream stream) {
  if constexpr (!IsQuantized(kPacking)) {
    if (call.problem.transposed)
      return RunLayout<kPacking, kOperand, true, false, 8, 16, 24>(call, stream);
  }
  RunLayout<kPacking, kOperand, false, false, 8, 16, 24>(call, stream);
}

}  // namespace

void RunMma(const Call& call, Stream stream) {
  const Problem& p = call.problem;
  Require(!IsQuantized(p.packing) || !p.transposed,
          "kernel 'mma' contracts quantized weights along the rows only");
  Require(p.sum_type == Type::kF32, "kernel 'mma' sums in f32 only");
  if (IsLayered(p.packing, p.format)) {
    return SelectLayered(p, [&](auto packing) {
      RunLayout<packing.value, Type::kBf16, false, true, kFewColumns, kManyColumns>(call, stream);
    });
  }
  if (p.packing == Packing::kF16 && p.x_type == Type::kF16) {
    return RunPlain<Packing::kF16, Type::kF16>(call, stream);
  }
  SelectQuantizedOr<Packing::kBf16, Packing::kF16>(
      p, "kernel 'mma' needs 16-bit or quantized weights",
      [&](auto packing) { RunPlain<packing.value, Type::kBf16>(call, stream); });
}

}  // namespace jax_gemv::cuda
