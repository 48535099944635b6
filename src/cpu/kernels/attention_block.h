// cpu_attention for many queries, where arithmetic is the bound.
//
// A thread takes a block of the rows that share a key, in strips of two registers, with a row in
// each lane. It widens the keys and values of 64 slots at a time, but for those that no row sees.
// Both products are then tiles of broadcast elements by a strip, and the softmax needs no shuffle.
// The sums are rescaled whenever a row's largest score grows.
#pragma once

#include "cpu/kernels/softmax.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

class BlockSums {
  static constexpr int64_t kStrip = 2 * kLanes<float>;
  static constexpr int kTall = kRegisters == 32 ? 12 : 6;

 public:
  BlockSums(const Sequence& sequence, int64_t kv_head, Range rows, float* scratch)
      : s_(sequence),
        kv_head_(kv_head),
        rows_(rows),
        size_(sequence.a.size),
        stride_(RoundUp(size_, 16) + 16),
        queries_(scratch),
        sums_(queries_ + kBlockRows * stride_),
        keys_(sums_ + kBlockRows * stride_),
        values_(keys_ + kSlotsPerWord * stride_),
        scores_(values_ + kSlotsPerWord * stride_) {}

  void Write() {
    std::fill_n(queries_, RoundUp(rows_.size, kStrip) * stride_, 0);
    std::fill_n(sums_, RoundUp(rows_.size, kStrip) * stride_, 0);
    std::fill_n(largest_, kBlockRows, -INFINITY);
    int64_t begin = s_.a.slots;
    int64_t end = 0;
    for (int64_t row = 0; row < rows_.size; ++row) {
      tokens_[row] = (rows_.first + row) / s_.a.group();
      heads_[row] = kv_head_ * s_.a.group() + (rows_.first + row) % s_.a.group();
      const float* query = s_.query + s_.RowAt(tokens_[row], heads_[row]);
      for (int64_t h = 0; h < size_; ++h) Lane(queries_, row)[h * kStrip] = query[h];
      begin = std::min(begin, s_.Window(tokens_[row]).first);
      end = std::max(end, s_.Window(tokens_[row]).end());
    }
    for (int64_t first = begin / kSlotsPerWord * kSlotsPerWord; first < end;
         first += kSlotsPerWord) {
      AddWord(first);
    }
    for (int64_t row = 0; row < rows_.size; ++row) {
      float* out = s_.out + s_.RowAt(tokens_[row], heads_[row]);
      const float factor = weights_[row] == 0 ? 0 : 1 / weights_[row];
      for (int64_t h = 0; h < size_; ++h) out[h] = Lane(sums_, row)[h * kStrip] * factor;
    }
  }

 private:
  // A row's first element, in an array of [strips, stride, kStrip].
  float* Lane(float* array, int64_t row) const {
    return array + row / kStrip * kStrip * stride_ + row % kStrip;
  }

  // Calls `take(i, half, sum)` with Σ_k elements[i · across + k · along] · strip[k], for each i.
  template <int kHeight, typename Take>
  JAX_GEMV_INLINE static void Multiply(const float* elements, int64_t across, int64_t along,
                                       Range wanted, const float* strip, int64_t terms, Take take) {
    int64_t first = wanted.first;
    for (; first + kHeight <= wanted.end(); first += kHeight) {
      Floats sums[kHeight][2];
      Clear(sums);
      const float* own = elements + first * across;
      for (const float* at = strip; at < strip + terms * kStrip; at += kStrip, own += along) {
        const Floats both[2] = {Load<Floats>(at), Load<Floats>(at + kLanes<float>)};
        JAX_GEMV_UNROLL
        for (int i = 0; i < kHeight; ++i) {
          const Floats element = Splat(own[i * across]);
          sums[i][0] = Fma(both[0], element, sums[i][0]);
          sums[i][1] = Fma(both[1], element, sums[i][1]);
        }
      }
      JAX_GEMV_UNROLL
      for (int i = 0; i < 2 * kHeight; ++i) take(first + i / 2, i % 2, sums[i / 2][i % 2]);
    }
    if constexpr (kHeight > 1) {
      constexpr int kLower = kHeight > 4 ? 4 : 1;
      Multiply<kLower>(elements, across, along, {first, wanted.end() - first}, strip, terms, take);
    }
  }

