// The operations that each instruction set spells in its own way. All intrinsics are in simd/.
//
//   Fma(a, b, c)         a · b + c
//   Extend<T>(from)      a register's worth of narrow integers, widened to 32 bits
//   ExtendToHalves(from) as many signed bytes, widened to 16 bits
//   FromF16(halves)      exact for subnormals, also where the processor flushes them
//   ToDoubles(floats)    half a register of them
//   LoadPieces(p, n)     4 floats from each of p, p + n and so on
//   LoadRepeated<n>(p)   n bytes, as often as they fit in a register
//   LookUp(table, at)    table[at[i]] for bytes, within each 16 of them
//
// and for the integer methods, where index 128 also looks up 0:
//
//   Round(floats)        to the nearest integers
//   Pick<n>(from, order) from[lanes[i]] for `PickOrder(lanes)`, where each index is less than n
//   AddByteDots(…)       VNNI and Arm: adds to each 32-bit lane its 4 products of bytes. On x86 the
//                        first ones are unsigned.
//   PairDots(u, s)       x86: in each 16-bit lane, its 2 unsigned times signed bytes
//   WordDots(a, b)       x86: in each 32-bit lane, its 2 products of signed 16-bit integers
#pragma once

#if defined(JAX_GEMV_AVX512)
#include "cpu/kernels/simd/avx512.h"
#elif defined(JAX_GEMV_AVX2)
#include "cpu/kernels/simd/avx2.h"
#elif defined(JAX_GEMV_NEON)
#include "cpu/kernels/simd/neon.h"
#else
#include "cpu/kernels/simd/portable.h"
#endif

namespace jax_gemv::cpu::JAX_GEMV_ISA {

// Makes the compiler have the value in a register by here, and keep the source's order.
template <typename V>
JAX_GEMV_INLINE V Pinned(V value) {
#if defined(JAX_GEMV_X86) && !defined(JAX_GEMV_SIMULATED)
  asm volatile("" : "+v"(value));
#endif
  return value;
}

#ifdef JAX_GEMV_X86

JAX_GEMV_INLINE Words JoinPairs(Pairs pairs, int16_t factor) {
  return WordDots(pairs, Pairs(Splat(factor)));
}

#ifndef JAX_GEMV_VNNI
JAX_GEMV_INLINE Words AddWordDots(Words sums, Pairs a, Pairs b) {
  return Pinned(sums + WordDots(a, b));
}
#endif

// The same for two sums. It is spelled out, since GCC would give each sum a new register and run
// out of them. Measured: on a Zen 3, this order is 7% faster than adding after each product.
JAX_GEMV_INLINE void AddWordDots(Words& first, Words& second, const Pairs (&a)[2], Pairs b) {
#if defined(JAX_GEMV_VNNI) || defined(JAX_GEMV_SIMULATED)
  first = Pinned(AddWordDots(first, a[0], b));
  second = Pinned(AddWordDots(second, a[1], b));
#else
  Words dots;
  asm volatile("vpmaddwd %3, %4, %2; vpmaddwd %3, %5, %3; vpaddd %2, %0, %0; vpaddd %3, %1, %1"
               : "+v"(first), "+v"(second), "=&v"(dots), "+&v"(b)
               : "v"(a[0]), "v"(a[1]));
#endif
}

#endif

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
