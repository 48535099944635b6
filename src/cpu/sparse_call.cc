#include "cpu/sparse_call.h"

#include "common/buffers.h"

namespace jax_gemv::cpu {
namespace {

bool IsComplex(const AnyBuffer& buffer) {
  return buffer.element_type() == DataType::C64 || buffer.element_type() == DataType::C128;
}

Type PartType(const AnyBuffer& buffer, const char* name) {
  if (!IsComplex(buffer)) return TypeOf(buffer, name);
  return buffer.element_type() == DataType::C64 ? Type::kF32 : Type::kF64;
}

}  // namespace

Sparse CheckedSparse(ffi::RemainingArgs operands, AnyBuffer y, AnyBuffer scratch, bool transposed) {
  Require(operands.size() == 3 || operands.size() == 4, "cpu_sparse takes 3 or 4 operands, not ",
          operands.size());
  const AnyBuffer values = *operands.get<AnyBuffer>(0);
  const AnyBuffer x = *operands.get<AnyBuffer>(1);
  const AnyBuffer indices = *operands.get<AnyBuffer>(2);
  Require(x.dimensions().size() == 2 && y.dimensions().size() == 2 && Count(y) > 0 &&
              x.dimensions()[1] == y.dimensions()[1] && x.element_type() == y.element_type(),
          "x and out must be matrices of one type, with a column for each vector");

  Sparse s{.inputs = x.dimensions()[0],
           .outputs = y.dimensions()[0],
           .entries = Count(values),
           .vectors = x.dimensions()[1] * (IsComplex(x) && !IsComplex(values) ? 2 : 1),
           .transposed = transposed,
           .is_complex = IsComplex(values),
           .value_type = PartType(values, "values"),
           .sum_type = PartType(x, "x"),
           .has_wide_indices = indices.element_type() == DataType::S64,
           .values = values.untyped_data(),
           .indices = indices.untyped_data(),
           .row_starts = nullptr,
           .x = x.untyped_data(),
           .y = y.untyped_data(),
           .scratch = scratch.untyped_data(),
           .scratch_outputs = Count(scratch) / y.dimensions()[1]};
  Require(Bytes(s.sum_type) >= std::max(Bytes(s.value_type), 4) && (IsComplex(x) || !s.is_complex),
          "x must have the type of the sums");
  Require(s.has_wide_indices || indices.element_type() == DataType::S32,
          "indices must be int32 or int64");
  const bool has_pairs = operands.size() == 3;
  Require(Count(indices) == s.entries * (has_pairs ? 2 : 1), Count(indices), " indices don't fit ",
          s.entries, " values");
  Require(scratch.element_type() == y.element_type() &&
              (s.scratch_outputs >= s.outputs || (!has_pairs && !transposed)),
          "the scratch memory must hold at least the result");
  if (has_pairs) return s;

  const AnyBuffer starts = *operands.get<AnyBuffer>(3);
  Require(starts.element_type() == indices.element_type() && Count(starts) == s.rows() + 1,
          "indptr must have the indices' type, and ", s.rows() + 1, " elements");
  s.row_starts = starts.untyped_data();
  return s;
}

}  // namespace jax_gemv::cpu
