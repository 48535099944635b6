// `tiled_tf32`: f32 with many vectors, as a small matrix product on the tensor cores.
//
// A block of four warps owns 64 outputs of 16, 32 or 64 vectors. `cp.async` copies slabs of the
// matrix and the vectors, 32 deep, into a ring of four stages in shared memory, so three slabs are
// in flight while the warps multiply the fourth, 16 outputs each.
//
// Three passes keep f32's accuracy: each operand is a TF32 value plus a rest, and only the product
// of the two rests is dropped. Tensor cores truncate, so their sums start from zero in each slab.
#include "cuda/kernels/finish.h"

namespace jax_gemv::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kOutputs = 64;
constexpr int kDepth = 32;
constexpr int kStages = 4;
constexpr int kPerLane = kDepth / 4;  // Lane 4g + t takes 8t to 8t + 7 of a slab's depth.
constexpr int kSteps = kPerLane / 2;
constexpr float kRestScale = 2048;  // Keeps the rest of a tiny value from underflowing.

// A slab in shared memory, in floats. Each pitch spreads a warp's loads over all the banks.
template <int kRows>
struct DepthAlongRows {
  static constexpr int kHeight = kRows;
  static constexpr int kWidth = kDepth;
  static constexpr int kSize = kRows * (kWidth + 4);
  __device__ static int At(int row, int column) { return row * (kWidth + 4) + column; }
};

struct DepthDownColumns {
  static constexpr int kHeight = kDepth;
  static constexpr int kWidth = kOutputs;
  static constexpr int kSize = kDepth * (kWidth + 8);
  // The four rows that the lanes read together are stored together.
  __device__ static int At(int row, int column) {
    return (row % kPerLane * 4 + row / kPerLane) * (kWidth + 8) + column;
  }
};

template <bool kTransposed>
using MatrixSlab = std::conditional_t<kTransposed, DepthDownColumns, DepthAlongRows<kOutputs>>;

template <bool kTransposed, int kVectors>
constexpr int kStageSize = MatrixSlab<kTransposed>::kSize + DepthAlongRows<kVectors>::kSize;

// Copies `rows` by `columns` floats to the slab at `target`, and fills the rest of it with zeros.
template <typename Slab, typename Unit>
__device__ void CopyInUnits(int target, const float* source, int64_t stride, int rows,
                            int columns) {
  constexpr int kFloats = sizeof(Unit) / sizeof(float);
  constexpr int kAcross = Slab::kWidth / kFloats;
  constexpr int kDown = kThreads / kAcross;
  const int first = static_cast<int>(threadIdx.x / kAcross);
  const int column = static_cast<int>(threadIdx.x % kAcross) * kFloats;
  const int bytes = 4 * Clamp(columns - column, kFloats);
  const float* from = source + first * stride + column;
#pragma unroll(kFloats == 1 ? 1 : Slab::kHeight / kDown)
  for (int i = 0; i < Slab::kHeight / kDown; ++i, from += kDown * stride) {
    const int row = first + i * kDown;
    const bool inside = row < rows && bytes > 0;
    CopyAsync(Shared<Unit>((target + Slab::At(row, column)) / kFloats), inside ? from : source,
              inside ? bytes : 0);
  }
}

template <typename Slab>
__device__ void Copy(int target, const float* source, int64_t stride, int rows, int columns) {
  if (Misalignment(source) == 0 && stride % 4 == 0) {
    CopyInUnits<Slab, Chunk>(target, source, stride, rows, columns);
  } else {
    CopyInUnits<Slab, float>(target, source, stride, rows, columns);
  }
}

// A lane's values along the depth, of one output or one vector.
struct Terms {
  uint32_t high[kPerLane];
  uint32_t rest[kPerLane];

  __device__ void Set(int i, float value) {
    high[i] = ToTf32(value);
    rest[i] = AsBits((value - AsFloat(high[i])) * kRestScale);
  }

  __device__ void LoadRow(int at) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Chunk chunk = Shared<Chunk>(at / 4 + half);
#pragma unroll
      for (int i = 0; i < 4; ++i) Set(4 * half + i, AsFloat(chunk.words[i]));
    }
  }
};

struct alignas(8) TwoFloats {
  float values[2];
};

// The block's output behind a lane's upper or lower row of the tensor core's 16.
template <bool kTransposed>
__device__ int OutputOf(int lower) {
  const int warp = static_cast<int>(threadIdx.x / kWarp);
  const int g = static_cast<int>(threadIdx.x % kWarp / 4);
  return 16 * warp + (kTransposed ? 2 * g + lower : g + 8 * lower);
}

__device__ inline void AddProduct(float (&sums)[4], const uint32_t (&upper)[kPerLane],
                                  const uint32_t (&lower)[kPerLane],
                                  const uint32_t (&x)[kPerLane]) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int i = 2 * step;
    Mma<Type::kF32>(sums, {upper[i], lower[i], upper[i + 1], lower[i + 1]}, {x[i], x[i + 1]});
  }
}

template <bool kTransposed, int kVectors, int kPasses>
__device__ void MultiplySlabs(int stage, float (&sums)[kVectors / 8][4]) {
  using Matrix = MatrixSlab<kTransposed>;
  const int g = static_cast<int>(threadIdx.x % kWarp / 4);
  const int k = static_cast<int>(threadIdx.x % 4) * kPerLane;
  Terms a[2];
  if constexpr (kTransposed) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const auto both = Shared<TwoFloats>((stage + Matrix::At(k + i, OutputOf<true>(0))) / 2);
      a[0].Set(i, both.values[0]);
      a[1].Set(i, both.values[1]);
    }
  } else {
    a[0].LoadRow(stage + Matrix::At(OutputOf<false>(0), k));
    a[1].LoadRow(stage + Matrix::At(OutputOf<false>(1), k));
  }
