// A problem's buffers, and the numerical contract as a check on its result.
#pragma once

#include <string_view>
#include <vector>

#include "array.h"
#include "codes.h"
#include "common/call.h"
#include "cpu/box.h"

namespace jax_gemv::check {

// A compensated sum, since long double is no wider than double on some processors.
struct Exact {
  void Add(double term, double its_size) {
    true_size += std::abs(term);
    term -= lost;
    const double next = value + term;
    lost = std::isfinite(next) ? (next - value) - term : 0;
    value = next;
    size += its_size;
  }

  double value = 0;
  double lost = 0;
  double size = 0;       // What the error bound multiplies.
  double true_size = 0;  // The terms' own magnitudes.
};

class Contract {
 public:
  // Throws unless every output is within the bound.
  void Verify(bool fuses) {
    codes_.fuses = fuses;
    for (int64_t b = 0; b < p_.batch; ++b) {
      p_.structure == Structure::kGram ? VerifyGram(b) : VerifyProduct(b);
    }
  }

 protected:
  std::string_view kernel_;
  std::string_view format_;
  Problem p_{};
  Array* a_ = nullptr;
  Codes codes_;
  Array* x_ = nullptr;
  const Array* diagonal_ = nullptr;
  const Array* alpha_ = nullptr;
  const Array* beta_ = nullptr;
  const Array* y_ = nullptr;
  Array* out_ = nullptr;

 private:
  // An output's weights, and what the error bound takes for their sizes.
  struct Row {
    std::vector<double> weights;
    std::vector<double> sizes;
  };

  Row RowOf(int64_t b, int64_t output) const {
    const bool is_cut = !p_.cuts_depth && output >= p_.cutoff(b);
    const int64_t terms = is_cut ? 0 : p_.cuts_depth ? p_.cutoff(b) : p_.depth;
    Row row{std::vector<double>(terms), std::vector<double>(terms)};
    for (int64_t k = 0; k < terms; ++k) {
      const int64_t i = p_.matrix(b) * p_.matrix_stride +
                        (p_.transposed ? k * p_.row_stride + output : output * p_.row_stride + k);
      if (IsQuantized(p_.packing)) {
        codes_.Weight(p_, i, row.weights[k], row.sizes[k]);
      } else {
        row.weights[k] = a_->Get(i);
        row.sizes[k] = std::abs(row.weights[k]);
      }
    }
    return row;
  }

  std::vector<std::vector<double>> Vectors(int64_t b) const {
    std::vector<std::vector<double>> vectors(p_.vectors, std::vector<double>(p_.depth));
    for (int64_t i = 0; i < p_.vectors * p_.depth; ++i) {
      vectors[i / p_.depth][i % p_.depth] = x_->Get(b * p_.x_batch_stride + i);
    }
    return vectors;
  }

  Exact Dot(const Row& row, const std::vector<double>& x) const {
    // The integer method has the bound by groups. No element of x exceeds 1.
    const bool is_byte = p_.packing == Packing::kInt8 || p_.packing == Packing::kUint8;
    const bool by_largest = Bits(p_.packing) < 8 || (is_byte && kernel_ == "cpu_dot");
    Exact sum;
    for (size_t k = 0; k < row.weights.size(); ++k) {
      sum.Add(row.weights[k] * x[k], row.sizes[k] * (by_largest ? 1 : std::abs(x[k])));
    }
    return sum;
  }

  // What 16 bits may take from each element, in units of the error bound. No run is longer than
  // 256.
  std::vector<double> Roundings(const std::vector<double>& x, int64_t terms) const {
    std::vector<double> largest(cpu::CeilDiv(p_.depth, kBlock));
    for (int64_t k = 0; k < terms; ++k) {
      if (!std::isfinite(x[k])) continue;
      const int64_t block = k / kBlock;
      const int64_t end = std::min<int64_t>(block + 8, std::ssize(largest));
      for (int64_t i = std::max<int64_t>(block - 7, 0); i < end; ++i) {
        largest[i] = std::max(largest[i], std::abs(x[k]) / 64000 / (16 * 0x1p-23));
      }
    }
    return largest;
  }

