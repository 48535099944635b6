// cpu_panel: many vectors, on a matrix that lies either way.
//
// A thread takes its box's contraction a chunk at a time. It copies that chunk of each vector,
// decodes a panel of the weights into the cache, and multiplies every vector by it, so the decoding
// is paid once for up to `kMaxPanelVectors`. A tile is up to 12 vectors by a strip of the panel,
// with every sum in a register. While the tiles multiply, they prefetch the next panel's weights.
#include "cpu/kernels/panel_decoder.h"
#include "cpu/kernels/patch.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {
namespace {

// As many as leave registers for a row of the strip, an element of x and a product.
constexpr int kTileVectors = kRegisters == 32 ? 12 : 6;
constexpr int64_t kTermsPerStep = 16;

// The extra line keeps the vectors out of each other's cache sets.
template <typename T>
constexpr int64_t kXStride = kPanelSide + kCacheLine / sizeof(T);

template <typename T>
struct Tile {
  const T* x;
  const T* strip;
  int64_t terms;
  T* sums;
  int64_t sum_stride;
  bool is_first;  // Whether to set the sums, rather than add to them.
};

// A chunk's terms are summed apart, which keeps the rounding error of a long sum small.
template <typename T, int V>
void AddTile(const Tile<T>& tile, Upcoming& shared) {
  Upcoming upcoming = shared;
  Vec<T> sums[V][2];
  JAX_GEMV_UNROLL
  for (int v = 0; v < V; ++v) sums[v][0] = sums[v][1] = Vec<T>{};
  const T* x = tile.x;
  const T* w = tile.strip;
  for (int64_t first = 0; first < tile.terms; first += kTermsPerStep) {
    upcoming.Step();
    if (first < V * kTermsPerStep) {
      const T* row = tile.sums + first / kTermsPerStep * tile.sum_stride;
      Prefetch(row, 0);
      Prefetch(row, kRegisterBytes);
    }
    const T* end = tile.x + std::min(first + kTermsPerStep, tile.terms);
    do {
      const Vec<T> weights[2] = {Load<Vec<T>>(w), Load<Vec<T>>(w + kLanes<T>)};
      JAX_GEMV_UNROLL
      for (int v = 0; v < V; ++v) {
        const Vec<T> element = Splat(x[v * kXStride<T>]);
        sums[v][0] = Fma(weights[0], element, sums[v][0]);
        sums[v][1] = Fma(weights[1], element, sums[v][1]);
      }
      w += kStripWidth<T>;
    } while (++x < end);
  }
  shared = upcoming;

  T* to = tile.sums;
  const int64_t stride = tile.sum_stride;
  const bool is_first = tile.is_first;
  JAX_GEMV_UNROLL
  for (int v = 0; v < V; ++v, to += stride) {
    JAX_GEMV_UNROLL
    for (int half = 0; half < 2; ++half) {
      T* sum = to + half * kLanes<T>;
      Store(sum, is_first ? sums[v][half] : Load<Vec<T>>(sum) + sums[v][half]);
    }
  }
}

template <typename T, int... kFewer>
auto TileOf(int64_t vectors, std::integer_sequence<int, kFewer...>) {
  static constexpr void (*kTiles[])(const Tile<T>&, Upcoming&) = {AddTile<T, kFewer + 1>...};
  return kTiles[vectors - 1];
}

template <typename T>
class PanelSums {
 public:
  PanelSums(const Problem& p, const Box& box, Workspace& workspace)
      : p_(p),
        box_(box),
        decoder_(p, box.batch, workspace),
        x_(reinterpret_cast<T*>(workspace.chunks)),
        strips_(reinterpret_cast<T*>(workspace.panel)),
        tiles_(CeilDiv(box.vectors.size, kTileVectors)),
        chunk_(RoundUp(CeilDiv(box.depth.size, CeilDiv(box.depth.size, kPanelSide)), kBlock)),
        // Either way a panel takes a long piece of each stored row.
        width_(p.transposed ? kPanelSide : kBlock) {}

