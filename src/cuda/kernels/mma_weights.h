// Brings a warp's weights from global memory into the 16-row operand of `mma`, in either layout.
//
// The order within a contraction is free, as long as `x` follows it. So lane 4g + t takes octet t
// of each block of 32 weights, for row g and for row g + 8, and a 16-byte load is already a
// fragment. Both layouts offer the same:
//   kOutputs, kStep     the outputs of a warp, and the length of contraction that it loads at once
//   Load(k)             issues the loads of the step at k; zeros past the end
//   Unpack()            readies the loaded step
//   Get(block, tile)    the lane's part of one block of one tile of 16 outputs
//   OutputOf(...)       the warp's output behind a row of a tile
#pragma once

#include <bit>

#include "cuda/kernels/formats.h"
#include "cuda/kernels/slice.h"

namespace jax_gemv::cuda {

struct Fragment {
  uint32_t pairs[2][4];  // An octet of the upper row, and one of the lower.
  float scales[2];
  float offsets[2];
};

// Divides numbers under 2³¹ with a multiplication and a shift.
class Divisor {
 public:
  explicit Divisor(uint32_t divisor)
      : shift_(31 + static_cast<int>(std::bit_width(divisor - 1))),
        factor_(static_cast<uint32_t>(CeilDiv(uint64_t{1} << shift_, divisor))) {}

  __device__ uint32_t Divide(uint32_t number) const {
    return static_cast<uint32_t>(uint64_t{number} * factor_ >> shift_);
  }

 private:
  int shift_;
  uint32_t factor_;
};

// The contraction runs along the rows. A quad of lanes reads 64 contiguous bytes of a row in each
// of `kLoads` loads.
template <Format kFormat, int kLoads>
class AlongRows {
  static constexpr int kPerLoad = 4 * kPerChunk<kFormat>;
  static constexpr int kBlocksPerLoad = kPerLoad / kBlock;
  static constexpr int kWordsPerOctet = 4 / kBlocksPerLoad;

 public:
  static constexpr int kOutputs = 16;
  static constexpr int kStep = kLoads * kPerLoad;

  __device__ static int OutputOf(int /*tile*/, int g, int lower) { return g + 8 * lower; }

  __device__ AlongRows(const Problem& p, const Tile& tile, const Slice& slice, int output,
                       Divisor blocks_per_group)
      : p_(p),
        blocks_per_group_(blocks_per_group),
        first_block_(static_cast<uint32_t>(slice.body.first / kBlock) + Quad() % kBlocksPerLoad) {
    // Lane t loads from block t of the load, as far as there are blocks: `Unpack` counts on it.
    const int chunk = Quad() % kBlocksPerLoad * kWordsPerOctet + Quad() / kBlocksPerLoad;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      // Rows past the end repeat the last one.
      const int row = Min(output + OutputOf(0, Lane() / 4, lower), slice.outputs.count - 1);
      rows_[lower] = slice.chunks + row * slice.pitch + chunk;
      if constexpr (IsQuantized(kFormat)) groups_[lower] = ScalesStart(p, tile, slice.outputs[row]);
    }
    limit_ = slice.body.count - chunk * kPerChunk<kFormat>;
  }

