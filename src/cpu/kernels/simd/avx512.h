// The operations of simd.h for AVX-512.
#pragma once

#include "cpu/kernels/vector.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

JAX_GEMV_INLINE Floats Fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

JAX_GEMV_INLINE Vec<double> Fma(Vec<double> a, Vec<double> b, Vec<double> c) {
  return _mm512_fmadd_pd(a, b, c);
}

// The masked forms compile to the plain instructions, whose intrinsics draw a false warning from
// GCC 12.
inline constexpr __mmask16 kAllLanes = 0xffff;

template <typename T>
JAX_GEMV_INLINE Ints Extend(const void* from) {
  if constexpr (std::is_same_v<T, int8_t>) {
    return Ints(_mm512_maskz_cvtepi8_epi32(kAllLanes, Load<__m128i>(from)));
  } else if constexpr (std::is_same_v<T, uint8_t>) {
    return Ints(_mm512_maskz_cvtepu8_epi32(kAllLanes, Load<__m128i>(from)));
  } else {
    return Ints(_mm512_maskz_cvtepu16_epi32(kAllLanes, Load<__m256i>(from)));
  }
}

JAX_GEMV_INLINE Halves ExtendToHalves(const void* from) {
  return Halves(_mm256_cvtepi8_epi16(Load<__m128i>(from)));
}

JAX_GEMV_INLINE Floats FromF16(Halves bits) {
  return _mm512_maskz_cvtph_ps(kAllLanes, __m256i(bits));
}

JAX_GEMV_INLINE Vec<double> ToDoubles(HalfOfFloats values) {
  return _mm512_maskz_cvtps_pd(0xff, values);
}

JAX_GEMV_INLINE Ints Round(Floats values) {
  return Ints(_mm512_maskz_cvtps_epi32(kAllLanes, values));
}

template <int kChoices>
JAX_GEMV_INLINE Floats Pick(const float* from, Ints lanes) {
  return _mm512_maskz_permutexvar_ps(kAllLanes, __m512i(lanes), Load<Floats>(from));
}

template <int kBytes>
JAX_GEMV_INLINE Words LoadRepeated(const void* from) {
  if constexpr (kBytes == 8) {
    return Words(Splat(Load<uint64_t>(from)));
  } else if constexpr (kBytes == 16) {
    return Words(_mm512_maskz_broadcast_i32x4(kAllLanes, Load<__m128i>(from)));
  } else {
    return Words(_mm512_maskz_broadcast_i32x8(kAllLanes, Load<__m256i>(from)));
  }
}

JAX_GEMV_INLINE Floats LoadPieces(const float* from, int64_t stride) {
  __m512i pieces = _mm512_maskz_broadcast_i32x4(kAllLanes, Load<__m128i>(from));
  JAX_GEMV_UNROLL
  for (int i = 1; i < 4; ++i) {
    pieces = _mm512_mask_broadcast_i32x4(pieces, 0xf << 4 * i, Load<__m128i>(from + i * stride));
  }
  return Floats(pieces);
}

JAX_GEMV_INLINE Words LookUp(Words table, Words at) {
  return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(at)));
}

JAX_GEMV_INLINE Bytes16 LookUp(Bytes16 table, Bytes16 at) {
  return Bytes16(_mm_shuffle_epi8(__m128i(table), __m128i(at)));
}

JAX_GEMV_INLINE Ints PickOrder(Ints lanes) { return lanes; }

JAX_GEMV_INLINE Pairs PairDots(Words u, Words s) {
  return Pairs(_mm512_maddubs_epi16(__m512i(u), __m512i(s)));
}

JAX_GEMV_INLINE Words WordDots(Pairs a, Pairs b) {
  return Words(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

#ifdef JAX_GEMV_VNNI

JAX_GEMV_INLINE Words AddByteDots(Words sums, Words u, Words s) {
  return Words(_mm512_dpbusd_epi32(__m512i(sums), __m512i(u), __m512i(s)));
}

JAX_GEMV_INLINE Words AddWordDots(Words sums, Pairs a, Pairs b) {
  return Words(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}

#endif

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
