// Exact sums of codes times x's integers, as each instruction set computes them.
//
// Every 32-bit lane has a run of codes, one to a byte in a few registers, and the same run of x, as
// signed integers of 24 or 16 bits that are cut into digits which line up with those bytes.
// `RunDots` gives each lane's Σ (code − bias) · x as a float.
#pragma once

#include "cpu/kernels/simd.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

// The range of `code − bias`, which decides how the products may be added up. At 24 bits only
// the two narrowest fit a run's sum in 32 bits; the others need one sum for the upper digits, and
// one for the lower.
enum class Values : uint8_t {
  kUnsigned4,  // With no bias.
  kSigned5,
  kUnsigned5,  // With no bias.
  kSigned6,
  kByte,  // Without VNNI, from −127 to 127.
};

constexpr bool FitsOneSum(Values values) {
  return values == Values::kUnsigned4 || values == Values::kSigned5;
}

// The largest integer that two signed bytes make, as digits.
inline constexpr float kLargestOf16Bits = 127 * 257;

// One of an integer's signed bytes, the least significant first.
JAX_GEMV_INLINE Words ByteDigit(Words integer, int digit) {
  return ((integer + 0x808080) ^ 0x808080) >> 8 * digit & 0xff;
}

template <Values kValues, int kCount, int kBits>
struct RunDots;

#if defined(JAX_GEMV_VNNI) || defined(JAX_GEMV_NEON)

inline constexpr bool kHasByteDots = true;

template <size_t kCount>
JAX_GEMV_INLINE Words AddDots(Words sums, const Words (&u)[kCount], const Words (&s)[kCount]) {
  JAX_GEMV_UNROLL
  for (size_t i = 0; i < kCount; ++i) sums = AddByteDots(sums, u[i], s[i]);
  return sums;
}

template <Values kValues, int kCount, int kBits>
struct RunDots {
  static constexpr int kDigits = kBits / 8;
  static constexpr bool kHasBias = kValues != Values::kUnsigned4 && kValues != Values::kUnsigned5;
  static constexpr bool kHasOneSum = kBits == 16 || FitsOneSum(kValues);

  Words digits[kDigits][kCount];  // The least significant first.
  // What cancels the bias: in the whole sum, or in that of the lowest digit and of the two others.
  Words starts[kHasOneSum ? 1 : 2];

  // Enters the element of x that meets this byte of register i.
  JAX_GEMV_INLINE static void Enter(Words (&to)[kDigits][kCount], int i, int byte, Words integer) {
    JAX_GEMV_UNROLL
    for (int digit = 0; digit < kDigits; ++digit)
      to[digit][i] |= ByteDigit(integer, digit) << 8 * byte;
  }

  JAX_GEMV_INLINE void CancelBias(uint32_t bias) {
    Words biases[kCount];
    JAX_GEMV_UNROLL
    for (Words& each : biases) each = Splat(bias * 0x01010101);
    const Words low = -AddDots(Words{}, biases, digits[0]);
    const Words high = -Upper(biases);
    starts[0] = kHasOneSum ? low + (high << 8) : low;
    if constexpr (!kHasOneSum) starts[1] = high;
  }

  template <typename Codes>
  JAX_GEMV_INLINE Floats Multiply(const Codes& codes) const {
    Words u[kCount];
    JAX_GEMV_UNROLL
    for (int i = 0; i < kCount; ++i) u[i] = codes[i];
    if constexpr (kHasOneSum) {
      // x86 waits longer for a chain of sums than it takes to start another.
      if (kHasBias && kBits == 24 && kRegisterBytes > 16) {
        return ToFloats(Ints((Upper(u) << 8) + AddDots(starts[0], u, digits[0])));
      }
      const Words sum = AddDots(Upper(u) << 8, u, digits[0]);
      return ToFloats(Ints(kHasBias ? sum + starts[0] : sum));
    } else {
      const Words lower = AddDots(kHasBias ? starts[0] : Words{}, u, digits[0]);
      const Words upper = kHasBias ? Upper(u) + starts[1] : Upper(u);
      return Fma(ToFloats(Ints(upper)), Splat(256.0F), ToFloats(Ints(lower)));
    }
  }

 private:
  // The sum for all digits but the lowest.
  JAX_GEMV_INLINE Words Upper(const Words (&u)[kCount]) const {
    const Words top = AddDots(Words{}, u, digits[kDigits - 1]);
    return kDigits == 2 ? top : AddDots(top << 8, u, digits[1]);
  }
};

#else

inline constexpr bool kHasByteDots = false;

// Without VNNI, x86 adds products of bytes in 16 bits, 8 to a sum here. For codes of 5 bits that
// just fits. Wider ones wrap around, but their sum less the bias fits again, if whole bytes meet
// digits of only 6 bits. That sum is kept negated, since 8 · −32 · −128 is one too many.
template <Values kValues, int kCount, int kBits>
struct RunDots {
  static constexpr bool kWraps = kValues == Values::kSigned6 || kValues == Values::kByte;
  static constexpr int kDigits = kValues == Values::kByte ? 4 : kBits / 8;

