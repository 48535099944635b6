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
#include <algorithm>

#include "cuda/kernels/finish.h"
#include "cuda/kernels/mma_vectors.h"
#include "cuda/kernels/mma_weights.h"

namespace jax_gemv::cuda {
namespace {

constexpr int kMostWarps = 16;
constexpr int kMostColumnTiles = 3;
constexpr int kMostSteps = 1 << 10;

struct Shape {
  int vectors;
  int across;
  int ways;
  int staged;  // The length of the vectors that shared memory holds at once.
  Columns columns;
  Divisor blocks_per_group;
};

template <Format kFormat, Type kOperand, bool kTransposed, int kColumnTiles>
struct Warp {
  // Decoding takes as long as loading, and twice as many warps overlap the two better.
  static constexpr bool kLight = IsQuantized(kFormat) && kColumnTiles == 1;
  using Weights = std::conditional_t<kTransposed, DownColumns, AlongRows<kFormat, kLight ? 2 : 4>>;
  static constexpr int kRowTiles = Weights::kOutputs / 16;

  // The sums end in shared memory as [ways, columns, pitch], padded to spread over the banks.
  JAX_GEMV_SHARED static int SumsPitch(const Shape& shape) {
    return shape.across * Weights::kOutputs + (kTransposed ? 1 : 4);
  }

  float sums[kRowTiles][kColumnTiles][4] = {};

  __device__ static void AddBlock(float (&block)[4], const uint32_t (&pairs)[2][4], Chunk x) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      Mma<kOperand>(block, {pairs[0][i], pairs[1][i], pairs[0][i + 1], pairs[1][i + 1]},
                    {x.words[i], x.words[i + 1]});
    }
  }

  // f16 lacks the range for an f32 vector's terms, so there each weight becomes two bf16 terms.
  __device__ static void SplitF16(uint32_t (&pairs)[2][4], uint32_t (&rests)[2][4]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      uint32_t& pair = pairs[i / 4][i % 4];
      const float low = Half<Format::kF16>(pair, false);
      const float high = Half<Format::kF16>(pair, true);
      pair = Halves(AsBits(low), AsBits(high), true);
      rests[i / 4][i % 4] = Halves(AsBits(low - Half<Format::kBf16>(pair, false)),
                                   AsBits(high - Half<Format::kBf16>(pair, true)), true);
    }
  }

  __device__ void Multiply(int tile, Fragment a, const Chunk (&x)[kColumnTiles]) {
    constexpr bool kSplit = kFormat == Format::kF16 && kOperand == Type::kBf16;
    uint32_t rests[2][4];
    if constexpr (kSplit) SplitF16(a.pairs, rests);
#pragma unroll
    for (int n = 0; n < kColumnTiles; ++n) {
      float block[4] = {};
      if constexpr (kSplit) AddBlock(block, rests, x[n]);
      AddBlock(block, a.pairs, x[n]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (!IsQuantized(kFormat)) {
          sums[tile][n][i] += block[i];
        } else if constexpr (!HasOffsets(kFormat)) {
          sums[tile][n][i] += block[i] * a.scales[i / 2];
        }
      }
      if constexpr (HasOffsets(kFormat)) {
        constexpr uint32_t kOne = kBf16One;
        float x_sums[4] = {};
        AddBlock(x_sums, {{kOne, kOne, kOne, kOne}, {kOne, kOne, kOne, kOne}}, x[n]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          sums[tile][n][i] += block[i] * a.scales[i / 2];
          sums[tile][n][i] += x_sums[i] * a.offsets[i / 2];
        }
      }
    }
  }

  // `x` is where the lane's octets of the step's first block lie in shared memory.
  __device__ void MultiplyStep(Weights& weights, const int (&x)[kColumnTiles], int first,
                               int pitch) {
    weights.Unpack();
#pragma unroll
    for (int block = 0; block < Weights::kStep / kBlock; ++block) {
      Chunk octets[kColumnTiles];
#pragma unroll
      for (int n = 0; n < kColumnTiles; ++n) {
        octets[n] = Shared<Chunk>(x[n] + (first + block) * pitch);
      }
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) Multiply(tile, weights.Get(block, tile), octets);
    }
  }
};

