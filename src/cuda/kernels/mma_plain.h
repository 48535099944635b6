// A warp of `mma` on 16-bit weights or a plain quantized format: it multiplies each block of 32
// weights by up to three tiles of 8 columns.
#pragma once

#include <type_traits>

#include "cuda/kernels/mma_vectors.h"
#include "cuda/kernels/mma_weights.h"

namespace jax_gemv::cuda {

// Each is the most that leaves room for 3, 4, 5 or 6 warps on a scheduler.
JAX_GEMV_SHARED constexpr int Registers(Packing packing, bool transposed, int column_tiles) {
  if (column_tiles == 3 && (transposed || HasOffsets(packing))) return 168;
  if (column_tiles > 1 || !IsQuantized(packing)) return 128;
  return HasOffsets(packing) ? 96 : 80;
}

template <Packing kPacking, Type kOperand, bool kTransposed, int kColumns>
struct PlainWarp {
  static constexpr Packing kLike = kPacking;
  static constexpr int kColumnTiles = kColumns / 8;
  // Decoding takes as long as loading, and more warps with fewer loads overlap the two better.
  using Weights = std::conditional_t<kTransposed, DownColumns,
                                     AlongRows<kPacking, IsQuantized(kPacking) ? 2 : 4>>;
  static constexpr int kRegisters = Registers(kPacking, kTransposed, kColumnTiles);
  static constexpr int kRowTiles = Weights::kOutputs / 16;

  float sums[kRowTiles][kColumnTiles][4] = {};

  // Where an octet of the vectors is staged.
  __device__ static int PlaceOfOctet(const Shape& shape, int octet) {
    if constexpr (IsQuantized(kPacking)) {
      return shape.one_scale ? Weights::UntradedPlace(octet) : Weights::TradedPlace(octet);
    } else {
      return octet;
    }
  }

  // f16 lacks the range for an f32 vector's terms, so there each weight becomes two bf16 terms.
  __device__ static void SplitF16(uint32_t (&pairs)[2][4], uint32_t (&rests)[2][4]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      uint32_t& pair = pairs[i / 4][i % 4];
      const float low = Half<Packing::kF16>(pair, false);
      const float high = Half<Packing::kF16>(pair, true);
      pair = Halves(AsBits(low), AsBits(high), true);
      rests[i / 4][i % 4] = Halves(AsBits(low - Half<Packing::kBf16>(pair, false)),
                                   AsBits(high - Half<Packing::kBf16>(pair, true)), true);
    }
  }

  __device__ void Multiply(int tile, Fragment a, const Chunk (&x)[kColumnTiles]) {
    constexpr bool kSplit = kPacking == Packing::kF16 && kOperand == Type::kBf16;
    uint32_t rests[2][4];
    if constexpr (kSplit) SplitF16(a.pairs, rests);
#pragma unroll
    for (int n = 0; n < kColumnTiles; ++n) {
      float block[4] = {};
      if constexpr (kSplit) AddOctets<kOperand>(block, rests, x[n]);
      AddOctets<kOperand>(block, a.pairs, x[n]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[tile][n][i] += IsQuantized(kPacking) ? block[i] * a.scales[i / 2] : block[i];
      }
    }
  }

  // The offsets times the sums of `x` are a small product of their own, in which a chunk counts as
  // one weight. Two TF32 terms hold each factor.
  __device__ void AddOffsets(const Weights& weights, int piece, int n, int first_sum) {
    constexpr int kOctets = kPerChunk<kPacking> / kOctet;
    struct alignas(sizeof(float) * kOctets) OctetSums {
      float values[kOctets];
    };
    const auto octets = Shared<OctetSums>(static_cast<unsigned>(first_sum) / kOctets + 4 * piece +
                                          Weights::OwnChunk());
    float x = octets.values[0];
#pragma unroll
    for (int i = 1; i < kOctets; ++i) x += octets.values[i];

    const auto rest = [](float value) {
      return AsBits(value - AsFloat(AsBits(value) & kTf32Bits));
    };
    const float upper = weights.Offset(piece, 0);
    const float lower = weights.Offset(piece, 1);
    const uint32_t offsets[] = {AsBits(upper), AsBits(lower), rest(upper), rest(lower)};
    float product[4] = {};
    Mma<Type::kF32>(product, offsets, {rest(x), rest(x)});
    Mma<Type::kF32>(product, offsets, {AsBits(x), AsBits(x)});
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[0][n][i] += product[i];
  }

  // Columns past the last repeat it, and those of missing vectors hold anything: a column's values
  // reach only its own sums.
  __device__ void MultiplyPiece(Weights& weights, int piece, const Shape& shape, int first_octet) {
    constexpr int kBlocks = Weights::kPiece / kBlock;
    const Columns& columns = shape.columns;
    const auto column = [&](int n) { return Min(8 * n + LaneG(), columns.count - 1); };
    weights.Unpack(piece, shape.one_scale);
    if constexpr (HasOffsets(kPacking)) {
#pragma unroll
      for (int n = 0; n < kColumnTiles; ++n) {
        AddOffsets(weights, piece, n, columns.SumOf(columns.At(column(n), first_octet)));
      }
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      Chunk octets[kColumnTiles];
#pragma unroll
      for (int n = 0; n < kColumnTiles; ++n) {
        const int own = columns.At(column(n), first_octet + LaneT());
        octets[n] = Shared<Chunk>(own + 4 * (piece * kBlocks + block));
      }
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        Multiply(tile, weights.Get(piece, block, tile), octets);
      }
    }
  }

  // Calls `visit(column, output, sum)` for each of the lane's sums.
  template <typename Visit>
  __device__ void ForEachSum(Visit visit) const {
#pragma unroll
    for (int j = 0; j < kRowTiles * kColumnTiles * 4; ++j) {
      const int tile = j / 4 / kColumnTiles;
      const int n = j / 4 % kColumnTiles;
      visit(8 * n + 2 * LaneT() + j % 2, Weights::OutputOf(tile, LaneG(), j / 2 % 2),
            sums[tile][n][j % 4]);
    }
  }
};

}  // namespace jax_gemv::cuda
