// Decodes a panel of the matrix for cpu_panel: up to `kPanelSide` terms of some outputs' sums.
//
// The result is a row of strips. A strip has two registers of outputs for each term, whichever way
// the matrix lies. Only `DecodeBlocks` is compiled for each packing.
#pragma once

#include "cpu/kernels/decoders.h"
#include "cpu/kernels/patch.h"
#include "cpu/kernels/scales.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

template <typename T>
inline constexpr int64_t kStripWidth = 2 * kLanes<T>;

// The same block of columns in up to `kBlock` rows.
struct Blocks {
  Place first;
  int64_t rows;
  const Plane* plane;  // The low one.
  const Format* format;
  const float* scales;  // The first row's, in `Workspace::scales`.
  int64_t scale_stride;
};

// Writes each pair of a row's parts to a strip of its own.
template <Packing F>
void DecodeBlocks(const Blocks& blocks, void* strips, int64_t strip_stride) {
  using T = Sum<F>;
  const Format format = *blocks.format;
  const Plane plane = *blocks.plane;
  const int64_t scale_stride = blocks.scale_stride;
  const Place first = blocks.first;
  const float* scales = blocks.scales;
  T* to = static_cast<T*>(strips);
  for (int64_t row = 0, rows = blocks.rows; row < rows; ++row) {
    Place place = first.Plus<F>(row * plane.row_bytes());
    std::byte copy[kBlockBytes<F>];
    // A quantized row has whole blocks.
    if (!IsQuantized(F) && plane.end() - place.low < kBlockBytes<F>) [[unlikely]] {
      place.low = plane.Copy(place.low, copy);
    }
    const Decoder<F> decoder(place, format);
    JAX_GEMV_UNROLL
    for (int64_t part = 0; part < kParts<F>; ++part) {
      Store(to + part / 2 * strip_stride + row * kStripWidth<T> + part % 2 * kLanes<T>,
            Weights<F>(decoder, part, scales + row * scale_stride, format));
    }
  }
}

struct BlockDecoder {
  void (*decode)(const Blocks&, void* strips, int64_t strip_stride);
  bool unzipped;
};

template <int... kNumbers>
BlockDecoder DecoderOf(Packing packing, std::integer_sequence<int, kNumbers...>) {
  static constexpr BlockDecoder kDecoders[] = {
      {DecodeBlocks<Packing{kNumbers}>, kUnzipped<Packing{kNumbers}>}...};
  return kDecoders[static_cast<int>(packing)];
}

// Lane j of `from[i · kStripWidth]` becomes lane i of `to[j · stride]`. Loads move the 16-byte
// pieces, so that only shuffles within those are left.
template <typename T>
JAX_GEMV_INLINE void TransposeSquare(const T* from, T* to, int64_t stride) {
  constexpr int kPiece = 16 / sizeof(T);
  constexpr int64_t kFloatsApart = 4 * kStripWidth<T>;
  JAX_GEMV_UNROLL
  for (int first = 0; first < kLanes<T>; first += kPiece) {
    Vec<T> v[kPiece];
    JAX_GEMV_UNROLL
    for (int i = 0; i < kPiece; ++i) {
      const auto* piece = reinterpret_cast<const float*>(from + i * kStripWidth<T> + first);
      v[i] = Vec<T>(LoadPieces(piece, kFloatsApart));
    }
    TransposePieces(v);
    JAX_GEMV_UNROLL
    for (int i = 0; i < kPiece; ++i) Store(to + (first + i) * stride, v[i]);
  }
}

template <typename T>
class PanelDecoder {
 public:
  // The extra line keeps the strips out of each other's cache sets.
  static constexpr int64_t kStripStride = kPanelSide * kStripWidth<T> + kCacheLine / sizeof(T);
  static_assert(kPanelSide / kStripWidth<T> * kStripStride * sizeof(T) <= sizeof Workspace::panel);

