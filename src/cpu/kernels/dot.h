// cpu_dot: the contraction runs along the rows.
//
// A thread widens its part of x once, into the order in which the decoder gives the weights. It
// then walks down the rows a tile at a time: up to 4 rows by up to 4 vectors, with each sum in its
// own register, so that a decoded weight serves every vector and an element of x every row. While
// it reads a tile it prefetches a later one, since the processor's own prefetcher stops at each
// page and loses track of short rows.
#pragma once

#include "cpu/kernels/decoders.h"
#include "cpu/kernels/matrix.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

// How many scales to widen at a time. Measured: enough to repay the call, and few enough that the
// weights' prefetches keep coming.
inline constexpr int64_t kScalesPerPanel = 256;

// A tile's rows, from the first column of a segment on.
template <int kRows>
struct Rows {
  const std::byte* weights[kRows];
  const std::byte* last_step[kRows];  // Where to read it, if it is partial.
  const float* scales;                // Those of the first row.
  int64_t scales_per_row;
  const int32_t* groups;
  int64_t ahead;  // From a weight to the one to prefetch, in bytes.
};

// A method multiplies rows by x, one step of `kStep` columns at a time. This one decodes the
// weights to floats, and serves every format.
template <Format F, int V>
struct FloatMethod {
  using T = Sum<F>;
  static constexpr Format kFormat = F;
  static constexpr int kVectors = V;
  static constexpr int kRows = V * 4 + 4 <= kRegisters ? 4 : 3;
  static constexpr int64_t kStep = kBlock;
  // A lane's rounding error grows with the number of its terms, so it gets 128 and starts afresh.
  static constexpr int64_t kRun = 128 * kLanes<T>;

  struct Step {
    Vec<T> parts[kParts<F>];
  };

  static void Prepare(const Problem& p, Range x, const int32_t* /*groups*/, Step* steps) {
    T* values = reinterpret_cast<T*>(steps);
    steps[(x.size - 1) / kStep] = {};
    Widen(p.x, p.x_type, x, values);
    ToDecodedOrder<F>(values, RoundUp(x.size, kStep));
  }

  // `columns` of the step count. Beyond them x is 0, but the weights may be NaN.
  template <bool kPartial>
  JAX_GEMV_INLINE static void Add(const std::byte* const (&weights)[kRows], const Rows<kRows>& rows,
                                  const Step* const (&x)[V], int64_t step, int64_t columns,
                                  Vec<T> (&sums)[V][4]) {
    const float* scales = rows.scales + (IsQuantized(F) ? rows.groups[step] : 0);
    JAX_GEMV_UNROLL
    for (int64_t part = 0; part < kParts<F>; ++part) {
      Vec<T> w[kRows];
      JAX_GEMV_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const float* scale = scales + r * rows.scales_per_row;
        w[r] = Weights<F>(weights[r], part, scale);
        if (kPartial) w[r] = Columns<F>(part) < T(columns) ? w[r] : Vec<T>{};
      }
      JAX_GEMV_UNROLL
      for (int v = 0; v < V; ++v) {
        JAX_GEMV_UNROLL
        for (int r = 0; r < kRows; ++r) sums[v][r] = Fma(w[r], x[v][step].parts[part], sums[v][r]);
      }
    }
  }
};

// Adds one tile's products over some columns to the sums of its first `vectors` vectors.
template <typename Method, typename T = typename Method::T>
JAX_GEMV_INLINE void AddTile(const Rows<Method::kRows>& rows,
                             const typename Method::Step* const (&x)[Method::kVectors],
                             Range columns, int64_t vectors, T* sums, int64_t sum_stride) {
  constexpr int64_t kStepBytes = Method::kStep * Bits(Method::kFormat) / 8;
  Vec<T> lanes[Method::kVectors][4] = {};
  const std::byte* weights[Method::kRows];
  int64_t step = columns.first / Method::kStep;
  for (; step < columns.end() / Method::kStep; ++step) {
    JAX_GEMV_UNROLL
    for (int r = 0; r < Method::kRows; ++r) {
      weights[r] = rows.weights[r] + step * kStepBytes;
      JAX_GEMV_UNROLL
      for (int64_t i = 0; i < kStepBytes; i += kCacheLine) Prefetch(weights[r], rows.ahead + i);
    }
    Method::template Add<false>(weights, rows, x, step, Method::kStep, lanes);
  }
  if (const int64_t rest = columns.size % Method::kStep; rest != 0) {
    JAX_GEMV_UNROLL
    for (int r = 0; r < Method::kRows; ++r) {
      weights[r] = rows.last_step[r];
      Prefetch(rows.weights[r], step * kStepBytes + rows.ahead);
    }
    Method::template Add<true>(weights, rows, x, step, rest, lanes);
  }
  JAX_GEMV_UNROLL
  for (int v = 0; v < Method::kVectors; ++v) {
    if (v < vectors) AddLanesTo<T>(sums + v * sum_stride, lanes[v]);
  }
}

