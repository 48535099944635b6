// The integer methods of cpu_dot and cpu_panel. Several instruction sets differ only in these.
#include "cpu/kernels/dot.h"
#include "cpu/kernels/integer_panel.h"
#include "cpu/kernels/superblock_method.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {
namespace {

template <Packing F, Values kValues, int kBits>
void SumRuns(const Problem& p, const Box& box, Workspace& workspace) {
  if constexpr (kBits == 16) {
    const int64_t count = box.vectors.size;
    if (count % 4 == 3 || count % 4 == 0) {
      return SumRows<IntegerMethod<F, kValues, kBits, 4>>(p, box, workspace);
    }
    if (count > 1) return SumRows<IntegerMethod<F, kValues, kBits, 2>>(p, box, workspace);
  }
  SumRows<IntegerMethod<F, kValues, kBits>>(p, box, workspace);
}

template <Packing F, int kBits>
void IntegerDot(const Problem& p, const Box& box, Workspace& workspace) {
  if constexpr (kHasSuperblockMethod<F>) {
    using Superblocks = SuperblockMethod<F, kBits>;
    if (Superblocks::Serves(p, box.depth) && (kBits == 24 || box.vectors.size == 1)) {
      return SumRows<Superblocks>(p, box, workspace);
    }
  }
  if constexpr (HasIntegerMethod(F, kBits)) {
    const bool is_narrow = ValuesOf<F>(p.format) == kNarrowValues<F>;
    (is_narrow ? SumRuns<F, kNarrowValues<F>, kBits>
               : SumRuns<F, kWideValues<F>, kBits>)(p, box, workspace);
  }
}

template <int kBits, int... kNumbers>
SumBox DotOf(Packing packing, std::integer_sequence<int, kNumbers...>) {
  static constexpr SumBox kDots[] = {IntegerDot<Packing{kNumbers}, kBits>...};
  return kDots[static_cast<int>(packing)];
}

bool Serves(const Problem& p) {
  return !p.transposed && HasIntegerMethod(p.packing, p.rounds_x ? 16 : 24);
}

void AnyDot(const Problem& p, const Box& box, Workspace& workspace) {
  constexpr auto kAll = std::make_integer_sequence<int, kPackings>();
  (p.rounds_x ? DotOf<16>(p.packing, kAll) : DotOf<24>(p.packing, kAll))(p, box, workspace);
}

void AnyPanel(const Problem& p, const Box& box, Workspace& workspace) {
  IntegerPanel(p, box, workspace).SetSums();
}

}  // namespace

extern const IntegerRoutines kIntegerRoutines{Serves, AnyDot, AnyPanel};

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA

JAX_GEMV_END_TARGET
