// The operands of the integer panel: a chunk of x in 16 bits, and a strip of the matrix's codes.
#pragma once

#include "cpu/kernels/integer_method.h"
#include "cpu/kernels/octet_dots.h"
#include "cpu/kernels/patch.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

inline constexpr int64_t kOctet = 8;
inline constexpr int64_t kRun = 16;  // The fewest terms under one scale.
inline constexpr int64_t kRunsPerChunk = kPanelSide / kRun;
inline constexpr int64_t kStripOutputs = 2 * kLanes<float>;

// Its odd number of lines keeps the vectors out of each other's cache sets.
struct alignas(kCacheLine) IntegerChunk {
  std::byte octets[kPanelSide * 2];
  float sums[kRunsPerChunk];  // Of the integers under each scale, for the offsets.
  float unit;
  Line padding;
};

// Two registers of outputs, over a chunk's terms.
struct IntegerStrip {
  Words codes[kPanelSide / kOctet][2][OctetDots::kCodeRegisters];
  Floats scales[kRunsPerChunk][2];
  Floats offsets[kRunsPerChunk][2];
};

inline int64_t TermsPerScale(const Format& format) {
  return format.subgroup == kRun ? kRun : kBlock;
}

class ChunkRounder {
 public:
  explicit ChunkRounder(const Problem& p) : p_(p) {
    uint8_t order[16];
    for (int byte = 0; byte < 16; ++byte) {
      const auto [quad, place] = OctetDots::TermOf(byte);
      const int term = Bits(p.packing) == 8 ? 4 * quad + place : 2 * place + quad;
      order[byte] = 4 * (term % 4) + 2 * (term / 4) + OctetDots::IsUpper(byte);
    }
    order_ = LoadRepeated<16>(order);
  }

  // What isn't finite, or is too small for a unit, gets NaN for one, and is left to floats.
  void Round(Range x, IntegerChunk& chunk) const {
    constexpr int64_t kPerRound = 2 * kLanes<float>;
    alignas(kCacheLine) float values[kPanelSide];
    const int64_t count = RoundUp(x.size, kBlock);
    std::fill_n(values + count - kBlock, kBlock, 0);
    Widen(p_.x, p_.x_type, x, values);
    Ints sizes{};
    for (int64_t i = 0; i < count; i += kLanes<float>) {
      sizes = Max(sizes, Load<Ints>(values + i) & 0x7fffffff);
    }
    const float largest = Floats(Splat(LargestLane<int32_t>(sizes)))[0];
    const bool is_usual = largest > 0x1p-110F && largest < INFINITY;
    const float inverse = is_usual ? kLargestOf16Bits / largest : 0;
    chunk.unit = is_usual || largest == 0 ? largest / kLargestOf16Bits : NAN;

    alignas(kCacheLine) float parts[kPanelSide / 2];
    for (int64_t i = 0; i < count; i += kPerRound) {
      const Ints first = JAX_GEMV_ISA::Round(LoadPieces(values + i, kOctet) * inverse);
      const Ints second = JAX_GEMV_ISA::Round(LoadPieces(values + i + 4, kOctet) * inverse);
      const Words both =
          (OctetDots::ToDigits(Words(first)) & 0xffff) | OctetDots::ToDigits(Words(second)) << 16;
      Store(chunk.octets + 2 * i, LookUp(both, order_));
      Store(parts + i / 2, ToFloats(Ints(Words(first) + Words(second))));
    }
    if (!p_.format.has_offsets) return;
    const int64_t terms = TermsPerScale(p_.format);
    for (int64_t group = 0; group * terms < count; ++group) {
      Vec<float, 16> sum{};
      for (int64_t i = 0; i < terms / 2; i += 4) {
        sum += Load<Vec<float, 16>>(parts + group * terms / 2 + i);
      }
      chunk.sums[group] = (sum[0] + sum[1]) + (sum[2] + sum[3]);
    }
  }

 private:
  const Problem& p_;
  Words order_;
};

// Lane r of `to[j]` becomes word j of row r. It reads whole pieces of 16 bytes.
JAX_GEMV_INLINE void TransposeRows(const std::byte* rows, int64_t stride, int64_t bytes,
                                   Words* to) {
  for (int64_t first = 0; first < bytes; first += 16, to += 4) {
    Words words[4];
    JAX_GEMV_UNROLL
    for (int r = 0; r < 4; ++r) {
      // Four rows are as many floats apart as one row is bytes.
      words[r] =
          Words(LoadPieces(reinterpret_cast<const float*>(rows + r * stride + first), stride));
    }
    TransposePieces(words);
    JAX_GEMV_UNROLL
    for (int j = 0; j < 4; ++j) to[j] = words[j];
  }
}

// The same for a register's worth of a patch's rows, of which some may be missing.
[[gnu::noinline]] inline void TransposePlane(const Plane& plane, const Patch& patch, Words* to) {
  const int64_t bytes = plane.Width({0, RoundUp(patch.columns.size, kBlock)});
  const std::byte* first = plane.At(patch.rows.first, patch.columns.first);
  const int64_t reach = (kLanes<float> - 1) * plane.row_bytes() + RoundUp(bytes, 16);
  if (patch.rows.size == kLanes<float> && plane.end() - first >= reach) [[likely]] {
    return TransposeRows(first, plane.row_bytes(), bytes, to);
  }
  alignas(kCacheLine) std::byte copy[kLanes<float>][kPanelSide] = {};
  for (int64_t r = 0; r < patch.rows.size; ++r) {
    std::memcpy(copy[r], first + r * plane.row_bytes(), bytes);
  }
  TransposeRows(copy[0], kPanelSide, bytes, to);
}

