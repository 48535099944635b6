// Loads and decodes a block of 32 weights of a layered format (cuda/layers.h), in one thread.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/kernels/formats.h"
#include "cuda/kernels/tile.h"
#include "cuda/layers.h"

namespace jax_gemv::cuda {

// Where a block lies in each of the matrix's arrays.
template <Packing kPacking>
struct BlockAddress {
  const char* low;
  const char* high;
  const char* subscales;
  const char* scale;

  // The start of a stored row.
  __device__ static BlockAddress OfRow(const Job& job, const Tile& tile, int64_t row) {
    const Problem& p = job.problem;
    const BlockAddress first{static_cast<const char*>(p.a), static_cast<const char*>(p.high_bits),
                             static_cast<const char*>(p.subscales),
                             static_cast<const char*>(p.scales)};
    const uint64_t weights = MatrixStart(p, tile) + row * p.row_stride;
    return first.Ahead(job.layers, weights / kBlock, ScalesStart(p, tile, row));
  }

  __device__ BlockAddress Ahead(const Layers& layers, uint64_t blocks, uint64_t scales) const {
    return {low + blocks * 4 * LowBits(kPacking), high + blocks * 4 * HighBits(kPacking),
            subscales + blocks * layers.subscale_bytes, scale + scales * layers.scale_bytes};
  }
};

// A block's share of a plane of `kBits` bits is as many words.
template <int kBits>
struct Plane {
  uint32_t words[kBits];

  __device__ void Read(const char* address) {
    if constexpr (kBits == 4) {
      const Chunk chunk = LoadOnce(reinterpret_cast<const Chunk*>(address));
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = chunk.words[i];
    } else if constexpr (kBits == 2) {
      const HalfChunk half = LoadOnce(reinterpret_cast<const HalfChunk*>(address));
      words[0] = half.words[0];
      words[1] = half.words[1];
    } else {  // Four neighbours use only half a sector, so this one stays in L1.
      words[0] = Load(reinterpret_cast<const uint32_t*>(address));
    }
  }

  // Nibble i starts with element i's bits. Those of other octets may lie above them.
  __device__ uint32_t Octet(int octet) const {
    return words[octet * kBits / 4] >> (octet * kBits % 4);
  }

  // The same for an octet that isn't known when compiling.
  __device__ static uint32_t ReadOctet(const char* address, int octet) {
    return Load(reinterpret_cast<const uint32_t*>(address) + octet * kBits / 4) >>
           (octet * kBits % 4);
  }
};

template <>
struct Plane<0> {
  __device__ void Read(const char* /*address*/) {}
  __device__ static uint32_t Octet(int /*octet*/) { return 0; }
  __device__ static uint32_t ReadOctet(const char* /*address*/, int /*octet*/) { return 0; }
};

// Looks up an octet's codes in tables of 16 bytes.
class LookUp {
 public:
  // `Permute` looks up four codes in half of the table, and their top bits choose the half.
  __device__ explicit LookUp(uint32_t octet) {
    const uint32_t codes = Permute(octet, 0, 0x3120);
    entries_ = codes & 0x77777777;
    halves_ = MaskAndSet(codes >> 1, 0x44444444, 0x32103210);
  }

  // The entries for elements i, i + 1, i + 4 and i + 5.
  __device__ uint32_t operator()(const uint32_t (&table)[4], int i) const {
    return Permute(Permute(table[0], table[1], entries_ >> 8 * i),
                   Permute(table[2], table[3], entries_ >> 8 * i), halves_ >> 8 * i);
  }

