// Adds up a vector's `Doubt` while the integer method prepares it, with a run of x in each lane.
#pragma once

#include "cpu/kernels/simd.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

// The error that is left when a run's offset has cancelled against its codes, in units of 2^-24
// times the offset times the run's sum.
struct Roundings {
  float most;
  float likely;  // Four standard deviations or more.
};

class RunDoubts {
 public:
  // By how much an element's rounding error exceeds what floats would lose too. On ordinary data
  // few elements have any excess.
  JAX_GEMV_INLINE static Floats Excess(Floats exact, Floats rounded) {
    return Max(Fma(Abs(exact), Splat(-kAllowed), Abs(exact - rounded)), Floats{});
  }

  // These count in full, since small elements are often all rounded the same way. A run that is
  // too small for its unit has under 24 bits, so it may cost an output only what floats would.
  JAX_GEMV_INLINE void AddErrors(Floats excess, Floats unit, Ints is_too_small) {
    const Floats margin = is_too_small ? Splat(1 / kAllowed) : Splat(Doubt::kMargin);
    errors_ = Fma(excess * margin, unit, errors_);
  }

  // Sums with the same leading bits are rounded alike, so their errors add up, and they share a
  // bucket. The errors of different buckets are independent, and add up as squares.
  JAX_GEMV_INLINE void AddSums(Floats sums) {
    const Words buckets = (Words(sums) >> 5 & 0x3ffff) * 0x9e3779b1 >> 24;
    const Floats sizes = Abs(sums);
    JAX_GEMV_UNROLL
    for (int lane = 0; lane < kLanes<float>; ++lane) buckets_[buckets[lane]] += sizes[lane];
    sums_ += sizes;
  }

  Doubt Total(Roundings roundings) const {
    Doubt doubt{SumOfLanes(errors_), 0, 0, 0};
    const float total = SumOfLanes(sums_);
    if (total == 0) return doubt;
    Floats squares{};
    for (int64_t i = 0; i < kBuckets; i += kLanes<float>) {
      const Floats shares = Load<Floats>(buckets_ + i) / total;
      squares = Fma(shares, shares, squares);
    }
    const float count = std::min(roundings.most, roundings.likely * std::sqrt(SumOfLanes(squares)));
    doubt.cancelling = total * (count * 0x1p-24F * Doubt::kMargin);
    return doubt;
  }

 private:
  static constexpr float kAllowed = 0x1p-21F;  // Derived: a quarter of the error bound's 16 eps.
  static constexpr int64_t kBuckets = 256;

  Floats errors_{};
  Floats sums_{};
  float buckets_[kBuckets] = {};
};

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
