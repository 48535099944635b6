// cpu_attention's routines, compiled once per instruction set.
#include "cpu/kernels/attention_block.h"
#include "cpu/kernels/attention_chunk.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {
namespace {

void Chunk(const Sequence& sequence, const AttentionChunk& chunk, float* scratch) {
  const Type type = sequence.a.cache_type;
  if (type == Type::kBf16) return ChunkSums<Type::kBf16>(sequence, chunk, scratch).Set();
  if (type == Type::kF16) return ChunkSums<Type::kF16>(sequence, chunk, scratch).Set();
  ChunkSums<Type::kF32>(sequence, chunk, scratch).Set();
}

void Block(const Sequence& sequence, int64_t kv_head, Range rows, float* scratch) {
  BlockSums(sequence, kv_head, rows, scratch).Write();
}

// Calls `visit(h, element)` for a head of the cache.
template <typename Visit>
void ForEachElement(const Attention& a, const std::byte* head, Visit visit) {
  alignas(kCacheLine) float wide[kBlock];
  for (int64_t first = 0; first < a.size; first += kBlock) {
    const Range part = Range{0, a.size}.Part(first, kBlock);
    Widen(head, a.cache_type, part, wide);
    for (int64_t i = 0; i < part.size; ++i) visit(first + i, wide[i]);
  }
}

void Row(const Sequence& s, int64_t token, int64_t head) {
  const int64_t kv_head = head / s.a.group();
  const float* query = s.query + s.RowAt(token, head);
  const auto for_each_score = [&](auto visit) {
    for (int64_t first = 0; first < s.a.slots; first += kSlotsPerWord) {
      for (uint64_t bits = s.Visible(token, head, first); bits != 0; bits &= bits - 1) {
        const int64_t slot = first + __builtin_ctzll(bits);
        double score = s.a.bias.data == nullptr ? 0 : s.Bias(token, head, slot);
        ForEachElement(s.a, s.Key(slot, kv_head),
                       [&](int64_t h, double key) { score += key * query[h]; });
        visit(slot, score);
      }
    }
  };
  double largest = std::numeric_limits<double>::lowest();
  double total = 0;
  for_each_score([&](int64_t, double score) { largest = std::max(largest, score); });
  for_each_score([&](int64_t, double score) { total += std::exp(score - largest); });
  float* out = s.out + s.RowAt(token, head);
  std::fill_n(out, s.a.size, 0);
  if (total == 0) return;
  // Pieces of the head are summed apart, since only those fit here in f64.
  for (int64_t first = 0; first < s.a.size; first += kPanelSide) {
    double sums[kPanelSide] = {};
    const Range part = Range{0, s.a.size}.Part(first, kPanelSide);
    for_each_score([&](int64_t slot, double score) {
      const double weight = std::exp(score - largest) / total;
      ForEachElement(s.a, s.Value(slot, kv_head), [&](int64_t h, double value) {
        if (h >= first && h < part.end()) sums[h - first] += weight * value;
      });
    });
    for (int64_t i = 0; i < part.size; ++i) out[first + i] = static_cast<float>(sums[i]);
  }
}

}  // namespace

extern const AttentionRoutines kAttentionRoutines{kLanes<float>, Chunk, Block, Row};

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA

JAX_GEMV_END_TARGET
