// A random problem with its buffers, for any of the kernels.
#pragma once

#include <array>
#include <initializer_list>
#include <list>
#include <random>
#include <vector>

#include "common/format_table.h"
#include "contract.h"

namespace jax_gemv::check {

class Example : public Contract {
 public:
  explicit Example(uint64_t seed) : random_(seed) {
    ChooseFormat(seed);
    ChooseKernel();
    ChooseShape();
    MakeMatrix();
    MakeVectors();
    if (IsQuantized(p_.packing) && Chance(0.5)) MakeOutputsSmall();
    p_.rounds_x = IsQuantized(p_.packing) && !p_.transposed && Chance(0.5);
    if (p_.structure == Structure::kGram) {
      if (Chance(0.7)) MakeDiagonal();
    } else if (p_.structure != Structure::kGeneral) {
      MakeSymmetric();
      if (Chance(0.3)) MakeEpilogue();
    } else if (Chance(0.25)) {
      MakeCutoffs();
    } else if (Chance(0.4)) {
      MakeEpilogue();
    }
    ChooseLaunch();
  }

  // Python may fit a box's outputs, and a panel's vectors, to the number of threads, so those vary
  // too.
  Call WithThreads(int64_t threads) {
    LaunchParameters launch = launch_;
    launch.Add({"threads", threads});
    if (p_.structure == Structure::kGeneral) {
      int64_t outputs = p_.transposed ? kBlock * Between(1, 32) : Between(1, 40) * OneOf({1, 25});
      if (kernel_ == "cpu_panel") {
        const int64_t vectors = OneOf({Between(1, 40), cpu::kMaxPanelVectors});
        launch.Add({"vectors", vectors});
        outputs = std::min(outputs, cpu::kMaxPanelSums / vectors);
      }
      launch.Add({"outputs", outputs});
    }
    std::ranges::fill(out_->bytes, 0xff);
    return {p_, kernel_, launch, nullptr, 0};
  }

  std::vector<uint8_t> Result() const { return {out_->bytes.begin(), out_->bytes.end()}; }

