// Turns stored bits into numbers: one decoder for each plain quantized format, and the float types.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "common/problem.h"
#include "cuda/layers.h"
#include "cuda/plan.h"
#include "platform.h"

namespace jax_gemv::cuda {

// The float packing of the sums' type.
template <Packing kPacking>
inline constexpr auto kSumPacking = static_cast<Packing>(TraitsOf(kPacking).sum_type);

template <Packing kPacking>
using Sum = std::conditional_t<kSumPacking<kPacking> == Packing::kF64, double, float>;

// Whether these are narrow floats that are summed in f64.
template <Packing kPacking>
inline constexpr bool kWidened = Stored(kPacking) != kPacking;

// Whether `x` always has the sums' type.
template <Packing kPacking>
inline constexpr bool kTypedX = Bits(kPacking) >= 32 || kWidened<kPacking>;

template <Packing kPacking>
inline constexpr int kPerChunk = 8 * kChunkBytes / Bits(kPacking);

// Pairs of weights in a word, for the formats of 16 bits and fewer.
template <Packing kPacking>
inline constexpr int kPairs = 16 / Bits(kPacking);

// A pair of bf16 that are both this number, which must be one.
constexpr uint32_t Twice(double value) {
  return (std::bit_cast<uint32_t>(static_cast<float>(value)) >> 16) * kBothHalves;
}

// What a decoded code lacks.
template <Packing kPacking>
inline constexpr float kCodeScale = CodeScale(kPacking);

// What a kernel's sums lack. Where there may be offsets, the scales make up for the codes.
template <Packing kPacking>
inline constexpr float kSumScale = MayHaveOffsets(kPacking) ? 1 : kCodeScale<kPacking>;

// `kValue · 2^kExponent` as a pair of decoded codes.
template <Packing kPacking, int kValue, int kExponent = 0>
inline constexpr uint32_t kDecoded = [] {
  double value = double{kValue} / kCodeScale<kPacking>;
  for (int i = 0; i < kExponent; ++i) value *= 2;
  return Twice(value);
}();

// Decodes the unsigned fields that start at bit `at` of both halves, with nothing around
// them. `addend` is added to the decoded pair.
template <Packing kPacking>
__device__ uint32_t Unsigned(uint32_t fields, int at, uint32_t addend) {
  constexpr uint32_t kExponentOne = 128 * kBothHalves;
  return FmaBf16Pairs(fields, kDecoded<kPacking, 1, 133> - at * kExponentOne, addend);
}

// A group's weights `scale · code + offset`, rewritten as `scale · (code − zero) + rest`, where
// `zero` is the code whose weight is nearest to 0. Neither term is then over twice the weight, so
// they can be summed apart, and a weight of 0 adds nothing however large its element of x. The
// decoder's multiply-add subtracts `zero` for free.
template <Packing kPacking>
struct Centered {
  // The scale comes multiplied by `kCodeScale`. If no code's weight is near 0, then `zero` is cut
  // off at 0 or beyond the codes, and both terms have the same sign.
  __device__ Centered(float scale, float offset) {
    constexpr float kRounder = 0x1.8p23F / -kCodeScale<kPacking>;  // Its last bit is one code.
    addend = Saturate(fmaf(offset, Reciprocal(scale), kRounder) - kRounder);
    rest = fmaf(-addend, scale, offset);
  }

