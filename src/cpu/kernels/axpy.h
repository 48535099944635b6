// cpu_axpy: the contraction runs down the columns.
//
// A thread walks down a few bands of rows side by side. Each pass takes one row of every band from
// left to right: it sums a strip of columns in registers, for up to 4 vectors at once, and adds
// that to the sums in the cache. Those stay in the decoder's order until the end.
#pragma once

#include "cpu/kernels/decoders.h"
#include "cpu/kernels/scales.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

// Measured: 8 rows a power of two apart push each other out of the first-level cache.
inline constexpr int64_t kAxpyBands = 6;
// Sums grow in three levels (pass, run, box), which keeps the rounding error of each small.
inline constexpr int64_t kPassesPerRun = 64;

// A row of each band, from some column on.
template <typename T>
struct Pass {
  Place weights;
  int64_t band_bytes;  // In the low plane.
  const Format* format;
  const float* scales;  // The first row's, in `Workspace::scales`.
  const T* x;           // [vectors, kAxpyBands, kPassesPerRun]
  int64_t vectors;
  T* sums;
  int64_t sum_stride;

  // From its i-th block of columns on. GCC would move a copy of `*this` through the stack, and the
  // inner loop would wait for it.
  template <Packing F>
  JAX_GEMV_INLINE Pass From(int64_t i, const Workspace& workspace) const {
    return {.weights = weights.Plus<F>(i * kBlockBytes<F>),
            .band_bytes = band_bytes,
            .format = format,
            .scales = IsQuantized(F) ? scales + workspace.groups[i] : scales,
            .x = x,
            .vectors = vectors,
            .sums = sums + i * kBlock,
            .sum_stride = sum_stride};
  }
};

// Adds one block of columns to the sums of up to V vectors, from the given one on.
template <Packing F, int V, typename T>
JAX_GEMV_INLINE void AddTile(const Pass<T>& pass, int64_t rows, int64_t vector) {
  constexpr int64_t kStrip = std::min<int64_t>(kParts<F>, kRegisters / 2 / (V == 3 ? 4 : V));
  JAX_GEMV_UNROLL
  for (int64_t first = 0; first < kParts<F>; first += kStrip) {
    Vec<T> strip[V][kStrip];
    Clear(strip);
    const auto add_row = [&](int64_t row) __attribute__((always_inline)) {
      const Decoder<F> decoder(pass.weights.template Plus<F>(row * pass.band_bytes), *pass.format);
      Vec<T> w[kStrip];
      JAX_GEMV_UNROLL
      for (int64_t i = 0; i < kStrip; ++i) {
        w[i] = Weights<F>(decoder, first + i, pass.scales + row * kBandScales, *pass.format);
      }
      JAX_GEMV_UNROLL
      for (int v = 0; v < V; ++v) {
        const Vec<T> element = Splat(pass.x[((vector + v) * kAxpyBands + row) * kPassesPerRun]);
        JAX_GEMV_UNROLL
        for (int64_t i = 0; i < kStrip; ++i) strip[v][i] = Fma(w[i], element, strip[v][i]);
      }
    };
    // Narrower registers give a row enough work of its own, and unrolling would only slow the
    // build. Measured: complex128 is the exception.
    if constexpr (kRegisterBytes == 64 || (F == Packing::kF64 && V == 2)) {
      JAX_GEMV_UNROLL
      for (int64_t row = 0; row < rows; ++row) add_row(row);
    } else {
      for (int64_t row = 0; row < rows; ++row) add_row(row);
    }
    JAX_GEMV_UNROLL
    for (int v = 0; v < V; ++v) {
      if (v > 0 && vector + v >= pass.vectors) break;
      T* sums = pass.sums + (vector + v) * pass.sum_stride + first * kLanes<T>;
      JAX_GEMV_UNROLL
      for (int64_t i = 0; i < kStrip; ++i) AddTo(sums + i * kLanes<T>, strip[v][i]);
    }
  }
}

// The usual case: every band has a row, and these blocks can be read whole.
template <Packing F, int V, typename T>
[[gnu::noinline]] void AddBlocks(const Pass<T> pass, int64_t blocks, const Lookahead lookahead,
                                 const Workspace& workspace) {
  for (int64_t i = 0; i < blocks; ++i) {
    const Pass<T> rest = pass.template From<F>(i, workspace);
    const int64_t ahead = lookahead.From(i * kBlockBytes<F>);
    if (i * kBlockBytes<F> % kCacheLine == 0) {
      JAX_GEMV_UNROLL
      for (int64_t row = 0; row < kAxpyBands; ++row) {
        const Place place = rest.weights.template Plus<F>(row * rest.band_bytes);
        if (HighBits(F) > 0) Prefetch(place.high, ahead * HighBits(F) / LowBits(F));
        JAX_GEMV_UNROLL
        for (int64_t byte = 0; byte < kBlockBytes<F>; byte += kCacheLine) {
          Prefetch(place.low, ahead + byte);
        }
      }
    }
    if (V == 1) {
      AddTile<F, V>(rest, kAxpyBands, 0);
    } else {
      for (int64_t v = 0; v < pass.vectors; v += V) AddTile<F, V>(rest, kAxpyBands, v);
    }
  }
}

