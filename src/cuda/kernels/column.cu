// `column`: the contraction runs down the columns, and a thread owns one 16-byte chunk of outputs.
//
// A block is `lanes` chunks wide and `ways` rows deep, so a row's lanes read one contiguous strip.
// Each thread walks down its column of chunks with four loads in flight, and multiplies a whole
// chunk by one element of each vector. Nothing crosses threads until the end, when the ways are
// added up by shuffles and through shared memory.
//
// Quantized groups run across the outputs here, so a chunk's scale goes onto the element of `x`.
#include "cuda/kernels/finish.h"

namespace jax_gemv::cuda {
namespace {

constexpr int kMostThreads = 256;
constexpr int kLoads = 4;

template <Format kFormat, int kVectors>
struct Strip {
  using T = Sum<kFormat>;
  static constexpr int kCount = kPerChunk<kFormat>;
  static constexpr int kSums = kVectors * kCount;
  static constexpr int kBlocksPerSm = kVectors == 1 && !IsQuantized(kFormat) ? 4 : 2;
  static constexpr bool kTypedX = Bits(kFormat) >= 32;  // Else its type is a run-time switch.

  // What one row contributes, as loaded. All zeros past the end, since 0 · NaN is NaN.
  struct Row {
    Chunk weights;
    std::conditional_t<kTypedX, T, uint32_t> x[kVectors];
    uint32_t scale;
    uint32_t offset;
  };

  T sums[kSums] = {};
  T offset_sums[kVectors] = {};

  __device__ void Multiply(const Problem& p, const Row& row) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      T value;
      if constexpr (kTypedX) {
        value = row.x[v];
      } else {
        value = Widen(row.x[v], p.x_type);
      }
      if constexpr (HasOffsets(kFormat)) offset_sums[v] += Widen(row.offset, p.scale_type) * value;
      if constexpr (IsQuantized(kFormat)) value *= Widen(row.scale, p.scale_type);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        sums[v * kCount + i] += Element<kFormat>(row.weights, i) * value;
      }
    }
  }

  __device__ void Add(const Problem& p, const Tile& tile, const Slice& slice, int lane, int way,
                      int ways) {
    const int64_t x = VectorStart(p, tile, 0);
    int64_t group = 0;
    if constexpr (IsQuantized(kFormat)) {
      group = ScalesStart(p, tile, 0) + slice.outputs[lane * kCount] / p.group_size;
    }
#pragma unroll 1
    for (int first = way; first < slice.body.count; first += kLoads * ways) {
      Row rows[kLoads] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int row = first + i * ways;
        if (row < slice.body.count) {
          rows[i].weights = LoadOnce(slice.chunks + row * slice.pitch + lane);
        }
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (first + i * ways >= slice.body.count) continue;
        const int64_t k = slice.body[first + i * ways];
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          const int64_t at = x + Min(v, tile.vectors - 1) * p.depth + k;
          if constexpr (kTypedX) {
            rows[i].x[v] = LoadElement<kFormat>(p.x, at);
          } else {
            rows[i].x[v] = LoadBits(p.x, p.x_type, at);
          }
        }
        const int64_t at = group + k * p.scale_row_stride;
        if constexpr (IsQuantized(kFormat)) rows[i].scale = LoadBits(p.scales, p.scale_type, at);
        if constexpr (HasOffsets(kFormat)) rows[i].offset = LoadBits(p.offsets, p.scale_type, at);
      }
#pragma unroll
      for (const Row& row : rows) Multiply(p, row);
    }
    if constexpr (HasOffsets(kFormat)) {
#pragma unroll
      for (int j = 0; j < kSums; ++j) sums[j] += offset_sums[j / kCount];
    }
  }
};

// Shared memory holds [layers, sums of a thread, lanes + 1]: the padding spreads both the stores,
// by lane, and the loads, by output, over the banks. A layer is a warp, or a way if that is wider.
JAX_GEMV_SHARED int LayerThreads(int lanes) { return lanes < kWarp ? kWarp : lanes; }

