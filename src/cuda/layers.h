// Which formats are layered, and the constants with which the kernels decode them.
//
// A plain format is one array of 4-bit or 8-bit codes with one float scale for each group. A
// layered one has more to it: codes in two planes or of under 4 bits, a table, or subscales. It has
// kernel instances of its own, which read at run time whatever differs among the formats of one
// packing.
#pragma once

#include <bit>
#include <cstdint>

#include "common/format_table.h"
#include "common/problem.h"

namespace jax_gemv::cuda {

// A byte at the bottom of a bf16 counts in steps of 2⁻¹³³, through the subnormals and beyond, so a
// mask and one multiply-add decode it exactly. No bf16 is as large as 2¹³³, so decoded codes stay
// this many times too small, and kernels make up for that later. Where there may be offsets, the
// factor is negative and exceeds every code, which `Centered` (formats.h) needs.
JAX_GEMV_SHARED constexpr float CodeScale(Packing packing) {
  if (!IsQuantized(packing) || packing == Packing::kFloats4) return 1;
  if (!MayHaveOffsets(packing)) return 64;
  return Bits(packing) == 8 ? -256 : -64;
}

inline constexpr uint32_t kBothHalves = 0x00010001;

// Kernels decode a value as the sum of so many bf16. Three hold any f32.
JAX_GEMV_SHARED constexpr int ValueTerms(Packing packing) {
  return packing == Packing::kFloats4 ? 3 : 1;
}

constexpr bool IsLayered(Packing packing, const Format& format) {
  const Value value = TraitsOf(packing).value;
  return value == Value::kBiased || value == Value::kFromTable || value == Value::kFromFloats ||
         format.subscales != Subscales::kNone || format.exponent_scales || format.unit != 1;
}

// What some layered format of a packing has. Its instances leave out the code for the rest.
struct Needs {
  bool offsets = false;
  bool half_blocks = false;  // Groups of 16.
  bool half_block_offsets = false;
  bool fp8_subscales = false;
  bool exponent_scales = false;
  bool unit = false;
};

constexpr Needs NeedsOf(Packing packing) {
  Needs needs;
  for (const auto& [name, its_packing, format] : kFormats) {
    if (its_packing != packing || !IsLayered(packing, format)) continue;
    needs.offsets |= format.has_offsets;
    needs.half_blocks |= format.subgroup == kBlock / 2;
    needs.half_block_offsets |= format.has_offsets && format.subgroup == kBlock / 2;
    needs.fp8_subscales |= format.subscales == Subscales::kFp8;
    needs.exponent_scales |= format.exponent_scales;
    needs.unit |= format.unit != 1;
  }
  return needs;
}

// As a kernel's argument, these take no registers.
struct Layers {
  Layers() = default;

  explicit Layers(const Problem& p)
      : scale_bytes(p.scale_bytes()),
        subscale_bytes(static_cast<uint32_t>(p.subscale_bytes(kBlock))),
        to_offsets(reinterpret_cast<intptr_t>(p.offsets) - reinterpret_cast<intptr_t>(p.scales)) {
    for (int i = 0; i < 4; ++i) table[i] = p.format.table[i] ^ 0x80808080;
    for (int code = 0; code < 16; ++code) {
      float rest = p.format.floats.values[code];
      for (auto& [low, high] : terms) {
        const uint32_t term = std::bit_cast<uint32_t>(rest) & 0xffff0000;
        rest -= std::bit_cast<float>(term);
        low[code / 4] |= (term >> 16 & 0xff) << code % 4 * 8;
        high[code / 4] |= term >> 24 << code % 4 * 8;
      }
    }
    const int bias = TraitsOf(p.packing).value == Value::kFromTable ? 128 : p.format.bias;
    const float scaled = static_cast<float>(-bias) / CodeScale(p.packing);
    addend = (std::bit_cast<uint32_t>(scaled) >> 16) * kBothHalves;
    if (p.format.subgroup == kBlock) order = p.format.has_offsets ? 0x1010 : 0x4040;
    if (p.format.subgroup == kBlock / 2) order = p.format.has_offsets ? 0x3210 : 0x4140;
  }

  uint32_t table[4] = {};        // Each entry plus 128.
  uint32_t terms[3][2][4] = {};  // For a table of floats: each term's low and high bytes.
  uint32_t addend = 0;           // A pair of bf16, which takes the bias off two decoded codes.
  uint32_t scale_bytes = 0;
  uint32_t subscale_bytes = 0;  // Of one block.
  // Picks, for `Permute`, the subscale and the suboffset of each half of a block. Byte 4 is a 1.
  uint32_t order = 0x4444;
  intptr_t to_offsets = 0;  // From a scale to its offset.
};

}  // namespace jax_gemv::cuda
