// The host's version of src/cuda/hardware/platform.h, which documents the interface.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/problem.h"
#include "cuda/chunk.h"
#include "cuda/plan.h"
#include "emulator/floats.h"
#include "emulator/memory.h"
#include "emulator/tensor_core.h"
#include "emulator/threads.h"

// NOLINTBEGIN(bugprone-reserved-identifier): CUDA's own names.
#define __global__
#define __device__
#define __maxnreg__(...)
#define __syncthreads() ::jax_gemv::emulator::Barrier(__LINE__)
// NOLINTEND(bugprone-reserved-identifier)
#define threadIdx ::jax_gemv::emulator::thread_index
#define blockIdx ::jax_gemv::emulator::block_index
#define blockDim ::jax_gemv::emulator::block_size

namespace jax_gemv::cuda {

template <auto kKernel, typename... Arguments>
void Launch(const Grid& grid, Stream /*stream*/, Arguments... arguments) {
  emulator::record.instances.insert(__PRETTY_FUNCTION__);
  emulator::RunGrid(grid, [&] { kKernel(arguments...); });
}

template <typename T>
T Load(const T* address) {
  return *static_cast<const T*>(emulator::HostAddress(address, sizeof(T), sizeof(T)));
}

inline Chunk LoadOnce(const Chunk* address) { return Load(address); }
inline HalfChunk LoadOnce(const HalfChunk* address) { return Load(address); }

template <typename T>
T LoadMutable(const T* address) {
  return Load(address);
}

template <typename T>
void Store(T* address, T value) {
  *static_cast<T*>(emulator::HostAddress(address, sizeof(T), sizeof(T), true)) = value;
}

template <typename T>
T Opaque(T value) {
  return value;
}

template <typename T>
T& Shared(int index) {
  return *static_cast<T*>(emulator::SharedAddress(index, sizeof(T)));
}

template <typename T>
void CopyAsync(T& target, const void* source, int bytes) {
  emulator::StartCopy(&target, sizeof(T), source, bytes);
}

using emulator::CommitCopies;

template <int kPending>
void WaitForCopies() {
  emulator::FinishCopies(kPending);
}

template <typename T>
T Shuffle(T value, int lane, int width, int line = __builtin_LINE()) {
  struct Operands {
    T given;
    unsigned source;
    T received;
  } own{value, (threadIdx.x & (kWarp - width)) | (lane & (width - 1)), {}};
  const auto exchange = [](std::span<void* const, kWarp> all) {
    for (void* operands : all) {
      auto& each = *static_cast<Operands*>(operands);
      each.received = static_cast<const Operands*>(all[each.source])->given;
    }
  };
  emulator::JoinWarp(exchange, &own, line);
  return own.received;
}

template <typename T>
T ShuffleXor(T value, int mask, int line = __builtin_LINE()) {
  return Shuffle(value, static_cast<int>(threadIdx.x) ^ mask, kWarp, line);
}

template <Type kType>
void Mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2],
         int line = __builtin_LINE()) {
  emulator::MmaOperands own{c, a, b};
  emulator::JoinWarp(emulator::MultiplyFragments<kType>, &own, line);
}

inline float Reciprocal(float value) {
  const auto flushed = [](float each) {
    return std::fpclassify(each) == FP_SUBNORMAL ? std::copysign(0.0F, each) : each;
  };
  return flushed(1 / flushed(value));
}

inline float Saturate(float value) { return value > 0 ? std::fmin(value, 1.0F) : 0; }

inline bool IsFinite(float value) {
  emulator::record.non_finite_sums += !std::isfinite(value);
  return std::isfinite(value);
}

// A product of two bf16 is exact in f32.
inline uint32_t FmaBf16Pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [=](int shift) {
    return uint32_t{ToBf16(FromBf16(a >> shift) * FromBf16(b >> shift) + FromBf16(c >> shift))};
  };
  return half(0) | half(16) << 16;
}

inline uint32_t HalfTwice(uint32_t pair, bool upper) {
  return (upper ? pair >> 16 : pair & 0xffff) * 0x10001;
}

inline uint32_t MaskAndSet(uint32_t word, uint32_t mask, uint32_t bits) {
  return (word & mask) | bits;
}

inline uint32_t Permute(uint32_t low, uint32_t high, uint32_t selector) {
  const auto byte = [=](int i) -> uint32_t {
    const uint32_t nibble = selector >> (4 * i);
    const auto picked = static_cast<uint8_t>((uint64_t{high} << 32 | low) >> (nibble % 8 * 8));
    return uint32_t{(nibble & 8) == 0 ? picked : picked / 128 * 0xffU} << (8 * i);
  };
  return byte(0) | byte(1) | byte(2) | byte(3);
}

}  // namespace jax_gemv::cuda
