// The softmax of attention's scores, which lie as [slots, rows], with a row in each lane.
#pragma once

#include "cpu/kernels/convert.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

// Within an ulp or two, for x <= 0 or NaN. What would be subnormal is 0.
JAX_GEMV_INLINE Floats Exp(Floats x) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves an integer in the lowest bits.
  const Floats shifted = Fma(x, Splat(0x1.715476p0F), Splat(kRounder));
  const Floats n = shifted - kRounder;
  // ln 2 is taken off in two parts, the first so short that its product is exact.
  const Floats r = Fma(n, Splat(0x1.bd0106p-13F), Fma(n, Splat(-0x1.63p-1F), x));
  Floats series = Splat(1.0F / 5040);
  JAX_GEMV_UNROLL
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = Fma(series, r, Splat(term));
  }
  const Floats power = Floats((Words(shifted) << 23) + Words(Splat(1.0F)));
  return x < -87.0F ? Floats{} : series * power;
}

// What is taken off a row's scores. A row that has seen nothing must not get ∞ − ∞.
JAX_GEMV_INLINE Floats Reference(Floats largest) {
  return largest == -INFINITY ? Floats{} : largest;
}

// Raises `largest` to a register of rows' largest scores, and turns those into weights relative to
// it. Returns their sum.
JAX_GEMV_INLINE Floats Weigh(float* scores, int64_t slots, int64_t stride, Floats& largest) {
  Floats other = largest;  // Two chains take turns.
  for (int64_t slot = 0; slot < slots; ++slot) {
    const Floats next = Max(other, Load<Floats>(scores + slot * stride));
    other = largest;
    largest = next;
  }
  largest = Max(largest, other);
  const Floats reference = Reference(largest);
  Floats sum{};
  for (int64_t slot = 0; slot < slots; ++slot) {
    const Floats weights = Exp(Load<Floats>(scores + slot * stride) - reference);
    Store(scores + slot * stride, weights);
    sum += weights;
  }
  return sum;
}

// Appends the slots that a word's bits stand for.
JAX_GEMV_INLINE int64_t ListSlots(uint64_t bits, int64_t first, int64_t* slots, int64_t count) {
  for (; bits != 0; bits &= bits - 1) slots[count++] = first + __builtin_ctzll(bits);
  return count;
}

// Hides from one row the slots that only others see. `listed` says which have a score.
JAX_GEMV_INLINE void Hide(uint64_t visible, uint64_t listed, float* scores, int64_t stride) {
  for (uint64_t hidden = listed & ~visible; hidden != 0; hidden &= hidden - 1) {
    scores[__builtin_popcountll(listed & ((hidden & -hidden) - 1)) * stride] = -INFINITY;
  }
}

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
