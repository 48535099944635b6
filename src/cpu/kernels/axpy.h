// cpu_axpy: the contraction runs down the columns.
//
// A thread walks down a few bands of rows side by side. Each pass takes one row of every band from
// left to right: it sums a strip of columns in registers, for up to 4 vectors at once, and adds
// that to the sums in the cache. Those stay in the decoder's order until the end.
#pragma once

#include "cpu/kernels/decoders.h"
#include "cpu/kernels/matrix.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

inline constexpr int64_t kAxpyBands = 6;
// Sums grow in three levels (pass, run, block), which keeps the rounding error of each small.
inline constexpr int64_t kPassesPerRun = 64;

// One block of columns in a pass's rows.
struct Column {
  const std::byte* weights;
  int64_t rows;
  int64_t band_bytes;
  const float* scales;  // The first row's, in `Workspace::scales`.
  int64_t ahead;        // From a weight to the one to prefetch, in bytes.
};

// `x` is [V, kAxpyBands, kPassesPerRun]. Only the first `vectors` of them have sums.
template <Format F, int V, typename T = Sum<F>>
JAX_GEMV_INLINE void AddColumn(const Column& column, const T* x, int64_t vectors, T* sums,
                               int64_t sum_stride) {
  constexpr int64_t kStrip = std::min<int64_t>(kParts<F>, kRegisters / 2 / (V == 3 ? 4 : V));
  JAX_GEMV_UNROLL
  for (int64_t first = 0; first < kParts<F>; first += kStrip) {
    Vec<T> strip[V][kStrip];
    Clear(strip);
    for (int64_t row = 0; row < column.rows; ++row) {
      const std::byte* weights = column.weights + row * column.band_bytes;
      const float* scale = column.scales + row * kBandScales;
      Vec<T> w[kStrip];
      JAX_GEMV_UNROLL
      for (int64_t i = 0; i < kStrip; ++i) {
        const int64_t byte = (first + i) * kBlockBytes<F> / kParts<F>;
        if (byte % kCacheLine == 0) Prefetch(weights, column.ahead + byte);
        w[i] = Weights<F>(weights, first + i, scale);
      }
      JAX_GEMV_UNROLL
      for (int v = 0; v < V; ++v) {
        const Vec<T> element = Splat(x[(v * kAxpyBands + row) * kPassesPerRun]);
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

// Adds one run's products to `sums`.
template <Format F, int V, typename T = Sum<F>>
[[gnu::noinline]] void AddRun(const Problem& p, const Block& block, const Bands& bands, Range run,
                              T* sums, Workspace& workspace) {
  const Matrix matrix(p, block.batch);
  const Scales scales(p, block.batch, block.outputs);
  const int64_t vectors = block.vectors.size;
  const int64_t sum_stride = SumStride(block.outputs.size);
  const int64_t blocks = CeilDiv(block.outputs.size, kBlock);
  const int64_t ahead = matrix.Ahead(block.outputs.size);

  auto* x = reinterpret_cast<T(*)[kAxpyBands][kPassesPerRun]>(workspace.vectors);
  for (int64_t v = 0; v < RoundUp(vectors, V); ++v) {
    const int64_t vector = block.vectors.first + std::min(v, vectors - 1);
    for (int64_t band = 0; band < kAxpyBands; ++band) {
      const Range rows = bands.Part(band, run);
      if (rows.size <= 0) break;
      Widen(p.x, p.x_type, {VectorOffset(p, block.batch, vector, rows.first), rows.size},
            x[v][band]);
    }
  }

  const int64_t panel_height = scales.PanelHeight(bands);
  for (int64_t first = 0; first < run.size; first += panel_height) {
    const Range panel = run.Part(first, panel_height);
    if (IsQuantized(F)) scales.Load(bands, kAxpyBands, panel, workspace);
    for (int64_t pass = panel.first; pass < panel.end(); ++pass) {
      const int64_t rows = CeilDiv(block.depth.size - pass, bands.height);
      const std::byte* weights = matrix.At(block.depth.first + pass, block.outputs.first);
      const float* pass_scales = workspace.scales[0] + (pass - panel.first) * scales.per_row();
      for (int64_t i = 0; i < blocks; ++i) {
        Column column{weights + i * kBlockBytes<F>, rows, bands.height * matrix.row_bytes(),
                      pass_scales + (IsQuantized(F) ? workspace.groups[i] : 0), ahead};
        // Columns past the last output land in the sums' padding, but must be readable.
        std::byte copy[kAxpyBands][kBlockBytes<F>];
        if (!IsQuantized(F) && matrix.end() - (column.weights + (rows - 1) * column.band_bytes) <
                                   kBlockBytes<F>) [[unlikely]] {
          for (int64_t row = 0; row < rows; ++row) {
            matrix.Copy(column.weights + row * column.band_bytes, copy[row]);
          }
          column.weights = copy[0];
          column.band_bytes = kBlockBytes<F>;
        }
        for (int64_t v = 0; v < vectors; v += V) {
          AddColumn<F, V>(column, &x[v][0][pass - run.first], vectors - v,
                          sums + v * sum_stride + i * kBlock, sum_stride);
        }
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
  const Bands bands(block.depth, kAxpyBands);
  Matrix(p, block.batch).Start(bands, block.outputs.first);
  const Scales scales(p, block.batch, block.outputs);
  scales.Start(bands);
  scales.ListGroups(workspace.groups);

  for (int64_t first = 0; first < bands.height; first += kPassesPerRun) {
    const Range run = Range{0, bands.height}.Part(first, kPassesPerRun);
    T* run_sums = first == 0 ? sums : reinterpret_cast<T*>(workspace.run_sums);
    std::memset(run_sums, 0, count * sizeof(T));
    WithTileVectors(block.vectors.size, [&](auto vectors) {
      AddRun<F, vectors()>(p, block, bands, run, run_sums, workspace);
    });
    if (first == 0) continue;
    for (int64_t i = 0; i < count; i += kLanes<T>) AddTo(sums + i, Load<Vec<T>>(run_sums + i));
  }
  for (int64_t v = 0; v < block.vectors.size; ++v) {
    FromDecodedOrder<F>(sums + v * sum_stride, RoundUp(block.outputs.size, kBlock));
  }
}

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
