// The integer panel's arithmetic: 8 terms of a register of outputs, times 16-bit integers of x.
//
// The codes arrive as two registers of bytes, with 4 terms of an output in each 32-bit lane. An
// octet of x takes 16 bytes, in whatever order the instruction set wants.
#pragma once

#include "cpu/kernels/byte_dots.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

// Which of its two registers' bytes a term is.
struct QuadPlace {
  int quad;
  int byte;
};

#ifdef JAX_GEMV_X86

// Codes are widened to 16 bits, and meet a pair of x's integers in every lane.
struct OctetDots {
  static constexpr int kCodeRegisters = 4;
  static constexpr int kSumRegisters = 1;
  static constexpr float kLiftOfUint8 = 0;

  // The term that a byte of x belongs to, and whether it is its integer's upper byte.
  static constexpr QuadPlace TermOf(int byte) { return {byte / 8, byte / 4 % 2 + (byte & 2)}; }
  static constexpr bool IsUpper(int byte) { return byte % 2 == 1; }
  JAX_GEMV_INLINE static Words ToDigits(Words integer) { return integer; }

  JAX_GEMV_INLINE static void Arrange(const Words (&quads)[2], uint32_t bias, Words* to) {
    JAX_GEMV_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto bytes = Pairs(quads[i / 2]);
      to[i] = Words((i % 2 == 0 ? bytes & 0xff : bytes >> 8) - static_cast<uint16_t>(bias));
    }
  }

  // The codes of the second register of outputs follow those of the first.
  template <int V>
  JAX_GEMV_INLINE static void Add(const Words* codes, const std::byte* x, int64_t x_stride,
                                  bool is_first, Words (&sums)[V][2][kSumRegisters]) {
    JAX_GEMV_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Pairs pairs[2] = {Pinned(Pairs(codes[i])), Pinned(Pairs(codes[4 + i]))};
      JAX_GEMV_UNROLL
      for (int v = 0; v < V; ++v) {
        const auto both = Pinned(Pairs(Splat(Load<uint32_t>(x + v * x_stride + 4L * i))));
        if (is_first && i == 0) {
          sums[v][0][0] = Pinned(WordDots(pairs[0], both));
          sums[v][1][0] = Pinned(WordDots(pairs[1], both));
        } else {
          AddWordDots(sums[v][0][0], sums[v][1][0], pairs, both);
        }
      }
    }
  }

  JAX_GEMV_INLINE static Ints Total(const Words (&sums)[kSumRegisters]) { return Ints(sums[0]); }
};

#else

// Codes stay bytes. x is its 8 lower digits and then its 8 upper ones, each with sums of its own.
struct OctetDots {
  static constexpr int kCodeRegisters = 2;
  static constexpr int kSumRegisters = 2;
  static constexpr float kLiftOfUint8 = 128;  // What its signed bytes lack of its codes.

  static constexpr QuadPlace TermOf(int byte) { return {byte / 4 % 2, byte % 4}; }
  static constexpr bool IsUpper(int byte) { return byte >= 8; }
  JAX_GEMV_INLINE static Words ToDigits(Words integer) { return (integer + 0x80) ^ 0x80; }

  JAX_GEMV_INLINE static void Arrange(const Words (&quads)[2], uint32_t bias, Words* to) {
    const auto less = static_cast<uint8_t>(bias % 128);
    const Words first = Words(Bytes16(quads[0]) - less);
    const Words second = Words(Bytes16(quads[1]) - less);
#ifdef JAX_GEMV_I8MM
    to[0] = Shuffle<Zip<0> >(first, second);
    to[1] = Shuffle<Zip<1> >(first, second);
#else
    to[0] = first;
    to[1] = second;
#endif
  }

  template <int V>
  JAX_GEMV_INLINE static void Add(const Words* codes, const std::byte* x, int64_t x_stride,
                                  bool is_first, Words (&sums)[V][2][kSumRegisters]) {
    JAX_GEMV_UNROLL
    for (int v = 0; v < V; ++v) {
      const auto digits = Load<Words>(x + v * x_stride);
      JAX_GEMV_UNROLL
      for (int half = 0; half < 2; ++half) {
        auto& [a, b] = sums[v][half];
        if (is_first) a = b = Words{};
        const Words* own = codes + 2L * half;
#ifdef JAX_GEMV_I8MM
        a = AddOctetDots(a, own[0], digits);
        b = AddOctetDots(b, own[1], digits);
#else
        a = AddLaneDots<1>(AddLaneDots<0>(a, own[0], digits), own[1], digits);
        b = AddLaneDots<3>(AddLaneDots<2>(b, own[0], digits), own[1], digits);
#endif
      }
    }
  }

  JAX_GEMV_INLINE static Ints Total(const Words (&sums)[kSumRegisters]) {
#ifdef JAX_GEMV_I8MM
    return Ints(Shuffle<Unzip<0> >(sums[0], sums[1]) + (Shuffle<Unzip<1> >(sums[0], sums[1]) << 8));
#else
    return Ints(sums[0] + (sums[1] << 8));
#endif
  }
};

#endif

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
