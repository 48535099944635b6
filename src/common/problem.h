// What a kernel is asked to compute, as plain data that host and device code share. For each
// batch b, vector v and output i:
//
//   sum          = Σ_k weight(matrix(b), i, k) · x[b, v, k]
//   out[b, v, i] = alpha[b, v] · sum + beta[b, v] · y[b, v, i]      rounded once
//
// `Decode` (decode.h) has checked every field against the buffers' sizes.
#pragma once

#include <cstdint>

#include "common/format.h"

namespace jax_gemv {

// What only the CPU's sweeping kernels take. The rows are the outputs, and there is no cutoff.
enum class Structure : uint8_t {
  kGeneral,
  // The matrix equals its transpose, or its conjugate transpose. If `depth` is twice `outputs`, its
  // rows are complex, and each vector is a pair: (re, −im, ...) and then (im, re, ...).
  kSymmetric,
  kHermitian,
  // out[b, v, k] = Σ_i weight(i, k) · diagonal[b, v, i] · sum, so `out` has the shape of `x`.
  kGram,
};

struct Problem {
  // Each is at least 1: empty products never reach a kernel.
  int64_t batch;
  int64_t vectors;
  int64_t outputs;
  int64_t depth;  // The length of the contraction.

  Type sum_type;  // f32 or f64.

  // Weight (row, column) of matrix s is element `s · matrix_stride + row · row_stride + column` of
  // `a`, counted in weights. Rows are outputs, or the contraction if `transposed`. Whatever lies
  // between the rows may be NaN, and nothing after the last weight may be read, but for the rest
  // of a quantized block. A float `a` is aligned only to its element.
  const void* a;
  const void* high_bits;  // A second plane, counted likewise. Null unless `HighBits(packing)`.
  Packing packing;
  Format format;
  bool transposed;
  int64_t row_stride;
  int64_t matrix_stride;
  int64_t stack;         // The number of matrices.
  const int32_t* index;  // [batch], with any values; null means that batch b takes matrix b.
  // Null, or [batch, 2], with any values. Then `index` has `index_count` elements, and picks among
  // `entries` runs of `entry_step` matrices. A batch's pair says which element it takes, and which
  // matrix of that run. Compilers know these, so an index needs no arithmetic before the call.
  const int32_t* places;
  int32_t index_count;
  int32_t entries;
  int32_t entry_step;

  // Null, or for each batch how many outputs count, with any values: the others are 0. With
  // `cuts_depth`, how many terms of the sum count. Nothing beyond may change the result, even if
  // it is NaN. It is read at `b · cutoff_stride`, and never comes with `alpha`.
  const int32_t* cutoffs;
  int64_t cutoff_stride;
  bool cuts_depth;

  Structure structure;
  const void* diagonal;     // In `sum_type`; null means 1.
  int64_t diagonal_stride;  // From one vector's to the next: `outputs`, or 0 if all share it.

  // Quantized formats only, each [stack, rows stored, groups]. Groups always run along a row, and
  // `group_size` is a multiple of `kBlock` that divides `row_stride`.
  const void* scales;
  const void* offsets;  // Null unless `format.has_offsets`.
  Type scale_type;      // f32, bf16 or f16, for both. Unused with `format.exponent_scales`.
  int64_t group_size;   // The weights under one of `scales`.
  int64_t scale_row_stride;
  int64_t scale_matrix_stride;  // 0 where the matrices share their scales.
  int64_t scale_count;
  // Null, or a byte for every `format.subgroup` weights of `a`, in their order. With offsets it is
  // two bytes, the subscale and then the suboffset.
  const void* subscales;

  // [batch or 1, vectors, depth]. f64 for f64 sums; else f32 or the weights' own type; any of
  // f32, bf16 and f16 for quantized ones.
  const void* x;
  Type x_type;
  int64_t x_batch_stride;  // `vectors · depth`, or 0 when every batch shares the vectors.
  bool rounds_x;           // Whether the CPU's integer methods may keep only 16 bits of x.

  // `alpha` and `beta` have `sum_type`. Each is read at `(b · vectors + v) · scalar_stride`. Where
  // alpha is 0 the sum counts as 0, whatever `a` and `x` hold; where beta is 0, `y` is not read.
  const void* alpha;  // Null means 1.
  const void* beta;   // Null exactly when `y` is.
  int64_t scalar_stride;
  const void* y;  // Shaped like `out`, and possibly the same buffer.
  Type y_type;

  // [batch, vectors, outputs]. It and `y` are f64 for f64 sums, else f32, bf16 or f16. It overlaps
  // no operand, unless `y` is the very same array.
  void* out;
  Type out_type;

  JAX_GEMV_SHARED int64_t rows() const { return transposed ? depth : outputs; }
  JAX_GEMV_SHARED int64_t columns() const { return transposed ? outputs : depth; }

  JAX_GEMV_SHARED int scale_bytes() const { return format.exponent_scales ? 1 : Bytes(scale_type); }

  // The bytes of `subscales` under a multiple of `kBlock` weights.
  JAX_GEMV_SHARED int64_t subscale_bytes(int64_t weights) const {
    const int per_block = format.subgroup == 0 ? 0 : format.subgroup == kBlock ? 1 : 2;
    return weights / kBlock * (format.has_offsets ? 2 * per_block : per_block);
  }

  // The matrix of batch b. A negative index wraps once; then it is clamped to the stack.
  JAX_GEMV_SHARED int64_t matrix(int64_t b) const {
    if (index == nullptr) return b;
    const auto last = static_cast<int32_t>(stack - 1);
    if (places == nullptr) return Wrapped(index[b], last);
    const uint32_t entry = Wrapped(index[Wrapped(places[2 * b], index_count - 1)], entries - 1);
    return Wrapped(static_cast<int32_t>(entry * entry_step + places[2 * b + 1]), last);
  }

  JAX_GEMV_SHARED static int32_t Wrapped(int32_t given, int32_t last) {
    const int32_t wrapped = given < 0 ? given + 1 + last : given;
    return wrapped < 0 ? 0 : wrapped < last ? wrapped : last;
  }

  // The cutoff of batch b, clamped to the axis that it counts.
  JAX_GEMV_SHARED int64_t cutoff(int64_t b) const {
    const int64_t size = cuts_depth ? depth : outputs;
    if (cutoffs == nullptr) return size;
    const int64_t given = cutoffs[b * cutoff_stride];
    return given < 0 ? 0 : given < size ? given : size;
  }
};

}  // namespace jax_gemv