// Any other block, with the same bits.
template <Packing F, typename T>
[[gnu::noinline]] void AddEdgeBlock(Pass<T> pass, int64_t rows, const Plane& plane) {
  std::byte copy[kAxpyBands][kBlockBytes<F>];
  // A quantized row has whole blocks.
  if (!IsQuantized(F) &&
      plane.end() - (pass.weights.low + (rows - 1) * pass.band_bytes) < kBlockBytes<F>) {
    for (int64_t row = 0; row < rows; ++row) {
      plane.Copy(pass.weights.low + row * pass.band_bytes, copy[row]);
    }
    pass.weights.low = copy[0];
    pass.band_bytes = kBlockBytes<F>;
  }
  for (int64_t v = 0; v < pass.vectors; ++v) AddTile<F, 1>(pass, rows, v);
}

// Adds one run's products to `sums`.
template <Packing F, int V, typename T = Sum<F>>
[[gnu::noinline]] void AddRun(const Problem& p, const Box& box, const Bands& bands, Range run,
                              T* sums, Workspace& workspace) {
  const Matrix<F> matrix(p, box.batch);
  const Scales scales(p, box.batch, box.outputs);
  const int64_t vectors = box.vectors.size;
  const int64_t blocks = CeilDiv(box.outputs.size, kBlock);
  const int64_t whole_passes = box.depth.size - (kAxpyBands - 1) * bands.height;
  const Lookahead lookahead = matrix.low.Ahead(box.outputs);

  auto* x = reinterpret_cast<T(*)[kAxpyBands][kPassesPerRun]>(workspace.vectors);
  for (int64_t v = 0; v < RoundUp(vectors, V); ++v) {
    const int64_t vector = box.vectors.first + std::min(v, vectors - 1);
    for (int64_t band = 0; band < kAxpyBands; ++band) {
      const Range rows = bands.Part(band, run);
      if (rows.size <= 0) break;
      Widen(p.x, p.x_type, {VectorOffset(p, box.batch, vector, rows.first), rows.size}, x[v][band]);
    }
  }

  const int64_t panel_height = scales.PanelHeight(bands);
  for (int64_t first = 0; first < run.size; first += panel_height) {
    const Range panel = run.Part(first, panel_height);
    if (IsQuantized(F)) scales.Load(bands, kAxpyBands, panel, workspace);
    for (int64_t row = panel.first; row < panel.end(); ++row) {
      const Pass<T> pass{matrix.At(box.depth.first + row, box.outputs.first),
                         bands.height * matrix.low.row_bytes(),
                         &p.format,
                         workspace.scales[0] + (row - panel.first) * scales.per_row(),
                         &x[0][0][row - run.first],
                         vectors,
                         sums,
                         SumStride(box.outputs.size)};
      const int64_t rows =
          row < whole_passes ? kAxpyBands : CeilDiv(box.depth.size - row, bands.height);
      // Columns past the last output land in the sums' padding, but must be readable.
      const int64_t readable = matrix.low.end() - (pass.weights.low + (rows - 1) * pass.band_bytes);
      const int64_t usual = rows == kAxpyBands ? std::min(blocks, readable / kBlockBytes<F>) : 0;
      AddBlocks<F, V>(pass, usual, lookahead, workspace);
      for (int64_t i = usual; i < blocks; ++i) {
        AddEdgeBlock<F>(pass.template From<F>(i, workspace), rows, matrix.low);
      }
    }
  }
}

template <Packing F>
void Axpy(const Problem& p, const Box& box, Workspace& workspace) {
  using T = Sum<F>;
  T* sums = static_cast<T*>(box.sums);
  const int64_t sum_stride = SumStride(box.outputs.size);
  const int64_t count = box.vectors.size * sum_stride;
  const Bands bands(box.depth, kAxpyBands);
  Matrix<F>(p, box.batch).Start(bands, box.outputs);
  const Scales scales(p, box.batch, box.outputs);
  scales.Start(bands);
  scales.ListGroups(workspace.groups);
  if (MayHaveOffsets(F) && !p.format.has_offsets) scales.ClearOffsets(bands, kAxpyBands, workspace);

  for (int64_t first = 0; first < bands.height; first += kPassesPerRun) {
    const Range run = Range{0, bands.height}.Part(first, kPassesPerRun);
    T* run_sums = first == 0 ? sums : reinterpret_cast<T*>(workspace.run_sums);
    std::memset(run_sums, 0, count * sizeof(T));
    WithTileVectors<F>(box.vectors.size, [&](auto vectors) {
      AddRun<F, vectors()>(p, box, bands, run, run_sums, workspace);
    });
    if (first == 0) continue;
    for (int64_t i = 0; i < count; i += kLanes<T>) AddTo(sums + i, Load<Vec<T>>(run_sums + i));
  }
  for (int64_t v = 0; v < box.vectors.size; ++v) {
    FromDecodedOrder<F>(sums + v * sum_stride, RoundUp(box.outputs.size, kBlock));
  }
}

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