template <Format kFormat, int kVectors>
__global__ void __launch_bounds__(kMostThreads, Strip<kFormat, kVectors>::kBlocksPerSm)
    ColumnKernel(Job job, int lanes, int ways) {
  using Ours = Strip<kFormat, kVectors>;
  using T = Sum<kFormat>;
  const Problem& p = job.problem;
  const auto thread = static_cast<int>(threadIdx.x);
  const int lane = thread & (lanes - 1);
  const Tile tile = Locate(job, blockIdx.x, kVectors);
  const Slice slice = SliceOf<kFormat, true>(job, tile, lanes * Ours::kCount);

  Ours strip;
  if (lane * Ours::kCount < slice.outputs.count) {
    strip.Add(p, tile, slice, lane, thread / lanes, ways);
  }

  const auto slot = [=](int layer, int sum, int owner) -> T& {
    return Shared<T>((layer * Ours::kSums + sum) * (lanes + 1) + owner);
  };
  SumAcrossLanes(strip.sums, lanes, kWarp);
  if (thread % kWarp < lanes) {
    const int layer = thread / LayerThreads(lanes);
#pragma unroll
    for (int j = 0; j < Ours::kSums; ++j) slot(layer, j, lane) = strip.sums[j];
  }
  __syncthreads();

  const int width = slice.outputs.count;
  const int layers = lanes * ways / LayerThreads(lanes);
#pragma unroll 1
  for (int j = thread; j < tile.vectors * width; j += lanes * ways) {
    const int v = kVectors == 1 ? 0 : j / width;
    const int i = j - v * width;
    const int64_t output = slice.outputs[i];
    if (output < 0) continue;
    T sum = 0;
#pragma unroll 1
    for (int layer = 0; layer < layers; ++layer) {
      sum += slot(layer, v * Ours::kCount + i % Ours::kCount, i / Ours::kCount);
    }
    if constexpr (IsQuantized(kFormat)) sum = Repair<kFormat>(sum, p, tile, v, output, slice.body);
    Finish(job, tile, v, output, sum + HeadAndTail<kFormat>(p, tile, v, output, slice));
  }
}

template <Format kFormat, int kVectors>
void RunInstance(const Call& call, Stream stream, int lanes, int ways, int splits) {
  using Ours = Strip<kFormat, kVectors>;
  const Job job = MakeJob(call, {.outputs = lanes * Ours::kCount,
                                 .vectors = kVectors,
                                 .splits = splits,
                                 .step = ways,
                                 .chunked = true});
  const int slots = lanes * ways / LayerThreads(lanes) * (lanes + 1);
  const Grid grid(job.tiles, lanes * ways, slots * sizeof(Ours::sums));
  Launch<ColumnKernel<kFormat, kVectors>>(grid, stream, job, lanes, ways);
  CombineParts(job, stream);
}

}  // namespace

void RunColumn(const Call& call, Stream stream) {
  Parameters parameters(call, 4);
  const int vectors = parameters.TakePowerOfTwo("vectors", 8);
  const int lanes = parameters.TakePowerOfTwo("lanes", kMostThreads);
  const int ways = parameters.TakePowerOfTwo("ways", kMostThreads / lanes);
  const int splits = parameters.TakeSplits();
  Require(lanes * ways >= kWarp, "kernel 'column' needs whole warps, not ", lanes, " x ", ways,
          " threads");
  Require(call.problem.transposed, "kernel 'column' contracts down the columns only");
  SelectQuantizedOr<Format::kF32, Format::kF64, Format::kBf16, Format::kF16>(
      call.problem, "kernel 'column' doesn't know this format", [&](auto format) {
        constexpr Format kFormat = format.value;
        constexpr int kSome = IsQuantized(kFormat) ? 1 : 4;
        Select<1, kSome, Bits(kFormat) >= 32 ? 8 : kSome>(
            vectors, "kernel 'column' takes 1 vector a pass, 4 in floats, or 8 in f32 and f64",
            [&](auto count) {
              RunInstance<kFormat, count.value>(call, stream, lanes, ways, splits);
            });
      });
}

}  // namespace jax_gemv::cuda
