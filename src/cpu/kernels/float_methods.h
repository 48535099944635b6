// The ways in which cpu_dot multiplies a tile in floats.
//
// A method takes `kStep` columns of `kRows` rows and `kVectors` vectors at a time. `Prepare` turns
// elements of x into `Step`s, once, and `Add` adds one step's products to the tile's sums.
#pragma once

#include "cpu/kernels/decoders.h"
#include "cpu/kernels/finish.h"
#include "cpu/kernels/scales.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

// What `Add` reads.
template <typename Method>
struct Operands {
  Place weights[Method::kRows];
  const std::byte* subscales[Method::kRows];  // Unless they are multiplied into `scales`.
  const Format* format;
  const float* scales;  // Of the first row and column, in `Workspace::scales`.
  const typename Method::Step* x[Method::kVectors];
  // How many count, in a partial step. Beyond them x is 0, but weights may be NaN.
  int64_t columns;
};

// Decodes and scales each weight. It serves every format, and is exact about NaN and infinity.
template <Packing F, int V>
struct FloatMethod {
  using T = Sum<F>;
  static constexpr Packing kPacking = F;
  static constexpr int kVectors = V;
  // As many as leave a register for each sum, for a part of each row, and for the decoder's needs.
  static constexpr int kRows = std::min(IsQuantized(F) || V == 4 ? 4 : kStreams,
                                        (kRegisters - (Bits(F) < 8 ? 4 : 1)) / (V + 1));
  static constexpr int64_t kStep = kBlock;
  // A lane's rounding error grows with the number of its terms, so it gets 128 and starts afresh.
  static constexpr int64_t kStepsPerRun = 128 / kParts<F>;

  static constexpr int64_t kSubscaleBytes = 0;  // Of a step, that the method reads for itself.
  static constexpr bool kHasDoubt = false;      // Whether `Prepare` returns one.

  struct Step {
    Vec<T> parts[kParts<F>];
  };

  static void Prepare(const Problem& p, Range x, const int32_t* /*groups*/, Step* steps) {
    T* values = reinterpret_cast<T*>(steps);
    steps[(x.size - 1) / kStep] = {};
    Widen(p.x, p.x_type, x, values);
    ToDecodedOrder<F>(values, RoundUp(x.size, kStep));
  }

  template <bool kPartial>
  JAX_GEMV_INLINE static void Add(const Operands<FloatMethod>& in,
                                  Vec<T> (&sums)[V][RoundUp(kRows, 4)]) {
    Decoder<F> rows[kRows];
    JAX_GEMV_UNROLL
    for (int r = 0; r < kRows; ++r) rows[r] = {in.weights[r], *in.format};
    JAX_GEMV_UNROLL
    for (int64_t part = 0; part < kParts<F>; ++part) {
      Vec<T> w[kRows];
      JAX_GEMV_UNROLL
      for (int r = 0; r < kRows; ++r) {
        w[r] = Weights<F>(rows[r], part, in.scales + r * kBandScales, *in.format);
        if (kPartial) w[r] = ZeroFrom<F>(in.columns, part, w[r]);
      }
      JAX_GEMV_UNROLL
      for (int v = 0; v < V; ++v) {
        JAX_GEMV_UNROLL
        for (int r = 0; r < kRows; ++r) sums[v][r] = Fma(w[r], in.x[v]->parts[part], sums[v][r]);
      }
    }
  }
};

// For one vector it is cheaper to scale a block's sum than each of its weights.
template <Packing F>
inline constexpr bool kHasLateScaleMethod =
    IsQuantized(F) && !MayHaveOffsets(F) && !kDecodedInBytes<F>;

template <Packing F>
struct LateScaleMethod : FloatMethod<F, 1> {
  using Floating = FloatMethod<F, 1>;
  static_assert(Floating::kRows == 4);

  // x is taken this many times too large, and so are the sums, so that no code times x underflows
  // before its scale. What overflows instead is computed again.
  static constexpr float kLift = 0x1p32F;

  static void Prepare(const Problem& p, Range x, const int32_t* groups,
                      typename Floating::Step* steps) {
    Floating::Prepare(p, x, groups, steps);
    Scale(reinterpret_cast<float*>(steps), RoundUp(x.size, kBlock), kLift);
  }

  template <bool kPartial>
  JAX_GEMV_INLINE static void Add(const Operands<LateScaleMethod>& in, Floats (&sums)[1][4]) {
    Floats unscaled[4];
    JAX_GEMV_UNROLL
    for (int64_t i = 0; i < 4 * kParts<F>; ++i) {
      // Parts that are decoded together follow each other. Other rows share each part of x.
      const int64_t r = F == Packing::kFloats4 ? i / kParts<F> : i % 4;
      const int64_t part = F == Packing::kFloats4 ? i % kParts<F> : i / 4;
      const Floats x = in.x[0]->parts[part];
      Floats codes = Decoder<F>(in.weights[r], *in.format).Part(part);
      if (kPartial) codes = ZeroFrom<F>(in.columns, part, codes);
      unscaled[r] = part == 0 ? codes * x : Fma(codes, x, unscaled[r]);
    }
    JAX_GEMV_UNROLL
    for (int r = 0; r < 4; ++r) {
      sums[0][r] = Fma(unscaled[r], Splat(in.scales[r * kBandScales]), sums[0][r]);
    }
  }
};

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
