// The operations of simd.h for AVX2.
#pragma once

#include "cpu/kernels/vector.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

JAX_GEMV_INLINE Floats Fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

JAX_GEMV_INLINE Vec<double> Fma(Vec<double> a, Vec<double> b, Vec<double> c) {
  return _mm256_fmadd_pd(a, b, c);
}

template <typename T>
JAX_GEMV_INLINE Ints Extend(const void* from) {
  if constexpr (std::is_same_v<T, int8_t>) {
    return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
  } else if constexpr (std::is_same_v<T, uint8_t>) {
    return Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
  } else {
    return Ints(_mm256_cvtepu16_epi32(Load<__m128i>(from)));
  }
}

JAX_GEMV_INLINE Halves ExtendToHalves(const void* from) {
  return Halves(_mm_cvtepi8_epi16(_mm_loadu_si64(from)));
}

JAX_GEMV_INLINE Floats FromF16(Halves bits) { return _mm256_cvtph_ps(__m128i(bits)); }

JAX_GEMV_INLINE Vec<double> ToDoubles(HalfOfFloats values) { return _mm256_cvtps_pd(values); }

JAX_GEMV_INLINE Ints Round(Floats values) { return Ints(_mm256_cvtps_epi32(values)); }

template <int kChoices>
JAX_GEMV_INLINE Floats Pick(const float* from, Ints lanes) {
  if (kChoices > 4) return _mm256_permutevar8x32_ps(Load<Floats>(from), __m256i(lanes));
  return _mm256_permutevar_ps(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(from)),
                              __m256i(lanes));
}

template <int kBytes>
JAX_GEMV_INLINE Words LoadRepeated(const void* from) {
  if (kBytes == 8) return Words(Splat(Load<uint64_t>(from)));
  return Words(_mm256_broadcastsi128_si256(Load<__m128i>(from)));
}

JAX_GEMV_INLINE Floats LoadPieces(const float* from, int64_t stride) {
  return _mm256_loadu2_m128(from + stride, from);
}

JAX_GEMV_INLINE Words LookUp(Words table, Words at) {
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(at)));
}

JAX_GEMV_INLINE Pairs PairDots(Words u, Words s) {
  return Pairs(_mm256_maddubs_epi16(__m256i(u), __m256i(s)));
}

JAX_GEMV_INLINE Words WordDots(Pairs a, Pairs b) {
  return Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

JAX_GEMV_INLINE Bytes16 LookUp(Bytes16 table, Bytes16 at) {
  return Bytes16(_mm_shuffle_epi8(__m128i(table), __m128i(at)));
}

JAX_GEMV_INLINE Ints PickOrder(Ints lanes) { return lanes; }

#ifdef JAX_GEMV_VNNI

JAX_GEMV_INLINE Words AddByteDots(Words sums, Words u, Words s) {
  return Words(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(u), __m256i(s)));
}

JAX_GEMV_INLINE Words AddWordDots(Words sums, Pairs a, Pairs b) {
  return Words(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
}

#endif

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
