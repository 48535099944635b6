// Softmax attention, as cpu_attention computes it. For each batch, head n and token t:
//
//   score[s]     = Σ_h query[t, n, h] · key[s, n / group, h] + bias[n, t, s]
//   out[t, n, h] = Σ_s softmax(score)[s] · value[s, n / group, h]       over the visible slots s
//
// A row with no visible slot is 0, and nothing in a hidden slot changes a row.
#pragma once

#include <array>
#include <cstdint>

#include "common/problem.h"
#include "cpu/box.h"

namespace jax_gemv::cpu {

inline constexpr int kMostBatchAxes = 8;

// An array that may broadcast, with strides in elements.
template <typename T>
struct Strided {
  const T* data = nullptr;  // Null if the operand is absent.
  std::array<int64_t, kMostBatchAxes> batch{};
  std::array<int64_t, 3> inner{};
};

// `CheckedAttention` (attention_call.h) has checked every field against the buffers' sizes.
struct Attention {
  std::array<int64_t, kMostBatchAxes> batch_shape;  // Padded with ones.
  int64_t batch;
  int64_t tokens;
  int64_t heads;
  int64_t kv_heads;
  int64_t slots;
  int64_t size;  // Of a head.

  const float* query;      // [batch, tokens, heads, size], already scaled.
  float* out;              // Likewise.
  Type cache_type;         // f32, bf16 or f16.
  Strided<std::byte> key;  // Its inner axes are the layer, the slot and the head.
  Strided<std::byte> value;
  int64_t layers;
  int64_t value_layers;
  Strided<int32_t> index;  // It picks the layer as a product's does a matrix.
  Strided<int32_t> value_index;

  Strided<float> bias;    // Its inner axes are the head, the token and the slot.
  Strided<uint8_t> mask;  // Likewise, of 0 and 1.
  Strided<int32_t> token_counts;
  Strided<int32_t> slot_counts;
  // Token t sees no slot before t − before, or after t + after.
  int64_t before;
  int64_t after;

  int64_t group() const { return heads / kv_heads; }
};

// One sequence of the batch.
class Sequence {
 public:
  Sequence(const Attention& a, int64_t batch);

  const Attention& a;
  const float* query;
  float* out;

  const std::byte* Key(int64_t slot, int64_t head) const { return At(keys_, a.key, slot, head); }
  const std::byte* Value(int64_t slot, int64_t head) const {
    return At(values_, a.value, slot, head);
  }
  int64_t RowAt(int64_t token, int64_t head) const { return (token * a.heads + head) * a.size; }

  float Bias(int64_t token, int64_t head, int64_t slot) const {
    return bias_[head * a.bias.inner[0] + token * a.bias.inner[1] + slot * a.bias.inner[2]];
  }

  // Whether all heads see the same slots.
  bool HeadsAgree() const { return a.mask.inner[0] == 0; }

  // The slots outside of this are hidden from a row. It doesn't look at the mask.
  Range Window(int64_t token) const;

  // Bit i says whether slot `first + i` is visible.
  uint64_t Visible(int64_t token, int64_t head, int64_t first) const;

 private:
  const std::byte* At(const std::byte* cache, const Strided<std::byte>& strides, int64_t slot,
                      int64_t head) const {
    return cache + (slot * strides.inner[1] + head * strides.inner[2]) * Bytes(a.cache_type);
  }

  const std::byte* keys_;
  const std::byte* values_;
  const float* bias_;
  const uint8_t* mask_;
  int64_t token_count_;
  int64_t slot_count_;
};

inline constexpr int64_t kSlotsPerWord = 64;
inline constexpr int64_t kMostChunkSlots = 256;
inline constexpr int64_t kBlockRows = 96;

// A few queries' work on a chunk of the slots. Its rows are the heads' tokens, head by head.
struct AttentionChunk {
  Range slots;  // It starts at a whole word.
  Range kv_heads;
  // For each of the sequence's rows, its largest score here and its sum of weights; and [rows,
  // size], its weighted values. The weights are relative to the largest score.
  float* largest;
  float* weights;
  float* values;
};

// The floats of scratch memory that the routines need.
constexpr int64_t ChunkScratch(int64_t rows) {
  return (kMostChunkSlots + 4) * (RoundUp(rows, 16) + 16);
}
constexpr int64_t BlockScratch(int64_t size) {
  return (2 * kBlockRows + 2 * kSlotsPerWord) * (RoundUp(size, 16) + 16) + 32 * kSlotsPerWord;
}

struct AttentionRoutines {
  int64_t lanes;  // `chunk` needs heads of a multiple of this size.
  void (*chunk)(const Sequence&, const AttentionChunk&, float* scratch);
  // Writes the results of up to `kBlockRows` of a key's rows, counted token by token.
  void (*block)(const Sequence&, int64_t kv_head, Range rows, float* scratch);
  // Writes one row's result the slow way, which is exact about NaN and infinity.
  void (*row)(const Sequence&, int64_t token, int64_t head);
};

}  // namespace jax_gemv::cpu
