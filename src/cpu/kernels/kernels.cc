// Every kernel for every format, compiled once per instruction set.
#include "cpu/kernels/axpy.h"
#include "cpu/kernels/dot.h"
#include "cpu/kernels/finish.h"
#include "cpu/kernels/read.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {
namespace {

template <Format F = Format::kF32, typename Run>
JAX_GEMV_INLINE void WithFormat(Format format, Run run) {
  if (format == F) return run(std::integral_constant<Format, F>());
  if constexpr (F != Format::kFp8)
    WithFormat<static_cast<Format>(static_cast<int>(F) + 1)>(format, run);
}

void AnyDot(const Problem& p, const Block& block, Workspace& workspace) {
  WithFormat(p.format, [&](auto format) { Dot<format()>(p, block, workspace); });
}

void AnyAxpy(const Problem& p, const Block& block, Workspace& workspace) {
  WithFormat(p.format, [&](auto format) { Axpy<format()>(p, block, workspace); });
}

void AnyFinish(const Problem& p, const Block& block, int64_t slices, int64_t slice_bytes) {
  (p.format == Format::kF64 ? Finish<double> : Finish<float>)(p, block, slices, slice_bytes);
}

}  // namespace

extern const Routines kRoutines{AnyDot, AnyAxpy, AnyFinish, Read};

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA

JAX_GEMV_END_TARGET
