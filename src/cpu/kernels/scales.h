// The scales and offsets under a range of columns, widened into the workspace for a few rows at a
// time. Both levels and the format's unit are multiplied in here, so the inner loops see only a
// float or two for each group, and know neither their type nor the size of a group.
#pragma once

#include "cpu/kernels/matrix.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

inline constexpr int64_t kBandScales = std::extent_v<decltype(Workspace::scales), 1>;

class Scales {
 public:
  JAX_GEMV_INLINE Scales(const Problem& p, int64_t batch, Range columns, bool with_subscales = true)
      : p_(p), columns_(columns), two_levels_(with_subscales && p.subscales != nullptr) {
    if (p.scales == nullptr) return;
    group_ = two_levels_ ? p.format.subgroup : p.group_size;
    if (two_levels_) per_span_ = p.group_size / group_;
    const int64_t first_group = columns.first / group_;
    first_ = p.matrix(batch) * p.scale_matrix_stride * per_span_ + first_group;
    stride_ = p.scale_row_stride * per_span_;
    per_row_ = CeilDiv(RoundUp(columns.end(), kBlock), group_) - first_group;
  }

  int64_t per_row() const { return per_row_; }

  // Notes which of a row's scales each block of columns starts with.
  void ListGroups(int32_t* groups) const {
    if (per_row_ == 0) return;
    int32_t group = 0;
    int64_t left = group_ - columns_.first % group_;
    for (int64_t block = 0; block < CeilDiv(columns_.size, kBlock); ++block) {
      groups[block] = group;
      for (left -= kBlock; left <= 0; left += group_) ++group;
    }
  }

  // Asks for every band's first scales at once, rather than waiting for each in turn.
  JAX_GEMV_INLINE void Start(const Bands& bands) const {
    if (per_row_ == 0) return;
    for (int64_t row = bands.rows.first; row < bands.rows.end(); row += bands.height) {
      PrefetchGroups({first_ + row * stride_, kScalesPerPanel});
    }
  }

  // How many rows of each band to widen at a time.
  int64_t PanelHeight(const Bands& bands) const {
    return per_row_ == 0 ? bands.height : CeilDiv(kScalesPerPanel, per_row_);
  }

  // For a decoder that adds offsets, whether or not the format has any.
  void ClearOffsets(const Bands& bands, int64_t count, Workspace& workspace) const {
    for (int64_t band = 0; band < count; ++band) {
      std::fill_n(workspace.scales[band] + Workspace::kOffsets, PanelHeight(bands) * per_row_, 0);
    }
  }

  // Band i's go to `workspace.scales[i]`.
  [[gnu::noinline]] void Load(const Bands& bands, int64_t count, Range steps,
                              Workspace& workspace) const {
    for (int64_t band = 0; band < count; ++band) {
      const Range rows = bands.Part(band, steps);
      const int64_t together = per_row_ == stride_ ? rows.size : 1;
      for (int64_t row = 0; row < rows.size; row += together) {
        const Range groups{first_ + (rows.first + row) * stride_, together * per_row_};
        PrefetchGroups({groups.first + rows.size * stride_, groups.size});
        LoadGroups(groups, workspace.scales[band] + row * per_row_, workspace);
      }
    }
  }

  // They go to `workspace.scales[0]`. Returns how many of them lie over the columns.
  [[gnu::noinline]] int64_t LoadRow(int64_t row, Workspace& workspace) const {
    LoadGroups({first_ + row * stride_, per_row_}, workspace.scales[0], workspace);
    const bool ends_in_padding = group_ < kBlock && (columns_.end() - 1) % kBlock < group_;
    return per_row_ - ends_in_padding;
  }