// Adds the products over one segment of the depth, whose part of x fits in the workspace.
template <typename Method>
[[gnu::noinline]] void AddSegment(const Problem& p, const Block& block, Range segment,
                                  Workspace& workspace) {
  using T = typename Method::T;
  using Step = typename Method::Step;
  constexpr int kRows = Method::kRows;
  constexpr int64_t kStepBytes = Method::kStep * Bits(Method::kFormat) / 8;
  const Matrix matrix(p, block.batch);
  const Scales scales(p, block.batch, segment);
  const int64_t vectors = block.vectors.size;

  // The extra line keeps the vectors out of each other's cache sets.
  const int64_t steps = CeilDiv(segment.size, Method::kStep);
  const int64_t x_bytes = steps * int64_t{sizeof(Step)} + kCacheLine;
  const auto prepared = [&](int64_t v) {
    return reinterpret_cast<Step*>(workspace.vectors + std::min(v, vectors - 1) * x_bytes);
  };
  const int64_t x_offset = VectorOffset(p, block.batch, block.vectors.first, segment.first);
  if (std::exchange(workspace.prepared, x_offset) != x_offset) {
    scales.ListGroups(workspace.groups);
    for (int64_t v = 0; v < vectors; ++v) {
      Method::Prepare(p, {x_offset + v * p.depth, segment.size}, workspace.groups, prepared(v));
    }
  }

  Rows<kRows> rows;
  rows.scales_per_row = scales.per_row();
  rows.groups = workspace.groups;
  rows.ahead = CeilDiv(kPrefetchBytes, kRows * steps * kStepBytes) * kRows * matrix.row_bytes();
  std::byte copies[kRows][kStepBytes];
  const int64_t sum_stride = SumStride(block.outputs.size);
  const int64_t panel_rows = IsQuantized(Method::kFormat)
                                 ? RoundUp(CeilDiv(kScalesPerPanel, scales.per_row()), kRows)
                                 : block.outputs.size;

  for (int64_t first = 0; first < block.outputs.size; first += panel_rows) {
    const Range panel = block.outputs.Part(first, panel_rows);
    scales.Load(panel, workspace);
    for (int64_t row = 0; row < panel.size; row += kRows) {
      // A tile that overhangs the block repeats the last row; those sums land in the padding.
      JAX_GEMV_UNROLL
      for (int r = 0; r < kRows; ++r) {
        rows.weights[r] =
            matrix.At(std::min(panel.first + row + r, panel.end() - 1), segment.first);
        rows.last_step[r] = rows.weights[r] + (steps - 1) * kStepBytes;
        if (matrix.end() - rows.last_step[r] < kStepBytes) {
          CopyUpTo(matrix.end(), rows.last_step[r], copies[r]);
          rows.last_step[r] = copies[r];
        }
      }
      rows.scales = workspace.scales + row * scales.per_row();
      for (int64_t column = 0; column < segment.size; column += Method::kRun) {
        for (int64_t v = 0; v < vectors; v += Method::kVectors) {
          const Step* x[Method::kVectors];
          JAX_GEMV_UNROLL
          for (int i = 0; i < Method::kVectors; ++i) x[i] = prepared(v + i);
          AddTile<Method>(rows, x, Range{0, segment.size}.Part(column, Method::kRun), vectors - v,
                          static_cast<T*>(block.sums) + v * sum_stride + first + row, sum_stride);
        }
      }
    }
  }
}

template <typename Method>
void SumRows(const Problem& p, const Block& block, Workspace& workspace) {
  std::memset(block.sums, 0,
              block.vectors.size * SumStride(block.outputs.size) * sizeof(typename Method::T));
  const int64_t steps =
      Workspace::kVectorBytes / sizeof(typename Method::Step) / block.vectors.size;
  const int64_t segment = steps * Method::kStep;
  for (int64_t first = 0; first < block.depth.size; first += segment) {
    AddSegment<Method>(p, block, block.depth.Part(first, segment), workspace);
  }
}

template <Format F>
void FloatDot(const Problem& p, const Block& block, Workspace& workspace) {
  WithTileVectors(block.vectors.size,
                  [&](auto vectors) { SumRows<FloatMethod<F, vectors()>>(p, block, workspace); });
}

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