 private:
  int64_t Between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_() % (high - low + 1));
  }
  double Uniform() { return std::ldexp(static_cast<double>(random_() >> 11), -52) - 1; }
  bool Chance(double probability) { return std::abs(Uniform()) < probability; }

  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  Type AnyType() {
    return p_.sum_type == Type::kF64 ? Type::kF64 : OneOf({Type::kF32, Type::kBf16, Type::kF16});
  }

  Array& RandomArray(Type type, int64_t size, double scale = 1) {
    Array& array = arrays_.emplace_back(type, size);
    for (int64_t i = 0; i < size; ++i) array.Set(i, scale * Uniform());
    if (Chance(0.1)) array.Set(Between(0, size - 1), OneOf<double>({NAN, INFINITY, -INFINITY, 0}));
    return array;
  }

  // Every third example takes the next format. The rest give each packing an equal share.
  void ChooseFormat(uint64_t seed) {
    const NamedFormat* named = &kFormats[seed / 3 % std::size(kFormats)];
    const auto packing = static_cast<Packing>(Between(0, kAllPackings - 1));
    while (seed % 3 != 0 && named->packing != Stored(packing)) {
      named = &kFormats[Between(0, std::ssize(kFormats) - 1)];
    }
    format_ = named->name;
    p_.packing = seed % 3 != 0 ? packing : named->packing;
    p_.format = named->format;
    p_.sum_type = TraitsOf(p_.packing).sum_type;
  }

  void ChooseKernel() {
    using enum Structure;
    if (!IsQuantized(p_.packing) && Chance(0.4)) {
      p_.structure = OneOf({kSymmetric, kHermitian, kGram, kGram});
      kernel_ = p_.structure == kGram ? "cpu_gram" : "cpu_symmetric";
      return;
    }
    p_.transposed = Chance(0.5);
    kernel_ = Chance(0.3) ? "cpu_panel" : p_.transposed ? "cpu_axpy" : "cpu_dot";
  }

  void ChooseShape() {
    p_.batch = OneOf({1, 1, 3});
    p_.vectors = Between(1, kernel_ == "cpu_panel" ? OneOf({14, 40, 300}) : OneOf({1, 2, 4, 20}));
    if (p_.structure != Structure::kGeneral) p_.vectors = std::min(p_.vectors, cpu::kMaxVectors);
    const int64_t weights = std::min<int64_t>(150000, 3000000 / p_.vectors);
    p_.depth = Between(1, std::min<int64_t>(OneOf({8, 300, 3000, 40000}), weights / 4));
    p_.outputs = Between(1, std::min<int64_t>(OneOf({8, 300, 3000}), 1 + weights / p_.depth));
    if (kernel_ == "cpu_symmetric") {
      const bool may_be_complex = LowBits(p_.packing) >= 32;
      const int64_t parts = may_be_complex && Chance(0.5) ? 2 : 1;
      p_.outputs = Between(1, OneOf({8, 200, 500}));
      p_.depth = parts * p_.outputs;
      p_.vectors = cpu::RoundUp(p_.vectors, parts);
    }
    p_.stack = p_.batch;
    if (!Chance(0.3)) return;
    p_.stack = 2;
    for (int64_t b = 0; b < p_.batch; ++b) index_.push_back(static_cast<int32_t>(Between(-4, 4)));
    p_.index = index_.data();
    if (Between(0, 1) == 0) return;
    for (int64_t i = 0; i < 2 * p_.batch; ++i)
      places_.push_back(static_cast<int32_t>(Between(-4, 4)));
    p_.places = places_.data();
    p_.index_count = static_cast<int32_t>(Between(1, p_.batch));
    p_.entries = static_cast<int32_t>(Between(1, 3));
    p_.entry_step = static_cast<int32_t>(Between(1, 3));
  }

  void MakeMatrix() {
    const int64_t rows = p_.rows() + OneOf({0, 0, 2});
    p_.row_stride = p_.columns() + OneOf({0, 0, 1, 77});
    if (IsQuantized(p_.packing)) return MakeCodes(rows);

    // Between the rows lies NaN, and the buffer ends with the last weight.
    p_.matrix_stride = rows * p_.row_stride;
    const int64_t size =
        (p_.stack - 1) * p_.matrix_stride + (p_.rows() - 1) * p_.row_stride + p_.columns();
    Array& a = RandomArray(static_cast<Type>(Stored(p_.packing)), size, OneOf({1.0, 1e-4}));
    for (int64_t i = 0; i < size; ++i) {
      const int64_t at = i % p_.matrix_stride;
      if (at % p_.row_stride >= p_.columns() || at / p_.row_stride >= p_.rows()) a.Set(i, NAN);
    }
    a_ = &a;
    p_.a = a.bytes.data();
  }

  std::span<uint8_t> RandomBytes(int64_t size) {
    if (size == 0) return {};
    const std::span<uint8_t> bytes = codes_memory_.emplace_back(size).bytes;
    for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random_());
    return bytes;
  }

  void MakeNanRare(std::span<uint8_t> fp8) {
    for (uint8_t& byte : fp8) byte = byte % 128 == 0x7f && !Chance(0.002) ? 1 : byte;
  }

  void MakeCodes(int64_t rows) {
    p_.group_size = OneOf<int64_t>({32, 32, 64, 96, 256, cpu::RoundUp(p_.row_stride, kBlock)});
    if (p_.format.span != 0) p_.group_size = p_.format.span;
    p_.row_stride = cpu::RoundUp(p_.row_stride, p_.group_size);
    p_.matrix_stride = rows * p_.row_stride;
    const int64_t weights = p_.stack * p_.matrix_stride;
    const auto low = RandomBytes(weights * LowBits(p_.packing) / 8);
    if (p_.packing == Packing::kFp8) {
      MakeNanRare(low);
      for (int64_t i = 0; i < weights; ++i) {
        if (i % p_.row_stride >= p_.columns()) low[i] = 0x7f;
      }
    }
    low_ = low;
    high_ = RandomBytes(weights * HighBits(p_.packing) / 8);
    subscales_ = RandomBytes(p_.subscale_bytes(weights));
    if (p_.format.subscales == Subscales::kFp8) MakeNanRare(subscales_);
    p_.a = low_.data();
    p_.high_bits = high_.data();
    p_.subscales = subscales_.data();
    MakeScales(rows);
  }

  void MakeScales(int64_t rows) {
    p_.scale_row_stride = p_.row_stride / p_.group_size;
    p_.scale_matrix_stride = rows * p_.scale_row_stride;
    const int64_t count = p_.scale_count = p_.stack * p_.scale_matrix_stride;
    if (p_.format.exponent_scales) {
      const auto exponents = RandomBytes(count);
      for (uint8_t& exponent : exponents) exponent = 118 + exponent % 8;
      p_.scales = exponents.data();
      return;
    }
    // Small enough for the results to fit in f16.
    const double size = p_.subscales == nullptr ? 1 : 0.01;
    p_.scale_type = AnyType();
    codes_.scales = &RandomArray(p_.scale_type, count, 0.01 * size);
    p_.scales = codes_.scales->bytes.data();
    if (!p_.format.has_offsets) return;
    codes_.offsets = &RandomArray(p_.scale_type, count, size);
    p_.offsets = codes_.offsets->bytes.data();
  }

  void MakeVectors() {
    p_.x_type = IsQuantized(p_.packing) ? AnyType() : OneOf({p_.sum_type, Type(p_.packing)});
    if (p_.sum_type == Type::kF64) p_.x_type = Type::kF64;
    p_.x_batch_stride = OneOf<int64_t>({0, p_.vectors * p_.depth});
    x_ = &RandomArray(p_.x_type, (p_.batch - 1) * p_.x_batch_stride + p_.vectors * p_.depth);
    p_.x = x_->bytes.data();
    p_.out_type = OneOf({p_.sum_type, AnyType()});
    const int64_t length = p_.structure == Structure::kGram ? p_.depth : p_.outputs;
    out_ = &arrays_.emplace_back(p_.out_type, p_.batch * p_.vectors * length);
    p_.out = out_->bytes.data();
  }

  // Most weights become 0, or nearly so at a zero point, and most elements of x become tiny.
  void MakeOutputsSmall() {
    const bool has_offsets = p_.format.has_offsets;
    const int zero = has_offsets ? (1 << Bits(p_.packing)) - 1 : p_.format.bias;
    const double kept = OneOf({0.0, 0.002, 0.05});
    const auto fill = [&](std::span<uint8_t> plane, int bits, int code) {
      const int byte = code % (1 << bits) * (bits == 0 ? 0 : 255 / ((1 << bits) - 1));
      for (uint8_t& each : plane) each = Chance(kept) ? each : byte;
    };
    fill(low_, LowBits(p_.packing), zero);
    fill(high_, HighBits(p_.packing), zero >> LowBits(p_.packing));
    for (int64_t i = 0; has_offsets && i < codes_.offsets->size; ++i) {
      codes_.offsets->Set(i, -zero * codes_.scales->Get(i));
    }
    for (size_t i = 0; has_offsets && i < subscales_.size(); i += 2) {
      subscales_[i + 1] = subscales_[i];
    }
    const double tiny = std::ldexp(Uniform(), static_cast<int>(-Between(0, 30)));
    const bool equal = Chance(0.5);
    for (int64_t i = 0; i < x_->size; ++i) {
      if (Chance(0.95)) x_->Set(i, equal ? tiny : tiny * Uniform());
    }
  }

  void MakeDiagonal() {
    p_.diagonal_stride = OneOf<int64_t>({0, p_.outputs});
    const int64_t size = (p_.batch * p_.vectors - 1) * p_.diagonal_stride + p_.outputs;
    diagonal_ = &RandomArray(p_.sum_type, size);
    p_.diagonal = diagonal_->bytes.data();
  }

  // Mirrors the lower triangle. A complex vector's second real one follows from its first.
  void MakeSymmetric() {
    const int64_t parts = p_.depth / p_.outputs;
    for (int64_t matrix = 0; matrix < p_.stack; ++matrix) {
      for (int64_t row = 0; row < p_.outputs; ++row) {
        for (int64_t i = 0; i < (row + 1) * parts; ++i) {
          const int64_t first = matrix * p_.matrix_stride;
          const int64_t column = i / parts;
          const double value = a_->Get(first + row * p_.row_stride + i);
          const bool is_conjugated = i % parts == 1 && p_.structure == Structure::kHermitian;
          a_->Set(first + column * p_.row_stride + row * parts + i % parts, !is_conjugated ? value
                                                                            : row == column
                                                                                ? 0
                                                                                : -value);
        }
      }
    }
    for (int64_t i = 0; parts == 2 && i < x_->size; i += 2) {
      if (i / p_.depth % 2 == 1) continue;
      x_->Set(i + p_.depth, -x_->Get(i + 1));
      x_->Set(i + p_.depth + 1, x_->Get(i));
    }
  }

  // What no batch may use becomes NaN.
  void MakeCutoffs() {
    p_.cuts_depth = Chance(0.5);
    p_.cutoff_stride = Between(0, 1);
    const int64_t size = p_.cuts_depth ? p_.depth : p_.outputs;
    for (int64_t b = 0; b <= (p_.batch - 1) * p_.cutoff_stride; ++b) {
      const int64_t within = Between(0, size);
      cutoffs_.push_back(static_cast<int32_t>(
          Chance(0.7) ? within : OneOf<int64_t>({INT32_MIN, -1, 0, 1, size, INT32_MAX})));
    }
    p_.cutoffs = cutoffs_.data();
    const int64_t longest = std::clamp<int64_t>(std::ranges::max(cutoffs_), 0, size);

    const bool counts_rows = p_.cuts_depth == p_.transposed;
    const auto spoil = [&](Array* array, int64_t weights_per_element) {
      for (int64_t i = 0; array != nullptr && i < array->size; ++i) {
        const int64_t at = i * weights_per_element % p_.matrix_stride;
        if ((counts_rows ? at / p_.row_stride : at % p_.row_stride) >= longest) array->Set(i, NAN);
      }
    };
    spoil(a_, 1);
    spoil(codes_.scales, p_.group_size);
    spoil(codes_.offsets, p_.group_size);
    for (int64_t i = 0; p_.cuts_depth && i < x_->size; ++i) {
      const int64_t cutoff = p_.x_batch_stride == 0 ? longest : p_.cutoff(i / p_.x_batch_stride);
      if (i % p_.depth >= cutoff) x_->Set(i, NAN);
    }
  }

  void MakeEpilogue() {
    p_.scalar_stride = Between(0, 1);
    const auto scalars = [&] {
      Array& array =
          arrays_.emplace_back(p_.sum_type, p_.scalar_stride ? p_.batch * p_.vectors : 1);
      for (int64_t i = 0; i < array.size; ++i) array.Set(i, Chance(0.2) ? 0 : Uniform());
      return &array;
    };
    alpha_ = scalars();
    p_.alpha = alpha_->bytes.data();
    if (Chance(0.3)) return;
    beta_ = scalars();
    p_.beta = beta_->bytes.data();
    p_.y_type = AnyType();
    y_ = &RandomArray(p_.y_type, out_->size);
    p_.y = y_->bytes.data();
  }

  void ChooseLaunch() {
    if (p_.structure != Structure::kGeneral) {
      launch_ = {{"slices", OneOf<int64_t>({1, Between(2, 16), cpu::kMaxSlices})}};
      return;
    }
    const int64_t slice = p_.transposed ? Between(1, 1000) : kBlock * Between(1, 32);
    const int64_t least = cpu::RoundUp(cpu::CeilDiv(p_.depth, cpu::kMaxSlices), kBlock);
    launch_ = {{"depth", Chance(0.6) ? 1 << 20 : std::max(slice, least)}};
    if (kernel_ == "cpu_panel") return;
    launch_.Add({"vectors", OneOf({Between(1, cpu::kMaxVectors), cpu::kMaxVectors})});
    if (kernel_ == "cpu_dot") launch_.Add({"method", OneOf({0, 1, 2, 2})});
  }

  std::mt19937_64 random_;
  LaunchParameters launch_;
  std::list<Array> arrays_;
  std::list<Memory> codes_memory_;
  std::span<uint8_t> low_;
  std::span<uint8_t> high_;
  std::span<uint8_t> subscales_;
  std::vector<int32_t> index_;
  std::vector<int32_t> places_;
  std::vector<int32_t> cutoffs_;
};

}  // namespace jax_gemv::check
