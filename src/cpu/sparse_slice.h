// cpu_sparse's loops, each over one slice of the matrix.
//
// A slice is a fixed number of steps, where a step is an entry or the end of a compressed row. So
// slices are equal work however uneven the rows are, and a long row spans several. The loops are
// scalar: most rows are a few entries long, and a vector gather loads no faster.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <type_traits>
#include <utility>
#include <vector>

#include "cpu/isa.h"
#include "cpu/sparse.h"

namespace jax_gemv::cpu::sparse {

// Derived: some 15 µs of work, beside which finding its ends is small, and still in the
// second-level cache when further vectors take their turn.
inline constexpr int64_t kSliceSteps = 32768;

// Unlike std::complex, it doesn't call a function to tell infinity from NaN.
template <typename T>
struct Complex {
  T real;
  T imag;

  friend Complex operator+(Complex a, Complex b) { return {a.real + b.real, a.imag + b.imag}; }
  friend Complex operator*(Complex a, Complex b) {
    return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
  }
};

// One element of each of the vectors that a pass takes.
template <typename T, int kCount>
struct Elements {
  std::array<T, kCount> of;

  static Elements At(const T* from) {
    Elements found;
    for (int i = 0; i < kCount; ++i) found.of[i] = from[i];
    return found;
  }
  void StoreAt(T* to) const {
    for (int i = 0; i < kCount; ++i) to[i] = of[i];
  }
  friend Elements operator+(Elements a, Elements b) {
    for (int i = 0; i < kCount; ++i) a.of[i] = a.of[i] + b.of[i];
    return a;
  }
  friend Elements operator*(T factor, Elements a) {
    for (int i = 0; i < kCount; ++i) a.of[i] = factor * a.of[i];
    return a;
  }
};

// Whether an index, wrapped once if it is negative, lies within this length.
inline bool IsInside(uint64_t& index, uint64_t length) {
  if (index < length) [[likely]] {
    return true;
  }
  index += length;
  return index < length;
}

inline float FromHalf(uint16_t bits, Type type) {
  if (type == Type::kBf16) return std::bit_cast<float>(uint32_t{bits} << 16);
  const uint32_t size = bits & 0x7fff;
  const uint32_t gap = (size >= 0x7c00 ? 255U - 31 : 127U - 15) << 23;
  const uint32_t wide = size < 0x400 ? std::bit_cast<uint32_t>(static_cast<float>(size) * 0x1p-24F)
                                     : (size << 13) + gap;
  return std::bit_cast<float>(wide | uint32_t{bits & 0x8000U} << 16);
}

// Measured: prefetching this many bytes ahead makes the loops 1.3 to 1.5 times as fast.
inline constexpr int64_t kAhead = 1536;

// A compressed row's entries, or those of them that lie in a slice. `Size` may be a constant.
template <typename T, typename Index, typename Size>
struct Entries {
  const Index* columns;
  const T* values;
  Size size;

  // Of `term(column, value)`. A short row gets one loop, with one branch to mispredict.
  template <typename Term>
  auto Sum(Term term) const {
    Prefetch(columns, kAhead);
    Prefetch(values, kAhead);
    if constexpr (std::is_integral_v<Size>) {
      decltype(term(0, T{})) sum{};
      int64_t entry = 0;
      for (; size - entry >= 16; entry += 8) {
        Prefetch(columns + entry + 8, kAhead);
        Prefetch(values + entry + 8, kAhead);
        sum = sum + SumOf<8>(entry, term);
      }
      for (; entry < size; ++entry) sum = sum + SumOf<1>(entry, term);
      return sum;
    } else {
      return SumOf<Size::value>(0, term);
    }
  }

  template <int kCount, typename Term>
  auto SumOf(int64_t first, Term term) const {
    if constexpr (kCount == 1) {
      return term(columns[first], values[first]);
    } else {
      const auto half = SumOf<kCount / 2>(first, term);
      return half + SumOf<kCount - kCount / 2>(first + kCount / 2, term);
    }
  }
};

// Some outputs' sums over some slices, and the terms of any other outputs.
template <typename T>
struct Window {
  struct Stray {
    int64_t place;  // In y.
    T term;
  };

  Range slices;
  Range outputs;
  T* sums = nullptr;
  std::vector<Stray> strays;
};

// `Real` is the type of the sums, and `T` is that or its `Complex`.
template <typename Real, typename T, typename Index>
class Slice {
  // The widest of the usual stencils in two dimensions.
  static constexpr int64_t kMostUnrolled = 9;
  // For one real vector, whose stride is a constant. Others have enough arithmetic in each entry.
  template <typename Stride>
  static constexpr bool kUnrollsWith = !std::is_integral_v<Stride> && std::is_same_v<T, Real>;

 public:
  struct Position {
    int64_t row;
    int64_t entry;
  };

