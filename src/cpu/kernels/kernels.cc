// Every kernel for every packing, compiled once per instruction set.
#include "cpu/kernels/axpy.h"
#include "cpu/kernels/dot.h"
#include "cpu/kernels/finish.h"
#include "cpu/kernels/gram.h"
#include "cpu/kernels/read.h"
#include "cpu/kernels/review.h"
#include "cpu/kernels/symmetric.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

void Panel(const Problem& p, const Box& box, Workspace& workspace);  // In panel.cc.
extern const AttentionRoutines kAttentionRoutines;                   // In attention.cc.

namespace {

template <int... kNumbers>
struct ByPacking {
  static constexpr SumBox kDot[] = {Dot<static_cast<Packing>(kNumbers)>...};
  static constexpr SumBox kAxpy[] = {Axpy<static_cast<Packing>(kNumbers)>...};
  static constexpr SumRow kSumRow[] = {SumRowInFloats<static_cast<Packing>(kNumbers)>...};
};

template <int... kNumbers>
ByPacking<kNumbers...> Instantiate(std::integer_sequence<int, kNumbers...>);

using Instances = decltype(Instantiate(std::make_integer_sequence<int, kAllPackings>()));

void AnyDot(const Problem& p, const Box& box, Workspace& workspace) {
  Instances::kDot[static_cast<int>(p.packing)](p, box, workspace);
}

void AnyAxpy(const Problem& p, const Box& box, Workspace& workspace) {
  Instances::kAxpy[static_cast<int>(p.packing)](p, box, workspace);
}

void AnySymmetric(const Problem& p, const Box& box, void* scratch) {
  (p.sum_type == Type::kF64 ? Symmetric<double> : Symmetric<float>)(p, box, scratch);
}

void AnyGram(const Problem& p, const Box& box, void* scratch) {
  (p.sum_type == Type::kF64 ? Gram<double> : Gram<float>)(p, box, scratch);
}

void AnyReview(const Problem& p, const Box& box, int64_t slices, int64_t slice_bytes,
               Workspace& workspace) {
  Review(p, box, slices, slice_bytes, Instances::kSumRow[static_cast<int>(p.packing)], workspace);
}

void AnyFinish(const Problem& p, const Box& box, int64_t slices, int64_t slice_bytes) {
  (p.sum_type == Type::kF64 ? Finish<double> : Finish<float>)(p, box, slices, slice_bytes);
}

}  // namespace

extern const Routines kRoutines{AnyDot,    AnyAxpy,   Panel, AnySymmetric,        AnyGram,
                                AnyReview, AnyFinish, Read,  &kAttentionRoutines, {}};

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA

JAX_GEMV_END_TARGET
