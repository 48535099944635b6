// A random sparse product, with any indices at all, and its result by plain arithmetic.
#pragma once

#include <complex>
#include <optional>
#include <random>
#include <vector>

#include "array.h"
#include "cpu/sparse.h"

namespace jax_gemv::check {

class SparseExample {
 public:
  explicit SparseExample(int seed) : random_(seed) {
    s_.inputs = OneOf({1, 7, 300, 20000});
    s_.outputs = OneOf({1, 9, 500, 30000});
    s_.entries = Between(1, OneOf({3, 1000, 40000, 200000}));
    s_.vectors = s_.entries > 40000 ? 1 : OneOf({1, 1, 2, 3, 7});
    s_.transposed = Between(0, 1) == 1;
    s_.is_complex = Between(0, 3) == 0;
    s_.has_wide_indices = Between(0, 1) == 1;
    s_.sum_type = OneOf({Type::kF32, Type::kF64});
    s_.value_type = OneOf({s_.sum_type, s_.is_complex ? Type::kF32 : Type(Between(2, 3))});
    s_.values = Fill(values_, s_.value_type, s_.entries);
    s_.x = Fill(x_, s_.sum_type, s_.inputs * s_.vectors);
    s_.y = Fill(y_, s_.sum_type, s_.outputs * s_.vectors);
    s_.scratch_outputs = s_.outputs * Between(1, 4);
    s_.scratch = Fill(scratch_, s_.sum_type, s_.scratch_outputs * s_.vectors);
    MakeIndices();
  }

  // The result's bytes, or nothing if the rows' starts are refused, as they must be if wrong.
  std::vector<uint8_t> Run(int64_t threads, const cpu::Pool& pool) {
    std::ranges::fill(y_->bytes, 0xff);
    try {
      cpu::RunSparse(s_, threads, pool);
    } catch (const std::invalid_argument&) {
      Require(has_wrong_rows_, "sound rows were refused");
      return {};
    }
    Require(!has_wrong_rows_, "wrong rows were taken");
    return {y_->bytes.begin(), y_->bytes.end()};
  }

  void Verify() const {
    if (has_wrong_rows_) return;
    std::vector<std::complex<long double>> exact(s_.outputs * s_.vectors);
    std::vector<double> sizes(exact.size()), counts(exact.size(), 4);
    for (int64_t entry = 0; entry < s_.entries; ++entry) {
      int64_t input = (s_.transposed ? rows_ : columns_)[entry];
      int64_t output = (s_.transposed ? columns_ : rows_)[entry];
      if (!Wraps(input, s_.inputs) || !Wraps(output, s_.outputs)) continue;
      for (int64_t v = 0, at = output * s_.vectors; v < s_.vectors; ++v, ++at) {
        const auto term = Get(*values_, entry) * Get(*x_, input * s_.vectors + v);
        exact[at] += term;
        sizes[at] += std::abs(term);
        ++counts[at];
      }
    }
    for (size_t i = 0; i < exact.size(); ++i) {
      const double error = std::abs(std::complex<long double>(Get(*y_, i)) - exact[i]);
      Require(error <= counts[i] * y_->epsilon() * sizes[i], "sparse output ", i, " is wrong");
    }
  }

 private:
  int64_t Between(int64_t least, int64_t most) {
    return std::uniform_int_distribution<int64_t>(least, most)(random_);
  }

  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Between(0, std::ssize(choices) - 1)];
  }

  static bool Wraps(int64_t& index, int64_t length) {
    index += index < 0 ? length : 0;
    return index >= 0 && index < length;
  }

  std::complex<double> Get(const Array& array, int64_t i) const {
    return s_.is_complex ? std::complex(array.Get(2 * i), array.Get(2 * i + 1)) : array.Get(i);
  }

  void* Fill(std::optional<Array>& array, Type type, int64_t count) {
    array.emplace(type, count * (s_.is_complex ? 2 : 1));
    for (int64_t i = 0; i < array->size; ++i) array->Set(i, Between(-9999, 9999) / 7777.0);
    return array->bytes.data();
  }

  int64_t Wild(int64_t length) {
    const int64_t most = s_.has_wide_indices ? INT64_MAX : INT32_MAX;
    return OneOf({length, -length, -length - 1, Between(-length, -1), most, -most - 1,
                  Between(-most, most), Between(0, length)});
  }

  const void* Store(std::optional<Memory>& memory, const std::vector<int64_t>& indices) const {
    const int bytes = s_.has_wide_indices ? 8 : 4;
    memory.emplace(std::ssize(indices) * bytes);
    for (size_t i = 0; i < indices.size(); ++i) {
      std::memcpy(&memory->bytes[i * bytes], &indices[i], bytes);
    }
    return memory->bytes.data();
  }

  void MakeIndices() {
    const int64_t height = s_.rows();
    const int64_t width = s_.transposed ? s_.outputs : s_.inputs;
    const int64_t band = OneOf({int64_t{3}, width});
    const int64_t wild_in = OneOf({2, 1000, INT32_MAX});
    for (int64_t entry = 0; entry < s_.entries; ++entry) {
      rows_.push_back(Between(0, Between(0, 2) == 0 ? 0 : height - 1));  // One row is long.
    }
    const bool is_compressed = Between(0, 1) == 1;
    if (is_compressed || Between(0, 1) == 1) std::ranges::sort(rows_);
    for (int64_t& row : rows_) {
      const int64_t near = (row * width / height + Between(0, band)) % width;
      columns_.push_back(Between(1, wild_in) == 1 ? Wild(width) : near);
      if (!is_compressed && Between(1, wild_in) == 1) row = Wild(height);
    }
    if (is_compressed) return Compress(height);
    std::vector<int64_t> pairs;
    for (int64_t i = 0; i < s_.entries; ++i) pairs.insert(pairs.end(), {rows_[i], columns_[i]});
    s_.indices = Store(indices_, pairs);
  }

  void Compress(int64_t height) {
    std::fill(rows_.end() - Between(0, 1) * Between(0, s_.entries), rows_.end(), height);
    std::vector<int64_t> starts;
    for (int64_t row = 0; row <= height; ++row) {
      starts.push_back(std::ranges::lower_bound(rows_, row) - rows_.begin());
    }
    // Now and then, starts are spoiled until the rows are wrong. Those past the end count as it.
    for (const bool spoils = Between(0, 3) == 0; spoils && !has_wrong_rows_;) {
      for (int64_t left = OneOf({1, 50}); left > 0; --left) {
        starts[Between(0, height)] = Wild(s_.entries);
      }
      const auto cut = [&](int64_t start) { return std::min(start, s_.entries); };
      has_wrong_rows_ = starts[0] != 0 || !std::ranges::is_sorted(starts, {}, cut);
    }
    s_.indices = Store(indices_, columns_);
    s_.row_starts = Store(starts_, starts);
  }

  std::mt19937_64 random_;
  cpu::Sparse s_{};
  std::optional<Array> values_, x_, y_, scratch_;
  std::optional<Memory> indices_, starts_;
  std::vector<int64_t> rows_, columns_;
  bool has_wrong_rows_ = false;
};

}  // namespace jax_gemv::check
