// The way in which cpu_dot multiplies 4-bit codes: in integers.
//
// Widening nibbles to floats takes longer than reading them. So each 16 elements of x are written,
// once, as a power of two times 24-bit integers, and those as three signed bytes. The codes then
// multiply whole registers of bytes, and the integer sums are exact. x is off by at most one ulp
// of the largest of the 16.
//
// What integers can't carry (NaN, infinity, x near underflow) makes the sum NaN, which
// `SumRowsOrRetry` then computes in floats.
#pragma once

#include "cpu/kernels/float_methods.h"

#ifdef JAX_GEMV_BYTE_DOTS

namespace jax_gemv::cpu::JAX_GEMV_ISA {

template <Format F>
struct NibbleMethod {
  using T = float;
  static constexpr Format kFormat = F;
  static constexpr int kVectors = 1;
  static constexpr int kRows = 4;
  static constexpr int64_t kPerLane = 16;  // Two words of codes.
  static constexpr int64_t kStep = kPerLane * kLanes<float>;
  static constexpr int64_t kStepsPerRun = 128;

  struct Step {
    // [digit, least significant first][word, then nibble]; a byte lines up with its code.
    Words digits[3][4];
    Words bias;   // What the 8 in an int4 nibble adds to the integer sum.
    Floats unit;  // What an integer 1 stands for.
    Floats sum;   // Of x, for the offsets.
    Ints groups;  // Counted from the group of the step's first column.
  };
  static_assert(sizeof(Step) == kStep * sizeof(float));

  // The first of the columns that a lane gets from the shuffles in `Add`.
  static constexpr int64_t FirstColumn(int lane) { return 8 * UnzipPieces<0>(lane, kLanes<float>); }

  static void Prepare(const Problem& p, Range x, const int32_t* groups, Step* steps) {
    for (int64_t first = 0; first < x.size; first += kStep) {
      const Range part = x.Part(first, kStep);
      float values[kStep] = {};
      Widen(p.x, p.x_type, part, values);
      Step& step = steps[first / kStep];
      float by_lane[kPerLane][kLanes<float>];
      JAX_GEMV_UNROLL
      for (int lane = 0; lane < kLanes<float>; ++lane) {
        for (int i = 0; i < kPerLane; ++i) by_lane[i][lane] = values[FirstColumn(lane) + i];
        const int64_t column = first + std::min(FirstColumn(lane), part.size - 1);
        step.groups[lane] = groups[column / kBlock] - groups[first / kBlock];
      }
      Split(by_lane, step);
    }
  }

  static void Split(const float (&x)[kPerLane][kLanes<float>], Step& step) {
    Ints largest{};
    for (const auto& elements : x) {
      const Ints size = Load<Ints>(elements) & 0x7fffffff;
      largest = size > largest ? size : largest;
    }
    // Three signed bytes reach only 2^23 - 0x8081, so a mantissa that close to 2 takes the next
    // exponent.
    const Ints exponent = Ints((Words(largest) + 2 * 0x8100) >> 23);
    const Ints usable = exponent > 22 && exponent < 255;
    const Words unit = Words(usable ? exponent - 22 : Splat(127)) << 23;
    const auto inverse = Floats((254U << 23) - unit);
    step.unit = usable || largest == 0 ? Floats(unit) : Splat(NAN);

    Words total{};
    std::memset(step.digits, 0, sizeof step.digits);
    JAX_GEMV_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      const auto integer = Words(Round(Load<Floats>(x[i]) * inverse));
      total += integer;
      const Words bytes = (integer + 0x808080) ^ 0x808080;
      JAX_GEMV_UNROLL
      for (int digit = 0; digit < 3; ++digit) {
        step.digits[digit][i / 8 * 2 + i % 2] |= (bytes >> 8 * digit & 0xff) << i % 8 / 2 * 8;
      }
    }
    step.bias = total * 8;
    step.sum = ToFloats(Ints(total)) * step.unit;
  }

  // Past the end of a row the digits are 0, so a partial step needs nothing more.
  template <bool kPartial>
  JAX_GEMV_INLINE static void Add(const Operands<NibbleMethod>& in, Floats (&sums)[1][4]) {
    const Step& x = *in.x[0];
    JAX_GEMV_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto a = Load<Floats>(in.weights[r]);
      const auto b = Load<Floats>(in.weights[r] + kRegisterBytes);
      const auto first = Words(Shuffle<UnzipPieces<0>>(a, b));
      const auto second = Words(Shuffle<UnzipPieces<1>>(a, b));
      constexpr uint32_t kLow = 0x0f0f0f0f;
      const Words codes[4] = {first & kLow, first >> 4 & kLow, second & kLow, second >> 4 & kLow};

      // At most 16 · 15 · 2^23 in size.
      Words exact = DotBytes<8>(codes, x.digits[2]) << 8;
      exact += DotBytes<8>(codes, x.digits[1]);
      exact += DotBytes<0>(codes, x.digits[0]);
      if (F == Format::kInt4) exact -= x.bias;

      const float* scale = in.scales + r * kBandScales;
      Floats& sum = sums[0][r];
      sum = Fma(ToFloats(Ints(exact)) * x.unit, Pick(scale, x.groups), sum);
      if (HasOffsets(F)) sum = Fma(x.sum, Pick(scale + Workspace::kOffsets, x.groups), sum);
    }
  }
};

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA

#endif
