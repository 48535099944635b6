// cpu_dot: the contraction runs along the rows.
//
// A thread prepares its part of x once, in the order in which the weights are decoded. It then
// walks down a few bands of rows side by side. A tile is one row of each band by up to 4 vectors,
// with every sum in its own register, so that a decoded weight serves each vector and an element
// of x each row.
#pragma once

#include "cpu/kernels/float_methods.h"
#include "cpu/kernels/review.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

// A box's products over as many columns as the workspace holds of x.
template <typename Method>
class Segment {
  using T = typename Method::T;
  using Step = typename Method::Step;
  static constexpr int kRows = Method::kRows;
  static constexpr int kVectors = Method::kVectors;
  static constexpr Packing F = Method::kPacking;
  static constexpr int64_t kStepBytes = Method::kStep * LowBits(F) / 8;
  static constexpr int64_t kHighStepBytes = Method::kStep * HighBits(F) / 8;
  static constexpr int64_t kSubscaleBytes = Method::kSubscaleBytes;
  // Derived: enough to repay the call, and few enough that their scales are still in the cache.
  static constexpr int64_t kPanelsPerNote = 8;

 public:
  // The workspace has room for so much of x, and for the scales of `kBlocks`.
  static int64_t MaxColumns(int64_t vectors) {
    const int64_t steps =
        Workspace::kVectorBytes / int64_t{sizeof(Step)} / RoundUp(vectors, kVectors);
    return std::min(steps * Method::kStep, Workspace::kBlocks * kBlock);
  }

  [[gnu::noinline]] static void AddToSums(const Problem& p, const Box& box, Range columns,
                                          Workspace& workspace) {
    const Segment segment(p, box, columns, workspace);
    const Scales scales(p, box.batch, columns, kSubscaleBytes == 0);
    const Bands& bands = segment.bands_;
    segment.matrix_.Start(bands, columns);
    scales.Start(bands);

    const int64_t x_offset = VectorOffset(p, box.batch, box.vectors.first, columns.first);
    if (std::exchange(workspace.prepared, x_offset) != x_offset) {
      scales.ListGroups(workspace.groups);
      for (int64_t v = 0; v < box.vectors.size; ++v) {
        const Range x{x_offset + v * p.depth, columns.size};
        if constexpr (Method::kHasDoubt) {
          workspace.doubts[v] = Method::Prepare(p, x, workspace.groups, segment.X(v));
        } else {
          Method::Prepare(p, x, workspace.groups, segment.X(v));
        }
      }
    }

    if (MayHaveOffsets(F) && !p.format.has_offsets) scales.ClearOffsets(bands, kRows, workspace);

    const int64_t panel_height = scales.PanelHeight(bands);
    Doubt largest{};
    int64_t noted = 0;
    for (int64_t first = 0; first < bands.height; first += panel_height) {
      const Range panel = Range{0, bands.height}.Part(first, panel_height);
      if (IsQuantized(F)) scales.Load(bands, kRows, panel, workspace);
      for (int64_t i = 0; i < panel.size; ++i) {
        segment.AddRows(panel.first + i, workspace.scales[0] + i * scales.per_row());
      }
      if (Method::kHasDoubt &&
          (panel.end() - noted == kPanelsPerNote * panel_height || panel.end() == bands.height)) {
        scales.NoteLargest(bands, kRows, {noted, panel.end() - noted}, largest);
        noted = panel.end();
      }
    }
    for (int64_t v = 0; Method::kHasDoubt && v < box.vectors.size; ++v) {
      Doubt& doubt = DoubtAfter(segment.sums_ + v * segment.sum_stride_, box.outputs.size);
      doubt.Add(workspace.doubts[v]);
      doubt.Add(largest);
    }
  }

 private:
  JAX_GEMV_INLINE Segment(const Problem& p, const Box& box, Range columns, Workspace& workspace)
      : p_(p),
        matrix_(p, box.batch),
        bands_(box.outputs, kRows),
        first_row_(matrix_.At(box.outputs.first, columns.first)),
        whole_steps_(columns.size / Method::kStep),
        rest_(columns.size % Method::kStep),
        ahead_(matrix_.low.Ahead(columns)),
        vectors_(box.vectors.size),
        // The extra line keeps the vectors out of each other's cache sets.
        x_bytes_(CeilDiv(columns.size, Method::kStep) * int64_t{sizeof(Step)} + kCacheLine),
        sums_(static_cast<T*>(box.sums)),
        sum_stride_(SumStride(box.outputs.size)),
        workspace_(workspace) {}

  JAX_GEMV_INLINE Step* X(int64_t vector) const {
    return reinterpret_cast<Step*>(workspace_.vectors + vector * x_bytes_);
  }

  JAX_GEMV_INLINE const std::byte* SubscalesAt(Place place) const {
    if constexpr (kSubscaleBytes == 0) return nullptr;
    const uint64_t steps = uint64_t(place.low - static_cast<const std::byte*>(p_.a)) / kStepBytes;
    return static_cast<const std::byte*>(p_.subscales) + steps * kSubscaleBytes;
  }