 private:
  uint32_t entries_;
  uint32_t halves_;
};

// One of the `ValueTerms` of an octet's codes as bf16, too small by `kCodeScale`, plus `addend`.
// Pair i is elements i and i + 4.
template <Packing kPacking>
__device__ void DecodeOctet(const Layers& layers, uint32_t low, uint32_t high, uint32_t addend,
                            int term, uint32_t (&pairs)[4]) {
  constexpr uint32_t kHighMask = (1 << HighBits(kPacking)) - 1;
  if constexpr (TraitsOf(kPacking).value == Value::kFromFloats) {
    const LookUp look_up(low);
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const uint32_t low_bytes = look_up(layers.terms[term][0], i);
      const uint32_t high_bytes = look_up(layers.terms[term][1], i);
      pairs[i] = Permute(low_bytes, high_bytes, 0x6240);
      pairs[i + 1] = Permute(low_bytes, high_bytes, 0x7351);
    }
  } else if constexpr (TraitsOf(kPacking).value == Value::kFromTable) {
    const LookUp look_up(low);
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const uint32_t bytes = look_up(layers.table, i);
      pairs[i] = Unsigned<kPacking>(BytePair(bytes, 0), 0, addend);
      pairs[i + 1] = Unsigned<kPacking>(BytePair(bytes, 1), 0, addend);
    }
  } else if constexpr (Bits(kPacking) > 4) {
    const uint32_t even = MaskAndSet(low, 0x0f0f0f0f, high << 4 & kHighMask * 0x10101010);
    const uint32_t odd = MaskAndSet(low >> 4, 0x0f0f0f0f, high & kHighMask * 0x10101010);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = Unsigned<kPacking>(BytePair(i % 2 == 0 ? even : odd, i / 2), 0, addend);
    }
  } else {
    if constexpr (kHighMask != 0) low = MaskAndSet(low, 0x33333333, high << 2 & 0x44444444);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] =
          Unsigned<kPacking>(NibblePair(low, i, (1 << Bits(kPacking)) - 1), i % 2 * 4, addend);
    }
  }
}

template <Packing kPacking>
class LayeredBlock {
  static constexpr Needs kNeeds = NeedsOf(kPacking);

 public:
  static constexpr bool kOffsets = kNeeds.offsets;
  static constexpr int kGroups = kNeeds.half_blocks ? 2 : 1;
  static constexpr int kOffsetGroups = kNeeds.half_block_offsets ? 2 : 1;
  // The plain packing that has as many weights in a chunk, pairs them alike, and has offsets if
  // this one may. Slices and staged vectors are made for that one.
  static constexpr Packing kLike = kOffsets ? Packing::kUint4 : Packing::kInt4;

  // weight = scale · (decoded code + addend) + offset in each group, but for `kSumScale`.
  struct Factors {
    float scales[kGroups];
    float offsets[kOffsetGroups];
    uint32_t addends[kOffsetGroups];
  };

  __device__ void LoadCodes(const BlockAddress<kPacking>& at) {
    low_.Read(at.low);
    high_.Read(at.high);
  }

  __device__ void LoadFactors(const Job& job, const BlockAddress<kPacking>& at) {
    const Problem& p = job.problem;
    const AnyFloat type(p.scale_type);
    scale_ = kExponentScales && p.format.exponent_scales
                 ? Load(reinterpret_cast<const uint8_t*>(at.scale))
                 : type.LoadBits(at.scale);
    if (kOffsets && p.format.has_offsets) offset_ = type.LoadBits(at.scale + job.layers.to_offsets);
    const uint32_t bytes = job.layers.subscale_bytes;
    if (bytes == 1) subscales_ = Load(reinterpret_cast<const uint8_t*>(at.subscales));
    if (bytes == 2) subscales_ = Load(reinterpret_cast<const uint16_t*>(at.subscales));
    if (kOffsetGroups == 2 && bytes == 4) {
      subscales_ = Load(reinterpret_cast<const uint32_t*>(at.subscales));
    }
  }