  void VerifyProduct(int64_t b) const {
    const auto vectors = Vectors(b);
    std::vector<std::vector<double>> roundings;
    for (int64_t v = 0; p_.rounds_x && v < p_.vectors; ++v) {
      roundings.push_back(Roundings(vectors[v], p_.cuts_depth ? p_.cutoff(b) : p_.depth));
    }
    for (int64_t i = 0; i < p_.outputs; ++i) {
      const Row row = RowOf(b, i);
      for (int64_t v = 0; v < p_.vectors; ++v) {
        Exact sum = Dot(row, vectors[v]);
        for (size_t k = 0; p_.rounds_x && k < row.weights.size(); ++k) {
          sum.size += std::abs(row.weights[k]) * roundings[v][k / kBlock];
        }
        const int64_t vector = b * p_.vectors + v;
        const int64_t at = vector * p_.outputs + i;
        const double alpha = alpha_ != nullptr ? alpha_->Get(vector * p_.scalar_stride) : 1;
        const double beta = beta_ != nullptr ? beta_->Get(vector * p_.scalar_stride) : 0;
        const double added = beta == 0 ? 0 : beta * y_->Get(at);
        const auto scaled = [&](double value) { return alpha == 0 ? 0 : alpha * value; };
        const double expected = scaled(sum.value) + added;
        VerifyElement(at, expected, std::abs(scaled(sum.size)) + std::abs(added));
        if (!IsQuantized(p_.packing) || p_.rounds_x) continue;
        // Either within 0.1%, or within the bound of a float matrix.
        const double share = 1e-3 * std::abs(expected) / (16 * 0x1p-23);
        VerifyElement(at, expected,
                      std::max(std::abs(scaled(sum.true_size)) + std::abs(added), share));
      }
    }
  }

  // Each of its two products may be off by the bound.
  void VerifyGram(int64_t b) const {
    const auto vectors = Vectors(b);
    std::vector<Exact> sums(p_.vectors * p_.depth);
    for (int64_t i = 0; i < p_.outputs; ++i) {
      const Row row = RowOf(b, i);
      for (int64_t v = 0; v < p_.vectors; ++v) {
        const Exact dot = Dot(row, vectors[v]);
        const int64_t at = (b * p_.vectors + v) * p_.diagonal_stride + i;
        const double factor = diagonal_ != nullptr ? diagonal_->Get(at) : 1;
        for (int64_t k = 0; k < p_.depth; ++k) {
          sums[v * p_.depth + k].Add(row.weights[k] * (factor * dot.value),
                                     2 * row.sizes[k] * std::abs(factor) * dot.size);
        }
      }
    }
    for (int64_t i = 0; i < std::ssize(sums); ++i) {
      VerifyElement(b * std::ssize(sums) + i, sums[i].value, sums[i].size);
    }
  }

  void VerifyElement(int64_t at, double expected, double size) const {
    const double actual = out_->Get(at);
    const double epsilon = p_.sum_type == Type::kF64 ? 0x1p-52 : 0x1p-23;
    const double smallest_normal = p_.out_type == Type::kF16 ? 0x1p-14 : 0;
    const double rounding = out_->epsilon() / 2 * std::max(std::abs(expected), smallest_normal);
    const bool right = std::isfinite(expected)
                           ? std::abs(actual - expected) <= 16 * epsilon * size + rounding
                           : actual == expected || (std::isnan(actual) && std::isnan(expected));
    Require(right, kernel_, ", ", format_, p_.transposed ? ", transposed " : ", ", p_.outputs,
            " x ", p_.depth, p_.cutoffs != nullptr ? ", cut off" : "", ", ", p_.vectors,
            " vectors: out[", at, "] is ", actual, ", not ", expected);
  }
};

}  // namespace jax_gemv::check