template <Format kFormat, Type kOperand, bool kTransposed, int kColumnTiles>
__global__ void __launch_bounds__(kMostWarps* kWarp,
                                  Warp<kFormat, kOperand, kTransposed, kColumnTiles>::kLight ? 2
                                                                                             : 1)
    MmaKernel(Job job, Shape shape) {
  using Ours = Warp<kFormat, kOperand, kTransposed, kColumnTiles>;
  using Weights = typename Ours::Weights;
  const Problem& p = job.problem;
  const Tile tile = Locate(job, blockIdx.x, shape.vectors);
  const Slice slice = SliceOf<kFormat, kTransposed>(job, tile, shape.across * Weights::kOutputs);
  if (slice.outputs.count == 0) return;

  const auto thread = static_cast<int>(threadIdx.x);
  const int g = thread % kWarp / 4;
  const int t = thread % 4;
  const int way = thread / kWarp / shape.across;
  const int first_output = thread / kWarp % shape.across * Weights::kOutputs;
  const int columns = tile.vectors * shape.columns.terms;
  int x[kColumnTiles];
#pragma unroll
  for (int n = 0; n < kColumnTiles; ++n) x[n] = shape.columns.At(t, Min(8 * n + g, columns - 1));

  Ours warp;
  Weights weights(p, tile, slice, first_output, shape.blocks_per_group);
  int k = way * Weights::kStep;
  weights.Load(k);
#pragma unroll 1
  for (int start = 0; start < slice.body.count; start += shape.staged) {
    const Run run{slice.body[start], Min(slice.body.count - start, shape.staged), slice.body.step};
    StageVectors<kFormat, kOperand, Ours::kLight ? 1 : 4>(p, tile, shape.columns, run,
                                                          RoundUp(run.count, Weights::kStep));
    __syncthreads();
#pragma unroll 1
    while (k < start + run.count) {
      warp.MultiplyStep(weights, x, (k - start) / kBlock, shape.columns.pitch());
      k += shape.ways * Weights::kStep;
      weights.Load(k);
    }
    __syncthreads();
  }

  const auto slot = [&](int of_way, int column, int i) -> float& {
    return Shared<float>((of_way * shape.columns.count + column) * Ours::SumsPitch(shape) + i);
  };
#pragma unroll
  for (int j = 0; j < Ours::kRowTiles * kColumnTiles * 4; ++j) {
    const int row_tile = j / 4 / kColumnTiles;
    const int n = j / 4 % kColumnTiles;
    if (const int column = 8 * n + 2 * t + j % 2; column < columns) {
      slot(way, column, first_output + Weights::OutputOf(row_tile, g, j / 2 % 2)) =
          warp.sums[row_tile][n][j % 4];
    }
  }
  __syncthreads();

#pragma unroll 1
  for (int j = thread; j < tile.vectors * slice.outputs.count; j += static_cast<int>(blockDim.x)) {
    const int v = j / slice.outputs.count;
    const int i = j % slice.outputs.count;
    const int64_t output = slice.outputs[i];
    if (output < 0) continue;
    float sum = 0;
#pragma unroll 1
    for (int term = shape.columns.terms - 1; term >= 0; --term) {
      sum *= 1 / kTermScale;
#pragma unroll 4
      for (int w = 0; w < shape.ways; ++w) sum += slot(w, v * shape.columns.terms + term, i);
    }
    if (IsQuantized(kFormat) || shape.columns.terms > 1) {
      sum = Repair<kFormat>(sum, p, tile, v, output, slice.body);
    }
    Finish(job, tile, v, output, sum + HeadAndTail<kFormat>(p, tile, v, output, slice));
  }
}

template <Format kFormat, Type kOperand, bool kTransposed>
void RunLayout(const Call& call, Stream stream) {
  const Problem& p = call.problem;
  const int terms = Terms(p.x_type, kOperand);
  Parameters parameters(call, 5);
  const int vectors = parameters.Take("vectors", 1, 8 * kMostColumnTiles / terms);
  const int across = parameters.Take("across", 1, kMostWarps);
  const int ways = parameters.Take("ways", 1, kMostWarps / across);
  const int steps = parameters.Take("steps", 1, kMostSteps);
  const int splits = parameters.TakeSplits();
  Require(!IsQuantized(kFormat) || p.row_stride < int64_t{1} << 35, "a quantized row of ",
          p.row_stride, " codes is too long for kernel 'mma'");
  const Divisor blocks_per_group(IsQuantized(kFormat) ? p.group_size / kBlock : 1);
  const Columns columns{terms, vectors * terms};

  const auto run = [&](auto column_tiles) {
    using Ours = Warp<kFormat, kOperand, kTransposed, column_tiles.value>;
    using Weights = typename Ours::Weights;
    const Shape shape{vectors, across,          ways, steps * ways * Weights::kStep,
                      columns, blocks_per_group};
    const Job job = MakeJob(call, {.outputs = across * Weights::kOutputs,
                                   .vectors = vectors,
                                   .splits = splits,
                                   .step = Weights::kStep,
                                   .chunked = true});
    const Grid grid(job.tiles, across * ways * kWarp,
                    std::max(sizeof(Chunk) * (shape.staged / kBlock) * columns.pitch(),
                             sizeof(float) * ways * columns.count * Ours::SumsPitch(shape)));
    Launch<MmaKernel<kFormat, kOperand, kTransposed, column_tiles.value>>(grid, stream, job, shape);
    CombineParts(job, stream);
  };
  if (columns.count <= 8) {
    run(std::integral_constant<int, 1>{});
  } else {
    run(std::integral_constant<int, kMostColumnTiles>{});
  }
}

template <Format kFormat, Type kOperand>
void RunOperand(const Call& call, Stream stream) {
  if (!call.problem.transposed) return RunLayout<kFormat, kOperand, false>(call, stream);
  Require(!IsQuantized(kFormat), "kernel 'mma' contracts quantized weights along the rows only");
  if constexpr (!IsQuantized(kFormat)) RunLayout<kFormat, kOperand, true>(call, stream);
}

}  // namespace

void RunMma(const Call& call, Stream stream) {
  const Problem& p = call.problem;
  if (p.format == Format::kF16 && p.x_type == Type::kF16) {
    return RunOperand<Format::kF16, Type::kF16>(call, stream);
  }
  SelectQuantizedOr<Format::kBf16, Format::kF16>(
      p, "kernel 'mma' needs 16-bit or quantized weights",
      [&](auto format) { RunOperand<format.value, Type::kBf16>(call, stream); });
}

}  // namespace jax_gemv::cuda
