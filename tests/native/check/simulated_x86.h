// The AVX-512 and VNNI intrinsics of kernels/simd, lane by lane, so that any processor with AVX2
// can run those instruction sets' source. The compiler splits the other 64-byte operations by
// itself.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace jax_gemv::cpu::JAX_GEMV_ISA {

template <typename T, int kLanes>
struct LanesOf {
  using Type [[gnu::vector_size(kLanes * sizeof(T))]] = T;
};

template <typename T, int kLanes = 16>
using Lanes = typename LanesOf<T, kLanes>::Type;

template <typename T, typename Lane>
[[gnu::always_inline]] inline Lanes<T> Masked(__mmask16 mask, Lane lane) {
  Lanes<T> result{};
  for (int i = 0; i < 16; ++i) result[i] = mask >> i & 1 ? lane(i) : 0;
  return result;
}

// Each hides the real one from the code in this namespace.
// NOLINTBEGIN(bugprone-reserved-identifier)

[[gnu::noinline]] inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

[[gnu::noinline]] inline __m512d _mm512_fmadd_pd(__m512d a, __m512d b, __m512d c) {
  for (int i = 0; i < 8; ++i) c[i] = __builtin_fma(a[i], b[i], c[i]);
  return c;
}

[[gnu::noinline]] inline __m512d _mm512_maskz_cvtps_pd(__mmask8 mask, __m256 a) {
  __m512d result{};
  for (int i = 0; i < 8; ++i) result[i] = mask >> i & 1 ? a[i] : 0;
  return result;
}

[[gnu::noinline]] inline __m512i _mm512_maskz_cvtepi8_epi32(__mmask16 mask, __m128i a) {
  return __m512i(Masked<int32_t>(mask, [&](int i) { return Lanes<int8_t>(a)[i]; }));
}

[[gnu::noinline]] inline __m512i _mm512_maskz_cvtepu8_epi32(__mmask16 mask, __m128i a) {
  return __m512i(Masked<int32_t>(mask, [&](int i) { return Lanes<uint8_t>(a)[i]; }));
}

[[gnu::noinline]] inline __m512i _mm512_maskz_cvtepu16_epi32(__mmask16 mask, __m256i a) {
  return __m512i(Masked<int32_t>(mask, [&](int i) { return Lanes<uint16_t>(a)[i]; }));
}

[[gnu::noinline]] inline __m512 _mm512_maskz_cvtph_ps(__mmask16 mask, __m256i a) {
  return Masked<float>(mask, [&](int i) { return _cvtsh_ss(Lanes<uint16_t>(a)[i]); });
}

[[gnu::noinline]] inline __m512i _mm512_maskz_cvtps_epi32(__mmask16 mask, __m512 a) {
  return __m512i(Masked<int32_t>(mask, [&](int i) { return _mm_cvtss_si32(_mm_set_ss(a[i])); }));
}

[[gnu::noinline]] inline __m512 _mm512_maskz_permutexvar_ps(__mmask16 mask, __m512i at, __m512 a) {
  return Masked<float>(mask, [&](int i) { return a[Lanes<int32_t>(at)[i] & 15]; });
}

[[gnu::noinline]] inline __m512i _mm512_maskz_broadcast_i32x4(__mmask16 mask, __m128i a) {
  return __m512i(Masked<int32_t>(mask, [&](int i) { return Lanes<int32_t, 4>(a)[i % 4]; }));
}

[[gnu::noinline]] inline __m512i _mm512_mask_broadcast_i32x4(__m512i rest, __mmask16 mask,
                                                             __m128i a) {
  const auto kept = Masked<int32_t>(~mask, [&](int i) { return Lanes<int32_t>(rest)[i]; });
  return __m512i(kept) | _mm512_maskz_broadcast_i32x4(mask, a);
}

[[gnu::noinline]] inline __m512i _mm512_maskz_broadcast_i32x8(__mmask16 mask, __m256i a) {
  return __m512i(Masked<int32_t>(mask, [&](int i) { return Lanes<int32_t, 8>(a)[i % 8]; }));
}

[[gnu::noinline]] inline __m512i _mm512_shuffle_epi8(__m512i a, __m512i at) {
  Lanes<int8_t, 64> result{};
  for (int i = 0; i < 64; ++i) {
    const int from = Lanes<uint8_t, 64>(at)[i];
    if (from < 128) result[i] = Lanes<int8_t, 64>(a)[i / 16 * 16 + from % 16];
  }
  return __m512i(result);
}

[[gnu::noinline]] inline __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i u, __m512i s) {
  auto result = Lanes<uint32_t>(sums);
  for (int i = 0; i < 64; ++i) result[i / 4] += Lanes<uint8_t, 64>(u)[i] * Lanes<int8_t, 64>(s)[i];
  return __m512i(result);
}

[[gnu::noinline]] inline __m256i _mm256_dpbusd_avx_epi32(__m256i sums, __m256i u, __m256i s) {
  auto result = Lanes<uint32_t, 8>(sums);
  for (int i = 0; i < 32; ++i) result[i / 4] += Lanes<uint8_t, 32>(u)[i] * Lanes<int8_t, 32>(s)[i];
  return __m256i(result);
}

[[gnu::noinline]] inline __m256i _mm256_dpwssd_avx_epi32(__m256i sums, __m256i a, __m256i b) {
  return __m256i(Lanes<uint32_t, 8>(sums) + Lanes<uint32_t, 8>(_mm256_madd_epi16(a, b)));
}

// These work on each half as AVX2's do.
template <typename Half>
[[gnu::always_inline]] inline __m512i ByHalves(__m512i a, __m512i b, Half half) {
  __m256i halves[2][2];
  __builtin_memcpy(halves[0], &a, sizeof a);
  __builtin_memcpy(halves[1], &b, sizeof b);
  for (int i = 0; i < 2; ++i) halves[0][i] = half(halves[0][i], halves[1][i]);
  __builtin_memcpy(&a, halves[0], sizeof a);
  return a;
}

[[gnu::noinline]] inline __m512i _mm512_maddubs_epi16(__m512i u, __m512i s) {
  return ByHalves(u, s, [](__m256i a, __m256i b) { return _mm256_maddubs_epi16(a, b); });
}

[[gnu::noinline]] inline __m512i _mm512_madd_epi16(__m512i u, __m512i s) {
  return ByHalves(u, s, [](__m256i a, __m256i b) { return _mm256_madd_epi16(a, b); });
}

[[gnu::noinline]] inline __m512i _mm512_dpwssd_epi32(__m512i sums, __m512i a, __m512i b) {
  return __m512i(Lanes<uint32_t>(sums) + Lanes<uint32_t>(_mm512_madd_epi16(a, b)));
}

// NOLINTEND(bugprone-reserved-identifier)

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
