// The way in which cpu_dot multiplies integer codes by a few vectors: in integers.
//
// Widening codes to floats takes longer than reading them. So each run of 16 elements of x (8 for
// codes of 8 bits) is written, once, as a power of two times 24-bit integers, and those as a few
// signed bytes. The codes then multiply whole registers of bytes, and the integer sums are exact. x
// is off by at most one ulp of the largest of those elements.
//
// That matters where the large elements meet small weights, and so does adding the offsets apart.
// `Prepare` says by how much, and review.h computes the outputs that are too small for it again.
// NaN and infinity, which integers can't carry, make the sum NaN and take the same way.
//
// Where the problem allows it, x keeps only 16 bits below the largest of each run. That takes two
// bytes instead of three, and no output is in doubt unless it isn't finite.
#pragma once

#include "cpu/kernels/byte_dots.h"
#include "cpu/kernels/float_methods.h"
#include "cpu/kernels/run_codes.h"
#include "cpu/kernels/run_doubts.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

// Without dots of bytes, 24 bits are slower than floats for codes of 8 bits.
constexpr bool HasIntegerMethod(Packing packing, int bits) {
  return HasIntegerValues(packing) && (Bits(packing) < 8 || kHasByteDots || bits == 16);
}

template <Packing F, Values kValues, int kBits, int V = 1>
struct IntegerMethod {
  using T = float;
  using Codes = RunCodes<F, kValues>;
  using Dots = RunDots<kValues, Codes::kCount, kBits>;
  static constexpr Packing kPacking = F;
  static constexpr int kVectors = V;
  static constexpr int kRows = V * 8 > kRegisters ? 2 : 4;  // Half the registers hold sums.
  static constexpr int kPerByte = Codes::kCount / 2;  // The elements that a byte's place holds.
  static constexpr int kPerLane = 8 * kPerByte;
  static constexpr int64_t kStep = kPerLane * kLanes<float>;
  static constexpr int64_t kStepsPerRun = 128;
  static constexpr int64_t kSubscaleBytes = 0;
  static constexpr bool kHasDoubt = kBits == 24;
  // Derived: the codes' sum and x's are rounded as they become floats, and so is the row's sum
  // between the two. Together they have a standard deviation of about 0.75.
  static constexpr Roundings kRoundings{.most = 3, .likely = 4};

  struct Step {
    Dots dots;
    Floats unit;  // What an integer 1 stands for.
    Floats sum;   // Of x, for the offsets.
    Ints groups;  // Counted from the group of the step's first column.
  };

  static Doubt Prepare(const Problem& p, Range x, const int32_t* groups, Step* steps) {
    RunDoubts doubts;
    for (int64_t first = 0; first < x.size; first += kStep) {
      const Range part = x.Part(first, kStep);
      Step& step = steps[first / kStep];
      PrepareDigits(p, part, step, doubts);

      // Runs past the end of the row take the first group, whose scale is sure to be there.
      int32_t runs[kLanes<float>] = {};
      const int32_t* group = groups + first / kBlock;
      for (int64_t run = 0; run < CeilDiv(part.size, kPerLane); ++run) {
        runs[run] = group[run * kPerLane / kBlock] - group[0];
        if (p.format.subgroup == kBlock / 2) runs[run] += static_cast<int32_t>(run % 2);
      }
      step.groups = PickOrder(Shuffle<RunOf>(Load<Ints>(runs), Load<Ints>(runs)));
    }
    return kHasDoubt ? doubts.Total(kRoundings) : Doubt{};
  }

  // All of a step but its groups.
  [[gnu::noinline]] static void PrepareDigits(const Problem& p, Range x, Step& step,
                                              RunDoubts& doubts) {
    alignas(kRegisterBytes) float values[kStep];
    if (x.size < kStep) std::memset(values, 0, sizeof values);
    Widen(p.x, p.x_type, x, values);
    Split(values, step, doubts);
    if (kHasDoubt && p.format.has_offsets) doubts.AddSums(step.sum);
    step.dots.CancelBias(Codes::Bias(p.format));
  }

  // From consecutive elements to `x[i][lane]`, the i-th element of the lane's run. Loads put four
  // elements of a run in each 16-byte piece, so that only shuffles within those are left.
  JAX_GEMV_INLINE static void Transpose(const float* values, Floats (&x)[kPerLane]) {
    JAX_GEMV_UNROLL
    for (int i = 0; i < kPerLane; i += 4) {
      Floats fours[4];
      JAX_GEMV_UNROLL
      for (int j = 0; j < 4; ++j) {
        fours[j] = LoadPieces(values + int64_t{kPerLane} * RunOf(j, kLanes<float>) + i,
                              int64_t{2} * kPerLane);
      }
      TransposePieces(fours);
      JAX_GEMV_UNROLL
      for (int j = 0; j < 4; ++j) x[i + j] = fours[j];
    }
  }

  JAX_GEMV_INLINE static void Split(const float* values, Step& step, RunDoubts& doubts) {
    Floats x[kPerLane];
    Transpose(values, x);
    Ints largest{};
    JAX_GEMV_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      const Ints size = Ints(x[i]) & 0x7fffffff;
      largest = size > largest ? size : largest;
    }
    // Three signed bytes reach only 2^23 - 0x8081, so a mantissa that close to 2 takes the next
    // exponent.
    const Ints exponent = Ints((Words(largest) + 2 * 0x8100) >> 23);
    // The unit is at least 2^-100, so that nothing that it multiplies underflows.
    constexpr int kLeast = 127 - 100;
    Floats inverse;
    if constexpr (kBits == 24) {
      const Words unit = Words(Max(exponent - 22, Splat(kLeast))) << 23;
      inverse = Floats((254U << 23) - unit);
      step.unit = exponent < 255 ? Floats(unit) : Splat(NAN);
    } else {
      // A run that is too small for that is left to floats too.
      const Ints is_usual = exponent < 255 && exponent > kLeast + 16;
      inverse = is_usual ? kLargestOf16Bits / Floats(largest) : Floats{};
      step.unit = is_usual || largest == 0 ? Floats(largest) * (1 / kLargestOf16Bits) : Splat(NAN);
    }