  __device__ void Decode(const Job& job, const Factors& factors, int octet, int term,
                         uint32_t (&pairs)[4]) const {
    const uint32_t addend = factors.addends[octet * kOffsetGroups / 4];
    if constexpr (kPacking == Packing::kUint2) {  // An odd octet needs no shift of its own.
      const int up = octet % 2 * 2;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t fields = NibblePair(low_.words[octet / 2], i, 3 << up);
        pairs[i] = Unsigned<kPacking>(fields, i % 2 * 4 + up, addend);
      }
    } else {
      DecodeOctet<kPacking>(job.layers, low_.Octet(octet), high_.Octet(octet), addend, term, pairs);
    }
  }

  // The same as floats, whose terms are added up.
  __device__ void Decode(const Job& job, const Factors& factors, int octet,
                         float (&values)[8]) const {
#pragma unroll
    for (int term = 0; term < ValueTerms(kPacking); ++term) {
      uint32_t pairs[4];
      Decode(job, factors, octet, term, pairs);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float part = Half<kPacking>(pairs[i % 4], i >= 4);
        values[i] = term == 0 ? part : values[i] + part;
      }
    }
  }

  __device__ Factors Center(const Job& job) const {
    Factors factors = Widen(job, kCodeScale<kPacking> / kSumScale<kPacking>);
    if (kOffsets && job.problem.format.has_offsets) {
#pragma unroll
      for (int group = 0; group < kOffsetGroups; ++group) {
        const Centered<kPacking> centered(factors.scales[group], factors.offsets[group]);
        factors.offsets[group] = centered.rest;
        factors.addends[group] = HalfTwice(AsBits(centered.addend), true);
      }
    }
    return factors;
  }

  // One weight, for the slow sums.
  __device__ static float Weight(const Job& job, const Tile& tile, int64_t row, int64_t column) {
    const auto at = BlockAddress<kPacking>::OfRow(job, tile, row)
                        .Ahead(job.layers, column / kBlock, GroupOf(job, column));
    const auto within = static_cast<int>(column % kBlock);
    const int shift = within % 8 * 4;
    const uint32_t low = Low::ReadOctet(at.low, within / 8) >> shift;
    const uint32_t high = High::ReadOctet(at.high, within / 8) >> shift;
    float value = 0;
#pragma unroll
    for (int term = 0; term < ValueTerms(kPacking); ++term) {
      uint32_t pairs[4];
      DecodeOctet<kPacking>(job.layers, low, high, job.layers.addend, term, pairs);
      value += Half<kPacking>(pairs[0], false);
    }
    LayeredBlock block{};
    block.LoadFactors(job, at);
    const auto [scales, offsets, addends] = block.Widen(job, 1);
    const bool first = within < kBlock / kGroups;
    return fmaf(value * kCodeScale<kPacking>, first ? scales[0] : scales[kGroups - 1],
                first ? offsets[0] : offsets[kOffsetGroups - 1]);
  }

 private:
  static constexpr bool kUnit = kNeeds.unit;
  static constexpr bool kFp8Subscales = kNeeds.fp8_subscales;
  static constexpr bool kExponentScales = kNeeds.exponent_scales;
  using Low = Plane<LowBits(kPacking)>;
  using High = Plane<HighBits(kPacking)>;

  // The factors as they are stored, with the scales times `lift`.
  __device__ Factors Widen(const Job& job, float lift) const {
    const Problem& p = job.problem;
    const AnyFloat type(p.scale_type);
    const bool is_exponent = kExponentScales && p.format.exponent_scales;
    const float stored = is_exponent ? AsFloat(scale_ << 23) : type.Widen(scale_);
    float scale = stored * (kUnit ? p.format.unit * lift : lift);
    // The exponent 255 stands for NaN. Shifted, it is infinity, which 0 turns into that.
    if (is_exponent) scale = fmaf(stored, 0, scale);
    const uint32_t bytes = Permute(subscales_, 1, job.layers.order);
    Factors factors{};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      float subscale = static_cast<int8_t>(bytes >> 16 * group);
      if (kFp8Subscales && p.format.subscales == Subscales::kFp8) {
        subscale = Half<Packing::kFp8>(Pair<Packing::kFp8>(bytes, 0), group == 1) *
                   kCodeScale<Packing::kFp8>;
      }
      factors.scales[group] = scale * subscale;
    }
#pragma unroll
    for (int group = 0; group < kOffsetGroups; ++group) {
      const float suboffset = static_cast<int8_t>(bytes >> (16 * group + 8));
      if constexpr (kOffsets) factors.offsets[group] = type.Widen(offset_) * suboffset;
      factors.addends[group] = job.layers.addend;
    }
    return factors;
  }

  Low low_;
  High high_;
  uint32_t scale_;
  uint32_t offset_;
  uint32_t subscales_;
};

// Calls `visit` with the packing of the problem's layered format, as a constant.
template <typename Visit>
void SelectLayered(const Problem& p, Visit visit) {
  Select<Packing::kUint2, Packing::kUint3, Packing::kUint4, Packing::kUint5, Packing::kUint6,
         Packing::kTable4, Packing::kFloats4, Packing::kUint1>(
      p.packing, "this packing has no decoder for layered formats", visit);
}

}  // namespace jax_gemv::cuda
