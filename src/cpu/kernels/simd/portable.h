// The operations of simd.h for any processor, but for those of the integer methods.
#pragma once

#include "cpu/kernels/vector.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

// The compiler fuses this where the processor can.
template <typename V>
JAX_GEMV_INLINE V Fma(V a, V b, V c) {
  return a * b + c;
}

JAX_GEMV_INLINE Vec<double> ToDoubles(HalfOfFloats values) {
  return __builtin_convertvector(values, Vec<double>);
}

JAX_GEMV_INLINE Floats LoadPieces(const float* from, int64_t /*stride*/) {
  return Load<Floats>(from);
}

// Repeats each of the first elements until it fills a 32-bit lane. GCC turns
// `__builtin_convertvector` on narrow integers into scalar code, but not this.
template <typename T>
JAX_GEMV_INLINE Words Repeat(Vec<T> elements) {
  const Vec<T> twice = Shuffle<Zip<0> >(elements, elements);
  if constexpr (sizeof(T) == 1) {
    return Repeat<uint16_t>(Vec<uint16_t>(twice));
  } else {
    return Words(twice);
  }
}

template <typename T>
JAX_GEMV_INLINE Ints Extend(const void* from) {
  using Bits = std::conditional_t<sizeof(T) == 1, uint32_t, uint64_t>;
  const Words repeated = Repeat<T>(Vec<T>(Vec<Bits>{Load<Bits>(from)}));
  constexpr int kShift = 32 - 8 * sizeof(T);
  return std::is_signed_v<T> ? Ints(repeated) >> kShift : Ints(repeated >> kShift);
}

JAX_GEMV_INLINE Halves ExtendToHalves(const void* from) {
  const auto bytes = Vec<uint8_t>(Words{Load<uint32_t>(from)});
  const Vec<int16_t> extended = Vec<int16_t>(Shuffle<Zip<0> >(bytes, bytes)) >> 8;
  return Load<Halves>(&extended);
}

JAX_GEMV_INLINE Floats FromF16(Halves halves) {
  const Ints bits = Extend<uint16_t>(&halves);
  const Ints magnitude = bits & 0x7fff;
  constexpr int kExponentGap = (127 - 15) << 23;
  const Ints normal = (magnitude << 13) + kExponentGap + ((magnitude >= 0x7c00) & kExponentGap);
  const Ints subnormal = Ints(ToFloats(magnitude) * 0x1p-24F);
  return Floats(Words(magnitude < 0x400 ? subnormal : normal) | Words(bits ^ magnitude) << 16);
}

JAX_GEMV_INLINE Bytes16 LookUp(Bytes16 table, Bytes16 at) {
#ifdef __clang__
  return __builtin_shufflevector(table, at);
#else
  return __builtin_shuffle(table, at);
#endif
}

JAX_GEMV_INLINE Words LookUp(Words table, Words at) {
  return Words(LookUp(Bytes16(table), Bytes16(at)));
}

template <int kBytes>
JAX_GEMV_INLINE Words LoadRepeated(const void* from) {
  return kBytes == 8 ? Words(Splat(Load<uint64_t>(from))) : Load<Words>(from);
}

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
