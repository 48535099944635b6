// What one thread computes at a time, and the memory that it does so in.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "common/problem.h"

namespace jax_gemv::cpu {

constexpr int64_t CeilDiv(int64_t n, int64_t step) { return (n + step - 1) / step; }
constexpr int64_t RoundUp(int64_t n, int64_t step) { return CeilDiv(n, step) * step; }

inline constexpr int kCacheLine = 64;

struct alignas(kCacheLine) Line {
  std::byte bytes[kCacheLine];
};

// The largest box. jax_gemv/_planning/kernels/cpu.py plans within the same limits.
inline constexpr int64_t kMaxVectors = 16;
inline constexpr int64_t kMaxSums = 32768;        // Vectors times outputs.
inline constexpr int64_t kMaxPanelVectors = 256;  // These two are cpu_panel's.
inline constexpr int64_t kMaxPanelSums = 163840;
// The most parts of a contraction. It bounds the memory for their partial sums.
inline constexpr int64_t kMaxSlices = 256;

// Whether a packing's decoders allow for a scale on each half of a block.
constexpr bool MaySplitBlocks(Packing packing) {
  using enum Packing;
  return packing == kUint2 || packing == kUint3 || packing == kUint6 || packing == kTable4;
}

// How cpu_dot multiplies. These are the values of its launch parameter `method`.
enum class DotMethod : uint8_t { kFloat, kLateScale, kInteger };

struct Range {
  int64_t first;
  int64_t size;

  int64_t end() const { return first + size; }

  // At most `most` elements, from `offset` on.
  Range Part(int64_t offset, int64_t most) const {
    return {first + offset, size - offset < most ? size - offset : most};
  }

  bool operator==(const Range&) const = default;
};

// A box cut out of the product. Along the stored rows it starts at a multiple of `kBlock`.
struct Box {
  int64_t batch;
  Range vectors;
  Range outputs;
  Range depth;
  DotMethod method;
  void* sums;  // [vectors, SumStride(outputs)], in the sum's type.
};

// Leaves room for whole vector registers past the last output, and then for a `Doubt`. That also
// keeps the sums of different vectors out of the same cache sets.
constexpr int64_t SumStride(int64_t outputs) { return RoundUp(outputs, kBlock) + 16; }

// How much the integer method's sums of one vector may be off, beyond a few eps of Σ|a||x|: by
// `rounding` times a row's largest weight, plus `cancelling` times its largest offset. Both are
// kept `kMargin` times too large, so that an output can be trusted if it is as large as its doubt.
struct [[gnu::may_alias]] Doubt {
  static constexpr float kMargin = 1024;

  void Add(const Doubt& other) {
    rounding += other.rounding;
    cancelling += other.cancelling;
    scale_bits = std::max(scale_bits, other.scale_bits);
    offset_bits = std::max(offset_bits, other.offset_bits);
  }

  float rounding;
  float cancelling;
  // The largest magnitudes of the whole box's float scales and offsets, in up to 16 stored bits.
  uint32_t scale_bits;
  uint32_t offset_bits;
};

// The most terms in a panel, and the most outputs.
inline constexpr int64_t kPanelSide = 256;

// A symmetric matrix is cut into squares of this side. Those on the diagonal are read whole.
inline constexpr int64_t kSquare = 96;

// A sweep's scratch memory: each vector, its sums, two rows of unused sums, and a row of zeros.
constexpr int64_t SweepBytes(const Problem& p) {
  return (2 * RoundUp(p.vectors, 2) + 3) * SumStride(p.depth) * Bytes(p.sum_type);
}

// One thread's scratch memory. A call touches only as much of it as its boxes need.
struct Workspace {
  static constexpr int64_t kVectorBytes = 128 << 10;
  static constexpr int64_t kSumBytes = (kMaxSums + kMaxVectors * SumStride(1)) * sizeof(double);
  static constexpr int64_t kPanelSumBytes =
      (kMaxPanelSums + kMaxPanelVectors * SumStride(1)) * sizeof(double);
  static constexpr int64_t kPanelRowBytes = kPanelSide * sizeof(double) + kCacheLine;
  static constexpr int64_t kBlocks = kVectorBytes / sizeof(float) / kBlock;  // The most in a row.
  static constexpr int64_t kOffsets = 2 * kBlocks + kBlock;  // From a scale to its offset.
  static constexpr int64_t kBands = 8;

  // The part of x that `vectors` holds, as an offset into x, or -1.
  int64_t prepared = -1;
  Doubt doubts[kMaxVectors];  // Of that part.
  // The same for the rows that are computed again, which leave the rest as it is.
  Range widened{};
  alignas(kCacheLine) float widened_vector[kBlocks * kBlock];
  int32_t widened_groups[kBlocks];
  alignas(kCacheLine) std::byte vectors[kVectorBytes + kMaxVectors * kCacheLine];
  alignas(kCacheLine) std::byte run_sums[kSumBytes];
  alignas(kCacheLine) float scales[kBands][2 * kOffsets];
  alignas(kCacheLine) float spans[2 * kOffsets];  // The upper level of scales and offsets.
  std::byte last_bytes[2 * kOffsets];             // A copy of an array's end, with room to read on.
  int32_t groups[kBlocks];
  alignas(kCacheLine) std::byte sums[std::max(kSumBytes, kPanelSumBytes)];
  alignas(kCacheLine) std::byte chunks[kMaxPanelVectors * kPanelRowBytes];  // Of x, for a panel.
  alignas(kCacheLine) std::byte panel[kPanelSide * kPanelRowBytes];
};

}  // namespace jax_gemv::cpu
