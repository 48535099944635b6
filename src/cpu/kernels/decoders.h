// One decoder per packing, for the kernels that multiply in floats. It turns a block of `kBlock`
// stored weights or codes into `kParts` registers, one at a time.
#pragma once

#include "cpu/kernels/matrix.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

template <Packing F>
using Sum = std::conditional_t<TraitsOf(F).sum_type == Type::kF64, double, float>;

template <Packing F>
inline constexpr int64_t kParts = kBlock / kLanes<Sum<F>>;

template <Packing F>
inline constexpr int64_t kBlockBytes = kBlock * LowBits(F) / 8;  // In the low plane.

// Whether each pair of parts holds its even elements and then its odd ones. That saves a shuffle
// per register of weights, for one per register of x or of sums.
template <Packing F>
inline constexpr bool kUnzipped = F == Packing::kBf16 || Bits(F) < 8;

// For packings whose every code lies within a byte, and is its own value.
template <Packing F>
class WholeDecoder {
 public:
  WholeDecoder() = default;
  JAX_GEMV_INLINE WholeDecoder(Place place, const Format& /*format*/) : block_(place.low) {}

  JAX_GEMV_INLINE Vec<Sum<F>> Part(int64_t part) const {
    const int64_t first_part = kUnzipped<F> ? part & ~1 : part;
    const std::byte* from = block_ + first_part * kBlockBytes<F> / kParts<F>;
    const bool odd = part % 2 == 1;

    if constexpr (F == Packing::kF32 || F == Packing::kF64) {
      return Load<Vec<Sum<F>>>(from);
    } else if constexpr (F == Packing::kF32InF64) {
      return ToDoubles(Load<HalfOfFloats>(from));
    } else if constexpr (Stored(F) != F) {
      const std::byte* pair = block_ + (part & ~1) * kBlockBytes<F> / kParts<F>;
      HalfOfFloats halves[2];
      Store(halves, LoadWide<float>(pair, static_cast<Type>(Stored(F))));
      return ToDoubles(halves[odd]);
    } else if constexpr (F == Packing::kBf16) {
      return Floats(odd ? Load<Words>(from) & 0xffff0000 : Load<Words>(from) << 16);
    } else if constexpr (F == Packing::kF16) {
      return FromF16(Load<Halves>(from));
    } else if constexpr (F == Packing::kInt8) {
      return ToFloats(Extend<int8_t>(from));
    } else if constexpr (F == Packing::kUint8) {
      return ToFloats(Extend<uint8_t>(from));
    } else if constexpr (F == Packing::kInt4 || F == Packing::kUint4) {
      const Ints pairs = Extend<uint8_t>(from);
      return ToFloats((odd ? pairs >> 4 : pairs & 15) - (F == Packing::kInt4 ? 8 : 0));
    } else {
      static_assert(F == Packing::kFp8);
      return FromFp8(from);
    }
  }

 private:
  const std::byte* block_;
};

// For codes that must be put together or looked up. That is done once for the block, in bytes.
template <Packing F>
class ByteDecoder {
 public:
  ByteDecoder() = default;

  JAX_GEMV_INLINE ByteDecoder(Place place, const Format& format) {
    const Octets low = Nibbles<LowBits(F)>(place.low);
    JAX_GEMV_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      Octets codes = low >> 4 * odd & Mask(LowBits(F));
      if constexpr (HighBits(F) > 0) {
        const Octets high = Nibbles<HighBits(F)>(place.high);
        const int up = LowBits(F) - 4 * odd;
        codes |= (up >= 0 ? high << up : high >> -up) & Mask(HighBits(F)) << LowBits(F);
      }
      if constexpr (TraitsOf(F).value == Value::kFromTable) {
        values_[odd] = LookUp(Load<Bytes16>(format.table), Bytes16(codes));
      } else {
        values_[odd] = Bytes16(codes) - static_cast<uint8_t>(format.bias);
      }
    }
  }

  JAX_GEMV_INLINE Floats Part(int64_t part) const {
    const auto* values = reinterpret_cast<const std::byte*>(&values_[part % 2]);
    return ToFloats(Extend<int8_t>(values + part / 2 * kLanes<float>));
  }

 private:
  using Octets = Vec<uint32_t, 16>;

  static constexpr uint32_t Mask(int bits) { return ((1 << bits) - 1) * 0x01010101; }

  // A plane's block, with each code's bits at the bottom of its nibble, and others above them.
  template <int kBits>
  JAX_GEMV_INLINE static Octets Nibbles(const std::byte* plane) {
    if constexpr (kBits == 4) {
      return Load<Octets>(plane);
    } else if constexpr (kBits == 2) {
      const auto words = Octets(Vec<uint64_t, 16>{Load<uint64_t>(plane)});
      return Shuffle<Zip<0>>(words, words >> 2);
    } else {
      return (Octets{} + Load<uint32_t>(plane)) >> Octets{0, 1, 2, 3};
    }
  }

  Bytes16 values_[2];  // Signed: the even elements, and the odd ones.
};

