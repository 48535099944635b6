// Integer arithmetic for the host and the device alike.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "common/problem.h"

namespace jax_gemv::cuda {

template <typename T>
JAX_GEMV_SHARED constexpr T Min(T a, std::type_identity_t<T> b) {
  return a < b ? a : b;
}

template <typename T>
JAX_GEMV_SHARED constexpr T CeilDiv(T a, std::type_identity_t<T> b) {
  return (a + b - 1) / b;
}

template <typename T>
JAX_GEMV_SHARED constexpr T RoundUp(T a, std::type_identity_t<T> b) {
  return CeilDiv(a, b) * b;
}

// `value` brought into [0, most].
JAX_GEMV_SHARED constexpr int Clamp(int64_t value, int most) {
  return value < 0 ? 0 : static_cast<int>(Min(value, most));
}

// Divides with a multiplication and a shift, since a GPU has no instruction for it. Both numbers
// must be under 2³¹.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value)
      : value_(static_cast<int>(value)),
        shift_(static_cast<int>(std::bit_width(static_cast<uint32_t>(value - 1)))),
        factor_(static_cast<uint32_t>(CeilDiv(uint64_t{1} << (31 + shift_), value))) {}

  JAX_GEMV_SHARED int value() const { return value_; }

  JAX_GEMV_SHARED int Divide(int number) const {
    const uint32_t twice = 2 * static_cast<uint32_t>(number);
    return static_cast<int>(static_cast<uint32_t>(uint64_t{twice} * factor_ >> 32) >> shift_);
  }

  // Takes the last digit, in this base, off `number`.
  JAX_GEMV_SHARED int TakeDigit(int& number) const {
    const int whole = number;
    number = Divide(whole);
    return whole - number * value_;
  }

 private:
  int value_ = 1;
  int shift_ = 0;
  uint32_t factor_ = 1U << 31;
};

}  // namespace jax_gemv::cuda