  // Raises the doubt's largest scale and offset to those of some rows of each band. It compares
  // the stored bits, of which a register holds twice as many as of floats.
  [[gnu::noinline]] void NoteLargest(const Bands& bands, int64_t count, Range steps,
                                     Doubt& doubt) const {
    const int64_t size = p_.scale_bytes();
    const auto magnitude = Pairs(Splat(size == 4 ? 0x7fff0000U : 0x7fff7fffU));
    Vec<uint8_t> exponents{};
    Pairs scales{};
    Pairs offsets{};
    for (int64_t band = 0; band < count; ++band) {
      const Range rows = bands.Part(band, steps);
      const int64_t together = per_row_ == stride_ ? rows.size : 1;
      for (int64_t row = rows.first; row < rows.end(); row += together) {
        const Range groups{first_ + row * stride_, together * per_row_};
        const Range over = two_levels_ ? SpansOf(groups) : groups;
        const Range bytes{over.first * size, over.size * size};
        if (p_.format.exponent_scales) {
          exponents = Largest(exponents, p_.scales, bytes, ~Vec<uint8_t>{});
        } else {
          scales = Largest(scales, p_.scales, bytes, magnitude);
          if (p_.offsets != nullptr) offsets = Largest(offsets, p_.offsets, bytes, magnitude);
        }
      }
    }
    // As a bf16, an exponent is its power of two.
    const uint32_t scale = p_.format.exponent_scales ? LargestLane<uint8_t>(exponents) << 7
                                                     : LargestLane<uint16_t>(scales);
    doubt.Add({0, 0, scale, p_.offsets == nullptr ? 0U : LargestLane<uint16_t>(offsets)});
  }

 private:
  // Measured: enough to repay the call, and few enough that the weights keep streaming.
  static constexpr int64_t kScalesPerPanel = 256;
  static constexpr int64_t kOffsets = Workspace::kOffsets;

  int64_t spans() const { return p_.scale_count; }
  int64_t subscale_bytes() const { return p_.format.has_offsets ? 2 : 1; }

  // The float scales over some groups.
  JAX_GEMV_INLINE Range SpansOf(Range groups) const {
    const int64_t first = groups.first / per_span_;
    return {first, CeilDiv(groups.end(), per_span_) - first};
  }

  JAX_GEMV_INLINE static void PrefetchElements(const void* array, Range elements, int64_t size) {
    for (int64_t i = elements.first * size; i < elements.end() * size; i += kCacheLine) {
      Prefetch(array, i);
    }
  }

  JAX_GEMV_INLINE void PrefetchGroups(Range groups) const {
    if (two_levels_) PrefetchElements(p_.subscales, groups, subscale_bytes());
    const Range spans = !two_levels_ ? groups : SpansOf(groups);
    PrefetchElements(p_.scales, spans, p_.scale_bytes());
    if (p_.offsets != nullptr) PrefetchElements(p_.offsets, spans, p_.scale_bytes());
  }

  // Some of an array's `size` bytes, where it is safe to read a register past them.
  JAX_GEMV_INLINE static const std::byte* WithSlack(const void* array, int64_t size, Range bytes,
                                                    Workspace& workspace) {
    const std::byte* from = static_cast<const std::byte*>(array) + bytes.first;
    if (bytes.end() + kRegisterBytes <= size) [[likely]] {
      return from;
    }
    std::memcpy(workspace.last_bytes, from, bytes.size);
    return workspace.last_bytes;
  }

  template <typename V>
  JAX_GEMV_INLINE static V Largest(V largest, const void* array, Range bytes, V mask) {
    const std::byte* from = static_cast<const std::byte*>(array) + bytes.first;
    if (bytes.size < kRegisterBytes) {
      V all{};
      std::memcpy(&all, from, bytes.size);
      return Max(largest, all & mask);
    }
    const std::byte* last = from + bytes.size - kRegisterBytes;
    constexpr int64_t kBatch = int64_t{8} * kRegisterBytes;
    for (; last - from >= kBatch; from += kBatch) {
      JAX_GEMV_UNROLL
      for (int64_t i = 0; i < kBatch; i += kRegisterBytes) {
        largest = Max(largest, JAX_GEMV_ISA::Load<V>(from + i) & mask);
      }
    }
    for (; from < last; from += kRegisterBytes) {
      largest = Max(largest, JAX_GEMV_ISA::Load<V>(from) & mask);
    }
    return Max(largest, JAX_GEMV_ISA::Load<V>(last) & mask);
  }