  PanelDecoder(const Problem& p, int64_t batch, Workspace& workspace)
      : p_(p),
        batch_(batch),
        decoder_(DecoderOf(p.packing, std::make_integer_sequence<int, kAllPackings>())),
        low_(p, batch, p.a, LowBits(p.packing)),
        high_(p.high_bits == nullptr ? low_ : Plane(p, batch, p.high_bits, HighBits(p.packing))),
        workspace_(workspace) {
    if (MayHaveOffsets(p.packing) && !p.format.has_offsets) {
      std::fill_n(workspace.scales[0] + Workspace::kOffsets, kBlock * kMostGroups, 0);
    }
  }

  const Plane& plane() const { return low_; }

  // Whether the outputs of each strip are its even ones, and then its odd ones.
  bool unzips_outputs() const { return p_.transposed && decoder_.unzipped; }

  // Unless the matrix is transposed, the patch has at most `kBlock` rows. What lies past its last
  // output may be anything.
  void Decode(const Patch& patch, T* strips) const {
    const Scales scales(p_, batch_, patch.columns);
    scales.ListGroups(workspace_.groups);
    for (int64_t first = 0; first < patch.rows.size; first += kBlock) {
      const Range rows = patch.rows.Part(first, kBlock);
      if (p_.scales != nullptr) scales.Load(Bands(rows, 1), 1, {0, rows.size}, workspace_);
      for (int64_t i = 0; i < patch.columns.size; i += kBlock) {
        const int64_t column = patch.columns.first + i;
        const int64_t group = p_.scales == nullptr ? 0 : workspace_.groups[i / kBlock];
        const Blocks blocks{{low_.At(rows.first, column), high_.At(rows.first, column)},
                            rows.size,
                            &low_,
                            &p_.format,
                            workspace_.scales[0] + group,
                            scales.per_row()};
        if (p_.high_bits != nullptr) PrefetchHighBits(blocks.first.high, i / kBlock);
        if (p_.transposed) {
          T* to = strips + i / kStripWidth<T> * kStripStride + first * kStripWidth<T>;
          decoder_.decode(blocks, to, kStripStride);
        } else {
          DecodeAndTranspose(blocks, strips + i * kStripWidth<T>);
        }
      }
    }
  }

 private:
  static constexpr int64_t kMostGroups = 2 * kPanelSide / kBlock;  // In a row of a patch.

  // Those of the next `kBlock` rows, a few with each block.
  JAX_GEMV_INLINE void PrefetchHighBits(const std::byte* block, int64_t number) const {
    constexpr int64_t kRows = int64_t{kBlock} * kBlock / kPanelSide;
    for (int64_t row = 0; row < kRows; ++row) {
      Prefetch(block, (kBlock + number * kRows + row) * high_.row_bytes());
    }
  }

  void DecodeAndTranspose(const Blocks& blocks, T* strips) const {
    constexpr int64_t kWidth = kStripWidth<T>;
    alignas(kCacheLine) T decoded[kBlock / kWidth][kBlock][kWidth];
    if (blocks.rows < kBlock) std::memset(decoded, 0, sizeof decoded);
    decoder_.decode(blocks, decoded, kBlock * kWidth);

    // The terms go back into their own order.
    const int64_t stride = decoder_.unzipped ? 2 * kWidth : kWidth;
    const int64_t second_part = decoder_.unzipped ? kWidth : kLanes<T> * kWidth;
    for (int64_t row = 0; row < RoundUp(blocks.rows, kWidth); row += kLanes<T>) {
      T* to = strips + row / kWidth * kStripStride + row % kWidth;
      for (int64_t part = 0; part < kBlock / kLanes<T>; ++part) {
        TransposeSquare(decoded[part / 2][row] + part % 2 * kLanes<T>,
                        to + part / 2 * kWidth * kWidth + part % 2 * second_part, stride);
      }
    }
  }

  const Problem& p_;
  int64_t batch_;
  BlockDecoder decoder_;
  Plane low_;
  Plane high_;  // The same, if there is only one.
  Workspace& workspace_;
};

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
