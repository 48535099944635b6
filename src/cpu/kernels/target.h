// Turns on the instruction set that this compilation is for.
//
// A compiler flag would also apply to the inline functions of every header below. The linker keeps
// one copy of each, and might hand one with AVX-512 in it to a processor that has none. So the
// headers that other files share come first, and only what follows gets the new instructions; all
// of that is in the namespace `JAX_GEMV_ISA`. The kernels include no other outside header.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "common/problem.h"
#include "cpu/box.h"
#include "cpu/isa.h"

#if defined(JAX_GEMV_AVX2) || defined(JAX_GEMV_AVX512)
#define JAX_GEMV_X86
#include <immintrin.h>
#elif defined(JAX_GEMV_NEON)
#include <arm_neon.h>
#endif

#define JAX_GEMV_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define JAX_GEMV_TARGET(features) \
  JAX_GEMV_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#else
#define JAX_GEMV_TARGET(features) JAX_GEMV_PRAGMA(GCC target(features))
#endif

#if defined(JAX_GEMV_SIMULATED)  // By tests/native/check.
JAX_GEMV_TARGET("avx2,fma,f16c")
#elif defined(JAX_GEMV_AVX512) && defined(JAX_GEMV_VNNI)
JAX_GEMV_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#elif defined(JAX_GEMV_AVX512)
JAX_GEMV_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#elif defined(JAX_GEMV_AVX2) && defined(JAX_GEMV_VNNI)
JAX_GEMV_TARGET("avx2,fma,f16c,avxvnni")
#elif defined(JAX_GEMV_AVX2)
JAX_GEMV_TARGET("avx2,fma,f16c")
#elif defined(JAX_GEMV_I8MM) && defined(__clang__)
JAX_GEMV_TARGET("dotprod,i8mm")
#elif defined(JAX_GEMV_I8MM)
JAX_GEMV_TARGET("arch=armv8.2-a+dotprod+i8mm")
#elif defined(JAX_GEMV_NEON) && defined(__clang__)
JAX_GEMV_TARGET("dotprod")
#elif defined(JAX_GEMV_NEON)
JAX_GEMV_TARGET("arch=armv8.2-a+dotprod")
#endif

// The last line of the compilation.
#if defined(__clang__) && !defined(JAX_GEMV_PORTABLE)
#define JAX_GEMV_END_TARGET JAX_GEMV_PRAGMA(clang attribute pop)
#else
#define JAX_GEMV_END_TARGET
#endif

#define JAX_GEMV_INLINE [[gnu::always_inline]] inline
// Loops over a tile must unroll, so that its arrays become registers. With a sanitizer's checks in
// every copy, that takes many minutes to compile.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define JAX_GEMV_UNROLL JAX_GEMV_PRAGMA(GCC unroll 1)
#else
#define JAX_GEMV_UNROLL JAX_GEMV_PRAGMA(GCC unroll 16)
#endif
