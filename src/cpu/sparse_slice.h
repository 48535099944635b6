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
#include <vector>

#include "cpu/sparse.h"

namespace jax_gemv::cpu::sparse {

// Derived: some 10 µs of work, beside which finding its ends is small, and still in the
// second-level cache when further vectors take their turn.
inline constexpr int64_t kSliceSteps = 16384;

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
      const Index* columns = static_cast<const Index*>(s_.indices) + from_.entry;
      const auto term = [=, values = values_, inputs = s_.inputs](int64_t entry) {
        uint64_t column = columns[entry];
        return IsInside(column, inputs) ? values[entry] * Sums::At(x + column * stride) : Sums{};
      };
      const auto sum = [=](int64_t entry, int64_t end) {
        Sums sums{};
        for (; entry + 4 <= end; entry += 4) {
          sums = sums + ((term(entry) + term(entry + 1)) + (term(entry + 2) + term(entry + 3)));
        }
        if (entry + 2 <= end) sums = sums + (term(entry) + term(entry + 1));
        return (end - entry) % 2 == 0 ? sums : sums + term(end - 1);
      };
      return ForEachRow([=](int64_t row, int64_t entry,
                            int64_t end) { sum(entry, end).StoreAt(y + row * stride); },
                        [=](int64_t entry, int64_t end) { sum(entry, end).StoreAt(rest + first); });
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
      const Index* columns = static_cast<const Index*>(s_.indices) + from_.entry;
      const auto add_row = [=, values = values_](int64_t row, int64_t entry, int64_t end) {
        const Terms elements = Terms::At(x + row * stride);
        for (; entry < end; ++entry) add(columns[entry], values[entry] * elements);
      };
      return ForEachRow(add_row, [&](int64_t entry, int64_t end) {
        if (entry < end) add_row(to_.row, entry, end);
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

  // A pass takes up to 4 vectors, from `first` on. `stride` leads to their next elements.
  template <typename Pass>
  bool ForEachPass(Pass pass) const {
    if (!IsSound()) return false;
    const int64_t count = s_.vectors;
    if (count == 1) return pass.template operator()<1>(0, std::integral_constant<int64_t, 1>());
    bool is_sound = true;
    for (int64_t first = 0; first + 4 <= count; first += 4) {
      is_sound &= pass.template operator()<4>(first, count);
    }
    if (count % 4 >= 2) is_sound &= pass.template operator()<2>(count / 4 * 4, count);
    if (count % 2 == 1) is_sound &= pass.template operator()<1>(count - 1, count);
    return is_sound;
  }

  // Visits each row that ends here, and then the open one. Entries count from the slice's first.
  template <typename Ended, typename Open>
  [[gnu::always_inline]] bool ForEachRow(Ended ended, Open open) const {
    const Index* ends = static_cast<const Index*>(s_.row_starts) + 1;
    const int64_t first = from_.entry;
    const int64_t last = to_.entry;
    int64_t entry = first;
    for (int64_t row = from_.row, beyond = to_.row; row < beyond; ++row) {
      int64_t end = ends[row];
      if (end < entry || end > last) [[unlikely]] {
        if (end < entry || last < s_.entries) return false;
        end = last;  // JAX too cuts a row short at the last entry.
      }
      ended(row, entry - first, end - first);
      entry = end;
    }
    open(entry - first, last - first);
    return true;
  }

  // Neighbours with the same output are summed in registers first, as a sorted matrix's are.
  template <typename Terms, typename Stride, typename Add>
  [[gnu::always_inline]] bool AddPairs(const T* x, Stride stride, Add add) const {
    const Index* pairs = static_cast<const Index*>(s_.indices) + 2 * from_.entry;
    const Index* inputs = pairs + !s_.transposed;
    const Index* outputs = pairs + s_.transposed;
    const auto term = [=, values = values_, length = s_.inputs](int64_t entry) {
      uint64_t input = inputs[2 * entry];
      return IsInside(input, length) ? values[entry] * Terms::At(x + input * stride) : Terms{};
    };
    for (int64_t entry = 0, end = size(); entry < end;) {
      const Index output = outputs[2 * entry];
      Terms sums = term(entry);
      while (++entry < end && outputs[2 * entry] == output) sums = sums + term(entry);
      add(output, sums);
    }
    return true;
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
