// cpu_dot: the contraction runs along the rows.
//
// A thread widens its part of x once, into the order in which the decoder gives the weights. It
// then walks down a few bands of rows side by side. A tile is one row of each band by up to 4
// vectors, with every sum in its own register, so that a decoded weight serves each vector and an
// element of x each row.
#pragma once

#include "cpu/kernels/decoders.h"
#include "cpu/kernels/matrix.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

// A tile's rows, from the first column of a segment on.
template <int kRows>
struct Rows {
  const std::byte* weights[kRows];
  const std::byte* last_step[kRows];  // Where to read it, if it is partial.
  const float* scales;                // The first row's, in `Workspace::scales`.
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
  // As many as leave a register for each sum, for a part of each row, and for the decoder's needs.
  static constexpr int kRows = std::min(4, (kRegisters - (Bits(F) == 4 ? 4 : 1)) / (V + 1));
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
        const float* scale = scales + r * kBandScales;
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

// For one vector it is cheaper to scale a block's sum than each of its weights.
template <Format F>
struct LateScaleMethod : FloatMethod<F, 1> {
  using Base = FloatMethod<F, 1>;

  template <bool kPartial>
  JAX_GEMV_INLINE static void Add(const std::byte* const (&weights)[4], const Rows<4>& rows,
                                  const typename Base::Step* const (&x)[1], int64_t step,
                                  int64_t columns, Floats (&sums)[1][4]) {
    Floats unscaled[4];
    JAX_GEMV_UNROLL
    for (int64_t part = 0; part < kParts<F>; ++part) {
      const Floats elements = x[0][step].parts[part];
      JAX_GEMV_UNROLL
      for (int r = 0; r < 4; ++r) {
        Floats codes = Decode<F>(weights[r], part);
        if (kPartial) codes = Columns<F>(part) < float(columns) ? codes : Floats{};
        unscaled[r] = part == 0 ? codes * elements : Fma(codes, elements, unscaled[r]);
      }
    }
    const float* scales = rows.scales + rows.groups[step];
    JAX_GEMV_UNROLL
    for (int r = 0; r < 4; ++r) {
      sums[0][r] = Fma(unscaled[r], Splat(scales[r * kBandScales]), sums[0][r]);
    }
  }
};

// Adds one tile's products over some columns to the sums of its first `vectors` vectors.
template <typename Method, typename T = typename Method::T>
JAX_GEMV_INLINE void AddTile(const Rows<Method::kRows>& rows,
                             const typename Method::Step* const (&x)[Method::kVectors],
                             Range columns, int64_t vectors, T* sums, int64_t sum_stride,
                             int64_t height) {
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
    if (v >= vectors) break;
    T totals[4];
    SumLanes<T>(lanes[v], totals);
    JAX_GEMV_UNROLL
    for (int r = 0; r < Method::kRows; ++r) sums[v * sum_stride + r * height] += totals[r];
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

  const Bands bands(block.outputs, kRows);
  matrix.Start(bands, segment.first);
  scales.Start(bands);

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
  rows.groups = workspace.groups;
  rows.ahead = matrix.Ahead(segment.size);
  std::byte copies[kRows][kStepBytes];
  const int64_t sum_stride = SumStride(block.outputs.size);
  const int64_t panel_height = scales.PanelHeight(bands);

  for (int64_t first = 0; first < bands.height; first += panel_height) {
    const Range panel = Range{0, bands.height}.Part(first, panel_height);
    if (IsQuantized(Method::kFormat)) scales.Load(bands, kRows, panel, workspace);
    for (int64_t row = panel.first; row < panel.end(); ++row) {
      // A band that falls short repeats the block's last row; those sums land in the padding.
      JAX_GEMV_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const int64_t output = block.outputs.first + r * bands.height + row;
        rows.weights[r] = matrix.At(std::min(output, block.outputs.end() - 1), segment.first);
        rows.last_step[r] = rows.weights[r] + (steps - 1) * kStepBytes;
        if (matrix.end() - rows.last_step[r] < kStepBytes) {
          CopyUpTo(matrix.end(), rows.last_step[r], copies[r]);
          rows.last_step[r] = copies[r];
        }
      }
      rows.scales = workspace.scales[0] + (row - first) * scales.per_row();
      for (int64_t column = 0; column < segment.size; column += Method::kRun) {
        for (int64_t v = 0; v < vectors; v += Method::kVectors) {
          const Step* x[Method::kVectors];
          JAX_GEMV_UNROLL
          for (int i = 0; i < Method::kVectors; ++i) x[i] = prepared(v + i);
          AddTile<Method>(rows, x, Range{0, segment.size}.Part(column, Method::kRun), vectors - v,
                          static_cast<T*>(block.sums) + v * sum_stride + row, sum_stride,
                          bands.height);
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

// A method that regroups the arithmetic is right wherever its sum is finite. The other sums are
// computed again weight by weight, so that NaN and infinity go exactly where they should.
template <typename Method>
void SumRowsOrRetry(const Problem& p, const Block& block, Workspace& workspace) {
  SumRows<Method>(p, block, workspace);

  for (int64_t v = 0; v < block.vectors.size; ++v) {
    float* sums = static_cast<float*>(block.sums) + v * SumStride(block.outputs.size);
    const auto finite = [](float sum) { return std::isfinite(sum); };
    if (std::all_of(sums, sums + block.outputs.size, finite)) continue;

    Block again = block;
    again.vectors = block.vectors.Part(v, 1);
    again.sums = workspace.run_sums;
    workspace.prepared = -1;
    SumRows<FloatMethod<Method::kFormat, 1>>(p, again, workspace);
    workspace.prepared = -1;
    for (int64_t i = 0; i < block.outputs.size; ++i) {
      if (!finite(sums[i])) sums[i] = static_cast<float*>(again.sums)[i];
    }
  }
}

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