  void AddWord(int64_t first) {
    uint64_t visible[kBlockRows];
    uint64_t listed = 0;
    for (int64_t row = 0; row < rows_.size; ++row) {
      const bool is_as_before = row > 0 && s_.HeadsAgree() && tokens_[row] == tokens_[row - 1];
      visible[row] = is_as_before ? visible[row - 1] : s_.Visible(tokens_[row], heads_[row], first);
      listed |= visible[row];
    }
    int64_t slots[kSlotsPerWord];
    const int64_t count = ListSlots(listed, first, slots, 0);
    for (int64_t i = 0; i < count; ++i) {
      Widen(s_.Key(slots[i], kv_head_), s_.a.cache_type, {0, size_}, keys_ + i * stride_);
      Widen(s_.Value(slots[i], kv_head_), s_.a.cache_type, {0, size_}, values_ + i * stride_);
    }
    for (int64_t row = 0; row < rows_.size; row += kStrip) {
      const Range rows = Range{0, rows_.size}.Part(row, kStrip);
      uint64_t seen = 0;
      for (int64_t i = rows.first; i < rows.end(); ++i) seen |= visible[i];
      if (seen == 0) continue;
      const uint64_t needed = listed & ~uint64_t{0} >> __builtin_clzll(seen);
      AddStrip(rows, visible, needed, slots);
    }
  }

  [[gnu::noinline]] void AddStrip(Range rows, const uint64_t* visible, uint64_t listed,
                                  const int64_t* slots) {
    const int64_t count = __builtin_popcountll(listed);
    float* scores = scores_;
    Multiply<kTall>(keys_, stride_, 1, {0, count}, Lane(queries_, rows.first), size_,
                    [scores](int64_t i, int half, Floats sum) __attribute__((always_inline)) {
                      Store(scores + i * kStrip + half * kLanes<float>, sum);
                    });
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      float* own = scores + row - rows.first;
      for (int64_t i = 0; s_.a.bias.data != nullptr && i < count; ++i) {
        own[i * kStrip] += s_.Bias(tokens_[row], heads_[row], slots[i]);
      }
      Hide(visible[row], listed, own, kStrip);
    }
    Floats factors[2];
    for (int half = 0; half < 2; ++half) {
      const int64_t row = rows.first + half * kLanes<float>;
      const auto before = Load<Floats>(largest_ + row);
      Floats largest = before;
      const Floats weights = Weigh(scores + half * kLanes<float>, count, kStrip, largest);
      factors[half] = Exp(before - Reference(largest));
      Store(largest_ + row, largest);
      Store(weights_ + row, Fma(Load<Floats>(weights_ + row), factors[half], weights));
    }
    float* sums = Lane(sums_, rows.first);
    Multiply<kTall>(values_, 1, stride_, {0, size_}, scores, count,
                    [sums, &factors](int64_t h, int half, Floats sum)
                        __attribute__((always_inline)) {
                          float* own = sums + h * kStrip + half * kLanes<float>;
                          Store(own, Fma(Load<Floats>(own), factors[half], sum));
                        });
  }

  const Sequence& s_;
  int64_t kv_head_;
  Range rows_;
  int64_t size_;
  int64_t stride_;  // With room for whole registers, and a line that spreads the cache sets.
  float* queries_;
  float* sums_;
  float* keys_;  // [slots, stride]
  float* values_;
  float* scores_;  // [slots, kStrip]
  int64_t tokens_[kBlockRows];
  int64_t heads_[kBlockRows];
  float largest_[kBlockRows];
  float weights_[kBlockRows] = {};
};

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
