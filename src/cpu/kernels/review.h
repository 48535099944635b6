// Finds the outputs that the integer and late scale methods may have got wrong, and computes their
// rows again in floats. Those are the outputs that aren't finite, or are smaller than their
// `Doubt`.
//
// An output is judged whole, after the slices and y are added, since either may cancel it. The
// box's largest scale clears most outputs at once. The others are judged by their own row's scales,
// so the verdict doesn't depend on how the rows were cut into boxes.
#pragma once

#include "cpu/kernels/decoders.h"
#include "cpu/kernels/finish.h"
#include "cpu/kernels/scales.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

// That of a vector with these sums. Before it, a last tile may write a few that no output has.
inline Doubt& DoubtAfter(void* sums, int64_t outputs) {
  return *reinterpret_cast<Doubt*>(static_cast<float*>(sums) + RoundUp(outputs, kBlock) + 8);
}

// One row's sum over some columns, whose scales and x are in the workspace.
using SumRow = float (*)(const Problem&, int64_t batch, int64_t row, Range columns,
                         const Workspace&);

// Each part of a block has its own sum, since there is no other row to hide an addition's latency.
template <Packing F>
float SumRowInFloats(const Problem& p, int64_t batch, int64_t row, Range columns,
                     const Workspace& workspace) {
  if constexpr (!IsQuantized(F)) {
    return 0;
  } else {
    constexpr int64_t kBlocksPerRun = 32;
    const Format format = p.format;
    const Matrix<F> matrix(p, batch);
    matrix.Start(Bands({row, 1}, 1), columns);  // A large box has left the cache.
    const Place first = matrix.At(row, columns.first);
    const auto add = [&](int64_t block, bool partial, auto& sums) __attribute__((always_inline)) {
      const Decoder<F> decoder(first.Plus<F>(block * kBlockBytes<F>), format);
      const float* scale = workspace.scales[0] + workspace.widened_groups[block];
      const float* x = workspace.widened_vector + block * kBlock;
      JAX_GEMV_UNROLL
      for (int64_t part = 0; part < kParts<F>; ++part) {
        Floats w = Weights<F>(decoder, part, scale, format);
        if (partial) w = ZeroFrom<F>(columns.size % kBlock, part, w);
        sums[part % 4] = Fma(w, Load<Floats>(x + part * kLanes<float>), sums[part % 4]);
      }
    };
    const int64_t whole = columns.size / kBlock;
    Floats total{};
    for (int64_t block = 0; block * kBlock < columns.size;) {
      Floats sums[1][4];
      Clear(sums);
      for (const int64_t end = std::min(block + kBlocksPerRun, whole); block < end; ++block) {
        add(block, false, sums[0]);
      }
      if (block == whole && columns.size % kBlock != 0) add(block++, true, sums[0]);
      total += (sums[0][0] + sums[0][1]) + (sums[0][2] + sums[0][3]);
    }
    return SumOfLanes(total);
  }
}

// The largest magnitude that an integer code stands for.
inline float ReachOf(const Problem& p) {
  const int bias = p.packing == Packing::kInt8 ? 128 : p.format.bias;
  int reach = std::max(bias, (1 << Bits(p.packing)) - 1 - bias);
  if (p.packing == Packing::kTable4) {
    const auto* table = reinterpret_cast<const int8_t*>(p.format.table);
    reach = std::max(-*std::min_element(table, table + 16), +*std::max_element(table, table + 16));
  }
  return static_cast<float>(reach);
}

// The rows of one box, one at a time.
class Rows {
 public:
  Rows(const Problem& p, const Box& box, SumRow sum_row, Workspace& workspace)
      : p_(p),
        box_(box),
        reach_(ReachOf(p)),
        first_scales_(p, box.batch, box.depth.Part(0, kColumns)),
        sum_row_(sum_row),
        workspace_(workspace) {}

  // No row's doubt is larger, or else this isn't finite.
  float BoxDoubt(const Doubt& doubt) const {
    const auto size = [&](uint32_t bits) {
      // It allows for the bits that an f32 lost, and for the rounding in `RowDoubt`.
      constexpr float kSlack = 1.02F;
      const Subscales subscales = p_.format.subscales;
      const float subscale = subscales == Subscales::kNone   ? 1.0F
                             : subscales == Subscales::kInt8 ? 128.0F
                                                             : 448.0F;
      const bool is_f16 = p_.scale_type == Type::kF16 && !p_.format.exponent_scales;
      const Words lanes = Splat(bits);
      return LoadWide<float>(&lanes, is_f16 ? Type::kF16 : Type::kBf16)[0] * kSlack * subscale;
    };
    const float offset = size(doubt.offset_bits);
    const float weight = size(doubt.scale_bits) * (p_.format.unit * reach_) + offset;
    return weight * doubt.rounding + offset * doubt.cancelling;
  }

