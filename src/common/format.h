// What kernels know of a weight format: its packing, for which they are compiled, and its other
// traits, which they read at run time. jax_gemv/_weights/formats.py declares both, and
// format_table.h is generated from it.
//
//   weight = unit · scale · subscale · value(code) + offset · suboffset
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define JAX_GEMV_SHARED __host__ __device__ __forceinline__
#else
#define JAX_GEMV_SHARED inline
#endif

namespace jax_gemv {

enum class Type : uint8_t { kF32, kF64, kBf16, kF16 };

JAX_GEMV_SHARED constexpr int Bytes(Type type) {
  return type == Type::kF64 ? 8 : type == Type::kF32 ? 4 : 2;
}

// A quantized row is padded to whole blocks of this many codes.
inline constexpr int kBlock = 32;

// How weights or codes lie in memory. The float packings have the values of their `Type`.
//
// In a plane of 4 bits, byte j holds code 2j in its low nibble and code 2j + 1 in its high one, so
// a little-endian word is an octet of codes. In a plane of b = 2 or 1 bits, a word holds 4 / b
// octets, and `word >> b · o & mask · 0x11111111` is octet o in that same layout.
enum class Packing : uint8_t {
  kF32,
  kF64,
  kBf16,
  kF16,
  kInt8,  // Two's complement.
  kUint8,
  kInt4,  // A nibble holds code + 8.
  kUint4,
  kFp8,  // float8_e4m3fn.
  kUint2,
  kUint3,
  kUint5,
  kUint6,
  kTable4,
  kFloats4,
  kUint1,
  // No format has these. They are the narrow floats again, for kernels that sum them in f64.
  kF32InF64,
  kBf16InF64,
  kF16InF64,
};

inline constexpr int kPackings = 16;  // Those of formats.
inline constexpr int kAllPackings = 19;

// What a stored code stands for.
enum class Value : uint8_t {
  kWeight,     // It is the weight itself, with no scale.
  kSigned,     // A signed integer.
  kAffine,     // An unsigned integer, and there are always offsets.
  kBiased,     // An unsigned integer less `Format::bias`. Some formats have offsets.
  kFloat8,     // A float8_e4m3fn.
  kFromTable,  // An entry of `Format::table`.
  kFromFloats  // An entry of `Format::floats`.
};

struct PackingTraits {
  int low_bits;   // Of each weight, in `Problem::a`.
  int high_bits;  // The rest, in `Problem::high_bits`.
  Value value;
  Type sum_type;  // That of the kernels which are compiled for it.
};

// A function, since device code can't index a table on the host.
JAX_GEMV_SHARED constexpr PackingTraits TraitsOf(Packing packing) {
  // NOLINTBEGIN(bugprone-branch-clone): it is a table.
  // clang-format off
  switch (packing) {
    case Packing::kF32:    return {32, 0, Value::kWeight,    Type::kF32};
    case Packing::kF64:    return {64, 0, Value::kWeight,    Type::kF64};
    case Packing::kBf16:   return {16, 0, Value::kWeight,    Type::kF32};
    case Packing::kF16:    return {16, 0, Value::kWeight,    Type::kF32};
    case Packing::kInt8:   return { 8, 0, Value::kSigned,    Type::kF32};
    case Packing::kUint8:  return { 8, 0, Value::kAffine,    Type::kF32};
    case Packing::kInt4:   return { 4, 0, Value::kSigned,    Type::kF32};
    case Packing::kUint4:  return { 4, 0, Value::kAffine,    Type::kF32};
    case Packing::kFp8:    return { 8, 0, Value::kFloat8,    Type::kF32};
    case Packing::kUint2:  return { 2, 0, Value::kBiased,    Type::kF32};
    case Packing::kUint3:  return { 2, 1, Value::kBiased,    Type::kF32};
    case Packing::kUint5:  return { 4, 1, Value::kBiased,    Type::kF32};
    case Packing::kUint6:  return { 4, 2, Value::kBiased,    Type::kF32};
    case Packing::kTable4: return { 4, 0, Value::kFromTable, Type::kF32};
    case Packing::kFloats4: return {4, 0, Value::kFromFloats, Type::kF32};
    case Packing::kUint1:  return { 1, 0, Value::kBiased,    Type::kF32};
    case Packing::kF32InF64:  return {32, 0, Value::kWeight, Type::kF64};
    case Packing::kBf16InF64: return {16, 0, Value::kWeight, Type::kF64};
    case Packing::kF16InF64:  return {16, 0, Value::kWeight, Type::kF64};
  }
  // clang-format on
  // NOLINTEND(bugprone-branch-clone)
  return {};
}

JAX_GEMV_SHARED constexpr int LowBits(Packing packing) { return TraitsOf(packing).low_bits; }
JAX_GEMV_SHARED constexpr int HighBits(Packing packing) { return TraitsOf(packing).high_bits; }
JAX_GEMV_SHARED constexpr int Bits(Packing packing) { return LowBits(packing) + HighBits(packing); }

JAX_GEMV_SHARED constexpr bool IsQuantized(Packing packing) {
  return TraitsOf(packing).value != Value::kWeight;
}

JAX_GEMV_SHARED constexpr bool HasIntegerValues(Packing packing) {
  const Value value = TraitsOf(packing).value;
  return value != Value::kWeight && value != Value::kFloat8 && value != Value::kFromFloats;
}

// The packing whose kernels sum this one's weights in f64. Without any, it is the same.
JAX_GEMV_SHARED constexpr Packing InF64(Packing packing) {
  return packing == Packing::kF32    ? Packing::kF32InF64
         : packing == Packing::kBf16 ? Packing::kBf16InF64
         : packing == Packing::kF16  ? Packing::kF16InF64
                                     : packing;
}

// The inverse of `InF64`.
JAX_GEMV_SHARED constexpr Packing Stored(Packing packing) {
  return packing == Packing::kF32InF64    ? Packing::kF32
         : packing == Packing::kBf16InF64 ? Packing::kBf16
         : packing == Packing::kF16InF64  ? Packing::kF16
                                          : packing;
}

// Whether every format with this packing has offsets.
JAX_GEMV_SHARED constexpr bool HasOffsets(Packing packing) {
  return TraitsOf(packing).value == Value::kAffine;
}

// Whether any has. `Format::has_offsets` then tells which.
JAX_GEMV_SHARED constexpr bool MayHaveOffsets(Packing packing) {
  return HasOffsets(packing) || TraitsOf(packing).value == Value::kBiased;
}

enum class Subscales : uint8_t { kNone, kInt8, kFp8 };

struct FloatTable {
  float values[16];
  uint32_t bytes[4][4];  // Row i has byte i of each value, for instructions that look up bytes.
};

// The traits in which formats of one packing differ.
struct Format {
  uint32_t table[4];  // For `Value::kFromTable`: 16 signed bytes, little-endian. Else zeros.
  float unit;         // A power of two.
  int32_t bias;      // What makes a code of under 8 bits unsigned. It is 0 where there are offsets.
  int32_t span;      // The weights under one scale, or 0 if the format leaves that open.
  int32_t subgroup;  // The weights under one subscale: 16 or 32, or 0 if there are none.
  Subscales subscales;
  bool has_offsets;
  bool exponent_scales;  // Whether a scale is a byte e that stands for 2^(e − 127).
  FloatTable floats;     // For `Value::kFromFloats`.
};

}  // namespace jax_gemv