  void Set() const {
    for (int64_t term = 0; term < box_.depth.size; term += chunk_) {
      const Range terms = box_.depth.Part(term, chunk_);
      CopyChunks(terms);
      for (int64_t output = 0; output < box_.outputs.size; output += width_) {
        decoder_.Decode(PatchAt(term, output), strips_);
        const bool is_last = output + width_ >= box_.outputs.size;
        Multiply(terms, box_.outputs.Part(output, width_),
                 is_last ? PatchAt(term + chunk_, 0) : PatchAt(term, output + width_));
      }
    }
    if constexpr (std::is_same_v<T, float>) {
      for (int64_t v = 0; decoder_.unzips_outputs() && v < box_.vectors.size; ++v) {
        ShufflePairs<Zip<0>, Zip<1>>(Sums(v), RoundUp(box_.outputs.size, kStripWidth<T>));
      }
    }
  }

 private:
  T* Sums(int64_t vector) const {
    return static_cast<T*>(box_.sums) + vector * SumStride(box_.outputs.size);
  }

  // Past the box's last term, one of its sizes is <= 0.
  Patch PatchAt(int64_t term, int64_t output) const {
    const Range terms = box_.depth.Part(term, chunk_);
    const Range outputs = box_.outputs.Part(output, width_);
    return p_.transposed ? Patch{terms, outputs} : Patch{outputs, terms};
  }

  void CopyChunks(Range terms) const {
    constexpr int64_t kVectorsAhead = 2;
    const int64_t size = Bytes(p_.x_type);
    for (int64_t v = 0; v < box_.vectors.size; ++v) {
      const int64_t first = VectorOffset(p_, box_.batch, box_.vectors.first + v, terms.first);
      for (int64_t i = 0; i < terms.size * size; i += kCacheLine) {
        Prefetch(p_.x, (first + kVectorsAhead * p_.depth) * size + i);
      }
      Widen(p_.x, p_.x_type, {first, terms.size}, x_ + v * kXStride<T>);
    }
  }

  void Multiply(Range terms, Range outputs, const Patch& next) const {
    const int64_t strips = CeilDiv(outputs.size, kStripWidth<T>);
    Upcoming upcoming;
    if (next.rows.size > 0 && next.columns.size > 0) {
      upcoming = {decoder_.plane(), next, strips * tiles_ * CeilDiv(terms.size, kTermsPerStep)};
    }
    const int64_t least = box_.vectors.size / tiles_;
    const int64_t larger_tiles = box_.vectors.size % tiles_;
    for (int64_t strip = 0; strip < strips; ++strip) {
      const int64_t output = outputs.first - box_.outputs.first + strip * kStripWidth<T>;
      for (int64_t i = 0, v = 0; i < tiles_; ++i) {
        const Tile<T> tile{x_ + v * kXStride<T>,
                           strips_ + strip * PanelDecoder<T>::kStripStride,
                           terms.size,
                           Sums(v) + output,
                           SumStride(box_.outputs.size),
                           terms.first == box_.depth.first};
        const int64_t vectors = least + (i < larger_tiles);
        TileOf<T>(vectors, std::make_integer_sequence<int, kTileVectors>())(tile, upcoming);
        v += vectors;
      }
    }
  }

  const Problem& p_;
  const Box& box_;
  PanelDecoder<T> decoder_;
  T* x_;  // [vectors, kXStride]
  T* strips_;
  int64_t tiles_;  // They have nearly equal numbers of vectors.
  int64_t chunk_;  // The chunks have nearly equal numbers of terms.
  int64_t width_;  // A panel's outputs.
};

}  // namespace

void Panel(const Problem& p, const Box& box, Workspace& workspace) {
  if (p.sum_type == Type::kF64) return PanelSums<double>(p, box, workspace).Set();
  PanelSums<float>(p, box, workspace).Set();
}

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA

JAX_GEMV_END_TARGET
