// `column`: the contraction runs down the columns, and a thread owns one 16-byte chunk of outputs.
//
// A block is `lanes` chunks wide and `ways` rows deep, so a row's lanes read one contiguous strip.
// Each thread walks down its column of chunks with four loads in flight, and multiplies a whole
// chunk by one element of each vector. Nothing crosses threads until the end, when the ways are
// added up by shuffles and through shared memory.
//
// Quantized groups run across the outputs here, so a chunk's scale goes onto the element of `x`.
// Layered formats differ only in a thread's walk, which is in column_layered.h.
#include "cuda/kernels/column_layered.h"
#include "cuda/kernels/finish.h"

namespace jax_gemv::cuda {
namespace {

constexpr int kMostThreads = 256;
constexpr int kLoads = 4;

// One thread's walk down its column of chunks.
template <Packing kPacking, int kVectors>
class Strip {
 public:
  using T = Sum<kPacking>;
  static constexpr Packing kLike = kPacking;
  static constexpr int kCount = kPerChunk<kPacking>;
  static constexpr int kSums = kVectors * kCount;
  static constexpr int kRegisters = kVectors * sizeof(T) > 32               ? 168
                                    : kVectors > 1 || IsQuantized(kPacking) ? 128
                                    : sizeof(T) == 8                        ? 80
                                                                            : 64;

  T sums[kSums] = {};

  __device__ Strip(const Job& job, const Tile& tile, const Slice& slice, int lane, int way,
                   int ways)
      : x_type_(job.problem.x_type),
        scale_type_(job.problem.scale_type),
        vectors_(tile.vectors),
        ways_(ways),
        left_(lane * kCount < slice.outputs.count ? slice.body.count - way : 0),
        a_(slice.chunks + way * slice.pitch + lane),
        a_step_(ways * slice.pitch) {
    const Problem& p = job.problem;
    const int x_bytes = kTypedX<kPacking> ? sizeof(T) : x_type_.bytes();
    x_ = static_cast<const char*>(p.x) + (VectorStart(p, tile, 0) + slice.body[way]) * x_bytes;
    x_step_ = ways * slice.body.step * x_bytes;
    vector_step_ = p.depth * x_bytes;
    if constexpr (IsQuantized(kPacking)) {
      const int64_t group =
          ScalesStart(p, tile, slice.body[way]) + GroupOf(job, slice.outputs[lane * kCount]);
      scale_ = scale_type_.At(p.scales, group);
      offset_ = scale_type_.At(p.offsets, HasOffsets(kPacking) ? group : 0);
      scale_step_ = ways * p.scale_row_stride * scale_type_.bytes();
    }
  }

  // A round ends with the next one's loads, so that ptxas can't put any of them off.
  __device__ void Walk() {
    LoadRound();
#pragma unroll 1
    while (left_ > 0) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (i * ways_ < left_) Multiply(rows_[i]);
      }
      left_ -= kLoads * ways_;
      LoadRound();
    }
    if constexpr (IsQuantized(kPacking)) {
#pragma unroll
      for (int j = 0; j < kSums; ++j) {
        sums[j] = sums[j] * kSumScale<kPacking> + offset_sums_[j / kCount];
      }
    }
  }

 private:
  struct Row {
    Chunk weights;
    std::conditional_t<kTypedX<kPacking>, T, uint32_t> x[kVectors];  // Or the bits of any type.
    uint32_t scale;
    uint32_t offset;
  };

  __device__ void LoadRound() {
#pragma unroll
    for (int i = 0; i < kLoads; ++i, a_ += a_step_) {
      if (i * ways_ < left_) rows_[i].weights = LoadOnce(a_);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (i * ways_ < left_) LoadFactors(rows_[i]);
      x_ += x_step_;
      if constexpr (IsQuantized(kPacking)) scale_ += scale_step_;
      if constexpr (HasOffsets(kPacking)) offset_ += scale_step_;
    }
  }

  __device__ void LoadFactors(Row& row) const {
    const char* x = x_;
#pragma unroll
    for (int v = 0; v < kVectors; ++v, x += vector_step_) {
      if (v > 0 && v >= vectors_) continue;
      if constexpr (kTypedX<kPacking>) {
        row.x[v] = LoadElement<kSumPacking<kPacking>>(x, 0);
      } else {
        row.x[v] = x_type_.LoadBits(x);
      }
    }
    if constexpr (IsQuantized(kPacking)) row.scale = scale_type_.LoadBits(scale_);
    if constexpr (HasOffsets(kPacking)) row.offset = scale_type_.LoadBits(offset_);
  }

  __device__ void Multiply(const Row& row) {
    float scale = IsQuantized(kPacking) ? scale_type_.Widen(row.scale) : 1;
    float rest = 0;
    uint32_t addend = 0;
    if constexpr (HasOffsets(kPacking)) {
      scale *= kCodeScale<kPacking>;
      const Centered<kPacking> group(scale, scale_type_.Widen(row.offset));
      rest = group.rest;
      addend = HalfTwice(AsBits(group.addend), true);
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      T value;
      if constexpr (kTypedX<kPacking>) {
        value = row.x[v];
      } else {
        value = x_type_.Widen(row.x[v]);
      }
      if constexpr (HasOffsets(kPacking)) offset_sums_[v] += rest * value;
      if constexpr (IsQuantized(kPacking)) value *= scale;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        sums[v * kCount + i] += Element<kPacking>(row.weights, i, addend) * value;
      }
    }
  }

  AnyFloat x_type_;
  AnyFloat scale_type_;
  int vectors_;
  int ways_;
  int left_;  // Rows from this round's first to the end of the share.

  // The next row's data, and the steps to the one after.
  const Chunk* a_;
  int64_t a_step_;
  const char* x_ = nullptr;
  int x_step_ = 0;
  int64_t vector_step_ = 0;
  const char* scale_ = nullptr;
  const char* offset_ = nullptr;
  int64_t scale_step_ = 0;

  Row rows_[kLoads] = {};
  T offset_sums_[kVectors] = {};
};

