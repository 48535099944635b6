// cpu_attention for a few queries, where memory is the bound.
//
// A thread lists the slots of its chunk that any row sees, and walks down a few bands of that list
// side by side, through all its heads: once for the keys, and once for the values. Each element is
// widened once, for up to 4 rows that share it. The scores stay in the first-level cache.
#pragma once

#include "cpu/kernels/matrix.h"
#include "cpu/kernels/softmax.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

template <Type kType>
class ChunkSums {
  static constexpr int64_t kBytes = Bytes(kType);
  static constexpr int kBands = 6;

 public:
  ChunkSums(const Sequence& sequence, const AttentionChunk& chunk, float* scratch)
      : s_(sequence),
        chunk_(chunk),
        size_(sequence.a.size),
        per_key_(sequence.a.group() * sequence.a.tokens),
        rows_{chunk.kv_heads.first * per_key_, chunk.kv_heads.size * per_key_},
        stride_(RoundUp(rows_.size + 3, kLanes<float>)),
        scores_(scratch) {}

  void Set() {
    uint64_t listed[kMostChunkSlots / kSlotsPerWord] = {};
    const int64_t distinct = s_.HeadsAgree() ? s_.a.tokens : rows_.size;
    for (int64_t word = 0; word * kSlotsPerWord < chunk_.slots.size; ++word) {
      for (int64_t row = 0; row < distinct; ++row) listed[word] |= Visible(row, word);
      count_ = ListSlots(listed[word], chunk_.slots.first + word * kSlotsPerWord, slots_, count_);
    }
    std::fill_n(chunk_.values + rows_.first * size_, rows_.size * size_, 0);
    std::fill_n(scores_, (count_ + 1) * stride_, 0);
    WithTileVectors<Packing::kF32>(per_key_, [&](auto rows) { Score<rows()>(); });

    for (int64_t row = 0; s_.a.bias.data != nullptr && row < rows_.size; ++row) {
      for (int64_t i = 0; i < count_; ++i) {
        scores_[i * stride_ + row] += s_.Bias(TokenOf(row), HeadOf(row), slots_[i]);
      }
    }
    for (int64_t word = 0, i = 0; distinct > 1 && i < count_;
         i += __builtin_popcountll(listed[word++])) {
      for (int64_t row = 0; row < rows_.size; ++row) {
        Hide(Visible(row, word), listed[word], scores_ + i * stride_ + row, stride_);
      }
    }
    for (int64_t row = 0; row < rows_.size; row += kLanes<float>) {
      Floats largest = Splat(-INFINITY);
      const Floats weights = Weigh(scores_ + row, count_, stride_, largest);
      for (int64_t lane = 0; lane < std::min(kLanes<float>, rows_.size - row); ++lane) {
        chunk_.largest[rows_.first + row + lane] = largest[lane];
        chunk_.weights[rows_.first + row + lane] = weights[lane];
      }
    }
    std::fill_n(scores_ + count_ * stride_, stride_, 0);
    WithTileVectors<Packing::kF32>(per_key_, [&](auto rows) { AddValues<rows()>(); });
  }

 private:
  int64_t TokenOf(int64_t row) const { return row % s_.a.tokens; }
  int64_t HeadOf(int64_t row) const { return (rows_.first + row) / s_.a.tokens; }

  uint64_t Visible(int64_t row, int64_t word) const {
    return s_.Visible(TokenOf(row), HeadOf(row), chunk_.slots.first + word * kSlotsPerWord);
  }

  // A band that falls short repeats the last slot, and has the spare scores after the last.
  template <int kCount>
  JAX_GEMV_INLINE void Bands(int64_t i, int64_t height, bool of_values,
                             const std::byte* (&cache)[kCount], float* (&scores)[kCount]) const {
    JAX_GEMV_UNROLL
    for (int band = 0; band < kCount; ++band) {
      const int64_t place = std::min(band * height + i, count_);
      const int64_t slot = slots_[std::min(place, count_ - 1)];
      const int64_t head = chunk_.kv_heads.first;
      cache[band] = of_values ? s_.Value(slot, head) : s_.Key(slot, head);
      scores[band] = scores_ + place * stride_;
    }
  }

  // To what this thread reads a few lines later, if the next slot is visible too.
  int64_t Ahead(const Strided<std::byte>& cache) const {
    const int64_t width = cache.inner[2] == size_ ? chunk_.kv_heads.size * size_ : size_;
    const bool is_one_stream = width == cache.inner[1];
    return is_one_stream ? kPrefetchBytes
                         : CeilDiv(kPrefetchBytes, width * kBytes) * cache.inner[1] * kBytes;
  }

