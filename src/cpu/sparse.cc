// cpu_sparse: spreads a sparse matrix's slices (sparse_slice.h) over threads, and joins their sums.
//
// Along compressed rows, a slice owns the outputs of the rows that end in it. Otherwise any entry
// may add to any output. Runs of slices then sum into windows of their own, which are added up in
// order. A window covers the outputs that a sample of its entries has, so a sorted or banded matrix
// gets many narrow ones, and a random matrix a few whole ones. Neither follows the threads.
#include "cpu/sparse.h"

#include <atomic>
#include <memory>
#include <new>
#include <numeric>
#include <utility>

#include "cpu/product.h"
#include "cpu/sparse_slice.h"

namespace jax_gemv::cpu {
namespace {

using sparse::Window;

constexpr int64_t kMostWindows = 256;
constexpr int64_t kSlicesPerWindow = 2;  // Derived: with fewer, sampling takes over 2% of the time.
constexpr int64_t kSamples = 8;          // Runs of entries, for each window.
constexpr int64_t kSampledRun = 16;
constexpr int64_t kJoinedOutputs = 8192;  // By one task.

template <typename Real, typename T, typename Index>
class Product {
  using Slice = sparse::Slice<Real, T, Index>;

 public:
  Product(const Sparse& s, int64_t threads, const Pool& pool)
      : s_(s),
        y_(static_cast<T*>(s.y)),
        slices_(CeilDiv(Slice::Steps(s), sparse::kSliceSteps)),
        threads_(threads),
        pool_(pool) {}

  void Run() const {
    if (s_.row_starts != nullptr && RowStart(0) != 0) RefuseRows();
    s_.is_along_rows() ? AlongRows() : InWindows();
  }

 private:
  void AlongRows() const {
    const auto rests = std::make_unique_for_overwrite<T[]>(slices_ * s_.vectors);
    std::vector<int64_t> open_rows(slices_);
    ForEach(slices_, [&](int64_t number, T* room) {
      const Slice slice(s_, number, room);
      open_rows[number] = slice.open_row();
      return slice.SumRows(&rests[number * s_.vectors]);
    });
    for (int64_t number = 0; number < slices_ - 1; ++number) {
      Add(&rests[number * s_.vectors], s_.vectors, y_ + open_rows[number] * s_.vectors);
    }
  }

  void InWindows() const {
    std::vector<Window<T>> windows = Windows();
    for (T* next = static_cast<T*>(s_.scratch); Window<T>& window : windows) {
      window.sums = std::exchange(next, next + window.outputs.size * s_.vectors);
    }
    ForEach(std::ssize(windows), [&](int64_t number, T* room) {
      Window<T>& window = windows[number];
      std::fill_n(window.sums, window.outputs.size * s_.vectors, T{});
      for (int64_t slice = window.slices.first; slice < window.slices.end(); ++slice) {
        if (!Slice(s_, slice, room).AddTo(window)) return false;
      }
      return true;
    });
    RunTasks(pool_, threads_, CeilDiv(s_.outputs, kJoinedOutputs), [&](Tasks& tasks) {
      while (const auto task = tasks.Next()) {
        Join(windows, Range{0, s_.outputs}.Part(*task * kJoinedOutputs, kJoinedOutputs));
      }
    });
    for (const Window<T>& window : windows) {
      for (const auto& [place, term] : window.strays) y_[place] = y_[place] + term;
    }
  }

  // As many as the scratch memory allows.
  std::vector<Window<T>> Windows() const {
    if (slices_ < 2) return {{{0, slices_}, {0, s_.outputs}, nullptr, {}}};
    const auto wanted = uint64_t(std::clamp<int64_t>(slices_ / kSlicesPerWindow, 2, kMostWindows));
    std::vector<Window<T>> windows(std::bit_floor(wanted));
    for (int64_t i = 0, count = std::ssize(windows); i < count; ++i) {
      const int64_t first = slices_ * i / count;
      windows[i].slices = {first, slices_ * (i + 1) / count - first};
      windows[i].outputs = SampledOutputs(windows[i].slices);
    }
    while (Elements(windows) > s_.scratch_outputs) {
      for (size_t i = 0; i < windows.size(); i += 2) {
        windows[i / 2].slices = Covering(windows[i].slices, windows[i + 1].slices);
        windows[i / 2].outputs = Covering(windows[i].outputs, windows[i + 1].outputs);
      }
      windows.resize(windows.size() / 2);
    }
    return windows;
  }

