// The integer method for q4_k, q5_k, q6_k and iq4_xs, a superblock of 256 columns at a time.
//
// Multiplying both levels of scales into the workspace is a second pass over the row, and it costs
// a sixth of the whole. Here the workspace holds only the float scales, and the subscales are
// decoded in registers, as the codes are.
#pragma once

#include "cpu/kernels/integer_method.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

inline constexpr int64_t kSuperblock = 256;

// It needs a lane for each of a superblock's 8 groups.
template <Packing F>
inline constexpr bool kHasSuperblockMethod =
    kLanes<float> >= 8 &&
    (F == Packing::kUint4 || F == Packing::kUint5 || F == Packing::kUint6 || F == Packing::kTable4);

template <Packing F, int kBits>
struct SuperblockMethod {
  static constexpr bool kOffsets = F == Packing::kUint4 || F == Packing::kUint5;
  static constexpr Values kValues = F == Packing::kUint6 ? kNarrowValues<F> : kWideValues<F>;
  static constexpr int kSubgroup = F == Packing::kUint6 ? 16 : 32;

  using T = float;
  using Part = IntegerMethod<F, kValues, kBits>;
  static constexpr Packing kPacking = F;
  static constexpr int kVectors = 1;
  // Measured on a Zen 3: with three planes to a row, 2 rows are 4% faster than 4.
  static constexpr int kRows = kRegisterBytes == 32 ? 2 : 4;
  static constexpr int64_t kStep = kSuperblock;
  // An offset cancels against codes in other lanes, so only at the end of a run of steps.
  static constexpr int64_t kStepsPerRun = kOffsets ? 16 : 128;
  static constexpr bool kHasDoubt = Part::kHasDoubt;
  // Derived: a dozen roundings have a standard deviation of 1.5, or of 5.5 if a lane's sum keeps
  // growing through the run of steps.
  static constexpr Roundings kRoundings{.most = 12, .likely = 20};
  static constexpr int64_t kPartsPerStep = kStep / Part::kStep;
  static constexpr int64_t kSubscaleBytes = kStep / kSubgroup * (kOffsets ? 2 : 1);

  struct Step {
    typename Part::Step parts[kPartsPerStep];
    Floats sums;  // Of x in each group, for the offsets.
  };

  static bool Serves(const Problem& p, Range columns) {
    const Format& format = p.format;
    return format.subscales == Subscales::kInt8 && p.group_size == kStep &&
           format.subgroup == kSubgroup && format.has_offsets == kOffsets &&
           ValuesOf<F>(format) == kValues && columns.first % kStep == 0 &&
           columns.size % kStep == 0;
  }

  static Doubt Prepare(const Problem& p, Range x, const int32_t* /*groups*/, Step* steps) {
    RunDoubts doubts;
    for (int64_t first = 0; first < x.size; first += kStep) {
      Step& step = steps[first / kStep];
      float sums[kLanes<float>] = {};
      for (int64_t i = 0; i < kPartsPerStep; ++i) {
        Part::PrepareDigits(p, x.Part(first + i * Part::kStep, Part::kStep), step.parts[i], doubts);
        step.parts[i].unit *= kByteFactor;  // This undoes the factor of `PickBytes`.
        // A group's two runs are in neighbouring lanes.
        JAX_GEMV_UNROLL
        for (int lane = 0; kOffsets && lane < kLanes<float>; lane += 2) {
          const int64_t run = i * kLanes<float> + RunOf(lane, kLanes<float>);
          sums[run / 2] = step.parts[i].sum[lane] + step.parts[i].sum[lane + 1];
        }
      }
      step.sums = Load<Floats>(sums) * kByteFactor;
    }
    return kHasDoubt ? doubts.Total(kRoundings) : Doubt{};
  }

  template <bool kPartial>
  JAX_GEMV_INLINE static void Add(const Operands<SuperblockMethod>& in, Floats (&sums)[1][4]) {
    const auto codes = [&](int64_t part) __attribute__((always_inline)) {
      const Place row = in.weights[part / kPartsPerStep];
      return typename Part::Codes(row.Plus<F>(part % kPartsPerStep * Part::kStep / 2), *in.format);
    };
    Decoded next{};
    if (kDecodesAhead) next = Decode(codes(0));
    JAX_GEMV_UNROLL
    for (int r = 0; r < kRows; ++r) {
      Floats products[kPartsPerStep];
      JAX_GEMV_UNROLL
      for (int64_t i = 0; i < kPartsPerStep; ++i) {
        const int64_t part = r * kPartsPerStep + i;
        const Decoded own = next;
        if (kDecodesAhead && part + 1 < kRows * kPartsPerStep) next = Decode(codes(part + 1));
        const auto& dots = Reloaded(in.x[0])->parts[i].dots;
        products[i] = kDecodesAhead ? dots.Multiply(own.bytes) : dots.Multiply(codes(part));
      }
      const Step& x = *Reloaded(in.x[0]);
      const Words subscales = LoadRepeated<kSubscaleBytes>(in.subscales[r]);
      const float* scale = in.scales + r * kBandScales;
      Floats& sum = sums[0][r];
      if constexpr (kOffsets) {
        const Floats suboffsets = PickBytes(subscales, [](int lane) { return 2 * (lane % 8) + 1; });
        sum = Fma(suboffsets * x.sums, Splat(scale[Workspace::kOffsets]), sum);
      }
      Floats total;
      JAX_GEMV_UNROLL
      for (int i = 0; i < kPartsPerStep; ++i) {
        const Floats factors = PickBytes(subscales, [i](int lane) {
          const int64_t run = i * kLanes<float> + RunOf(lane, kLanes<float>);
          return run * Part::kPerLane / kSubgroup * (kOffsets ? 2 : 1);
        });
        const Floats product = products[i] * x.parts[i].unit;
        total = i == 0 ? product * factors : Fma(product, factors, total);
      }
      sum = Fma(total, Splat(*scale), sum);
    }
  }

 private:
  static constexpr float kByteFactor = 0x1p-24F;
  // Measured: on a Zen 3 it gains 5% where two planes make a long chain of steps.
  static constexpr bool kDecodesAhead = kRegisterBytes == 32 && HighBits(F) > 0;

  struct Decoded {
    Words bytes[4];
  };

  JAX_GEMV_INLINE static Decoded Decode(const typename Part::Codes& codes) {
    return {{Pinned(codes[0]), Pinned(codes[1]), Pinned(codes[2]), Pinned(codes[3])}};
  }

  // In each lane, the signed byte that `where(lane)` names, over `kByteFactor`.
  template <typename Where>
  JAX_GEMV_INLINE static Floats PickBytes(Words bytes, Where where) {
    Words at{};
    JAX_GEMV_UNROLL
    for (int lane = 0; lane < kLanes<float>; ++lane) at[lane] = where(lane) << 24 | 0x808080;
    return ToFloats(Ints(LookUp(bytes, at)));
  }
};

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
