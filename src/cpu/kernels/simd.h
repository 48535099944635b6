// The operations that each instruction set spells in its own way.
//
//   Fma(a, b, c)         a · b + c
//   Extend<T>(from)      a register's worth of narrow integers, widened to 32 bits
//   ExtendToHalves(from) as many signed bytes, widened to 16 bits
//   FromF16(halves)      exact for subnormals, also where the processor flushes them
//
// and, where `kDotBits` is not 0:
//
//   Round(floats)        to the nearest integers
//   Pick(from, lanes)    from[lanes[i]], where each index is less than half the number of lanes
//   AddDots(sums, u, s)  adds to each 32-bit lane its products, in up to 4 registers, of a byte of
//                        `u`, which is below 2^kDotBits, and a signed byte of `s`
//   AddNibbleDots(…)     the same for two rows of nibbles, and for an `s` whose elements are three
//                        such bytes, the lowest first
#pragma once

#include "cpu/kernels/vector.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

// The low nibbles of the first word, then its high ones, then those of the second.
JAX_GEMV_INLINE Words Nibbles(const Words (&words)[2], int i) {
  return words[i / 2] >> i % 2 * 4 & 0x0f0f0f0f;
}

#if defined(JAX_GEMV_AVX512)

inline constexpr int kDotBits = 8;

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

JAX_GEMV_INLINE Ints Round(Floats values) {
  return Ints(_mm512_maskz_cvtps_epi32(kAllLanes, values));
}

JAX_GEMV_INLINE Floats Pick(const float* from, Ints lanes) {
  return _mm512_maskz_permutexvar_ps(kAllLanes, __m512i(lanes), Load<Floats>(from));
}

template <size_t kCount>
JAX_GEMV_INLINE Words AddDots(Words sums, const Words (&u)[kCount], const Words (&s)[kCount]) {
  JAX_GEMV_UNROLL
  for (size_t i = 0; i < kCount; ++i) {
    sums = Words(_mm512_dpbusd_epi32(__m512i(sums), __m512i(u[i]), __m512i(s[i])));
  }
  return sums;
}

JAX_GEMV_INLINE void AddNibbleDots(Words (&sums)[2], const Words (&words)[2][2],
                                   const Words (&s)[3][4]) {
  JAX_GEMV_UNROLL
  for (int r = 0; r < 2; ++r) {
    const Words u[4] = {Nibbles(words[r], 0), Nibbles(words[r], 1), Nibbles(words[r], 2),
                        Nibbles(words[r], 3)};
    sums[r] = (AddDots(AddDots(Words{}, u, s[2]) << 8, u, s[1]) << 8) + AddDots(sums[r], u, s[0]);
  }
}

#elif defined(JAX_GEMV_AVX2)

inline constexpr int kDotBits = 4;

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

JAX_GEMV_INLINE Ints Round(Floats values) { return Ints(_mm256_cvtps_epi32(values)); }

JAX_GEMV_INLINE Floats Pick(const float* from, Ints lanes) {
  return _mm256_permutevar_ps(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(from)),
                              __m256i(lanes));
}

// Four of these add up to at most 8 · 15 · 128 in size.
JAX_GEMV_INLINE Vec<int16_t> PairDots(Words u, Words s) {
  return Vec<int16_t>(_mm256_maddubs_epi16(__m256i(u), __m256i(s)));
}

JAX_GEMV_INLINE Words JoinPairs(Vec<int16_t> pairs, int16_t factor) {
  return Words(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(factor)));
}

JAX_GEMV_INLINE Words AddDots(Words sums, const Words (&u)[4], const Words (&s)[4]) {
  Vec<int16_t> pairs{};
  JAX_GEMV_UNROLL
  for (int i = 0; i < 4; ++i) pairs += PairDots(u[i], s[i]);
  return sums + JoinPairs(pairs, 1);
}

// Makes the compiler have the value in a register by here, and keep the source's order.
template <typename V>
JAX_GEMV_INLINE V Pinned(V value) {
  asm volatile("" : "+x"(value));
  return value;
}

// Measured: taking turns between the rows is 12% faster than GCC's order, one row after the other.
JAX_GEMV_INLINE void AddNibbleDots(Words (&sums)[2], const Words (&words)[2][2],
                                   const Words (&s)[3][4]) {
  Vec<int16_t> pairs[2][3];
  Clear(pairs);
  JAX_GEMV_UNROLL
  for (int i = 0; i < 4; ++i) {
    const Words u[2] = {Pinned(Nibbles(words[0], i)), Pinned(Nibbles(words[1], i))};
    JAX_GEMV_UNROLL
    for (int digit = 0; digit < 3; ++digit) {
      const Words bytes = Pinned(s[digit][i]);
      pairs[0][digit] = Pinned(pairs[0][digit] + PairDots(u[0], bytes));
      pairs[1][digit] = Pinned(pairs[1][digit] + PairDots(u[1], bytes));
    }
  }
  JAX_GEMV_UNROLL
  for (int r = 0; r < 2; ++r) {
    const Words high = (JoinPairs(pairs[r][2], 256) << 8) + JoinPairs(pairs[r][1], 256);
    sums[r] = high + (sums[r] + JoinPairs(pairs[r][0], 1));
  }
}

#else

inline constexpr int kDotBits = 0;

// The compiler fuses this where the processor can.
template <typename V>
JAX_GEMV_INLINE V Fma(V a, V b, V c) {
  return a * b + c;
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

#endif

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