  float addend;  // −zero as a decoded code, which a bf16 holds exactly.
  float rest;
};

// Byte `i` of both halves of a word, and some bits of nibble `i`, which stay where they are in
// their byte.
__device__ inline uint32_t BytePair(uint32_t word, int i) {
  return Permute(word, 0, i == 0 ? 0x4240 : 0x4341);
}

__device__ inline uint32_t NibblePair(uint32_t word, int i, uint32_t mask = 15) {
  return word >> (i / 2 * 8) & (mask * kBothHalves << (i % 2 * 4));
}

// Weights `i` and `i + kPairs` of a word. 16-bit floats stay as they are, and each quantized format
// has its decoder below, which gives two bf16. Those with offsets add `addend` to them.
template <Packing kPacking>
__device__ uint32_t Pair(uint32_t word, int /*i*/, uint32_t /*addend*/ = 0) {
  static_assert(Bits(kPacking) == 16);
  return word;
}

template <>
__device__ inline uint32_t Pair<Packing::kUint4>(uint32_t word, int i, uint32_t addend) {
  return Unsigned<Packing::kUint4>(NibblePair(word, i), i % 2 * 4, addend);
}

template <>
__device__ inline uint32_t Pair<Packing::kInt4>(uint32_t word, int i, uint32_t /*addend*/) {
  return Unsigned<Packing::kInt4>(NibblePair(word, i), i % 2 * 4, kDecoded<Packing::kInt4, -8>);
}

template <>
__device__ inline uint32_t Pair<Packing::kUint8>(uint32_t word, int i, uint32_t addend) {
  return Unsigned<Packing::kUint8>(BytePair(word, i), 0, addend);
}

template <>
__device__ inline uint32_t Pair<Packing::kInt8>(uint32_t word, int i, uint32_t /*addend*/) {
  return Unsigned<Packing::kInt8>(BytePair(word ^ 0x80808080, i), 0,
                                  kDecoded<Packing::kInt8, -128>);
}

template <>
__device__ inline uint32_t Pair<Packing::kFp8>(uint32_t word, int i, uint32_t /*addend*/) {
  // Moved into a bf16's fields, a code is 2¹²⁰ times too small, also when it is subnormal.
  const uint32_t magnitudes = word & 0x7f7f7f7f;
  const uint32_t small =
      MaskAndSet(word << (8 - 8 * i), 0x8000 * kBothHalves, BytePair(magnitudes, i) << 4);
  // Only NaN's magnitude carries into its byte's top bit, and sixteen ones are a NaN.
  const uint32_t nan_or_zero = Permute(magnitudes + 0x01010101, 0, i == 0 ? 0xaa88 : 0xbb99);
  return FmaBf16Pairs(small, kDecoded<Packing::kFp8, 1, 120>, nan_or_zero);
}

// One half of a `Pair`, widened.
template <Packing kPacking>
__device__ float Half(uint32_t pair, bool upper) {
  if constexpr (kPacking == Packing::kF16) {
    return FromF16(static_cast<uint16_t>(upper ? pair >> 16 : pair));
  } else {
    return AsFloat(upper ? pair & 0xffff0000 : pair << 16);
  }
}

// The pair of two words' lower or upper halves. An f32's upper half is its bf16, truncated.
__device__ inline uint32_t Halves(uint32_t first, uint32_t second, bool upper) {
  return Permute(first, second, upper ? 0x7632 : 0x5410);
}

// Element `i` of a chunk: a float's value, or a decoded code. `i` must be known when compiling.
template <Packing kPacking>
__device__ Sum<kPacking> Element(const Chunk& chunk, int i, uint32_t addend = 0) {
  if constexpr (kWidened<kPacking>) {
    return Element<Stored(kPacking)>(chunk, i);
  } else if constexpr (kPacking == Packing::kF64) {
    const int word = 2 * i;
    return AsDouble(chunk.words[word], chunk.words[word + 1]);
  } else if constexpr (kPacking == Packing::kF32) {
    return AsFloat(chunk.words[i]);
  } else {
    constexpr int kCount = kPairs<kPacking>;
    return Half<kPacking>(Pair<kPacking>(chunk.words[i / (2 * kCount)], i % kCount, addend),
                          i / kCount % 2);
  }
}

// An element of a float format, as it lies in memory.
template <Packing kPacking>
using InMemory = std::conditional_t<Bits(kPacking) == 16, uint16_t, Sum<Stored(kPacking)>>;

template <Packing kPacking>
__device__ Sum<kPacking> ValueOf(InMemory<kPacking> element) {
  if constexpr (Bits(kPacking) == 16) {
    return Half<Stored(kPacking)>(element, false);
  } else {
    return element;
  }
}

// Element `i` of an array in global memory: a float's value or a code's.
template <Packing kPacking>
__device__ Sum<kPacking> LoadElement(const void* array, int64_t i) {
  if constexpr (!IsQuantized(kPacking)) {
    return ValueOf<kPacking>(Load(static_cast<const InMemory<kPacking>*>(array) + i));
  } else {
    constexpr int kPerByte = kPerChunk<kPacking> / kChunkBytes;
    const uint8_t byte = Load(static_cast<const uint8_t*>(array) + i / kPerByte);
    const uint32_t code = byte >> (i % kPerByte * Bits(kPacking));
    return Half<kPacking>(Pair<kPacking>(code, 0), false) * kCodeScale<kPacking>;
  }
}

// f32, bf16 or f16, chosen at run time, which saves a kernel instance for each. Loading and
// widening are apart, so that many loads can be in flight before the first is used.
class AnyFloat {
 public:
  __device__ explicit AnyFloat(Type type) : type_(type) {}

  __device__ int bytes() const { return type_ == Type::kF32 ? 4 : 2; }

  __device__ const char* At(const void* array, int64_t i) const {
    return static_cast<const char*>(array) + i * bytes();
  }

  __device__ uint32_t LoadBits(const void* address) const {
    return type_ == Type::kF32 ? Load(static_cast<const uint32_t*>(address))
                               : Load(static_cast<const uint16_t*>(address));
  }

  __device__ float Widen(uint32_t bits) const {
    const float shifted = AsFloat(bits << (32 - 8 * bytes()));
    return type_ == Type::kF16 ? Half<Packing::kF16>(bits, false) : shifted;
  }

  __device__ float Read(const void* array, int64_t i) const {
    return Widen(LoadBits(At(array, i)));
  }

 private:
  Type type_;
};

// Calls `visit` with the problem's float format and the format of its `x`, as constants.
template <typename Visit>
void SelectFloats(const Problem& p, Visit visit) {
  Select<Packing::kF32, Packing::kF64, Packing::kBf16, Packing::kF16>(
      p.packing, "this kernel needs float weights", [&](auto packing) {
        constexpr Packing kPacking = decltype(packing)::value;
        Select<kPacking, Bits(kPacking) == 16 ? Packing::kF32 : kPacking>(
            static_cast<Packing>(p.x_type), "x must be f32 or have a's type",
            [&](auto x_packing) { visit(packing, x_packing); });
      });
}

// Calls `visit` with the packing of narrow floats that are summed in f64, and with the vectors of a
// pass, as constants. Two vectors are a complex one, which is worth an instance only on f32.
template <typename Visit>
void SelectWidened(const Problem& p, int vectors, Visit visit) {
  Select<Packing::kF32InF64, Packing::kBf16InF64, Packing::kF16InF64>(
      p.packing, "these weights are not summed in f64", [&](auto packing) {
        Select<1, Bits(decltype(packing)::value) == 32 ? 2 : 1>(
            vectors, "narrow weights with f64 sums take 1 vector a pass, or 2 in f32",
            [&](auto count) { visit(packing, count); });
      });
}

// Calls `visit` with the problem's format as a constant, if it is plain quantized or in `kFloats`.
template <Packing... kFloats, typename Visit>
void SelectQuantizedOr(const Problem& p, const char* problem, Visit visit) {
  Select<kFloats..., Packing::kInt8, Packing::kUint8, Packing::kInt4, Packing::kUint4,
         Packing::kFp8>(p.packing, problem, visit);
}

}  // namespace jax_gemv::cuda
