// Random attention, and its result by plain arithmetic. Slots that no query sees hold NaN.
#pragma once

#include <optional>
#include <random>
#include <vector>

#include "array.h"
#include "cpu/product.h"

namespace jax_gemv::check {

class AttentionExample {
 public:
  explicit AttentionExample(int seed) : random_(seed) {
    a_.batch_shape.fill(1);
    a_.batch = a_.layers = a_.value_layers = 1;
    a_.tokens = Between(0, 1) == 0 ? 1 : Between(2, 24);
    a_.kv_heads = Between(1, 2);
    a_.heads = a_.kv_heads * Between(1, 3);
    a_.slots = Between(1, a_.tokens == 1 ? 600 : 150);
    a_.size = Between(0, 2) == 0 ? Between(1, 40) : 16 * Between(1, 3);
    a_.before = Between(0, 2) == 0 ? Between(0, 9) : INT32_MAX;
    a_.after = Between(0, 2) == 0 ? Between(0, 99) : INT32_MAX;
    a_.cache_type = Type(std::array{0, 2, 3}[Between(0, 2)]);

    const int64_t outputs = a_.tokens * a_.heads * a_.size;
    const int64_t slot = a_.kv_heads * a_.size;
    a_.query = Fill<float>(query_, Type::kF32, outputs);
    a_.out = Fill<float>(out_, Type::kF32, outputs);
    a_.key = {Fill<std::byte>(key_, a_.cache_type, a_.slots * slot), {}, {0, slot, a_.size}};
    a_.value = {Fill<std::byte>(value_, a_.cache_type, a_.slots * slot), {}, {0, slot, a_.size}};
    if (Between(0, 2) == 0) {
      a_.bias = {Fill<float>(bias_, Type::kF32, a_.heads * a_.slots), {}, {a_.slots, 0, 1}};
    }
    if (Between(0, 2) > 0) Mask();
  }

  std::vector<uint8_t> Run(int64_t threads, const cpu::Routines& routines, const cpu::Pool& pool) {
    std::ranges::fill(out_->bytes, 0xff);
    cpu::RunAttention(a_, threads, routines, pool);
    return {out_->bytes.begin(), out_->bytes.end()};
  }

  void Verify() const {
    for (int64_t row = 0; row < a_.tokens * a_.heads; ++row) {
      std::vector<double> sums(a_.size);
      double total = 0;
      for (int64_t slot = 0; slot < a_.slots; ++slot) {
        if (!IsVisible(row / a_.heads, slot)) continue;
        const int64_t at = (slot * a_.kv_heads + row % a_.heads / a_.group()) * a_.size;
        double score = bias_ ? bias_->Get(row % a_.heads * a_.slots + slot) : 0;
        for (int64_t i = 0; i < a_.size; ++i) {
          score += query_->Get(row * a_.size + i) * key_->Get(at + i);
        }
        const double weight = std::exp(score);
        total += weight;
        for (int64_t i = 0; i < a_.size; ++i) sums[i] += weight * value_->Get(at + i);
      }
      // No element exceeds 1. So a score is off by 16 eps for each term, and a result by twice
      // that.
      const double bound = 16 * out_->epsilon() * (2 * (a_.size + 1) + 1);
      for (int64_t i = 0; i < a_.size; ++i) {
        const double error = out_->Get(row * a_.size + i) - (total == 0 ? 0 : sums[i] / total);
        Require(std::abs(error) <= bound, "attention's row ", row, " is wrong");
      }
    }
  }

 private:
  int64_t Between(int64_t least, int64_t most) {
    return std::uniform_int_distribution<int64_t>(least, most)(random_);
  }

  template <typename T>
  T* Fill(std::optional<Array>& array, Type type, int64_t count) {
    array.emplace(type, count);
    for (int64_t i = 0; i < count; ++i) array->Set(i, Between(-999, 999) / 999.0);
    return reinterpret_cast<T*>(array->bytes.data());
  }

  void Mask() {
    mask_.emplace(a_.tokens * a_.slots);
    a_.mask = {mask_->bytes.data(), {}, {0, a_.slots, 1}};
    const int64_t filled = Between(0, a_.slots);
    for (int64_t i = 0; i < a_.tokens * a_.slots; ++i) {
      mask_->bytes[i] = i % a_.slots < filled && Between(0, 9) > 0;
    }
    for (int64_t i = filled * a_.kv_heads * a_.size; i < key_->size; ++i) {
      key_->Set(i, NAN);
      value_->Set(i, NAN);
    }
  }

  bool IsVisible(int64_t token, int64_t slot) const {
    return token - a_.before <= slot && slot <= token + a_.after &&
           (!mask_ || mask_->bytes[token * a_.slots + slot] != 0);
  }

  std::mt19937_64 random_;
  cpu::Attention a_{};
  std::optional<Array> query_, out_, key_, value_, bias_;
  std::optional<Memory> mask_;
};

}  // namespace jax_gemv::check
