#include "emulator/tensor_core.h"

#include <cmath>

#include "emulator/floats.h"

namespace jax_gemv::emulator {
namespace {

using cuda::kWarp;

template <Type kType>
double Value(const uint32_t* words, int i) {
  if constexpr (kType == Type::kF32) {
    return cuda::AsFloat(words[i] & cuda::kTf32Bits);
  } else {
    const auto bits = static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16));
    return kType == Type::kF16 ? cuda::FromF16(bits) : cuda::FromBf16(bits);
  }
}

float Truncate(double value) {
  const auto nearest = static_cast<float>(value);
  const bool too_far = std::fabs(nearest) > std::fabs(value) && std::isfinite(nearest);
  return cuda::AsFloat(cuda::AsBits(nearest) - too_far);
}

}  // namespace

template <Type kType>
void MultiplyFragments(std::span<void* const, kWarp> operands) {
  constexpr int kPerWord = 4 / Bytes(kType);
  constexpr int kDepth = 8 * kPerWord;
  double a[16][kDepth];
  double b[kDepth][8];
  for (int lane = 0; lane < kWarp; ++lane) {
    const auto& own = *static_cast<const MmaOperands*>(operands[lane]);
#pragma GCC unroll 8
    for (int i = 0; i < 4 * kPerWord; ++i) {
      const auto [row, column] = PlaceInA(lane, i, kPerWord);
      a[row][column] = Value<kType>(own.a, i);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 2 * kPerWord; ++i) {
      const auto [row, column] = PlaceInB(lane, i, kPerWord);
      b[row][column] = Value<kType>(own.b, i);
    }
  }

  double product[16][8] = {};
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < kDepth; ++k) {
#pragma GCC unroll 8
      for (int column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[k][column];
    }
  }

  for (int lane = 0; lane < kWarp; ++lane) {
    float* c = static_cast<const MmaOperands*>(operands[lane])->c;
    for (int i = 0; i < 4; ++i) {
      const auto [row, column] = PlaceInC(lane, i);
      c[i] = Truncate(c[i] + product[row][column]);
    }
  }
}

template void MultiplyFragments<Type::kF32>(std::span<void* const, kWarp>);
template void MultiplyFragments<Type::kBf16>(std::span<void* const, kWarp>);
template void MultiplyFragments<Type::kF16>(std::span<void* const, kWarp>);

}  // namespace jax_gemv::emulator