  float RowDoubt(int64_t row, const Doubt& doubt) const {
    Floats weights{};
    Floats offsets{};
    ForEachPiece(row, [&](Range, const Scales&, int64_t groups) __attribute__((always_inline)) {
      float* scales = workspace_.scales[0];
      Store(scales + groups, Floats{});
      Store(scales + groups + Workspace::kOffsets, Floats{});
      if (!p_.format.has_offsets) {
        for (int64_t i = 0; i < groups; i += kLanes<float>) {
          weights = Max(weights, Abs(Load<Floats>(scales + i)) * reach_);
        }
        return;
      }
      // With offsets, the codes start at 0.
      for (int64_t i = 0; i < groups; i += kLanes<float>) {
        const auto offset = Load<Floats>(scales + i + Workspace::kOffsets);
        offsets = Max(offsets, Abs(offset));
        weights = Max(weights, Abs(Fma(Load<Floats>(scales + i), Splat(reach_), offset)));
      }
    });
    return LargestLane<float>(Max(weights, offsets)) * doubt.rounding +
           LargestLane<float>(offsets) * doubt.cancelling;
  }

  float Sum(int64_t row, int64_t vector) const {
    double total = 0;
    ForEachPiece(row, [&](Range columns, const Scales& scales, int64_t groups) {
      const Range x{VectorOffset(p_, box_.batch, vector, columns.first), columns.size};
      if (std::exchange(workspace_.widened, x) != x) {
        scales.ListGroups(workspace_.widened_groups);
        PrepareFloats(x);
      }
      if (!p_.format.has_offsets)
        std::fill_n(workspace_.scales[0] + Workspace::kOffsets, groups, 0);
      total += sum_row_(p_, box_.batch, row, columns, workspace_);
    });
    return static_cast<float>(total);
  }

 private:
  static constexpr int64_t kColumns = Workspace::kBlocks * kBlock;

  // Loads the row's scales for as many columns at a time as the workspace holds.
  template <typename Visit>
  JAX_GEMV_INLINE void ForEachPiece(int64_t row, Visit visit) const {
    for (int64_t first = 0; first < box_.depth.size; first += kColumns) {
      const Range columns = box_.depth.Part(first, kColumns);
      const Scales scales = first == 0 ? first_scales_ : Scales(p_, box_.batch, columns);
      visit(columns, scales, scales.LoadRow(row, workspace_));
    }
  }

  void PrepareFloats(Range x) const {
    float* values = workspace_.widened_vector;
    const int64_t count = RoundUp(x.size, kBlock);
    std::fill_n(values + count - kBlock, kBlock, 0);
    Widen(p_.x, p_.x_type, x, values);
    if (Bits(p_.packing) < 8) ToDecodedOrder<Packing::kUint4>(values, count);
  }

  const Problem& p_;
  const Box& box_;
  float reach_;
  Scales first_scales_;
  SumRow sum_row_;
  Workspace& workspace_;
};

// Calls `visit` with the place of each value that isn't finite, or isn't as large as `least`. It
// reads whole blocks.
template <typename Visit>
JAX_GEMV_INLINE void ForEachBelow(const float* values, int64_t count, float least, Visit visit) {
  for (int64_t first = 0; first < count; first += kBlock) {
    Words below{};
    JAX_GEMV_UNROLL
    for (int64_t i = 0; i < kBlock; i += kLanes<float>) {
      const Floats sizes = Abs(Load<Floats>(values + first + i));
      Words bits{};
      JAX_GEMV_UNROLL
      for (int lane = 0; lane < kLanes<float>; ++lane) bits[lane] = 1U << (i + lane);
      below |= bits & ~Words(sizes >= least && sizes < INFINITY);
    }
    Vec<uint32_t, 16> piece = SumPieces<uint32_t>(below);
    for (uint32_t bits = piece[0] | piece[1] | piece[2] | piece[3]; bits != 0; bits &= bits - 1) {
      const int64_t i = first + __builtin_ctz(bits);
      if (i < count) visit(i);
    }
  }
}

inline void Review(const Problem& p, const Box& box, int64_t slices, int64_t slice_bytes,
                   SumRow sum_row, Workspace& workspace) {
  const int64_t count = box.outputs.size;
  const Rows rows(p, box, sum_row, workspace);
  for (int64_t v = 0; v < box.vectors.size; ++v) {
    float* sums = static_cast<float*>(box.sums) + v * SumStride(count);
    AddSlices(sums, count, slices, slice_bytes);
    Doubt doubt{};
    for (int64_t slice = 0; slice < slices; ++slice) {
      doubt.Add(DoubtAfter(sums + slice * slice_bytes / int64_t{sizeof(float)}, count));
    }

    const Outputs<float> outputs(p, box, v);
    const float alpha = std::abs(outputs.alpha());
    if (alpha == 0) continue;
    float* results = sums;
    if (p.alpha != nullptr) {
      results = reinterpret_cast<float*>(workspace.run_sums);
      std::copy_n(sums, RoundUp(count, kBlock), results);
      outputs.ApplyEpilogue(results);
    }
    ForEachBelow(results, count, alpha * rows.BoxDoubt(doubt), [&](int64_t i) {
      const int64_t row = box.outputs.first + i;
      const float size = std::abs(results[i]);
      if (size < INFINITY && size >= alpha * rows.RowDoubt(row, doubt)) return;
      sums[i] = rows.Sum(row, box.vectors.first + v);
    });
  }
}

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