  static int64_t RowStart(const Sparse& s, int64_t row) {
    return std::clamp<int64_t>(static_cast<const Index*>(s.row_starts)[row], 0, s.entries);
  }

  static int64_t Steps(const Sparse& s) {
    return s.row_starts == nullptr ? s.entries : s.rows() + RowStart(s, s.rows());
  }

  // A bisection keeps the order of its targets, so slices never overlap even if the rows' starts
  // are wrong. Its result then still lies between its own row's two ends.
  static Position Start(const Sparse& s, int64_t slice) {
    const int64_t step = std::min(slice * kSliceSteps, Steps(s));
    if (s.row_starts == nullptr) return {0, step};
    if (step == Steps(s)) return {s.rows(), step - s.rows()};
    int64_t row = 0;
    for (int64_t beyond = s.rows(); beyond - row > 1;) {
      const int64_t middle = (row + beyond) / 2;
      (middle + RowStart(s, middle) <= step ? row : beyond) = middle;
    }
    return {row, step - row};
  }

  // Narrow values are widened into `room`.
  Slice(const Sparse& s, int64_t number, T* room)
      : s_(s), from_(Start(s, number)), to_(Start(s, number + 1)) {
    if (!IsSound()) return;
    values_ = s.value_type == s.sum_type ? static_cast<const T*>(s.values) + from_.entry
                                         : Widened(reinterpret_cast<Real*>(room));
  }

  // The row that goes on in the next slice.
  int64_t open_row() const { return to_.row; }

  // Sets y's rows that end here, and `rest` to the open row's sums. False if the rows are wrong.
  bool SumRows(T* rest) const {
    return ForEachPass([&]<int kCount>(int64_t first, auto stride) {
      using Sums = Elements<T, kCount>;
      const T* x = static_cast<const T*>(s_.x) + first;
      T* y = static_cast<T*>(s_.y) + first;
      const auto term = [=, inputs = s_.inputs](uint64_t column, T value) {
        return IsInside(column, inputs) ? value * Sums::At(x + column * stride) : Sums{};
      };
      return ForEachRow<kUnrollsWith<decltype(stride)>>(
          [=](int64_t row, auto entries) { entries.Sum(term).StoreAt(y + row * stride); },
          [=](auto entries) { entries.Sum(term).StoreAt(rest + first); });
    });
  }

  // Adds each entry's term to its output. False if the rows are wrong.
  bool AddTo(Window<T>& window) const {
    return ForEachPass([&]<int kCount>(int64_t first, auto stride) {
      using Terms = Elements<T, kCount>;
      const auto add = [=, this, &window, outputs = window.outputs, sums = window.sums + first](
                           uint64_t output, Terms terms) {
        if (const uint64_t at = output - outputs.first; at < uint64_t(outputs.size)) [[likely]] {
          (Terms::At(sums + at * stride) + terms).StoreAt(sums + at * stride);
        } else {
          for (int i = 0; i < kCount; ++i) AddStray(window, output, first + i, terms.of[i]);
        }
      };
      const T* x = static_cast<const T*>(s_.x) + first;
      if (s_.row_starts == nullptr) return AddPairs<Terms>(x, stride, add);
      const auto add_row = [=](int64_t row, auto entries) {
        entries.Sum([add, elements = Terms::At(x + row * stride)](uint64_t column, T value) {
          add(column, value * elements);
          return 0;
        });
      };
      return ForEachRow<kUnrollsWith<decltype(stride)>>(add_row, [&](auto entries) {
        if (entries.size > 0) add_row(to_.row, entries);
      });
    });
  }

 private:
  int64_t size() const { return to_.entry - from_.entry; }
  bool IsSound() const { return size() >= 0 && size() <= kSliceSteps; }

  const T* Widened(Real* room) const {
    const int64_t parts = s_.is_complex ? 2 : 1;
    if (s_.value_type == Type::kF32) {
      std::copy_n(static_cast<const float*>(s_.values) + parts * from_.entry, parts * size(), room);
    } else {
      const auto* halves = static_cast<const uint16_t*>(s_.values) + from_.entry;
      std::transform(halves, halves + size(), room,
                     [type = s_.value_type](uint16_t bits) { return FromHalf(bits, type); });
    }
    return reinterpret_cast<const T*>(room);
  }

  // A function of its own, so that its loop gets all the registers.
  template <int kCount, typename Pass, typename Stride>
  [[gnu::noinline, gnu::flatten]] static bool RunPass(Pass pass, int64_t first, Stride stride) {
    return pass.template operator()<kCount>(first, stride);
  }

  // A pass takes up to 4 vectors, from `first` on. `stride` leads to their next elements.
  template <typename Pass>
  bool ForEachPass(Pass pass) const {
    if (!IsSound()) return false;
    const int64_t count = s_.vectors;
    if (count == 1) return RunPass<1>(pass, 0, std::integral_constant<int64_t, 1>());
    bool is_sound = true;
    for (int64_t first = 0; first + 4 <= count; first += 4) {
      is_sound &= RunPass<4>(pass, first, count);
    }
    if (count % 4 >= 2) is_sound &= RunPass<2>(pass, count / 4 * 4, count);
    if (count % 2 == 1) is_sound &= RunPass<1>(pass, count - 1, count);
    return is_sound;
  }