template <Packing kPacking, int kVectors, bool kLayered>
using StripFor =
    std::conditional_t<kLayered, LayeredStrip<kPacking, kLoads>, Strip<kPacking, kVectors>>;

// Shared memory holds [tiers, sums of a thread, lanes + 1]: the padding spreads both the stores,
// by lane, and the loads, by output, over the banks. A tier is a warp, or a way if that is wider.
JAX_GEMV_SHARED int Tiers(int lanes, int ways) { return Min(lanes, kWarp) * ways / kWarp; }

template <Packing kPacking, int kVectors, bool kLayered>
__global__ void __maxnreg__((StripFor<kPacking, kVectors, kLayered>::kRegisters))
    ColumnKernel(Job job, Divisor strip_size, int ways) {
  using Ours = StripFor<kPacking, kVectors, kLayered>;
  using T = Sum<kPacking>;
  const int lanes = strip_size.value();
  int way = Thread();
  const int lane = strip_size.TakeDigit(way);
  const Tile tile = Locate(job, Block(), kVectors);
  const Slice slice = SliceOf<Ours::kLike, true>(job, tile, lanes * Ours::kCount);
  ClearUncounted<T>(job, tile, slice.outputs, lanes * Ours::kCount, Thread(), Threads());

  Ours strip(job, tile, slice, lane, way, ways);
  strip.Walk();

  const auto slot = [=](int tier, int sum, int owner) -> T& {
    return Shared<T>((tier * Ours::kSums + sum) * (lanes + 1) + owner);
  };
  SumAcrossLanes(strip.sums, lanes, kWarp);
  if (Thread() % kWarp < lanes) {
    const int tier = lanes < kWarp ? Thread() / kWarp : way;
#pragma unroll
    for (int j = 0; j < Ours::kSums; ++j) slot(tier, j, lane) = strip.sums[j];
  }
  __syncthreads();

  const int width = slice.outputs.count;
  const int tiers = Tiers(lanes, ways);
#pragma unroll 1
  for (int j = Thread(); j < tile.vectors * width; j += Threads()) {
    const int v = kVectors == 1 ? 0 : j / width;
    const int i = j - v * width;
    const int64_t output = slice.outputs[i];
    if (output < 0) continue;
    T sum = 0;
#pragma unroll 1
    for (int tier = 0; tier < tiers; ++tier) {
      sum += slot(tier, v * Ours::kCount + i % Ours::kCount, i / Ours::kCount);
    }
    if constexpr (IsQuantized(kPacking)) {
      sum = Repair<kPacking, kLayered>(sum, job, tile, v, output, slice.body);
    }
    Finish(job, tile, v, output, sum + HeadAndTail<kPacking>(job, tile, v, output, slice));
  }
}

template <Packing kPacking, int kVectors, bool kLayered = false>
void RunInstance(const Call& call, Stream stream, int lanes, int ways, int splits) {
  using Ours = StripFor<kPacking, kVectors, kLayered>;
  const Job job = MakeJob(call, {.outputs = lanes * Ours::kCount,
                                 .vectors = kVectors,
                                 .splits = splits,
                                 .step = ways,
                                 .chunked = true});
  const int slots = Tiers(lanes, ways) * (lanes + 1);
  const Grid grid{job.tiles, lanes * ways, slots * sizeof(Ours::sums)};
  Launch<ColumnKernel<kPacking, kVectors, kLayered>>(grid, stream, job, Divisor(lanes), ways);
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
  if (IsLayered(call.problem.packing, call.problem.format)) {
    Require(vectors == 1, "kernel 'column' takes 1 vector a pass in this format");
    return SelectLayered(call.problem, [&](auto packing) {
      RunInstance<packing.value, 1, true>(call, stream, lanes, ways, splits);
    });
  }
  if (Stored(call.problem.packing) != call.problem.packing) {
    return SelectWidened(call.problem, vectors, [&](auto packing, auto count) {
      RunInstance<packing.value, count.value>(call, stream, lanes, ways, splits);
    });
  }
  SelectQuantizedOr<Packing::kF32, Packing::kF64, Packing::kBf16, Packing::kF16>(
      call.problem, "kernel 'column' doesn't know this format", [&](auto packing) {
        constexpr Packing kPacking = packing.value;
        constexpr int kSome = IsQuantized(kPacking) ? 1 : 4;
        Select<1, kSome, Bits(kPacking) >= 32 ? 8 : kSome>(
            vectors, "kernel 'column' takes 1 vector a pass, 4 in floats, or 8 in f32 and f64",
            [&](auto count) {
              RunInstance<kPacking, count.value>(call, stream, lanes, ways, splits);
            });
      });
}

}  // namespace jax_gemv::cuda
