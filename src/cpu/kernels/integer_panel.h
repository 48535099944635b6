// cpu_panel where x may be rounded: many vectors of 16-bit integers, along rows of integer codes.
//
// A thread rounds a few chunks of each vector, with a unit for each chunk. It then walks down the
// rows, decodes a strip of them for one chunk, and multiplies every vector by it. A tile's integer
// sums stay in registers under one scale, and are then scaled into floats. That does up to twice
// as many products as floats in an instruction.
#pragma once

#include "cpu/kernels/integer_strip.h"
#include "cpu/kernels/review.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

// As many as leave registers for a row of the strip, x and a product.
inline constexpr int kIntegerTileVectors = kRegisters == 16 ? 6 : 12 / OctetDots::kSumRegisters;

struct IntegerTile {
  const IntegerChunk* x;
  const IntegerStrip* strip;
  int64_t groups;
  bool has_whole_blocks;  // Under each scale, and not halves.
  bool has_offsets;
  float lift;  // What each code is short of.
  float* sums;
  int64_t sum_stride;
  bool is_first;  // Whether to set the sums, rather than add to them.
};

template <int V>
void AddIntegerTile(const IntegerTile& given, Upcoming& upcoming) {
  constexpr int64_t kStride = sizeof(IntegerChunk);
  const IntegerTile tile = given;
  volatile Floats totals[V][2];  // In memory, since the integer sums need the registers.
  JAX_GEMV_UNROLL
  for (int v = 0; v < V; ++v) {
    totals[v][0] = Floats{};
    totals[v][1] = Floats{};
    Prefetch(tile.sums + v * tile.sum_stride, 0);
    Prefetch(tile.sums + v * tile.sum_stride, kRegisterBytes);
  }
  const auto* codes = tile.strip->codes;
  const std::byte* x = tile.x->octets;
  for (int64_t group = 0; group < tile.groups; ++group) {
    upcoming.Step();
    Words sums[V][2][OctetDots::kSumRegisters];
    const auto add_octet = [&](bool is_first) __attribute__((always_inline)) {
      OctetDots::Add<V>((*codes++)[0], x, kStride, is_first, sums);
      x += 2 * kOctet;
    };
    add_octet(true);
    add_octet(false);
    if (tile.has_whole_blocks) {
      add_octet(false);
      add_octet(false);
    }

    const auto scale = [&](bool has_offsets) __attribute__((always_inline)) {
      const Floats scales[2] = {tile.strip->scales[group][0], tile.strip->scales[group][1]};
      JAX_GEMV_UNROLL
      for (int i = 0; i < 2 * V; ++i) {
        Floats sum = ToFloats(OctetDots::Total(sums[i / 2][i % 2]));
        Floats total = totals[i / 2][i % 2];
        if (has_offsets) {
          const Floats of_x = Splat(tile.x[i / 2].sums[group]);
          if (OctetDots::kLiftOfUint8 != 0) sum = Fma(of_x, Splat(tile.lift), sum);
          total = Fma(of_x, tile.strip->offsets[group][i % 2], total);
        }
        totals[i / 2][i % 2] = Fma(sum, scales[i % 2], total);
      }
    };
    tile.has_offsets ? scale(true) : scale(false);
  }

  JAX_GEMV_UNROLL
  for (int i = 0; i < 2 * V; ++i) {
    float* sum = tile.sums + i / 2 * tile.sum_stride + i % 2 * kLanes<float>;
    const Floats before = tile.is_first ? Floats{} : Load<Floats>(sum);
    Store(sum, Fma(totals[i / 2][i % 2], Splat(tile.x[i / 2].unit), before));
  }
}

template <int... kFewer>
auto IntegerTileOf(int64_t vectors, std::integer_sequence<int, kFewer...>) {
  static constexpr decltype(&AddIntegerTile<1>) kTiles[] = {AddIntegerTile<kFewer + 1>...};
  return kTiles[vectors - 1];
}

class IntegerPanel {
 public:
  IntegerPanel(const Problem& p, const Box& box, Workspace& workspace)
      : p_(p),
        box_(box),
        workspace_(workspace),
        x_(reinterpret_cast<IntegerChunk*>(workspace.chunks)),
        strip_(*reinterpret_cast<IntegerStrip*>(workspace.panel)),
        tiles_(CeilDiv(box.vectors.size, kIntegerTileVectors)),
        chunk_(RoundUp(CeilDiv(box.depth.size, CeilDiv(box.depth.size, kPanelSide)), kBlock)),
        // With few vectors, longer pieces of each row are read at a time.
        width_(chunk_ * std::clamp<int64_t>(kCachedChunks / box.vectors.size, 1,
                                            StripDecoder::kMostChunks)) {}

