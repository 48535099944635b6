// A thread of `column` on a layered format: it owns a block of 32 outputs, of one vector.
#pragma once

#include "cuda/kernels/layered_block.h"
#include "cuda/kernels/slice.h"

namespace jax_gemv::cuda {

template <Packing kPacking, int kLoads>
class LayeredStrip {
  using Block = LayeredBlock<kPacking>;
  using Address = BlockAddress<kPacking>;

 public:
  static constexpr Packing kLike = Block::kLike;
  static constexpr int kCount = kBlock;
  static constexpr int kSums = kCount;
  static constexpr int kRegisters = 128;

  float sums[kSums] = {};

  __device__ LayeredStrip(const Job& job, const Tile& tile, const Slice& slice, int lane, int way,
                          int ways)
      : job_(job),
        x_type_(job.problem.x_type),
        ways_(ways),
        left_(lane * kCount < slice.outputs.count ? slice.body.count - way : 0),
        x_(x_type_.At(job.problem.x, VectorStart(job.problem, tile, 0) + slice.body[way])) {
    const int64_t column = slice.outputs[lane * kCount];
    next_ = Address::OfRow(job, tile, slice.body[way])
                .Ahead(job.layers, column / kBlock, GroupOf(job, column));
  }

  // A round ends with the next one's loads, so that ptxas can't put any of them off.
  __device__ void Walk() {
    LoadRound();
#pragma unroll 1
    while (left_ > 0) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (i * ways_ < left_) Multiply(blocks_[i], x_type_.Widen(x_bits_[i]));
      }
      left_ -= kLoads * ways_;
      LoadRound();
    }
#pragma unroll
    for (int j = 0; j < kSums; ++j) {
      sums[j] = sums[j] * kSumScale<kPacking> + offset_sums_[j * Block::kOffsetGroups / kCount];
    }
  }

 private:
  __device__ Address Below(const Address& at) const {
    const Problem& p = job_.problem;
    return at.Ahead(job_.layers, ways_ * (p.row_stride / kBlock), ways_ * p.scale_row_stride);
  }

  __device__ void LoadRound() {
    Address at = next_;
#pragma unroll
    for (int i = 0; i < kLoads; ++i, at = Below(at)) {
      if (i * ways_ < left_) blocks_[i].LoadCodes(at);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i, next_ = Below(next_), x_ = x_type_.At(x_, ways_)) {
      if (i * ways_ >= left_) continue;
      blocks_[i].LoadFactors(job_, next_);
      x_bits_[i] = x_type_.LoadBits(x_);
    }
  }

  __device__ void Multiply(const Block& block, float x) {
    const auto factors = block.Center(job_);
    if constexpr (Block::kOffsets) {
#pragma unroll
      for (int group = 0; group < Block::kOffsetGroups; ++group) {
        offset_sums_[group] += factors.offsets[group] * x;
      }
    }
#pragma unroll
    for (int octet = 0; octet < 4; ++octet) {
      const float factor = factors.scales[octet * Block::kGroups / 4] * x;
      float values[8];
      block.Decode(job_, factors, octet, values);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[8 * octet + i] += values[i] * factor;
    }
  }

  const Job& job_;
  AnyFloat x_type_;
  int ways_;
  int left_;  // Rows from this round's first to the end of the share.
  const char* x_;
  Address next_;
  Block blocks_[kLoads] = {};
  uint32_t x_bits_[kLoads] = {};
  float offset_sums_[Block::kOffsetGroups] = {};
};

}  // namespace jax_gemv::cuda