  // One row of each band. A band that falls short repeats the box's last row, and those sums land
  // in the padding.
  JAX_GEMV_INLINE void AddRows(int64_t row, const float* scales) const {
    Operands<Method> first{{}, {}, &p_.format, scales, {}, rest_};
    JAX_GEMV_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const int64_t output = std::min(r * bands_.height + row, bands_.rows.size - 1);
      first.weights[r] = first_row_.Plus<F>(output * matrix_.low.row_bytes());
      first.subscales[r] = SubscalesAt(first.weights[r]);
    }
    int64_t step = 0;
    do {
      for (int64_t v = 0; v < vectors_; v += kVectors) {
        JAX_GEMV_UNROLL
        for (int i = 0; i < kVectors; ++i) first.x[i] = X(std::min(v + i, vectors_ - 1));
        AddTile(first, step, vectors_ - v, sums_ + v * sum_stride_ + row);
      }
      step += Method::kStepsPerRun;
    } while (step < whole_steps_);
  }

  // One run of steps, and after the last run the partial one. Only `vectors` of the tile's exist.
  JAX_GEMV_INLINE void AddTile(const Operands<Method>& first, int64_t step, int64_t vectors,
                               T* sums) const {
    Vec<T> lanes[kVectors][RoundUp(kRows, 4)];
    Clear(lanes);
    for (const int64_t end = std::min(step + Method::kStepsPerRun, whole_steps_); step < end;
         ++step) {
      Method::template Add<false>(At(first, step), lanes);
    }
    if (kSubscaleBytes == 0 && rest_ != 0 && step == whole_steps_) {
      Operands<Method> last = At(first, step);
      std::byte copies[kRows][kStepBytes];
      std::byte high_copies[kRows][std::max<int64_t>(kHighStepBytes, 1)];
      // A quantized row has whole blocks.
      constexpr bool kMayPassEnd = !IsQuantized(F) || Method::kStep > kBlock;
      if (kMayPassEnd && matrix_.low.end() - last.weights[kRows - 1].low < kStepBytes)
          [[unlikely]] {
        JAX_GEMV_UNROLL
        for (int r = 0; r < kRows; ++r) {
          Place& row = last.weights[r];
          row.low = matrix_.low.Copy(row.low, copies[r]);
          if (HighBits(F) > 0) row.high = matrix_.high.Copy(row.high, high_copies[r]);
        }
      }
      Method::template Add<true>(last, lanes);
    }
    JAX_GEMV_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (v > 0 && v >= vectors) break;
      T totals[RoundUp(kRows, 4)];
      JAX_GEMV_UNROLL
      for (int r = 0; r < kRows; r += 4) SumLanes<T>(lanes[v] + r, totals + r);
      JAX_GEMV_UNROLL
      for (int r = 0; r < kRows; ++r) sums[v * sum_stride_ + r * bands_.height] += totals[r];
    }
  }

  // A step's operands. It also prefetches for a later one.
  JAX_GEMV_INLINE Operands<Method> At(const Operands<Method>& first, int64_t step) const {
    Operands<Method> in;
    const int64_t ahead = ahead_.From(step * kStepBytes);
    JAX_GEMV_UNROLL
    for (int r = 0; r < kRows; ++r) {
      in.weights[r] = first.weights[r].template Plus<F>(step * kStepBytes);
      JAX_GEMV_UNROLL
      for (int64_t i = 0; i < kStepBytes; i += kCacheLine) Prefetch(in.weights[r].low, ahead + i);
      if (HighBits(F) > 0)
        Prefetch(in.weights[r].high, uint64_t(ahead) * kHighStepBytes / kStepBytes);
      in.subscales[r] = first.subscales[r] + step * kSubscaleBytes;
      if (kSubscaleBytes > 0) Prefetch(in.subscales[r], kPrefetchBytes / 2);
    }
    JAX_GEMV_UNROLL
    for (int v = 0; v < kVectors; ++v) in.x[v] = first.x[v] + step;
    const int64_t block = step * (Method::kStep / kBlock);
    in.scales = first.scales + (IsQuantized(F) ? workspace_.groups[block] : 0);
    in.format = first.format;
    in.columns = first.columns;
    return in;
  }

  const Problem& p_;
  Matrix<F> matrix_;
  Bands bands_;
  Place first_row_;
  int64_t whole_steps_;
  int64_t rest_;  // The columns of a last, partial step.
  Lookahead ahead_;
  int64_t vectors_;
  int64_t x_bytes_;
  T* sums_;
  int64_t sum_stride_;
  Workspace& workspace_;
};

template <typename Method>
void SumRows(const Problem& p, const Box& box, Workspace& workspace) {
  const int64_t count = box.vectors.size * SumStride(box.outputs.size);
  std::memset(box.sums, 0, count * sizeof(typename Method::T));
  const int64_t columns = Segment<Method>::MaxColumns(box.vectors.size);
  for (int64_t first = 0; first < box.depth.size; first += columns) {
    Segment<Method>::AddToSums(p, box, box.depth.Part(first, columns), workspace);
  }
}

// Floats stand in for a method that this instruction set lacks, since a plan may be for another.
template <Packing F>
void Dot(const Problem& p, const Box& box, Workspace& workspace) {
  if constexpr (kHasLateScaleMethod<F>) {
    if (box.method == DotMethod::kLateScale) {
      SumRows<LateScaleMethod<F>>(p, box, workspace);
      return Scale(static_cast<float*>(box.sums), box.vectors.size * SumStride(box.outputs.size),
                   1 / LateScaleMethod<F>::kLift);
    }
  }
  WithTileVectors<F>(box.vectors.size,
                     [&](auto vectors) { SumRows<FloatMethod<F, vectors()>>(p, box, workspace); });
}

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