  // Whether its first rows mostly have one length, as a grid's or a regular graph's have.
  bool HasEvenRows() const {
    constexpr int64_t kSampled = 16;
    int64_t changes = 0;
    for (int64_t row = from_.row + 1; row < std::min(from_.row + kSampled, to_.row); ++row) {
      changes += RowStart(s_, row - 1) + RowStart(s_, row + 1) != 2 * RowStart(s_, row);
    }
    return changes <= kSampled / 4;
  }

  // Visits each row that ends here, and then the open one. With `kUnrolls`, a run of short rows of
  // one size gets a loop of its own, which saves a third of the time.
  template <bool kUnrolls, typename Ended, typename Open>
  bool ForEachRow(Ended ended, Open open) const {
    const Index* ends = static_cast<const Index*>(s_.row_starts) + 1;
    const Index* columns = static_cast<const Index*>(s_.indices) + from_.entry;
    const T* values = values_;
    const int64_t beyond = to_.row;
    const int64_t last = to_.entry;
    int64_t entry = from_.entry;
    int64_t row = from_.row;
    const auto take = [&](auto size) {
      ended(row++, Entries<T, Index, decltype(size)>{columns, values, size});
      columns += size;
      values += size;
      entry += size;
    };
    const auto take_run = [&](auto size) {
      const int64_t stop = std::min(beyond, row + (last - entry) / size);
      while (row < stop && ends[row] == entry + size) take(size);
    };
    for (const bool is_even = kUnrolls && HasEvenRows(); row < beyond;) {
      int64_t end = ends[row];
      if (end < entry || end > last) [[unlikely]] {
        if (end < entry || last < s_.entries) return false;
        end = last;  // JAX too cuts a row short at the last entry.
      }
      const int64_t size = end - entry;
      take(size);
      if (kUnrolls && is_even) WithConstant<kMostUnrolled>(size, take_run);
    }
    open(Entries<T, Index, int64_t>{columns, values, last - entry});
    return true;
  }

  // Calls `visit` with the size as a constant, if it is from 1 to `kMost`.
  template <int64_t kMost, typename Visit>
  static void WithConstant(int64_t size, Visit visit) {
    if (size == kMost) return visit(std::integral_constant<int64_t, kMost>());
    if constexpr (kMost > 1) WithConstant<kMost - 1>(size, visit);
  }

  // Where neighbours mostly have the same output, as a sorted matrix's have, they are summed in
  // registers first.
  template <typename Terms, typename Stride, typename Add>
  bool AddPairs(const T* x, Stride stride, Add add) const {
    if (size() == 0) return true;
    const Index* pairs = static_cast<const Index*>(s_.indices) + 2 * from_.entry;
    const Index* inputs = pairs + !s_.transposed;
    const Index* outputs = pairs + s_.transposed;
    const auto for_each = [&, values = values_, length = s_.inputs, count = size()](auto visit) {
      const auto take = [&](int64_t entry) {
        uint64_t input = inputs[2 * entry];
        if (!IsInside(input, length)) return;
        visit(outputs[2 * entry], values[entry] * Terms::At(x + input * stride));
      };
      int64_t entry = 0;
      for (; entry + 4 <= count; entry += 4) {
        Prefetch(outputs + 2 * entry, kAhead);
        Prefetch(values + entry, kAhead);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) take(entry + i);
      }
      for (; entry < count; ++entry) take(entry);
    };
    if (!HasRuns(outputs)) {
      for_each(add);
      return true;
    }
    Index output = *outputs;
    Terms sums{};
    for_each([&](Index own, Terms terms) {
      if (own != output) add(std::exchange(output, own), std::exchange(sums, {}));
      sums = sums + terms;
    });
    add(output, sums);
    return true;
  }

  // Measured: looking for runs where there are none takes a tenth to a fifth of the time.
  bool HasRuns(const Index* outputs) const {
    constexpr int64_t kSampled = 32;
    const int64_t sampled = std::min(size(), kSampled);
    int64_t repeats = 0;
    for (int64_t i = 1; i < sampled; ++i) repeats += outputs[2 * i] == outputs[2 * i - 2];
    return 2 * repeats >= sampled;
  }

  [[gnu::noinline, gnu::cold]] void AddStray(Window<T>& window, uint64_t output, int64_t vector,
                                             T term) const {
    if (!IsInside(output, s_.outputs)) return;
    window.strays.push_back({static_cast<int64_t>(output) * s_.vectors + vector, term});
  }

  const Sparse& s_;
  Position from_;
  Position to_;
  const T* values_ = nullptr;
};

}  // namespace jax_gemv::cpu::sparse
