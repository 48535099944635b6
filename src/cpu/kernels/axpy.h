// cpu_axpy: the contraction runs down the columns.
//
// A thread sweeps from left to right over a panel of a few rows, so that memory is read in long
// runs, and prefetches the next panel as it goes. For each strip of columns it sums the panel's
// rows in registers, for up to 4 vectors at once, and adds that to the sums in the cache. The sums
// stay in the decoder's order until the end.
#pragma once

#include "cpu/kernels/decoders.h"
#include "cpu/kernels/matrix.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

// Sums grow in three levels (panel, run, block), which keeps the rounding error of each small.
inline constexpr int64_t kAxpyRun = 512;

// One block of columns in a panel's rows.
struct Column {
  const std::byte* weights;
  int64_t rows;
  int64_t row_bytes;
  const float* scales;
  int64_t scales_per_row;
  int64_t ahead;  // From a weight to the one to prefetch, in bytes.
};

// `x` is [V, kAxpyRun]. Only the first `vectors` of them have sums.
template <Format F, int V, typename T = Sum<F>>
JAX_GEMV_INLINE void AddColumn(const Column& column, const T* x, int64_t vectors, T* sums,
                               int64_t sum_stride) {
  constexpr int64_t kStrip = std::min<int64_t>(kParts<F>, kRegisters / 2 / (V == 3 ? 4 : V));
  JAX_GEMV_UNROLL
  for (int64_t first = 0; first < kParts<F>; first += kStrip) {
    Vec<T> strip[V][kStrip] = {};
    for (int64_t row = 0; row < column.rows; ++row) {
      const std::byte* weights = column.weights + row * column.row_bytes;
      const float* scale = column.scales + row * column.scales_per_row;
      Vec<T> w[kStrip];
      JAX_GEMV_UNROLL
      for (int64_t i = 0; i < kStrip; ++i) {
        const int64_t byte = (first + i) * kBlockBytes<F> / kParts<F>;
        if (byte % kCacheLine == 0) Prefetch(weights, column.ahead + byte);
        w[i] = Weights<F>(weights, first + i, scale);
      }
      JAX_GEMV_UNROLL
      for (int v = 0; v < V; ++v) {
        const Vec<T> element = Splat(x[v * kAxpyRun + row]);
        JAX_GEMV_UNROLL
        for (int64_t i = 0; i < kStrip; ++i) strip[v][i] = Fma(w[i], element, strip[v][i]);
      }
    }
    JAX_GEMV_UNROLL
    for (int v = 0; v < V; ++v) {
      if (v >= vectors) break;
      JAX_GEMV_UNROLL
      for (int64_t i = 0; i < kStrip; ++i) {
        AddTo(sums + v * sum_stride + (first + i) * kLanes<T>, strip[v][i]);
      }
    }
  }
}

inline const int64_t kPanelRows = getenv("PR") ? atoi(getenv("PR")) : 8;
inline constexpr int64_t kMaxPanelRows = 64;

// Adds the products over up to `kAxpyRun` rows to `sums`.
template <Format F, int V, typename T = Sum<F>>
[[gnu::noinline]] void AddRun(const Problem& p, const Block& block, Range run, T* sums,
                              Workspace& workspace) {
  const Matrix matrix(p, block.batch);
  const Scales scales(p, block.batch, block.outputs);
  const int64_t vectors = block.vectors.size;
  const int64_t sum_stride = SumStride(block.outputs.size);
  const int64_t blocks = CeilDiv(block.outputs.size, kBlock);
  const int64_t panel_rows =
      std::clamp(kPrefetchBytes / (blocks * kBlockBytes<F>), kPanelRows, kMaxPanelRows);

  T* x = reinterpret_cast<T*>(workspace.vectors);
  for (int64_t v = 0; v < RoundUp(vectors, V); ++v) {
    const int64_t vector = block.vectors.first + std::min(v, vectors - 1);
    Widen(p.x, p.x_type, {VectorOffset(p, block.batch, vector, run.first), run.size},
          x + v * kAxpyRun);
  }

  for (int64_t first = 0; first < run.size; first += panel_rows) {
    const Range panel = run.Part(first, panel_rows);
    scales.Load(panel, workspace);
    for (int64_t i = 0; i < blocks; ++i) {
      Column column{matrix.At(panel.first, block.outputs.first) + i * kBlockBytes<F>,
                    panel.size,
                    matrix.row_bytes(),
                    workspace.scales + (IsQuantized(F) ? workspace.groups[i] : 0),
                    scales.per_row(),
                    panel_rows * matrix.row_bytes()};
      // Columns past the last output land in the sums' padding, but must be readable.
      std::byte copy[kMaxPanelRows][kBlockBytes<F>];
      if (!IsQuantized(F) && matrix.end() - (column.weights + (panel.size - 1) * column.row_bytes) <
                                 kBlockBytes<F>) [[unlikely]] {
        for (int64_t row = 0; row < panel.size; ++row) {
          CopyUpTo(matrix.end(), column.weights + row * column.row_bytes, copy[row]);
        }
        column.weights = copy[0];
        column.row_bytes = kBlockBytes<F>;
      }
      for (int64_t v = 0; v < vectors; v += V) {
        AddColumn<F, V>(column, x + v * kAxpyRun + first, vectors - v,
                        sums + v * sum_stride + i * kBlock, sum_stride);
      }
    }
  }
}

template <Format F>
void Axpy(const Problem& p, const Block& block, Workspace& workspace) {
  using T = Sum<F>;
  T* sums = static_cast<T*>(block.sums);
  const int64_t sum_stride = SumStride(block.outputs.size);
  const int64_t count = block.vectors.size * sum_stride;
  Scales(p, block.batch, block.outputs).ListGroups(workspace.groups);

  for (int64_t first = 0; first < block.depth.size; first += kAxpyRun) {
    T* run_sums = first == 0 ? sums : reinterpret_cast<T*>(workspace.run_sums);
    std::memset(run_sums, 0, count * sizeof(T));
    WithTileVectors(block.vectors.size, [&](auto vectors) {
      AddRun<F, vectors()>(p, block, block.depth.Part(first, kAxpyRun), run_sums, workspace);
    });
    if (first == 0) continue;
    for (int64_t i = 0; i < count; i += kLanes<T>) AddTo(sums + i, Load<Vec<T>>(run_sums + i));
  }
  for (int64_t v = 0; v < block.vectors.size; ++v) {
    FromDecodedOrder<F>(sums + v * sum_stride, RoundUp(block.outputs.size, kBlock));
  }
}

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
