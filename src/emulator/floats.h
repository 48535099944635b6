// The GPU's narrow float types, in portable C++.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "cuda/chunk.h"

namespace jax_gemv::cuda {

inline float AsFloat(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t AsBits(float value) { return std::bit_cast<uint32_t>(value); }
inline double AsDouble(uint32_t low, uint32_t high) {
  return std::bit_cast<double>(uint64_t{high} << 32 | low);
}

inline float FromBf16(uint16_t bits) { return AsFloat(uint32_t{bits} << 16); }

inline uint16_t ToBf16(float value) {
  if (std::isnan(value)) return 0x7fff;
  const uint32_t bits = AsBits(value);
  return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

inline float FromF16(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7fffU;
  const float value = magnitude < 0x0400   ? static_cast<float>(magnitude) * 0x1p-24F
                      : magnitude < 0x7c00 ? AsFloat(magnitude << 13) * 0x1p112F
                                           : AsFloat(magnitude << 13 | 0x7f800000);
  return AsFloat(AsBits(value) | (bits & 0x8000U) << 16);
}

inline uint16_t ToF16(float value) {
  if (std::isnan(value)) return 0x7fff;
  const float magnitude = std::fabs(value);
  uint32_t bits = 0x7c00;
  if (magnitude < 0x1p-14F) {
    bits = static_cast<uint32_t>(std::nearbyint(magnitude * 0x1p24F));
  } else if (magnitude < 0x1p16F) {
    const uint32_t wide = AsBits(magnitude * 0x1p-112F);
    bits = (wide + 0xfff + (wide >> 13 & 1)) >> 13;
  }
  return static_cast<uint16_t>(bits | (AsBits(value) >> 16 & 0x8000));
}

// To nearest, and ties away from zero.
inline uint32_t ToTf32(float value) {
  return std::isnan(value) ? 0x7fffe000 : (AsBits(value) + 0x1000) & kTf32Bits;
}

}  // namespace jax_gemv::cuda