#pragma unroll
  for (int n = 0; n < kVectors / 8; ++n) {
    Terms x;
    x.LoadRow(stage + Matrix::kSize + DepthAlongRows<kVectors>::At(8 * n + g, k));
    float high[4] = {};
    AddProduct(high, a[0].high, a[1].high, x.high);
    if constexpr (kPasses == 3) {
      float rest[4] = {};
      AddProduct(rest, a[0].rest, a[1].rest, x.high);
      AddProduct(rest, a[0].high, a[1].high, x.rest);
#pragma unroll
      for (int i = 0; i < 4; ++i) high[i] += rest[i] * (1 / kRestScale);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[n][i] += high[i];
  }
}

template <bool kTransposed, int kVectors, int kPasses>
__global__ void __launch_bounds__(kThreads, 3) TiledTf32Kernel(Job job) {
  using Matrix = MatrixSlab<kTransposed>;
  const Problem& p = job.problem;
  const Tile tile = Locate(job, blockIdx.x, kVectors);
  const Run share = ShareOf(job, tile, p.depth);
  const int64_t output = tile.output * kOutputs;
  const int outputs = Clamp(p.outputs - output, kOutputs);
  const int64_t depth_stride = kTransposed ? p.row_stride : 1;
  const float* a = static_cast<const float*>(p.a) + MatrixStart(p, tile) +
                   output * (kTransposed ? 1 : p.row_stride) + share.first * depth_stride;
  const float* x = static_cast<const float*>(p.x) + VectorStart(p, tile, 0) + share.first;

  const auto stage_of = [](int slab) { return slab % kStages * kStageSize<kTransposed, kVectors>; };
  float sums[kVectors / 8][4] = {};
  // The first rounds only fill the ring. Every round commits a group, so the count stays right.
#pragma unroll 1
  for (int slab = 1 - kStages; slab * kDepth < share.count; ++slab) {
    WaitForCopies<kStages - 2>();
    __syncthreads();  // This slab has arrived for all, and all are done with the one before.
    const int ahead = slab + kStages - 1;
    const int k = ahead * kDepth;
    if (const int left = share.count - k; left > 0) {
      Copy<Matrix>(stage_of(ahead), a + k * depth_stride, p.row_stride,
                   kTransposed ? left : outputs, kTransposed ? outputs : left);
      Copy<DepthAlongRows<kVectors>>(stage_of(ahead) + Matrix::kSize, x + k, p.depth, tile.vectors,
                                     left);
    }
    CommitCopies();
    if (slab >= 0) MultiplySlabs<kTransposed, kVectors, kPasses>(stage_of(slab), sums);
  }

  // The sums pass through shared memory, so that a warp writes consecutive outputs.
  const auto slot = [](int v, int i) -> float& { return Shared<float>(v * (kOutputs + 4) + i); };
  __syncthreads();
#pragma unroll
  for (int n = 0; n < kVectors / 8; ++n) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int v = 8 * n + 2 * static_cast<int>(threadIdx.x % 4) + i % 2;
      slot(v, OutputOf<kTransposed>(i / 2)) = sums[n][i];
    }
  }
  __syncthreads();
  const int i = static_cast<int>(threadIdx.x % kOutputs);
  if (i >= outputs) return;
#pragma unroll 1
  for (int v = static_cast<int>(threadIdx.x / kOutputs); v < tile.vectors;
       v += kThreads / kOutputs) {
    Finish(job, tile, v, output + i,
           Repair<Format::kF32>(slot(v, i), p, tile, v, output + i, share));
  }
}

template <bool kTransposed, int kVectors>
void RunInstance(const Job& job, Stream stream, int passes) {
  const Grid grid(job.tiles, kThreads, sizeof(float) * kStages * kStageSize<kTransposed, kVectors>);
  Select<1, 3>(passes, "kernel 'tiled_tf32' makes 1 or 3 passes", [&](auto count) {
    Launch<TiledTf32Kernel<kTransposed, kVectors, count.value>>(grid, stream, job);
  });
}

}  // namespace

void RunTiledTf32(const Call& call, Stream stream) {
  Parameters parameters(call, 3);
  const int vectors = parameters.Take("vectors", 16, 64);
  const int passes = parameters.Take("passes", 1, 3);
  const int splits = parameters.TakeSplits();
  Require(call.problem.format == Format::kF32, "kernel 'tiled_tf32' needs f32 weights");
  const Job job = MakeJob(call, {.outputs = kOutputs,
                                 .vectors = vectors,
                                 .splits = splits,
                                 .step = kDepth,
                                 .chunked = false});
  Select<16, 32, 64>(vectors, "kernel 'tiled_tf32' takes 16, 32 or 64 vectors a pass",
                     [&](auto count) {
                       if (call.problem.transposed) {
                         RunInstance<true, count.value>(job, stream, passes);
                       } else {
                         RunInstance<false, count.value>(job, stream, passes);
                       }
                     });
  CombineParts(job, stream);
}

}  // namespace jax_gemv::cuda
