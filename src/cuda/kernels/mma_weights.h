// Brings a warp's weights from global memory into the 16-row operand of `mma`, in either layout.
//
// The order within a contraction is free, as long as `x` follows it. So lane 4g + t takes one octet
// of each block of 32 weights, for row g and for row g + 8, and a 16-byte load is already a
// fragment. Both layouts offer the same:
//  - kOutputs: the outputs of a warp.
//  - kStep, kPiece: the length of contraction that it loads at once, and in one piece of that.
//  - Load(): issues the loads of the next step, and keeps old weights past the end.
//  - Unpack(piece, one_scale): readies a piece of the loaded step.
//  - Get(piece, block, tile): the lane's part of one block of one tile of 16 outputs.
//  - OutputOf(tile, g, lower): the warp's output behind a row of a tile.
#pragma once

#include "cuda/kernels/formats.h"
#include "cuda/kernels/slice.h"

namespace jax_gemv::cuda {

struct Fragment {
  uint32_t pairs[2][4];  // An octet of the upper row, and one of the lower.
  float scales[2];
};

// Adds the products of an octet in each lane, for both rows.
template <Type kOperand>
__device__ void AddOctets(float (&sums)[4], const uint32_t (&pairs)[2][4], Chunk x) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    Mma<kOperand>(sums, {pairs[0][i], pairs[1][i], pairs[0][i + 1], pairs[1][i + 1]},
                  {x.words[i], x.words[i + 1]});
  }
}

// Where a warp's weights lie in its block's slice.
struct Course {
  int output;
  int first;   // Along the contraction.
  int stride;  // From one of its steps to the next.
};

// The contraction runs along the rows. A quad of lanes reads 64 contiguous bytes of a row in each
// of `kLoads` loads.
template <Packing kPacking, int kLoads>
class AlongRows {
  static constexpr int kBlocksPerLoad = 4 * kPerChunk<kPacking> / kBlock;
  static constexpr int kWordsPerOctet = 4 / kBlocksPerLoad;

 public:
  static constexpr int kOutputs = 16;
  static constexpr int kPiece = kBlocksPerLoad * kBlock;
  static constexpr int kStep = kLoads * kPiece;

  __device__ static int OutputOf(int /*tile*/, int g, int lower) { return g + 8 * lower; }

  __device__ AlongRows(const Job& job, const Tile& tile, const Slice& slice, Course course)
      : stride_(course.stride),
        scale_type_(job.problem.scale_type),
        blocks_per_group_(job.blocks_per_group),
        block_(static_cast<int>(slice.body[course.first] / kBlock)),
        last_block_(slice.body.count > 0
                        ? static_cast<int>(slice.body[slice.body.count - 1] / kBlock)
                        : -1),
        to_offsets_(reinterpret_cast<intptr_t>(job.problem.offsets) -
                    reinterpret_cast<intptr_t>(job.problem.scales)) {
    const Problem& p = job.problem;
    const int chunk = OwnChunk();
    left_ = slice.body.count - course.first - chunk * kPerChunk<kPacking>;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      // Rows past the end repeat the last one.
      const int row = Min(course.output + OutputOf(0, LaneG(), lower), slice.outputs.count - 1);
      rows_[lower] = slice.chunks + row * slice.pitch + course.first / kPerChunk<kPacking> + chunk;
      if constexpr (IsQuantized(kPacking)) {
        scale_rows_[lower] =
            Opaque(scale_type_.At(p.scales, ScalesStart(p, tile, slice.outputs[row])));
      }
    }
  }

  __device__ void Load() {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        if (i * kPiece < left_) chunks_[i][lower] = LoadOnce(rows_[lower] + int64_t{4} * i);
      }
    }
    if constexpr (IsQuantized(kPacking)) {
      if (block_ <= last_block_) LoadScales();
    }
