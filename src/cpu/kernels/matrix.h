// Where one matrix's weights and scales are, and how to read up to their end but not past it.
#pragma once

#include "cpu/kernels/convert.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

// How far ahead of its reads a kernel prefetches, at least. Measured: it covers memory's latency.
inline const int64_t kPrefetchBytes = getenv("PF") ? atoi(getenv("PF")) : 4096;

class Matrix {
 public:
  Matrix(const Problem& p, int64_t batch)
      : bits_(Bits(p.format)),
        row_bytes_(p.row_stride * bits_ / 8),
        first_(static_cast<const std::byte*>(p.a) + p.matrix(batch) * p.matrix_stride * bits_ / 8),
        end_(At(p.rows() - 1, IsQuantized(p.format) ? RoundUp(p.columns(), kBlock) : p.columns())) {
  }

  int64_t row_bytes() const { return row_bytes_; }
  const std::byte* end() const { return end_; }

  const std::byte* At(int64_t row, int64_t column) const {
    return first_ + row * row_bytes_ + column * bits_ / 8;
  }

 private:
  int64_t bits_;
  int64_t row_bytes_;
  const std::byte* first_;
  const std::byte* end_;
};

// A kernel loads a row's last, partial step whole, along with the start of the next row. Only where
// that would pass the matrix's `end` does it load this copy instead.
template <int64_t kBytes>
[[gnu::noinline, gnu::cold]] void CopyUpTo(const std::byte* end, const std::byte* from,
                                           std::byte (&copy)[kBytes]) {
  std::memset(copy, 0, kBytes);
  std::memcpy(copy, from, std::min<int64_t>(kBytes, end - from));
}

// The scales and offsets under a range of columns, widened into the workspace for a few rows at a
// time. So the inner loops know neither their type nor the size of a group.
class Scales {
 public:
  Scales(const Problem& p, int64_t batch, Range columns) : p_(p), columns_(columns) {
    if (!IsQuantized(p.format)) return;
    const int64_t first_group = columns.first / p.group_size;
    first_ = p.matrix(batch) * p.scale_matrix_stride + first_group;
    per_row_ = CeilDiv(columns.end(), p.group_size) - first_group;
  }

  int64_t per_row() const { return per_row_; }

  // Notes which of a row's scales each block of columns takes.
  void ListGroups(int32_t* groups) const {
    if (per_row_ == 0) return;
    int32_t group = 0;
    int64_t left = p_.group_size - columns_.first % p_.group_size;
    for (int64_t block = 0; block < CeilDiv(columns_.size, kBlock); ++block) {
      groups[block] = group;
      left -= kBlock;
      if (left > 0) continue;
      left = p_.group_size;
      ++group;
    }
  }

  // The rows must have at most `Workspace::kScales` between them.
  void Load(Range rows, Workspace& workspace) const {
    if (p_.scales != nullptr) Load(p_.scales, rows, workspace.scales);
    if (p_.offsets != nullptr) Load(p_.offsets, rows, workspace.scales + Workspace::kOffsets);
  }

 private:
  void Load(const void* array, Range rows, float* to) const {
    const int64_t stride = p_.scale_row_stride;
    const int64_t size = Bytes(p_.scale_type);
    const bool adjacent = per_row_ == stride;
    for (int64_t row = 0; row < (adjacent ? 1 : rows.size); ++row) {
      const Range span{first_ + (rows.first + row) * stride, (adjacent ? rows.size : 1) * per_row_};
      for (int64_t i = 0; i < span.size * size; i += kCacheLine) {
        Prefetch(array, (span.first + 2 * rows.size * stride) * size + i);
      }
      Widen(array, p_.scale_type, span, to + row * per_row_);
    }
  }

  const Problem& p_;
  Range columns_;
  int64_t first_ = 0;
  int64_t per_row_ = 0;
};

// How many of a block's vectors share a register tile: up to 4, in tiles of nearly equal size.
template <typename Run>
JAX_GEMV_INLINE void WithTileVectors(int64_t vectors, Run run) {
  switch (CeilDiv(vectors, CeilDiv(vectors, 4))) {
    case 1:
      return run(std::integral_constant<int, 1>());
    case 2:
      return run(std::integral_constant<int, 2>());
    case 3:
      return run(std::integral_constant<int, 3>());
    default:
      return run(std::integral_constant<int, 4>());
  }
}

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
