// `warp`: a warp, or a team of fewer lanes, sums one output with element loads and shuffles.
//
// Neighbouring lanes read neighbouring weights of a row, and neighbouring teams take neighbouring
// outputs. So rows too short for 16-byte loads still coalesce, and with teams of one lane so does a
// contraction down the columns. Teams run on through vectors and batches, which fills the blocks
// however small the matrices are.
#include "cuda/kernels/finish.h"

namespace jax_gemv::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLoads = 4;  // Weights in flight in each lane.

template <Format kFormat, Format kX>
__global__ void __launch_bounds__(kThreads, 5) WarpKernel(Job job, int lanes) {
  using T = Sum<kFormat>;
  const Problem& p = job.problem;
  int64_t index = GridThread();
  const auto lane = static_cast<int>(TakeDigit(index, lanes));
  const bool active = index < job.tiles;

  Tile tile{};
  tile.output = TakeDigit(index, p.outputs);
  tile.vector = TakeDigit(index, p.vectors);
  tile.split = static_cast<int>(TakeDigit(index, job.splits));
  tile.batch = index;

  T sum[1] = {};
  if (active) {
    const Run share = ShareOf(job, tile, p.depth);
    const int64_t stride = p.transposed ? p.row_stride : 1;
    const int64_t a = MatrixStart(p, tile) + tile.output * (p.transposed ? 1 : p.row_stride) +
                      share.first * stride;
    const int64_t x = VectorStart(p, tile, 0) + share.first;
#pragma unroll 1
    for (int first = lane; first < share.count; first += kLoads * lanes) {
      T weights[kLoads];
      T values[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int k = first + i * lanes;
        weights[i] = k < share.count ? LoadElement<kFormat>(p.a, a + k * stride) : 0;
        values[i] = k < share.count ? LoadElement<kX>(p.x, x + k) : 0;
      }
      T step = 0;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) step += weights[i] * values[i];
      sum[0] += step;
    }
  }
  SumAcrossLanes(sum, 1, lanes);
  if (active && lane == 0) Finish(job, tile, 0, tile.output, sum[0]);
}

}  // namespace

void RunWarp(const Call& call, Stream stream) {
  Parameters parameters(call, 2);
  const int lanes = parameters.TakePowerOfTwo("lanes", kWarp);
  const int splits = parameters.TakeSplits();
  const Job job = MakeJob(
      call, {.outputs = 1, .vectors = 1, .splits = splits, .step = lanes, .chunked = false});
  const Grid grid(CeilDiv(job.tiles, kThreads / lanes), kThreads);
  SelectFloats(call.problem, [&](auto format, auto x_format) {
    Launch<WarpKernel<format.value, x_format.value>>(grid, stream, job, lanes);
  });
  CombineParts(job, stream);
}

}  // namespace jax_gemv::cuda
