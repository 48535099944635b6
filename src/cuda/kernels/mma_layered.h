// A warp of `mma` on a layered format, whose groups may be as short as 16 weights.
//
// Lane 4g + t loads block t of every four, in rows g and g + 8, with that block's scales. A tensor
// core would add up the four lanes of a row, whose scales differ. So the vectors' operand is block
// diagonal: its columns 2t and 2t + 1 are zero but against lane t's weights, and those are the very
// columns whose sums lane t receives. No weight and no scale ever changes lanes. The price is that
// an instruction serves 2 columns of vectors instead of 8.
#pragma once

#include "cuda/kernels/finish.h"
#include "cuda/kernels/layered_block.h"
#include "cuda/kernels/mma_vectors.h"
#include "cuda/kernels/mma_weights.h"

namespace jax_gemv::cuda {

// The columns of the two instances: enough for one f32 vector, and for four.
inline constexpr int kFewColumns = 4;
inline constexpr int kManyColumns = 12;

template <Packing kPacking>
class LayeredRows {
  static constexpr int kLoads = 2;
  using Address = BlockAddress<kPacking>;

 public:
  static constexpr int kOutputs = 16;
  static constexpr int kPiece = 4 * kBlock;
  static constexpr int kStep = kLoads * kPiece;

  LayeredBlock<kPacking> blocks[kLoads][2] = {};  // Of the upper row, and of the lower.
  const Job& job;

  __device__ LayeredRows(const Job& job, const Tile& tile, const Slice& slice, Course course)
      : job(job),
        stride_(course.stride / kBlock),
        next_(static_cast<uint32_t>(slice.body[course.first] / kBlock) + LaneT()),
        end_(static_cast<uint32_t>(CeilDiv(slice.body[slice.body.count], kBlock))) {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      // Rows past the end repeat the last one.
      const int row = Min(course.output + LaneG() + 8 * lower, slice.outputs.count - 1);
      const Address at = Address::OfRow(job, tile, slice.outputs[row]);
      rows_[lower] = {Opaque(at.low), Opaque(at.high), Opaque(at.subscales), Opaque(at.scale)};
    }
  }

  // Past the end, a lane keeps its old weights, which meet zeros.
  __device__ void Load() {
    ForEachBlock([](auto& block, const Address& at) { block.LoadCodes(at); });
    ForEachBlock([&](auto& block, const Address& at) { block.LoadFactors(job, at); });
    next_ += stride_;
  }

 private:
  template <typename Visit>
  __device__ void ForEachBlock(Visit visit) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint32_t block = next_ + 4 * i;
      if (block >= end_) continue;
      const auto group =
          static_cast<uint32_t>(job.blocks_per_group.Divide(static_cast<int>(block)));
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        visit(blocks[i][lower], rows_[lower].Ahead(job.layers, block, group));
      }
    }
  }

  // In blocks, along the whole row.
  uint32_t stride_;
  uint32_t next_;
  uint32_t end_;
  Address rows_[2];
};

template <Packing kPacking, int kColumns>
class LayeredWarp {
  using Block = LayeredBlock<kPacking>;
  using Factors = typename Block::Factors;
  static constexpr int kOctets = 4 / Block::kGroups;  // In a group.
  static constexpr int kOffsetOctets = 4 / Block::kOffsetGroups;

 public:
  using Weights = LayeredRows<kPacking>;
  static constexpr Packing kLike = Block::kLike;
  static constexpr int kRegisters =
      kColumns == kFewColumns && ValueTerms(kPacking) == 1 ? 128 : 168;

  __device__ static int PlaceOfOctet(const Shape& /*shape*/, int octet) { return octet; }

  // A column past the last is whatever the lane held before: it reaches only its own sums.
  __device__ void MultiplyPiece(const Weights& weights, int piece, const Shape& shape,
                                int first_octet) {
    const auto& [upper, lower] = weights.blocks[piece];
    const Job& job = weights.job;
    const Factors factors[] = {upper.Center(job), lower.Center(job)};
    const Columns& columns = shape.columns;
    const int own = first_octet + 4 * (4 * piece + LaneT());
    const int odd = LaneG() % 2;
    const int loaded = LaneG() / 2 == LaneT() ? columns.count - odd : 0;
#pragma unroll
    for (int turn = 0; turn < Block::kGroups * ValueTerms(kPacking); ++turn) {
      const int group = turn % Block::kGroups;
      const int term = turn / Block::kGroups;
      uint32_t pairs[kOctets][2][4];
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        upper.Decode(job, factors[0], group * kOctets + i, term, pairs[i][0]);
        lower.Decode(job, factors[1], group * kOctets + i, term, pairs[i][1]);
      }
#pragma unroll
      for (int n = 0; n < kColumns / 2; ++n) {
        if (2 * n > kFewColumns && 2 * n >= columns.count) break;
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < kOctets; ++i) {
          const int slot = columns.At(2 * n + odd, own + group * kOctets + i);
          if (2 * n < loaded) x_[i % 2] = Shared<Chunk>(slot);
          AddOctets<Type::kBf16>(sums, pairs[i], x_[i % 2]);
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) sums_[4 * n + j] += sums[j] * factors[j / 2].scales[group];
      }
    }
    if (Block::kOffsets && job.problem.format.has_offsets) AddOffsets(factors, columns, own);
  }

  // Calls `visit(column, output, sum)` for each of the warp's sums, in one of its lanes.
  template <typename Visit>
  __device__ void ForEachSum(Visit visit) {
    SumAcrossLanes(sums_, 1, 4);
    if (LaneT() != 0) return;
#pragma unroll
    for (int j = 0; j < 2 * kColumns; ++j) {
      visit(j / 4 * 2 + j % 2, LaneG() + j / 2 % 2 * 8, sums_[j]);
    }
  }

 private:
  __device__ void AddOffsets(const Factors (&factors)[2], const Columns& columns, int own) {
    const auto quarter = [](unsigned floats) { return static_cast<int>(floats / 4); };
    const int first = quarter(columns.SumOf(columns.At(0, own)));
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      if (column > 0 && column >= columns.count) break;
      const Chunk octet_sums = Shared<Chunk>(first + column * quarter(columns.pitch));
#pragma unroll
      for (int group = 0; group < Block::kOffsetGroups; ++group) {
        const int octet = group * kOffsetOctets;
        float x = AsFloat(octet_sums.words[octet]);
#pragma unroll
        for (int i = 1; i < kOffsetOctets; ++i) x += AsFloat(octet_sums.words[octet + i]);
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) {
          sums_[column / 2 * 4 + 2 * lower + column % 2] += factors[lower].offsets[group] * x;
        }
      }
    }
  }

  float sums_[2 * kColumns] = {};  // The four of a tensor core, for each two columns.
  Chunk x_[2] = {};                // They stay zero in the lanes off the diagonal.
};

}  // namespace jax_gemv::cuda