#pragma unroll
    for (const Chunk*& row : rows_) row += stride_ / kPerChunk<kPacking>;
    left_ -= stride_;
    block_ += stride_ / kBlock;
  }

  // A quantized chunk is half a block or a whole one, but one `mma` must stay within a block, whose
  // sum takes one scale. So the quad transposes its octets, unless the piece has only one scale:
  // then `x` is staged in the order of the chunks instead.
  __device__ void Unpack(int piece, bool one_scale) {
    if (!one_scale) {
#pragma unroll
      for (Chunk& chunk : chunks_[piece]) Trade(chunk);
    }
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      if constexpr (IsQuantized(kPacking)) Widen(scales_[piece][lower]);
      if constexpr (HasOffsets(kPacking)) {
        Widen(offsets_[piece][lower]);
        const float scale = AsFloat(scales_[piece][lower]) * kCodeScale<kPacking>;
        const Centered<kPacking> group(scale, AsFloat(offsets_[piece][lower]));
        scales_[piece][lower] = AsBits(scale);
        offsets_[piece][lower] = AsBits(group.rest);
        addends_ = lower == 0 ? AsBits(group.addend) : Halves(addends_, AsBits(group.addend), true);
      }
    }
  }

  __device__ Fragment Get(int piece, int block, int /*tile*/) const {
    constexpr int kCount = kPairs<kPacking>;
    Fragment fragment{};
    const uint32_t addends = HasOffsets(kPacking) ? Shuffle(addends_, block, 4) : 0;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const uint32_t addend = HalfTwice(addends, lower);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const uint32_t word = chunks_[piece][lower].words[block * kWordsPerOctet + pair / kCount];
        fragment.pairs[lower][pair] = Pair<kPacking>(word, pair % kCount, addend);
      }
      if constexpr (IsQuantized(kPacking)) {
        fragment.scales[lower] = AsFloat(Shuffle(scales_[piece][lower], block, 4));
      }
    }
    return fragment;
  }

  // What `Centered` leaves of the offset of the lane's own chunk, in an unpacked piece.
  __device__ float Offset(int piece, int lower) const { return AsFloat(offsets_[piece][lower]); }

  // Lane t loads from block t of the piece, as far as there are blocks: `Unpack` counts on it.
  __device__ static int OwnChunk() {
    return LaneT() % kBlocksPerLoad * kWordsPerOctet + LaneT() / kBlocksPerLoad;
  }

  // Where an octet of `x` goes, to meet weights that `Unpack` has traded.
  __device__ static int TradedPlace(unsigned octet) {
    return static_cast<int>(octet ^ (octet / 4 % kBlocksPerLoad));
  }

  // Where an octet of `x` goes, to meet weights that `Unpack` leaves in the lane that loaded them.
  __device__ static int UntradedPlace(unsigned octet) {
    const unsigned chunk = octet / kBlocksPerLoad % 4;
    const unsigned lane = chunk / kWordsPerOctet + chunk % kWordsPerOctet * kBlocksPerLoad;
    const unsigned piece = octet / (4 * kBlocksPerLoad);
    return static_cast<int>(4 * (piece * kBlocksPerLoad + octet % kBlocksPerLoad) + lane);
  }

 private:
  // Each lane loads the scale of its own chunk, or of the share's last.
  __device__ void LoadScales() {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int block = Min(block_ + i * kBlocksPerLoad + LaneT() % kBlocksPerLoad, last_block_);
      const auto group = static_cast<uint32_t>(blocks_per_group_.Divide(block));
      const uint64_t at = uint64_t{group} * static_cast<uint32_t>(scale_type_.bytes());
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        scales_[i][lower] = scale_type_.LoadBits(scale_rows_[lower] + at);
        if constexpr (HasOffsets(kPacking)) {
          offsets_[i][lower] = scale_type_.LoadBits(scale_rows_[lower] + at + to_offsets_);
        }
      }
    }
  }

  __device__ void Widen(uint32_t& bits) const { bits = AsBits(scale_type_.Widen(bits)); }

  // Leaves lane t with octet t ^ b of each block b. Octet j of a chunk goes to lane t ^ j, which is
  // the same register in every lane, and then each lane sorts what it has by block.
  __device__ static void Trade(Chunk& chunk) {
#pragma unroll
    for (int i = kWordsPerOctet; i < 4; ++i) {
      chunk.words[i] = ShuffleXor(chunk.words[i], i / kWordsPerOctet);
    }
#pragma unroll
    for (int bit = 1; bit < kBlocksPerLoad; bit *= 2) {
      const Chunk before = chunk;
      const bool swaps = (LaneT() & bit) != 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        chunk.words[i] = swaps ? before.words[i ^ (bit * kWordsPerOctet)] : before.words[i];
      }
    }
  }

  int stride_;
  AnyFloat scale_type_;
  Divisor blocks_per_group_;
  int block_;  // The next step's first, in the whole row.
  int last_block_;
  intptr_t to_offsets_;  // From a scale to its offset, which saves the offsets' own addresses.
  int left_;             // Weights from the lane's next chunk to the end of the share.
  const Chunk* rows_[2];
  const char* scale_rows_[2] = {};
  Chunk chunks_[kLoads][2] = {};
  uint32_t scales_[kLoads][2] = {};
  uint32_t offsets_[kLoads][2] = {};
  uint32_t addends_ = 0;  // Of the unpacked piece: the upper row's, and the lower's.
};

// The contraction runs down the columns, of 16-bit weights. Eight lanes read 128 contiguous bytes
// of a row, and a lane reads eight rows. Each word of its chunks is two outputs: one tile's rows.
class DownColumns {
 public:
  static constexpr int kOutputs = 64;
  static constexpr int kPiece = kBlock;
  static constexpr int kStep = kPiece;

  __device__ static int OutputOf(int tile, int g, int lower) { return 8 * g + 2 * tile + lower; }

  __device__ DownColumns(const Job& /*job*/, const Tile& /*tile*/, const Slice& slice,
                         Course course)
      : stride_(course.stride), pitch_(slice.pitch) {
    const int row = course.first + 8 * LaneT();
    const int output = course.output + OutputOf(0, LaneG(), 0);
    next_ = slice.chunks + row * pitch_ + output / 8;
    left_ = (output < slice.outputs.count ? slice.body.count : 0) - row;
  }

  __device__ void Load() {
#pragma unroll
    for (int i = 0; i < 8; ++i, next_ += pitch_) {
      if (i < left_) chunks_[i] = LoadOnce(next_);
    }
    next_ += (stride_ - 8) * pitch_;
    left_ -= stride_;
  }

  __device__ void Unpack(int /*piece*/, bool /*one_scale*/) {}

  __device__ Fragment Get(int /*piece*/, int /*block*/, int tile) const {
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
  int stride_;
  int64_t pitch_;
  const Chunk* next_;
  int left_;  // Rows from there to the end of the share.
  Chunk chunks_[8] = {};
};

}  // namespace jax_gemv::cuda