    Words total{};
    Floats excess{};
    Words digits[Dots::kDigits][Codes::kCount];
    Clear(digits);
    JAX_GEMV_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      const Floats exact = x[i] * inverse;
      const auto integer = Words(Round(exact));
      total += integer;
      if (kHasDoubt) excess += RunDoubts::Excess(exact, ToFloats(Ints(integer)));
      const int byte = i / kPerByte;
      Dots::Enter(digits, byte / 4 * kPerByte + i % kPerByte, byte % 4, integer);
    }
    JAX_GEMV_UNROLL
    for (int i = 0; i < Dots::kDigits * Codes::kCount; ++i) {
      const int digit = i / Codes::kCount;
      step.dots.digits[digit][i % Codes::kCount] = digits[digit][i % Codes::kCount];
    }
    step.sum = ToFloats(Ints(total)) * step.unit;
    if (kHasDoubt) doubts.AddErrors(excess, step.unit, exponent - 22 < kLeast);
  }

  // Past the end of a row the digits are 0, so a partial step needs nothing more.
  template <bool kPartial>
  JAX_GEMV_INLINE static void Add(const Operands<IntegerMethod>& in, Floats (&sums)[V][4]) {
    if constexpr (V > 1) {
      JAX_GEMV_UNROLL
      for (int r = 0; r < kRows; ++r) AddRow(in, r, sums);
    } else {
      Floats products[kRows];
      JAX_GEMV_UNROLL
      for (int r = 0; r < kRows; ++r) {
        products[r] = Reloaded(in.x[0])->dots.Multiply(Codes(in.weights[r], *in.format));
      }
      if (MaySplitBlocks(F) && in.format->subgroup == kBlock / 2) {
        AddScaled<kPartial, true>(in, products, sums[0]);
      } else {
        AddScaled<kPartial, false>(in, products, sums[0]);
      }
    }
  }

  // Decodes a row's step once, for all the vectors.
  JAX_GEMV_INLINE static void AddRow(const Operands<IntegerMethod>& in, int r,
                                     Floats (&sums)[V][4]) {
    constexpr int kChoices = MaySplitBlocks(F) ? kStep / kPerLane : kStep / kBlock;
    const Codes codes(in.weights[r], *in.format);
    Words bytes[Codes::kCount];
    JAX_GEMV_UNROLL
    for (int i = 0; i < Codes::kCount; ++i) bytes[i] = codes[i];
    const float* first = in.scales + r * kBandScales;
    const Floats scales = Pick<kChoices>(first, in.x[0]->groups);
    const Floats offsets =
        MayHaveOffsets(F) ? Pick<kChoices>(first + Workspace::kOffsets, in.x[0]->groups) : Floats{};
    JAX_GEMV_UNROLL
    for (int v = 0; v < V; ++v) {
      const Step& x = *Reloaded(in.x[v]);
      sums[v][r] = Fma(x.dots.Multiply(bytes) * x.unit, scales, sums[v][r]);
      if (MayHaveOffsets(F)) sums[v][r] = Fma(x.sum, offsets, sums[v][r]);
    }
  }

  template <bool kPartial, bool kGroupPerRun>
  JAX_GEMV_INLINE static Floats Factors(const float* first, const Step& x) {
    if (kGroupPerRun && !kPartial) return Floats(LoadRuns(first));
    return Pick<kStep / (kGroupPerRun ? kPerLane : kBlock)>(first, x.groups);
  }

  template <bool kPartial, bool kGroupPerRun>
  JAX_GEMV_INLINE static void AddScaled(const Operands<IntegerMethod>& in,
                                        const Floats (&products)[kRows], Floats* sums) {
    const Step& x = *in.x[0];
    JAX_GEMV_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats scales = Factors<kPartial, kGroupPerRun>(in.scales + r * kBandScales, x);
      sums[r] = Fma(products[r] * x.unit, scales, sums[r]);
    }
    if (!HasOffsets(F) && !(MayHaveOffsets(F) && in.format->has_offsets)) return;
    JAX_GEMV_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float* offsets = in.scales + r * kBandScales + Workspace::kOffsets;
      sums[r] = Fma(x.sum, Factors<kPartial, kGroupPerRun>(offsets, x), sums[r]);
    }
  }
};

// A packing's formats are compiled for one or two kinds of `Values`: the narrower, and the wider.
template <Packing F>
inline constexpr Values kWideValues = Bits(F) == 5                           ? Values::kUnsigned5
                                      : Bits(F) > 5 || F == Packing::kTable4 ? Values::kByte
                                      : HasOffsets(F)                        ? Values::kUnsigned4
                                                                             : Values::kSigned5;

template <Packing F>
inline constexpr Values kNarrowValues = Bits(F) == 5 || F == Packing::kTable4 ? Values::kSigned5
                                        : Bits(F) == 6                        ? Values::kSigned6
                                                                              : kWideValues<F>;

template <Packing F>
Values ValuesOf(const Format& format) {
  bool narrow = format.bias == 1 << (Bits(F) - 1);
  if constexpr (F == Packing::kTable4) {
    const auto* table = reinterpret_cast<const int8_t*>(format.table);
    narrow = std::all_of(table, table + 16, [](int value) { return value >= -16 && value < 16; });
  }
  return narrow ? kNarrowValues<F> : kWideValues<F>;
}

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