  template <int V>
  [[gnu::noinline]] void Score() const {
    constexpr int kSlots = kRegisters == 16 && V > 2 ? 3 : 4;
    const int64_t height = CeilDiv(count_, kSlots);
    const int64_t ahead = Ahead(s_.a.key);
    const int64_t tiles = CeilDiv(per_key_, V);
    const float** queries =
        reinterpret_cast<const float**>(scores_ + (kMostChunkSlots + 1) * stride_);
    for (int64_t row = 0; row < rows_.size + V; ++row) {
      const int64_t own = std::min(row, rows_.size - 1);
      queries[row] = s_.query + s_.RowAt(TokenOf(own), HeadOf(own));
    }
    for (int64_t i = 0; i < height; ++i) {
      const std::byte* keys[kSlots];
      float* scores[kSlots];
      Bands(i, height, false, keys, scores);
      for (int64_t head = 0; head < chunk_.kv_heads.size; ++head) {
        const int64_t offset = head * s_.a.key.inner[2] * kBytes;
        for (int64_t tile = 0, row = head * per_key_; tile < tiles; ++tile, row += V) {
          Floats sums[kSlots][4];
          Clear(sums);
          for (int64_t h = 0; h < size_; h += kLanes<float>) {
            Floats wide[kSlots];
            JAX_GEMV_UNROLL
            for (int band = 0; band < kSlots; ++band) {
              if (h * kBytes % kCacheLine == 0) Prefetch(keys[band], offset + h * kBytes + ahead);
              wide[band] = LoadWide<float>(keys[band] + offset + h * kBytes, kType);
            }
            JAX_GEMV_UNROLL
            for (int v = 0; v < V; ++v) {
              const auto query = Load<Floats>(queries[row + v] + h);
              JAX_GEMV_UNROLL
              for (int band = 0; band < kSlots; ++band) {
                sums[band][v] = Fma(wide[band], query, sums[band][v]);
              }
            }
          }
          // What lands past this tile's rows, the next one overwrites.
          JAX_GEMV_UNROLL
          for (int band = 0; band < kSlots; ++band) SumLanes<float>(sums[band], scores[band] + row);
        }
      }
    }
  }

  template <int V>
  [[gnu::noinline]] void AddValues() const {
    const int64_t height = CeilDiv(count_, kBands);
    const int64_t ahead = Ahead(s_.a.value);
    for (int64_t i = 0; i < height; ++i) {
      const std::byte* values[kBands];
      float* weights[kBands];
      Bands(i, height, true, values, weights);
      for (int64_t head = 0; head < chunk_.kv_heads.size; ++head) {
        const int64_t offset = head * s_.a.value.inner[2] * kBytes;
        for (int64_t first = 0; first < per_key_; first += V) {
          const Range rows = Range{head * per_key_, per_key_}.Part(first, V);
          int64_t h = 0;
          for (; h + 2 * kLanes<float> <= size_; h += 2 * kLanes<float>) {
            AddStrip<V, 2>(values, offset, ahead, weights, rows, h);
          }
          if (h < size_) AddStrip<V, 1>(values, offset, ahead, weights, rows, h);
        }
      }
    }
  }

  template <int V, int kWidth>
  JAX_GEMV_INLINE void AddStrip(const std::byte* const (&values)[kBands], int64_t offset,
                                int64_t ahead, float* const (&weights)[kBands], Range rows,
                                int64_t h) const {
    Floats sums[V][kWidth];
    Clear(sums);
    JAX_GEMV_UNROLL
    for (int band = 0; band < kBands; ++band) {
      const std::byte* from = values[band] + offset + h * kBytes;
      Floats wide[kWidth];
      JAX_GEMV_UNROLL
      for (int j = 0; j < kWidth; ++j) {
        const int64_t within = j * kLanes<float> * kBytes;
        if (within % kCacheLine == 0) Prefetch(from, ahead + within);
        wide[j] = LoadWide<float>(from + within, kType);
      }
      JAX_GEMV_UNROLL
      for (int v = 0; v < V; ++v) {
        const Floats weight = Splat(weights[band][rows.first + v]);
        JAX_GEMV_UNROLL
        for (int j = 0; j < kWidth; ++j) sums[v][j] = Fma(wide[j], weight, sums[v][j]);
      }
    }
    float* to = chunk_.values + (rows_.first + rows.first) * size_ + h;
    JAX_GEMV_UNROLL
    for (int v = 0; v < V; ++v) {
      if (v > 0 && v >= rows.size) break;
      JAX_GEMV_UNROLL
      for (int j = 0; j < kWidth; ++j) AddTo(to + v * size_ + j * kLanes<float>, sums[v][j]);
    }
  }

  const Sequence& s_;
  AttentionChunk chunk_;
  int64_t size_;
  int64_t per_key_;  // The rows that share a key.
  Range rows_;
  int64_t stride_;
  float* scores_;  // [listed slots and a spare one, stride]
  int64_t slots_[kMostChunkSlots];
  int64_t count_ = 0;
};

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