  __device__ void Load(int k) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const Chunk* from = rows_[lower] + static_cast<unsigned>(k) / kPerChunk<kFormat> + 4 * i;
        chunks_[i][lower] = k + i * kPerLoad < limit_ ? LoadOnce(from) : Chunk{};
      }
    }
    if constexpr (IsQuantized(kFormat)) LoadScales(k);
  }

  // A quantized chunk is half a block or a whole one, but one `mma` must stay within a block, whose
  // sum takes one scale. So the quad transposes its octets.
  __device__ void Unpack() {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        if constexpr (kBlocksPerLoad >= 2) Trade<1>(chunks_[i][lower]);
        if constexpr (kBlocksPerLoad == 4) Trade<2>(chunks_[i][lower]);
      }
    }
  }

  __device__ Fragment Get(int block, int /*tile*/) const {
    constexpr int kCount = kPairs<kFormat>;
    const int i = block / kBlocksPerLoad;
    const int part = block % kBlocksPerLoad;
    Fragment fragment{};
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const uint32_t word = chunks_[i][lower].words[part * kWordsPerOctet + pair / kCount];
        fragment.pairs[lower][pair] = Pair<kFormat>(word, pair % kCount);
      }
      const int owner = Lane() - Quad() + part;
      if constexpr (IsQuantized(kFormat)) {
        fragment.scales[lower] = Shuffle(Widen(scales_[i][lower], p_.scale_type), owner);
      }
      if constexpr (HasOffsets(kFormat)) {
        fragment.offsets[lower] = Shuffle(Widen(offsets_[i][lower], p_.scale_type), owner);
      }
    }
    return fragment;
  }

 private:
  __device__ static int Lane() { return static_cast<int>(threadIdx.x % kWarp); }
  __device__ static int Quad() { return static_cast<int>(threadIdx.x % 4); }

  // Each lane loads the scale of its own chunk.
  __device__ void LoadScales(int k) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const bool inside = k + i * kPerLoad < limit_;
      const uint32_t group = blocks_per_group_.Divide(
          first_block_ + static_cast<unsigned>(k) / kBlock + i * kBlocksPerLoad);
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const int64_t at = groups_[lower] + group;
        scales_[i][lower] = inside ? LoadBits(p_.scales, p_.scale_type, at) : 0;
        if constexpr (HasOffsets(kFormat)) {
          offsets_[i][lower] = inside ? LoadBits(p_.offsets, p_.scale_type, at) : 0;
        }
      }
    }
  }

  // Swaps the bit `kBit` of an octet's place in the chunk with that bit of its lane.
  template <int kBit>
  __device__ static void Trade(Chunk& chunk) {
    constexpr int kApart = kBit * kWordsPerOctet;
    const bool odd = (Quad() & kBit) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((i & kApart) != 0) continue;
      uint32_t& first = chunk.words[i];
      uint32_t& second = chunk.words[i + kApart];
      const uint32_t received = ShuffleXor(odd ? first : second, kBit);
      first = odd ? received : first;
      second = odd ? second : received;
    }
  }

  const Problem& p_;
  Divisor blocks_per_group_;
  uint32_t first_block_;
  int limit_;
  const Chunk* rows_[2];
  int64_t groups_[2] = {};
  Chunk chunks_[kLoads][2] = {};
  uint32_t scales_[kLoads][2] = {};
  uint32_t offsets_[kLoads][2] = {};
};

// The contraction runs down the columns, of 16-bit weights. Eight lanes read 128 contiguous bytes
// of a row, and a lane reads eight rows. Each word of its chunks is two outputs: one tile's rows.
class DownColumns {
 public:
  static constexpr int kOutputs = 64;
  static constexpr int kStep = kBlock;

  __device__ static int OutputOf(int tile, int g, int lower) { return 8 * g + 2 * tile + lower; }

  __device__ DownColumns(const Problem& /*p*/, const Tile& /*tile*/, const Slice& slice, int output,
                         Divisor /*blocks_per_group*/)
      : pitch_(slice.pitch) {
    const int row = static_cast<int>(threadIdx.x % 4) * 8;
    output += OutputOf(0, static_cast<int>(threadIdx.x % kWarp / 4), 0);
    first_ = slice.chunks + row * pitch_ + output / 8;
    limit_ = output < slice.outputs.count ? slice.body.count - row : 0;
  }

  __device__ void Load(int k) {
    const Chunk* from = first_ + k * pitch_;
#pragma unroll
    for (int i = 0; i < 8; ++i, from += pitch_) {
      chunks_[i] = k + i < limit_ ? LoadOnce(from) : Chunk{};
    }
  }

  __device__ void Unpack() {}

  __device__ Fragment Get(int /*block*/, int tile) const {
    Fragment fragment{};
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        fragment.pairs[lower][i / 2] =
            Halves(chunks_[i].words[tile], chunks_[i + 1].words[tile], lower);
      }
    }
    return fragment;
  }

 private:
  int64_t pitch_;
  const Chunk* first_;
  int limit_;
  Chunk chunks_[8] = {};
};

}  // namespace jax_gemv::cuda
