// Between the types that x, y, scales and results are stored in, and the type of the sums.
#pragma once

#include "cpu/kernels/simd.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

JAX_GEMV_INLINE Halves ToBf16(Floats values) {
  const auto bits = Words(values);
  const Words nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(values == values ? nearest_even : bits >> 16 | 0x40, Halves);
}

JAX_GEMV_INLINE Halves ToF16(Floats values) {
  const Words bits = Words(values) & 0x7fffffff;
  const auto size = Floats(bits);
  // Adding 0.5 makes the processor round to a multiple of 2^-24, the subnormals' spacing.
  const Words subnormal = Words(size + 0.5F) - Words(Splat(0.5F));
  const Words normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words beyond = size == size ? Splat(0x7c00U) : Splat(0x7e00U);
  const Words rounded = size < 0x1p-14F ? subnormal : size < 0x1p16F ? normal : beyond;
  return __builtin_convertvector(rounded | (Words(values) ^ bits) >> 16, Halves);
}

// Shifted, a float8_e4m3fn is the f16 of 1/256 of its value, but for a second copy of the sign at
// the top of the exponent. Adding 1 carries into that bit only for NaN, which is when it must be 1.
JAX_GEMV_INLINE Floats FromFp8(const void* from) {
  const Halves bits = ExtendToHalves(from) << 7;
  return FromF16(bits ^ ((bits + 0x80) & 0x4000)) * 256.0F;
}

template <typename T>
JAX_GEMV_INLINE Vec<T> LoadWide(const void* from, Type type) {
  if constexpr (std::is_same_v<T, float>) {
    if (type == Type::kBf16) return Floats(Words(Extend<uint16_t>(from)) << 16);
    if (type == Type::kF16) return FromF16(Load<Halves>(from));
  }
  return Load<Vec<T>>(from);
}

template <typename T>
JAX_GEMV_INLINE void StoreNarrow(void* to, Type type, Vec<T> values) {
  if constexpr (std::is_same_v<T, float>) {
    if (type == Type::kBf16) return Store(to, ToBf16(values));
    if (type == Type::kF16) return Store(to, ToF16(values));
  }
  Store(to, values);
}

template <typename T>
JAX_GEMV_INLINE void WidenRegisters(const std::byte* from, Type type, int64_t count, T* to) {
  // Unrolled by hand, since GCC's own unrolling keeps an addition for each register.
  constexpr int64_t kBatch = 8 * kLanes<T>;
  for (; count >= kBatch; count -= kBatch, from += kBatch * Bytes(type), to += kBatch) {
    JAX_GEMV_UNROLL
    for (int64_t i = 0; i < kBatch; i += kLanes<T>) {
      Store(to + i, LoadWide<T>(from + i * Bytes(type), type));
    }
  }
  for (int64_t i = 0; i < count; i += kLanes<T>) {
    Store(to + i, LoadWide<T>(from + i * Bytes(type), type));
  }
}

// Reads some elements of an array. It fills the last register of `to` up with zeros.
template <typename T>
[[gnu::noinline]] void Widen(const void* array, Type type, Range elements, T* to) {
  const int64_t size = Bytes(type);
  const std::byte* from = static_cast<const std::byte*>(array) + elements.first * size;
  const int64_t i = elements.size / kLanes<T> * kLanes<T>;
  if (type == Type::kBf16) {
    WidenRegisters(from, Type::kBf16, i, to);
  } else if (type == Type::kF16) {
    WidenRegisters(from, Type::kF16, i, to);
  } else {
    WidenRegisters(from, sizeof(T) == 4 ? Type::kF32 : Type::kF64, i, to);
  }
  if (i == elements.size) return;
  Vec<T> rest{};
  std::memcpy(&rest, from + i * size, (elements.size - i) * size);
  Store(to + i, LoadWide<T>(&rest, type));
}

// Rounds values into some elements of an array. It reads whole registers of `from`.
template <typename T>
void Narrow(const T* from, void* array, Type type, Range elements) {
  const int64_t size = Bytes(type);
  std::byte* to = static_cast<std::byte*>(array) + elements.first * size;
  int64_t i = 0;
  for (; i + kLanes<T> <= elements.size; i += kLanes<T>) {
    StoreNarrow<T>(to + i * size, type, Load<Vec<T>>(from + i));
  }
  if (i == elements.size) return;
  Vec<T> rest{};
  StoreNarrow<T>(&rest, type, Load<Vec<T>>(from + i));
  std::memcpy(to + i * size, &rest, (elements.size - i) * size);
}

// Where x[batch, vector, depth] is.
inline int64_t VectorOffset(const Problem& p, int64_t batch, int64_t vector, int64_t depth) {
  return batch * p.x_batch_stride + vector * p.depth + depth;
}

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
