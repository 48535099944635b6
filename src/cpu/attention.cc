// Cuts attention into tasks. With few queries memory is the bound, so threads take chunks of the
// slots, and their partial results are merged in order. With many, they take blocks of rows.
#include "cpu/attention.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <memory>
#include <vector>

#include "cpu/product.h"

namespace jax_gemv::cpu {
namespace {

// Measured: with more rows for each key, the blocks' tiles are faster.
constexpr int64_t kMostChunkRows = 12;
// Derived: the least multiply-adds for a thread, as `THREAD_WORK` in Python.
constexpr int64_t kThreadWork = 50000;
// Derived: the scores of a task with more rows would leave the first-level cache.
constexpr int64_t kTaskRows = 32;

template <typename T>
int64_t OffsetOf(const Attention& a, const Strided<T>& array, int64_t batch) {
  int64_t offset = 0;
  for (int axis = kMostBatchAxes - 1; batch > 0; batch /= a.batch_shape[axis--]) {
    offset += batch % a.batch_shape[axis] * array.batch[axis];
  }
  return offset;
}

template <typename T>
const T* Own(const Attention& a, const Strided<T>& array, int64_t batch) {
  return array.data == nullptr ? nullptr : array.data + OffsetOf(a, array, batch);
}

int64_t CountOf(const Attention& a, const Strided<int32_t>& counts, int64_t batch, int64_t all) {
  return counts.data == nullptr ? all : std::clamp<int64_t>(*Own(a, counts, batch), 0, all);
}

const std::byte* LayerOf(const Attention& a, const Strided<std::byte>& cache,
                         const Strided<int32_t>& indices, int64_t layers, int64_t batch) {
  const int32_t index = indices.data == nullptr ? 0 : *Own(a, indices, batch);
  const int64_t layer = Problem::Wrapped(index, static_cast<int32_t>(layers - 1));
  return cache.data + (OffsetOf(a, cache, batch) + layer * cache.inner[0]) * Bytes(a.cache_type);
}

// It is kept, since a decoder would otherwise allocate for every layer.
float* ThreadScratch(int64_t floats) {
  thread_local std::vector<Line> lines;
  lines.resize(std::max<size_t>(lines.size(), CeilDiv(4 * floats, kCacheLine)));
  return reinterpret_cast<float*>(lines.data());
}

// The fast ways multiply a hidden slot by 0 where another row sees it, which makes NaN of NaN.
void Review(const Sequence& sequence, int64_t token, int64_t head, const Routines& routines) {
  const float* row = sequence.out + sequence.RowAt(token, head);
  uint32_t carries = 0;  // Only the largest exponent carries into the sign.
  for (int64_t h = 0; h < sequence.a.size; ++h) {
    carries |= (std::bit_cast<uint32_t>(row[h]) & 0x7f800000) + 0x00800000;
  }
  if (carries >> 31 != 0) routines.attention->row(sequence, token, head);
}

void RunBlocks(const Attention& a, int64_t threads, const Routines& routines, const Pool& pool) {
  const Range all{0, a.tokens * a.group()};
  const int64_t blocks = CeilDiv(all.size, kBlockRows);
  threads =
      std::min(threads, 1 + 2 * a.batch * a.tokens * a.heads * a.slots * a.size / kThreadWork);
  RunTasks(pool, threads, a.batch * a.kv_heads * blocks, [&](Tasks& tasks) {
    float* scratch = ThreadScratch(BlockScratch(a.size));
    while (const auto task = tasks.Next()) {
      const Sequence sequence(a, *task / blocks / a.kv_heads);
      const int64_t kv_head = *task / blocks % a.kv_heads;
      // Under a causal mask the last rows take longest, so they come first.
      const Range rows = all.Part((blocks - 1 - *task % blocks) * kBlockRows, kBlockRows);
      routines.attention->block(sequence, kv_head, rows, scratch);
      for (int64_t row = rows.first; row < rows.end(); ++row) {
        Review(sequence, row / a.group(), kv_head * a.group() + row % a.group(), routines);
      }
    }
  });
}

class Chunks {
 public:
  explicit Chunks(const Attention& a)
      : a_(a),
        rows_(a.heads * a.tokens),
        // It sets the order of the additions, so it must not follow the threads.
        length_(a.slots <= 16 * kMostChunkSlots ? kMostChunkSlots / 2 : kMostChunkSlots),
        lines_(CeilDiv(4 * rows_ * (a.size + 2), kCacheLine)) {
    for (int64_t batch = 0; batch < a.batch; ++batch) {
      const Sequence sequence(a, batch);
      firsts_.push_back(std::ssize(places_));
      for (int64_t slot = 0; slot < a.slots; slot += length_) {
        if (IsSeen(sequence, slot)) places_.emplace_back(batch, slot);
      }
    }
    firsts_.push_back(std::ssize(places_));
    partial_ = std::make_unique_for_overwrite<Line[]>(places_.size() * lines_);
  }

