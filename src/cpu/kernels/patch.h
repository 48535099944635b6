// A part of the stored matrix that cpu_panel decodes at once, and the prefetching of the next.
#pragma once

#include "cpu/kernels/matrix.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

struct Patch {
  Range rows;
  Range columns;
};

// Prefetches a patch into the second-level cache, in equal steps.
class Upcoming {
 public:
  Upcoming() = default;

  Upcoming(const Plane& plane, const Patch& patch, int64_t steps)
      : row_(reinterpret_cast<uintptr_t>(plane.At(patch.rows.first, patch.columns.first))),
        line_(row_),
        row_bytes_(plane.row_bytes()),
        width_(plane.Width(patch.columns)),
        rows_(patch.rows.size),
        lines_per_step_(CeilDiv(rows_ * (CeilDiv(width_, kCacheLine) + 1), steps)) {}

  JAX_GEMV_INLINE void Step() {
    for (int64_t i = 0; i < lines_per_step_ && rows_ > 0; ++i) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): a pointer may not leave its buffer.
      __builtin_prefetch(reinterpret_cast<void*>(line_), 0, 2);
      line_ = (line_ | (kCacheLine - 1)) + 1;
      if (line_ < row_ + width_) continue;
      line_ = row_ += row_bytes_;
      --rows_;
    }
  }

 private:
  uintptr_t row_ = 0;
  uintptr_t line_ = 0;
  int64_t row_bytes_ = 0;
  int64_t width_ = 0;
  int64_t rows_ = 0;
  int64_t lines_per_step_ = 0;
};

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