  Range SampledOutputs(Range slices) const {
    const bool has_pairs = s_.row_starts == nullptr;
    const Index* outputs = static_cast<const Index*>(s_.indices) + (has_pairs && s_.transposed);
    const int64_t first = Slice::Start(s_, slices.first).entry;
    const int64_t count = Slice::Start(s_, slices.end()).entry - first;
    const int64_t run = std::min(count, kSampledRun);
    Range found{};
    for (int64_t sample = 0; sample < kSamples && run > 0; ++sample) {
      const int64_t start = first + (count - run) * sample / (kSamples - 1);
      for (int64_t entry = start; entry < start + run; ++entry) {
        const int64_t output = outputs[has_pairs ? 2 * entry : entry];
        if (output >= 0 && output < s_.outputs) found = Covering(found, {output, 1});
      }
    }
    const int64_t margin = found.size / 16;  // For what the sample missed.
    const int64_t least = std::max<int64_t>(found.first - margin, 0);
    return {least, std::min(found.end() + margin, s_.outputs) - least};
  }

  void Join(const std::vector<Window<T>>& windows, Range outputs) const {
    std::fill_n(y_ + outputs.first * s_.vectors, outputs.size * s_.vectors, T{});
    for (const Window<T>& window : windows) {
      const int64_t first = std::max(outputs.first, window.outputs.first);
      const int64_t count = std::min(outputs.end(), window.outputs.end()) - first;
      if (count <= 0) continue;
      Add(window.sums + (first - window.outputs.first) * s_.vectors, count * s_.vectors,
          y_ + first * s_.vectors);
    }
  }

  // `work` gets a task's number and room for a slice's values. It is false for wrong rows.
  template <typename Work>
  void ForEach(int64_t count, Work work) const {
    std::atomic<bool> is_wrong = false;
    std::atomic<bool> lacks_memory = false;
    RunTasks(pool_, threads_, count, [&](Tasks& tasks) {
      std::unique_ptr<T[]> room;
      if (s_.value_type != s_.sum_type) {
        room = std::make_unique_for_overwrite<T[]>(sparse::kSliceSteps);
      }
      while (const auto task = tasks.Next()) {
        try {
          if (!work(*task, room.get())) is_wrong = true;
        } catch (const std::bad_alloc&) {
          lacks_memory = true;
        }
      }
    });
    if (lacks_memory) throw std::bad_alloc();
    if (is_wrong) RefuseRows();
  }

  [[noreturn]] void RefuseRows() const {
    int64_t row = 0;
    if (RowStart(0) == 0) {
      row = 1;
      while (row < s_.rows() && RowStart(row) >= RowStart(row - 1)) ++row;
    }
    Refuse("a BCSR matrix's indptr must start at 0 and never decrease, but indptr[", row, "] is ",
           RowStart(row), ". Build the matrix with BCSR.from_scipy_sparse or BCSR.from_bcoo");
  }

  int64_t RowStart(int64_t row) const { return static_cast<const Index*>(s_.row_starts)[row]; }

  static void Add(const T* terms, int64_t count, T* sums) {
    for (int64_t i = 0; i < count; ++i) sums[i] = sums[i] + terms[i];
  }

  static Range Covering(Range a, Range b) {
    if (a.size == 0 || b.size == 0) return a.size == 0 ? b : a;
    const int64_t first = std::min(a.first, b.first);
    return {first, std::max(a.end(), b.end()) - first};
  }

  static int64_t Elements(const std::vector<Window<T>>& windows) {
    return std::accumulate(windows.begin(), windows.end(), int64_t{0},
                           [](int64_t sum, const auto& each) { return sum + each.outputs.size; });
  }

  const Sparse& s_;
  T* y_;
  int64_t slices_;
  int64_t threads_;
  const Pool& pool_;
};

template <typename Real, typename Index>
void RunTyped(const Sparse& s, int64_t threads, const Pool& pool) {
  if (s.is_complex) return Product<Real, sparse::Complex<Real>, Index>(s, threads, pool).Run();
  Product<Real, Real, Index>(s, threads, pool).Run();
}

}  // namespace

void RunSparse(const Sparse& s, int64_t threads, const Pool& pool) {
  if (s.sum_type == Type::kF64) {
    (s.has_wide_indices ? RunTyped<double, int64_t> : RunTyped<double, int32_t>)(s, threads, pool);
  } else {
    (s.has_wide_indices ? RunTyped<float, int64_t> : RunTyped<float, int32_t>)(s, threads, pool);
  }
  CountLaunch("cpu_sparse");
}

}  // namespace jax_gemv::cpu