  void Run(int64_t threads, const Routines& routines, const Pool& pool) const {
    const int64_t count = std::ssize(places_);
    threads = std::min(threads, 1 + 2 * count * length_ * rows_ * a_.size / kThreadWork);
    // All of a slot's heads lie together, so they are parted only to give every thread some tasks.
    const int64_t per_key = a_.group() * a_.tokens;
    const int64_t wanted = threads == 1 ? 1 : CeilDiv(4 * threads, std::max<int64_t>(count, 1));
    const int64_t width = std::min(CeilDiv(a_.kv_heads, wanted), CeilDiv(kTaskRows, per_key));
    const int64_t parts = CeilDiv(a_.kv_heads, width);
    RunTasks(pool, threads, count * parts, [&](Tasks& tasks) {
      float* scratch = ThreadScratch(ChunkScratch(width * per_key));
      while (const auto task = tasks.Next()) {
        AttentionChunk chunk = At(*task / parts);
        chunk.kv_heads = Range{0, a_.kv_heads}.Part(*task % parts * width, width);
        routines.attention->chunk({a_, places_[*task / parts].first}, chunk, scratch);
      }
    });
    threads = std::min(threads, 1 + count * rows_ * a_.size / kThreadWork);
    RunTasks(pool, threads, a_.batch * a_.heads, [&](Tasks& tasks) {
      while (const auto task = tasks.Next()) {
        const Sequence sequence(a_, *task / a_.heads);
        for (int64_t token = 0; token < a_.tokens; ++token) {
          Merge(sequence, *task / a_.heads, token, *task % a_.heads);
          Review(sequence, token, *task % a_.heads, routines);
        }
      }
    });
  }

 private:
  bool IsSeen(const Sequence& sequence, int64_t first) const {
    for (int64_t row = 0; row < (sequence.HeadsAgree() ? a_.tokens : rows_); ++row) {
      for (int64_t slot = first; slot < first + length_; slot += kSlotsPerWord) {
        if (sequence.Visible(row % a_.tokens, row / a_.tokens, slot) != 0) return true;
      }
    }
    return false;
  }

  AttentionChunk At(int64_t number) const {
    auto* floats = reinterpret_cast<float*>(&partial_[number * lines_]);
    float* after = floats + rows_ * a_.size;
    return {
        Range{0, a_.slots}.Part(places_[number].second, length_), {}, after, after + rows_, floats};
  }

  void Merge(const Sequence& sequence, int64_t batch, int64_t token, int64_t head) const {
    const int64_t row = head * a_.tokens + token;
    float largest = -INFINITY;
    for (int64_t i = firsts_[batch]; i < firsts_[batch + 1]; ++i) {
      largest = std::max(largest, At(i).largest[row]);
    }
    float* __restrict out = sequence.out + sequence.RowAt(token, head);
    std::fill_n(out, a_.size, 0);
    float total = 0;
    for (int64_t i = firsts_[batch]; i < firsts_[batch + 1]; ++i) {
      const AttentionChunk chunk = At(i);
      if (chunk.weights[row] == 0) continue;
      const float factor = std::exp(chunk.largest[row] - largest);
      const float* __restrict values = chunk.values + row * a_.size;
      total += factor * chunk.weights[row];
      for (int64_t h = 0; h < a_.size; ++h) out[h] += factor * values[h];
    }
    for (int64_t h = 0; total != 0 && h < a_.size; ++h) out[h] /= total;
  }

  const Attention& a_;
  int64_t rows_;
  int64_t length_;
  int64_t lines_;  // Of a chunk's results.
  std::vector<std::pair<int64_t, int64_t>>
      places_;                   // The batch and first slot of each that is seen.
  std::vector<int64_t> firsts_;  // Where each batch's begin.
  std::unique_ptr<Line[]> partial_;
};

}  // namespace

Sequence::Sequence(const Attention& a, int64_t batch)
    : a(a),
      query(a.query + batch * a.tokens * a.heads * a.size),
      out(a.out + batch * a.tokens * a.heads * a.size),
      keys_(LayerOf(a, a.key, a.index, a.layers, batch)),
      values_(LayerOf(a, a.value, a.value_index, a.value_layers, batch)),
      bias_(Own(a, a.bias, batch)),
      mask_(Own(a, a.mask, batch)),
      token_count_(CountOf(a, a.token_counts, batch, a.tokens)),
      slot_count_(CountOf(a, a.slot_counts, batch, a.slots)) {}

Range Sequence::Window(int64_t token) const {
  const int64_t first = std::max<int64_t>(token - a.before, 0);
  const int64_t end = token < token_count_ ? std::min(token + a.after + 1, slot_count_) : 0;
  return {first, std::max<int64_t>(end - first, 0)};
}

uint64_t Sequence::Visible(int64_t token, int64_t head, int64_t first) const {
  const Range window = Window(token);
  const int64_t begin = std::max<int64_t>(window.first - first, 0);
  const int64_t end = std::min(window.end() - first, kSlotsPerWord);
  if (begin >= end) return 0;
  const uint64_t within = ~uint64_t{0} >> (kSlotsPerWord - (end - begin)) << begin;
  if (mask_ == nullptr) return within;

  const int64_t step = a.mask.inner[2];
  const uint8_t* flags = mask_ + head * a.mask.inner[0] + token * a.mask.inner[1] + first * step;
  uint64_t bits = 0;
  int64_t i = 0;
  for (; step == 1 && i + 8 <= end; i += 8) {
    uint64_t eight = 0;
    std::memcpy(&eight, flags + i, 8);
    bits |= (eight & 0x0101010101010101) * 0x0102040810204080 >> 56 << i;
  }
  for (; i < end; ++i) bits |= uint64_t{flags[i * step] != 0} << i;
  return bits & within;
}

void RunAttention(const Attention& a, int64_t threads, const Routines& routines, const Pool& pool) {
  const bool has_few = a.tokens == 1 || a.tokens * a.group() <= kMostChunkRows;
  if (has_few && a.size % routines.attention->lanes == 0) {
    Chunks(a).Run(threads, routines, pool);
  } else {
    RunBlocks(a, threads, routines, pool);
  }
  CountLaunch("cpu_attention");
}

}  // namespace jax_gemv::cpu