// From the transposed planes to one half of a strip.
template <Packing F>
void DecodeOctets(const Words* low, const Words* high, int64_t terms, const Format& given,
                  Words (*to)[2][OctetDots::kCodeRegisters], int half) {
  if constexpr (HasIntegerMethod(F, 16)) {
    using Codes = RunCodes<F, kWideValues<F>>;
    constexpr int kOctets = Codes::kCount / 2;  // In a lane's run.
    const Format format = given;
    for (int64_t block = 0; block < CeilDiv(terms, kBlock); ++block) {
      JAX_GEMV_UNROLL
      for (int64_t run = 0; run < 4 / kOctets; ++run) {
        const Words upper = HighBits(F) == 0 ? Words{} : high[(2 * block + run) * HighBits(F) / 2];
        const Codes codes(low + block * LowBits(F) + run * kOctets * LowBits(F) / 4, upper,
                          run == 1, format);
        JAX_GEMV_UNROLL
        for (int i = 0; i < kOctets; ++i) {
          OctetDots::Arrange({codes[2 * i], codes[2 * i + 1]}, Codes::Bias(format),
                             to[4 * block + run * kOctets + i][half]);
        }
      }
    }
  }
}

template <int... kNumbers>
auto OctetDecoderOf(Packing packing, std::integer_sequence<int, kNumbers...>) {
  static constexpr decltype(&DecodeOctets<Packing::kInt4>) kDecoders[] = {
      DecodeOctets<Packing{kNumbers}>...};
  return kDecoders[static_cast<int>(packing)];
}

// Decodes strips, for some rows at a time and then a chunk at a time.
class StripDecoder {
 public:
  static constexpr int64_t kMostChunks = 4;  // Whose scales the workspace holds for a strip.

  StripDecoder(const Problem& p, int64_t batch, Range columns, Workspace& workspace)
      : p_(p),
        columns_(columns),
        scales_(p, batch, columns),
        low_(p, batch, p.a, LowBits(p.packing)),
        high_(p.high_bits == nullptr ? low_ : Plane(p, batch, p.high_bits, HighBits(p.packing))),
        decode_(OctetDecoderOf(p.packing, std::make_integer_sequence<int, kPackings>())),
        workspace_(workspace) {
    scales_.ListGroups(workspace.groups);
  }

  const Plane& plane() const { return low_; }

  // What lies past the last of them may be anything.
  void StartRows(Range rows) {
    scales_.Load(Bands(rows, 1), 1, {0, rows.size}, workspace_);
    const int64_t stride = scales_.per_row() * int64_t{sizeof(float)};
    for (int kind = 0; kind < 1 + p_.format.has_offsets; ++kind) {
      const auto* from =
          reinterpret_cast<const std::byte*>(workspace_.scales[0] + kind * Workspace::kOffsets);
      for (int half = 0; half < 2; ++half) {
        TransposeRows(from + half * kLanes<float> * stride, stride, stride, factors_[kind][half]);
      }
    }
    for (int64_t r = 0; p_.high_bits != nullptr && r < rows.size; ++r) {
      const std::byte* own = high_.At(rows.first + r, columns_.first);
      for (int64_t i = 0; i < high_.Width(columns_); i += kCacheLine) {
        Prefetch(own, kStripOutputs * high_.row_bytes() + i);
      }
    }
  }

  void Decode(const Patch& patch, IntegerStrip& strip) const {
    const int64_t terms = TermsPerScale(p_.format);
    const int64_t per_block = kBlock / terms;
    const int32_t* groups = workspace_.groups + (patch.columns.first - columns_.first) / kBlock;
    for (int half = 0; half * kLanes<float> < patch.rows.size; ++half) {
      const Patch own{patch.rows.Part(half * kLanes<float>, kLanes<float>), patch.columns};
      Words low[kPanelSide / 4];
      Words high[kPanelSide / 16];
      TransposePlane(low_, own, low);
      if (p_.high_bits != nullptr) TransposePlane(high_, own, high);
      decode_(low, high, patch.columns.size, p_.format, strip.codes, half);
      for (int64_t block = 0, i = 0; block < CeilDiv(patch.columns.size, kBlock); ++block) {
        for (int64_t group = groups[block]; group < groups[block] + per_block; ++group, ++i) {
          strip.scales[i][half] = Floats(factors_[0][half][group]);
          if (p_.format.has_offsets) strip.offsets[i][half] = Floats(factors_[1][half][group]);
        }
      }
    }
  }

 private:
  static constexpr int64_t kMostGroups = kMostChunks * kRunsPerChunk;
  static_assert(kStripOutputs * kMostGroups + kLanes<float> <= Workspace::kOffsets);

  const Problem& p_;
  Range columns_;
  Scales scales_;
  Plane low_;
  Plane high_;  // The same, if there is only one.
  decltype(&DecodeOctets<Packing::kInt4>) decode_;
  Workspace& workspace_;
  Words factors_[2][2][kMostGroups];  // The scales and the offsets, of each half.
};

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
