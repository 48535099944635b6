// Turns stored bits into numbers: one decoder for each quantized format, and the float types.
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/problem.h"
#include "cuda/plan.h"
#include "platform.h"

namespace jax_gemv::cuda {

template <Format kFormat>
using Sum = std::conditional_t<kFormat == Format::kF64, double, float>;

template <Format kFormat>
inline constexpr int kPerChunk = 8 * kChunkBytes / Bits(kFormat);

// Pairs of weights in a word, for the formats of 16 bits and fewer.
template <Format kFormat>
inline constexpr int kPairs = 16 / Bits(kFormat);

inline constexpr uint32_t kBothHalves = 0x00010001;
inline constexpr uint32_t kBf16One = 0x3f80 * kBothHalves;
inline constexpr uint32_t kBf16MinusOne = 0xbf80 * kBothHalves;
inline constexpr uint32_t kBf16Of128 = 0x4300 * kBothHalves;  // Its last seven bits count in ones.

// A decoder takes the codes at the bottom of a word's two halves, ignores the other bits, and
// gives them as a pair of bf16, which holds every code exactly.
template <Format kFormat>
__device__ uint32_t Decode(uint32_t word);

template <>
__device__ inline uint32_t Decode<Format::kUint4>(uint32_t word) {
  constexpr uint32_t kMinus128 = 0xc300 * kBothHalves;
  return FmaBf16Pairs(MaskAndSet(word, 0xf * kBothHalves, kBf16Of128), kBf16One, kMinus128);
}

template <>
__device__ inline uint32_t Decode<Format::kInt4>(uint32_t word) {
  constexpr uint32_t kMinus136 = 0xc308 * kBothHalves;
  return FmaBf16Pairs(MaskAndSet(word, 0xf * kBothHalves, kBf16Of128), kBf16One, kMinus136);
}

template <>
__device__ inline uint32_t Decode<Format::kInt8>(uint32_t word) {
  // The sign bit lands on the exponent's last bit, and makes 256 of 128.
  const uint32_t rest = MaskAndSet(word, 0x7f * kBothHalves, kBf16Of128);
  const uint32_t sign = MaskAndSet(word, 0x80 * kBothHalves, kBf16Of128);
  return FmaBf16Pairs(sign, kBf16MinusOne, rest);
}

template <>
__device__ inline uint32_t Decode<Format::kUint8>(uint32_t word) {
  return FmaBf16Pairs(Decode<Format::kInt8>(word ^ (0x80 * kBothHalves)), kBf16One, kBf16Of128);
}

template <>
__device__ inline uint32_t Decode<Format::kFp8>(uint32_t word) {
  // Moved into a bf16's fields, a code is 2¹²⁰ times too small, also when it is subnormal.
  constexpr uint32_t kTwoToThe120 = 0x7b80 * kBothHalves;
  const uint32_t magnitude = word & (0x7f * kBothHalves);
  const uint32_t small = MaskAndSet(word << 8, 0x8000 * kBothHalves, magnitude << 4);
  // Only NaN's magnitude carries into the byte's top bit, and sixteen ones are a NaN.
  const uint32_t nan_or_zero = Permute(magnitude + kBothHalves, 0, 0xaa88);
  return FmaBf16Pairs(small, kTwoToThe120, nan_or_zero);
}

// Weights `pair` and `pair + kPairs` of a word: as f16 for that format, else as bf16.
template <Format kFormat>
__device__ uint32_t Pair(uint32_t word, int pair) {
  if constexpr (IsQuantized(kFormat)) {
    return Decode<kFormat>(word >> (pair * Bits(kFormat)));
  } else {
    return word;
  }
}

// One half of a `Pair`, widened.
template <Format kFormat>
__device__ float Half(uint32_t pair, bool upper) {
  if constexpr (kFormat == Format::kF16) {
    return FromF16(static_cast<uint16_t>(upper ? pair >> 16 : pair));
  } else {
    return AsFloat(upper ? pair & 0xffff0000 : pair << 16);
  }
}

// The pair of two words' lower or upper halves. An f32's upper half is its bf16, truncated.
__device__ inline uint32_t Halves(uint32_t first, uint32_t second, bool upper) {
  return Permute(first, second, upper ? 0x7632 : 0x5410);
}

// Element `i` of a chunk: a float's value or a code's. `i` must be known when compiling.
template <Format kFormat>
__device__ Sum<kFormat> Element(const Chunk& chunk, int i) {
  if constexpr (kFormat == Format::kF64) {
    const int word = 2 * i;
    return AsDouble(chunk.words[word], chunk.words[word + 1]);
  } else if constexpr (kFormat == Format::kF32) {
    return AsFloat(chunk.words[i]);
  } else {
    constexpr int kCount = kPairs<kFormat>;
    return Half<kFormat>(Pair<kFormat>(chunk.words[i / (2 * kCount)], i % kCount), i / kCount % 2);
  }
}

// An element of a float format, as it lies in memory.
template <Format kFormat>
using Stored = std::conditional_t<Bits(kFormat) == 16, uint16_t, Sum<kFormat>>;

template <Format kFormat>
__device__ Sum<kFormat> ValueOf(Stored<kFormat> element) {
  if constexpr (Bits(kFormat) == 16) {
    return Half<kFormat>(element, false);
  } else {
    return element;
  }
}

// Element `i` of an array in global memory: a float's value or a code's.
template <Format kFormat>
__device__ Sum<kFormat> LoadElement(const void* array, int64_t i) {
  if constexpr (!IsQuantized(kFormat)) {
    return ValueOf<kFormat>(Load(static_cast<const Stored<kFormat>*>(array) + i));
  } else {
    constexpr int kPerByte = 8 / Bits(kFormat);
    const uint8_t byte = Load(static_cast<const uint8_t*>(array) + i / kPerByte);
    return Half<kFormat>(Pair<kFormat>(byte, static_cast<int>(i % kPerByte)), false);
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
    return type_ == Type::kF16 ? Half<Format::kF16>(bits, false) : shifted;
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
  Select<Format::kF32, Format::kF64, Format::kBf16, Format::kF16>(
      p.format, "this kernel needs float weights", [&](auto format) {
        constexpr Format kFormat = decltype(format)::value;
        Select<kFormat, Bits(kFormat) == 16 ? Format::kF32 : kFormat>(
            static_cast<Format>(p.x_type), "x must be f32 or have a's type",
            [&](auto x_format) { visit(format, x_format); });
      });
}

// Calls `visit` with the problem's format as a constant, if it is quantized or in `kFloats`.
template <Format... kFloats, typename Visit>
void SelectQuantizedOr(const Problem& p, const char* problem, Visit visit) {
  Select<kFloats..., Format::kInt8, Format::kUint8, Format::kInt4, Format::kUint4, Format::kFp8>(
      p.format, problem, visit);
}

}  // namespace jax_gemv::cuda
