// Generated from jax_gemv/_weights/formats.py by `python tools/format_table.py`. Don't edit.
#pragma once

#include <string_view>

#include "common/format.h"

namespace jax_gemv {

struct NamedFormat {
  std::string_view name;
  Packing packing;
  Format format;
};

constexpr bool IsDeclared(Packing packing, int number, int low_bits, int high_bits) {
  return packing == Packing(number) && LowBits(packing) == low_bits &&
         HighBits(packing) == high_bits;
}

// clang-format off
static_assert(kPackings == 16);
static_assert(IsDeclared(Packing::kF32, 0, 32, 0));
static_assert(IsDeclared(Packing::kF64, 1, 64, 0));
static_assert(IsDeclared(Packing::kBf16, 2, 16, 0));
static_assert(IsDeclared(Packing::kF16, 3, 16, 0));
static_assert(IsDeclared(Packing::kInt8, 4, 8, 0));
static_assert(IsDeclared(Packing::kUint8, 5, 8, 0));
static_assert(IsDeclared(Packing::kInt4, 6, 4, 0));
static_assert(IsDeclared(Packing::kUint4, 7, 4, 0));
static_assert(IsDeclared(Packing::kFp8, 8, 8, 0));
static_assert(IsDeclared(Packing::kUint2, 9, 2, 0));
static_assert(IsDeclared(Packing::kUint3, 10, 2, 1));
static_assert(IsDeclared(Packing::kUint5, 11, 4, 1));
static_assert(IsDeclared(Packing::kUint6, 12, 4, 2));
static_assert(IsDeclared(Packing::kTable4, 13, 4, 0));
static_assert(IsDeclared(Packing::kFloats4, 14, 4, 0));
static_assert(IsDeclared(Packing::kUint1, 15, 1, 0));

// The table, unit, bias, span, subgroup, subscales, offsets and exponent scales, and any floats.
inline constexpr NamedFormat kFormats[] = {
    {"float32", Packing::kF32, {{}, 1, 0, 0, 0, Subscales::kNone, false, false, {}}},
    {"float64", Packing::kF64, {{}, 1, 0, 0, 0, Subscales::kNone, false, false, {}}},
    {"bfloat16", Packing::kBf16, {{}, 1, 0, 0, 0, Subscales::kNone, false, false, {}}},
    {"float16", Packing::kF16, {{}, 1, 0, 0, 0, Subscales::kNone, false, false, {}}},
    {"int8", Packing::kInt8, {{}, 1, 0, 0, 0, Subscales::kNone, false, false, {}}},
    {"uint8", Packing::kUint8, {{}, 1, 0, 0, 0, Subscales::kNone, true, false, {}}},
    {"int4", Packing::kInt4, {{}, 1, 8, 0, 0, Subscales::kNone, false, false, {}}},
    {"uint4", Packing::kUint4, {{}, 1, 0, 0, 0, Subscales::kNone, true, false, {}}},
    {"float8_e4m3fn", Packing::kFp8, {{}, 1, 0, 0, 0, Subscales::kNone, false, false, {}}},
    {"uint2", Packing::kUint2, {{}, 1, 0, 0, 0, Subscales::kNone, true, false, {}}},
    {"uint3", Packing::kUint3, {{}, 1, 0, 0, 0, Subscales::kNone, true, false, {}}},
    {"uint5", Packing::kUint5, {{}, 1, 0, 0, 0, Subscales::kNone, true, false, {}}},
    {"uint6", Packing::kUint6, {{}, 1, 0, 0, 0, Subscales::kNone, true, false, {}}},
    {"uint7", Packing::kUint8, {{}, 1, 0, 0, 0, Subscales::kNone, true, false, {}}},
    {"q5_0", Packing::kUint5, {{}, 1, 16, 32, 0, Subscales::kNone, false, false, {}}},
    {"q5_1", Packing::kUint5, {{}, 1, 0, 32, 0, Subscales::kNone, true, false, {}}},
    {"q2_k", Packing::kUint2, {{}, 1, 0, 256, 16, Subscales::kInt8, true, false, {}}},
    {"q3_k", Packing::kUint3, {{}, 1, 4, 256, 16, Subscales::kInt8, false, false, {}}},
    {"q4_k", Packing::kUint4, {{}, 1, 0, 256, 32, Subscales::kInt8, true, false, {}}},
    {"q5_k", Packing::kUint5, {{}, 1, 0, 256, 32, Subscales::kInt8, true, false, {}}},
    {"q6_k", Packing::kUint6, {{}, 1, 32, 256, 16, Subscales::kInt8, false, false, {}}},
    {"iq4_nl", Packing::kTable4,
     {{0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535}, 1, 0, 32, 0, Subscales::kNone, false, false, {}}},
    {"iq4_xs", Packing::kTable4,
     {{0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535}, 1, 0, 256, 32, Subscales::kInt8, false, false, {}}},
    {"mxfp4", Packing::kTable4,
     {{0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc}, 0.5, 0, 32, 0, Subscales::kNone, false, true, {}}},
    {"nvfp4", Packing::kTable4,
     {{0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc}, 0.5, 0, 0, 16, Subscales::kFp8, false, false, {}}},
    {"iq1_s", Packing::kTable4,
     {{0x01fff9f7, 0x00000907, 0x00000000, 0x00000000}, 0.125, 0, 256, 32, Subscales::kInt8, false, false, {}}},
    {"iq1_m", Packing::kTable4,
     {{0x01fff9f7, 0x00000907, 0x00000000, 0x00000000}, 0.125, 0, 256, 16, Subscales::kInt8, false, false, {}}},
    {"iq2_xxs", Packing::kTable4,
     {{0x002b1908, 0x00000000, 0x00d5e7f8, 0x00000000}, 0.125, 0, 256, 32, Subscales::kInt8, false, false, {}}},
    {"iq2_xs", Packing::kTable4,
     {{0x002b1908, 0x00000000, 0x00d5e7f8, 0x00000000}, 0.125, 0, 256, 16, Subscales::kInt8, false, false, {}}},
    {"iq2_s", Packing::kTable4,
     {{0x002b1908, 0x00000000, 0x00d5e7f8, 0x00000000}, 0.125, 0, 256, 16, Subscales::kInt8, false, false, {}}},
    {"iq3_xxs", Packing::kTable4,
     {{0x1c140c04, 0x3e342c24, 0xe4ecf4fc, 0xc2ccd4dc}, 0.25, 0, 256, 32, Subscales::kInt8, false, false, {}}},
    {"iq3_s", Packing::kTable4,
     {{0x07050301, 0x0f0d0b09, 0xf9fbfdff, 0xf1f3f5f7}, 1, 0, 256, 32, Subscales::kInt8, false, false, {}}},
    {"tq1_0", Packing::kUint2, {{}, 1, 1, 256, 0, Subscales::kNone, false, false, {}}},
    {"tq2_0", Packing::kUint2, {{}, 1, 1, 256, 0, Subscales::kNone, false, false, {}}},
    {"q2_0", Packing::kUint2, {{}, 1, 1, 64, 0, Subscales::kNone, false, false, {}}},
    {"q1_0", Packing::kUint1, {{}, 1, 0, 128, 0, Subscales::kNone, true, false, {}}},
    {"nf4", Packing::kFloats4,
     {{}, 1, 0, 0, 0, Subscales::kNone, false, false,
      {{-1.0F, -0.6961928F, -0.52507305F, -0.3949175F,
        -0.28444138F, -0.18477343F, -0.091050036F, 0.0F,
        0.0795803F, 0.1609302F, 0.2461123F, 0.33791524F,
        0.44070983F, 0.562617F, 0.72295684F, 1.0F},
       {{0xa030b100, 0x00713f4d, 0x3adde3ff, 0x00b3abb8},
        {0x326b3900, 0x007835a2, 0x0304cafa, 0x001307a4},
        {0xca063280, 0x00ba3d91, 0xad7c24a2, 0x803910e1},
        {0xbebfbfbf, 0x00bdbebe, 0x3e3e3e3d, 0x3f3f3f3e}}}}},
    {"bnb_fp4", Packing::kFloats4,
     {{}, 1, 0, 0, 0, Subscales::kNone, false, false,
      {{0.0F, 0.0052083335F, 0.6666667F, 1.0F,
        0.33333334F, 0.5F, 0.16666667F, 0.25F,
        -0.0F, -0.0052083335F, -0.6666667F, -1.0F,
        -0.33333334F, -0.5F, -0.16666667F, -0.25F},
       {{0x00abab00, 0x00ab00ab, 0x00abab00, 0x00ab00ab},
        {0x00aaaa00, 0x00aa00aa, 0x00aaaa00, 0x00aa00aa},
        {0x802aaa00, 0x802a00aa, 0x802aaa00, 0x802a00aa},
        {0x3f3f3b00, 0x3e3e3f3e, 0xbfbfbb80, 0xbebebfbe}}}}},
};
// clang-format on

}  // namespace jax_gemv
