// A sparse matrix's product with some vectors, as cpu_sparse computes it. For each entry:
//
//   y[row] += value · x[column],   or if it is transposed,   y[column] += value · x[row]
//
// As in JAX, entries may repeat and have any order. A negative index wraps once, and an entry that
// is still outside of the matrix is padding.
#pragma once

#include <cstdint>

#include "common/problem.h"
#include "cpu/team.h"

namespace jax_gemv::cpu {

struct Sparse {
  int64_t inputs;   // The length of a vector,
  int64_t outputs;  // and of its result.
  int64_t entries;
  int64_t vectors;  // For real values, a complex vector counts as two.
  bool transposed;

  bool is_complex;  // Whether the values, x and y are all pairs of their types.
  Type value_type;
  Type sum_type;  // That of x and y: f32 or f64, and no narrower than the values.
  bool has_wide_indices;

  const void* values;
  // With `row_starts`, each entry's column. Without, its row and then its column.
  const void* indices;
  const void* row_starts;  // JAX's `indptr`, or null.
  const void* x;           // [inputs, vectors], so that an entry's elements share a cache line.
  void* y;                 // [outputs, vectors]
  // Room for the sums of so many outputs, at least `outputs`. Its size can change the bits.
  void* scratch;
  int64_t scratch_outputs;

  bool is_along_rows() const { return row_starts != nullptr && !transposed; }  // With no scratch.
  int64_t rows() const { return transposed ? inputs : outputs; }
};

// The number of threads can't change a bit of the result. No index leads outside of a buffer.
// Throws std::invalid_argument unless `row_starts` rises from 0. One that lies beyond the last
// entry counts as the end.
void RunSparse(const Sparse&, int64_t threads, const Pool&);

}  // namespace jax_gemv::cpu
