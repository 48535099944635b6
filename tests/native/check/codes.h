// A quantized matrix's weights, one at a time and by plain arithmetic, from the documented layout.
#pragma once

#include <cmath>
#include <cstdint>

#include "array.h"
#include "common/problem.h"

namespace jax_gemv::check {

struct Codes {
  // Weight i, and what the bound by groups takes for its size: for narrow codes, one that is as
  // large as the largest of a group is likely to be.
  void Weight(const Problem& p, int64_t i, double& weight, double& size) const {
    const int64_t span = i / p.group_size;
    double scale =
        p.format.unit *
        (p.format.exponent_scales ? std::ldexp(1, Byte(p.scales, span) - 127) : scales->Get(span));
    double offset = p.format.has_offsets ? offsets->Get(span) : 0;
    if (p.format.subscales != Subscales::kNone) {
      const int64_t at = i / p.format.subgroup * (p.format.has_offsets ? 2 : 1);
      const int subscale = Byte(p.subscales, at);
      scale *= p.format.subscales == Subscales::kFp8 ? Fp8(subscale) : Signed(subscale);
      if (p.format.has_offsets) offset *= Signed(Byte(p.subscales, at + 1));
      scale = static_cast<float>(scale);
      offset = static_cast<float>(offset);
    }
    const double value = CodeValue(p, i);
    const double least = Bits(p.packing) < 8 ? 1 << (Bits(p.packing) - 1) : 0;
    weight = (fuses ? scale * value : static_cast<float>(scale * value)) + offset;
    size = std::abs(scale) * std::max(std::abs(value), least) + std::abs(offset);
  }

  Array* scales = nullptr;
  Array* offsets = nullptr;
  bool fuses = true;  // Whether the kernels can add the offset before they round.

 private:
  static int Byte(const void* array, int64_t i) { return static_cast<const uint8_t*>(array)[i]; }
  static int Signed(int byte) { return byte < 128 ? byte : byte - 256; }
  static double Fp8(int byte) { return byte % 128 == 0x7f ? NAN : kFp8.Finite(byte); }

  static int Field(const void* plane, int bits, int64_t i) {
    if (bits == 0 || bits == 8) return bits == 0 ? 0 : Byte(plane, i);
    const int64_t within = i % (32 / bits);
    const int64_t bit = i / (32 / bits) * 32 + within % 8 * 4 + within / 8 * bits;
    return (Byte(plane, bit / 8) >> bit % 8) % (1 << bits);
  }

  static double CodeValue(const Problem& p, int64_t i) {
    const int low_bits = LowBits(p.packing);
    const int code =
        Field(p.a, low_bits, i) + (Field(p.high_bits, HighBits(p.packing), i) << low_bits);
    if (p.packing == Packing::kFp8) return Fp8(code);
    if (p.packing == Packing::kInt8) return Signed(code);
    if (p.packing == Packing::kTable4) return Signed(Byte(p.format.table, code));
    if (p.packing == Packing::kFloats4) return p.format.floats.values[code];
    return code - p.format.bias;
  }
};

}  // namespace jax_gemv::check