  JAX_GEMV_INLINE void LoadGroups(Range groups, float* to, Workspace& workspace) const {
    if (!two_levels_) {
      LoadSpans(groups, to, workspace);
    } else {
      LoadTwoLevels(groups, to, workspace);
    }
  }

  // Float scales times the unit, and their offsets `kOffsets` further on.
  JAX_GEMV_INLINE void LoadSpans(Range wanted, float* to, Workspace& workspace) const {
    const float unit = p_.format.unit;
    if (p_.format.exponent_scales) {
      const std::byte* from = WithSlack(p_.scales, spans(), wanted, workspace);
      for (int64_t i = 0; i < wanted.size; i += kLanes<float>) {
        // The exponent 255 stands for NaN. Shifted, it is infinity, which 0 turns into that.
        const auto powers = Floats(Extend<uint8_t>(from + i) << 23);
        Store(to + i, Fma(powers, Floats{}, powers * unit));
      }
      return;
    }
    // A partial register is slow to load, so take the next scales too wherever there are any.
    const Range whole{wanted.first,
                      std::min(RoundUp(wanted.size, kLanes<float>), spans() - wanted.first)};
    Widen(p_.scales, p_.scale_type, whole, to);
    if (p_.offsets != nullptr) Widen(p_.offsets, p_.scale_type, whole, to + kOffsets);
    if (unit == 1) return;
    for (int64_t i = 0; i < wanted.size; i += kLanes<float>) {
      Store(to + i, JAX_GEMV_ISA::Load<Floats>(to + i) * unit);
    }
  }

  JAX_GEMV_INLINE void LoadTwoLevels(Range groups, float* to, Workspace& workspace) const {
    const Range over = SpansOf(groups);
    LoadSpans(over, workspace.spans, workspace);
    const int64_t size = subscale_bytes();
    const std::byte* from = WithSlack(p_.subscales, spans() * per_span_ * size,
                                      {groups.first * size, groups.size * size}, workspace);
    const int64_t first_end = (over.first + 1) * per_span_ - groups.first;
    if (p_.format.subscales == Subscales::kFp8) {
      Multiply<Subscales::kFp8, false>(workspace.spans, from, first_end, groups.size, to);
    } else if (p_.format.has_offsets) {
      Multiply<Subscales::kInt8, true>(workspace.spans, from, first_end, groups.size, to);
    } else {
      Multiply<Subscales::kInt8, false>(workspace.spans, from, first_end, groups.size, to);
    }
  }

  // Multiplies each span's scale into its subscales, the first of which stop at `end`. What a
  // register writes past a span, the next one overwrites.
  template <Subscales kType, bool kWithOffsets>
  JAX_GEMV_INLINE void Multiply(const float* span, const std::byte* from, int64_t end,
                                int64_t count, float* to) const {
    const int64_t per_span = per_span_;
    for (int64_t i = 0; i < count;) {
      if constexpr (kWithOffsets) {
        const auto pairs = Words(Extend<uint16_t>(from + 2 * i));
        Store(to + i, ToFloats(Ints(pairs << 24) >> 24) * span[0]);
        Store(to + i + kOffsets, ToFloats(Ints(pairs << 16) >> 24) * span[kOffsets]);
      } else if constexpr (kType == Subscales::kFp8) {
        Store(to + i, FromFp8(from + i) * span[0]);
      } else {
        Store(to + i, ToFloats(Extend<int8_t>(from + i)) * span[0]);
      }
      i += kLanes<float>;
      if (i < end) continue;
      i = end;
      end += per_span;
      ++span;
    }
  }

  const Problem& p_;
  Range columns_;
  bool two_levels_;
  int64_t group_ = 0;     // The columns under one scale in the workspace.
  int64_t per_span_ = 1;  // The groups under one float scale.
  int64_t first_ = 0;     // These three count groups.
  int64_t stride_ = 0;
  int64_t per_row_ = 0;
};

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