// For codes that pick one of 16 floats.
class FloatsDecoder {
 public:
  FloatsDecoder() = default;
  JAX_GEMV_INLINE FloatsDecoder(Place place, const Format& format)
      : block_(place.low), table_(&format.floats) {}

#ifdef JAX_GEMV_AVX512
  JAX_GEMV_INLINE Floats Part(int64_t part) const {
    return Pick<16>(table_->values, Extend<uint8_t>(block_) >> 4 * int(part) & 15);
  }
#else
  // Each of a value's bytes is looked up for four parts at once, which share those instructions.
  JAX_GEMV_INLINE Floats Part(int64_t part) const {
    const Words stored = LoadRepeated<kRegisterBytes / 2>(block_ + part / 4 * kRegisterBytes / 2);
    Words shifts{};
    JAX_GEMV_UNROLL
    for (int i = 0; i < kLanes<float>; ++i) shifts[i] = i % 2 * 4;
    const Words codes = Shuffle<WordOfPart>(stored, stored) >> shifts & 0x0f0f0f0f;
    Vec<uint8_t> bytes[4];
    JAX_GEMV_UNROLL
    for (int i = 0; i < 4; ++i) {
      bytes[i] = Vec<uint8_t>(LookUp(LoadRepeated<16>(table_->bytes[i]), codes));
    }
    const auto low = Pairs(Zipped(bytes[0], bytes[1], part / 2 % 2));
    const auto high = Pairs(Zipped(bytes[2], bytes[3], part / 2 % 2));
    return Floats(Zipped(low, high, part % 2));
  }
#endif

 private:
  // Lane i of each 16-byte piece gets the codes of part i's lanes in that piece.
  static constexpr int WordOfPart(int lane, int lanes) {
    const int piece = lane / 4;
    return 4 * piece + lane % 4 / 2 * (lanes / 4) + piece;
  }

  template <typename V>
  JAX_GEMV_INLINE static V Zipped(V a, V b, int64_t half) {
    return half == 0 ? Shuffle<ZipPieces<0>>(a, b) : Shuffle<ZipPieces<1>>(a, b);
  }

  const std::byte* block_;
  const FloatTable* table_;
};

template <Packing F>
inline constexpr bool kDecodedInBytes =
    TraitsOf(F).value == Value::kBiased || TraitsOf(F).value == Value::kFromTable;

template <Packing F>
using Decoder =
    std::conditional_t<F == Packing::kFloats4, FloatsDecoder,
                       std::conditional_t<kDecodedInBytes<F>, ByteDecoder<F>, WholeDecoder<F>>>;

// The scales or the offsets of a part's lanes, from that of the block's first column.
template <Packing F>
JAX_GEMV_INLINE Floats Factors(const float* first, int64_t part, const Format& format) {
  const float* second = first + (MaySplitBlocks(F) && format.subgroup == kBlock / 2);
  if constexpr (MaySplitBlocks(F) && kParts<F> == 2) {
    return Shuffle<Join>(Splat(*first), Splat(*second));
  } else {
    return Splat(part < kParts<F> / 2 ? *first : *second);
  }
}

// One part of a block's weights. A quantized format's `scale` points into `Workspace::scales`.
template <Packing F>
JAX_GEMV_INLINE Vec<Sum<F>> Weights(const Decoder<F>& decoder, int64_t part, const float* scale,
                                    const Format& format) {
  const Vec<Sum<F>> codes = decoder.Part(part);
  if constexpr (MayHaveOffsets(F)) {
    return Fma(codes, Factors<F>(scale, part, format),
               Factors<F>(scale + Workspace::kOffsets, part, format));
  } else if constexpr (IsQuantized(F)) {
    return codes * Factors<F>(scale, part, format);
  } else {
    return codes;
  }
}

// A part's weights, with 0 for those from a column of the block on.
template <Packing F, typename T = Sum<F>>
JAX_GEMV_INLINE Vec<T> ZeroFrom(int64_t column, int64_t part, Vec<T> weights) {
  Vec<T> columns{};
  JAX_GEMV_UNROLL
  for (int64_t i = 0; i < kLanes<T>; ++i) {
    columns[i] =
        T(kUnzipped<F> ? (part & ~1) * kLanes<T> + 2 * i + part % 2 : part * kLanes<T> + i);
  }
  return columns < T(column) ? weights : Vec<T>{};
}

template <LaneSource kFirst, LaneSource kSecond>
inline void ShufflePairs(float* values, int64_t count) {
  for (float* pair = values; pair < values + count; pair += 2 * kLanes<float>) {
    const auto a = Load<Floats>(pair);
    const auto b = Load<Floats>(pair + kLanes<float>);
    Store(pair, Shuffle<kFirst>(a, b));
    Store(pair + kLanes<float>, Shuffle<kSecond>(a, b));
  }
}

// Reorders whole blocks of values to line up with the decoder's parts.
template <Packing F>
void ToDecodedOrder(Sum<F>* values, int64_t count) {
  if constexpr (kUnzipped<F>) ShufflePairs<Unzip<0>, Unzip<1>>(values, count);
}

template <Packing F>
void FromDecodedOrder(Sum<F>* values, int64_t count) {
  if constexpr (kUnzipped<F>) ShufflePairs<Zip<0>, Zip<1>>(values, count);
}

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