  void SetSums() const {
    // A strip's second half may have no rows, and is then multiplied as it is.
    if (box_.outputs.size <= kLanes<float>) strip_ = {};
    for (int64_t term = 0; term < box_.depth.size; term += width_) {
      const Range columns = box_.depth.Part(term, width_);
      RoundChunks(columns);
      StripDecoder decoder(p_, box_.batch, columns, workspace_);
      for (int64_t output = 0; output < box_.outputs.size; output += kStripOutputs) {
        const Range rows = box_.outputs.Part(output, kStripOutputs);
        const int64_t chunks = CeilDiv(columns.size, chunk_);
        const int64_t steps = tiles_ * CeilDiv(columns.size, TermsPerScale(p_.format));
        const bool is_last = output + kStripOutputs >= box_.outputs.size;
        const Patch next{box_.outputs.Part(is_last ? 0 : output + kStripOutputs, kStripOutputs),
                         is_last ? box_.depth.Part(term + width_, width_) : columns};
        Upcoming upcoming;
        if (next.columns.size > 0) upcoming = {decoder.plane(), next, steps};
        decoder.StartRows(rows);
        for (int64_t i = 0; i < chunks; ++i) {
          const Patch patch{rows, columns.Part(i * chunk_, chunk_)};
          decoder.Decode(patch, strip_);
          Multiply(patch, x_ + i * box_.vectors.size, upcoming);
        }
      }
    }
    for (int64_t v = 0; v < box_.vectors.size; ++v) DoubtAfter(Sums(v), box_.outputs.size) = {};
  }

 private:
  // Derived: 180 KB of them leave most of the second-level cache to the sums.
  static constexpr int64_t kCachedChunks = kMaxPanelVectors;
  static_assert(kCachedChunks * sizeof(IntegerChunk) <= sizeof Workspace::chunks);
  static_assert(sizeof(IntegerStrip) <= sizeof Workspace::panel);

  float* Sums(int64_t vector) const {
    return static_cast<float*>(box_.sums) + vector * SumStride(box_.outputs.size);
  }

  void RoundChunks(Range columns) const {
    constexpr int64_t kVectorsAhead = 2;
    const ChunkRounder rounder(p_);
    const int64_t size = Bytes(p_.x_type);
    for (int64_t v = 0; v < box_.vectors.size; ++v) {
      const Range x{VectorOffset(p_, box_.batch, box_.vectors.first + v, columns.first),
                    columns.size};
      for (int64_t i = 0; i < x.size * size; i += kCacheLine) {
        Prefetch(p_.x, (x.first + kVectorsAhead * p_.depth) * size + i);
      }
      for (int64_t i = 0; i * chunk_ < x.size; ++i) {
        rounder.Round(x.Part(i * chunk_, chunk_), x_[i * box_.vectors.size + v]);
      }
    }
  }

  void Multiply(const Patch& patch, const IntegerChunk* x, Upcoming& upcoming) const {
    const int64_t terms = TermsPerScale(p_.format);
    IntegerTile tile{x,
                     &strip_,
                     CeilDiv(patch.columns.size, terms),
                     terms == kBlock,
                     p_.format.has_offsets,
                     p_.packing == Packing::kUint8 ? OctetDots::kLiftOfUint8 : 0,
                     Sums(0) + (patch.rows.first - box_.outputs.first),
                     SumStride(box_.outputs.size),
                     patch.columns.first == box_.depth.first};
    const int64_t least = box_.vectors.size / tiles_;
    const int64_t larger_tiles = box_.vectors.size % tiles_;
    for (int64_t i = 0; i < tiles_; ++i) {
      const int64_t vectors = least + (i < larger_tiles);
      IntegerTileOf(vectors, std::make_integer_sequence<int, kIntegerTileVectors>())(tile,
                                                                                     upcoming);
      tile.x += vectors;
      tile.sums += vectors * tile.sum_stride;
    }
  }

  const Problem& p_;
  const Box& box_;
  Workspace& workspace_;
  IntegerChunk* x_;  // [chunks, vectors]
  IntegerStrip& strip_;
  int64_t tiles_;  // They have nearly equal numbers of vectors.
  int64_t chunk_;  // The chunks have nearly equal numbers of terms.
  int64_t width_;  // The terms that are rounded at a time.
};

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