  Words digits[kDigits][kCount];  // The least significant first.
  // What cancels the bias: in each digit's 16-bit sums if those wrap, and else in the whole sum.
  Words starts[kWraps ? kDigits : 1];

  // Digits of 6 bits run from −32 to 31, and the top one to 32.
  JAX_GEMV_INLINE static void Enter(Words (&to)[kDigits][kCount], int i, int byte, Words integer) {
    JAX_GEMV_UNROLL
    for (int digit = 0; digit < kDigits; ++digit) {
      const Words rest = (integer + 0x20820) >> 6 * digit;
      const Words narrow = (digit == 3 ? rest : (rest & 63) - 32) & 0xff;
      to[digit][i] |= (kDigits == 4 ? narrow : ByteDigit(integer, digit)) << 8 * byte;
    }
  }

  JAX_GEMV_INLINE void CancelBias(uint32_t bias) {
    Pairs pairs[kDigits];
    JAX_GEMV_UNROLL
    for (int digit = 0; digit < kDigits; ++digit) {
      pairs[digit] = Pairs{};
      JAX_GEMV_UNROLL
      for (int i = 0; i < kCount; ++i) {
        pairs[digit] += PairDots(Splat(bias * 0x01010101), digits[digit][i]);
      }
      if constexpr (kWraps) starts[digit] = Words(pairs[digit]);
    }
    if constexpr (kValues == Values::kSigned5) starts[0] = -Whole(pairs, Words{});
  }

  // Measured: it pays to decode a little ahead, and to keep the sums' additions side by side.
  template <typename Codes>
  JAX_GEMV_INLINE Floats Multiply(const Codes& codes) const {
    Pairs pairs[kDigits];
    Words u[kCount] = {Pinned(codes[0]), Pinned(codes[1])};
    JAX_GEMV_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i + 2 < kCount) u[i + 2] = Pinned(codes[i + 2]);
      JAX_GEMV_UNROLL
      for (int digit = 0; digit < kDigits; ++digit) {
        const Pairs before = i > 0 ? pairs[digit] : kWraps ? Pairs(starts[digit]) : Pairs{};
        const Pairs dots = PairDots(u[i], digits[digit][i]);
        pairs[digit] = Pinned(kWraps ? before - dots : before + dots);
      }
    }
    return Pinned(Total(pairs));
  }

 private:
  static constexpr int kSign = kWraps ? -1 : 1;

  JAX_GEMV_INLINE static Words Whole(const Pairs (&pairs)[kDigits], Words start) {
    Words high = JoinPairs(pairs[1], kSign * 256);
    if constexpr (kDigits == 3) high += JoinPairs(pairs[2], 256) << 8;
    return high + (start + JoinPairs(pairs[0], kSign));
  }

  JAX_GEMV_INLINE Floats Total(const Pairs (&pairs)[kDigits]) const {
    if constexpr (kDigits == 2 || FitsOneSum(kValues)) {
      return ToFloats(Ints(Whole(pairs, kValues == Values::kSigned5 ? starts[0] : Words{})));
    } else if constexpr (kDigits == 3) {
      const Words upper = JoinPairs(pairs[2], kSign * 256) + JoinPairs(pairs[1], kSign);
      return Fma(ToFloats(Ints(upper)), Splat(256.0F), ToFloats(Ints(JoinPairs(pairs[0], kSign))));
    } else {
      const Words upper = JoinPairs(pairs[3], kSign * 64) + JoinPairs(pairs[2], kSign);
      const Words lower = JoinPairs(pairs[1], kSign * 64) + JoinPairs(pairs[0], kSign);
      return Fma(ToFloats(Ints(upper)), Splat(4096.0F), ToFloats(Ints(lower)));
    }
  }
};

// With 16 bits of x it is cheaper to widen whole bytes than to cut x into three digits.
template <int kCount>
struct RunDots<Values::kByte, kCount, 16> {
  static constexpr int kDigits = 2;

  Words digits[kDigits][kCount];  // The integers that meet the even bytes, and the odd ones.
  Words start;

  JAX_GEMV_INLINE static void Enter(Words (&to)[kDigits][kCount], int i, int byte, Words integer) {
    to[byte % 2][i] |= (integer & 0xffff) << byte / 2 * 16;
  }

  JAX_GEMV_INLINE void CancelBias(uint32_t bias) {
    start = Words{};
    JAX_GEMV_UNROLL
    for (int i = 0; i < kDigits * kCount; ++i) {
      start -= JoinPairs(Pairs(digits[i % 2][i / 2]), static_cast<int16_t>(bias));
    }
  }

  template <typename Codes>
  JAX_GEMV_INLINE Floats Multiply(const Codes& codes) const {
    Words sum = start;
    JAX_GEMV_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const auto u = Pairs(codes[i]);
      sum = AddWordDots(sum, u & 0xff, Pairs(digits[0][i]));
      sum = AddWordDots(sum, u >> 8, Pairs(digits[1][i]));
    }
    return ToFloats(Ints(sum));
  }
};

#endif

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
