// Everything that a kernel asks of the GPU. src/emulator/platform.h is the same interface on the
// host, so kernels reach memory and PTX only through here, and carry no #ifdef.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "common/problem.h"
#include "cuda/chunk.h"
#include "cuda/hardware/runtime.h"
#include "cuda/plan.h"

namespace jax_gemv::cuda {

template <auto kKernel>
inline const bool kIsEnlisted = Enlist(reinterpret_cast<const void*>(kKernel));

template <auto kKernel, typename... Arguments>
void Launch(const Grid& grid, Stream stream, Arguments... arguments) {
  Require(kIsEnlisted<kKernel>, "a kernel was launched before its module had loaded");
  void* pointers[] = {&arguments...};
  // The cast fails to compile unless the kernel takes exactly these arguments.
  Enqueue(reinterpret_cast<const void*>(static_cast<void (*)(Arguments...)>(kKernel)), grid, stream,
          pointers);
}

// Global memory.

// For what the kernel never writes. It stays in L1.
template <typename T>
__device__ T Load(const T* address) {
  return __ldg(address);
}

__device__ inline Chunk Load(const Chunk* address) {
  const uint4 words = __ldg(reinterpret_cast<const uint4*>(address));
  return {{words.x, words.y, words.z, words.w}};
}

// For weights, which are used once: it leaves L1 to the vectors.
__device__ inline Chunk LoadOnce(const Chunk* address) {
  Chunk chunk;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.words[0]), "=r"(chunk.words[1]), "=r"(chunk.words[2]),
                 "=r"(chunk.words[3])
               : "l"(__cvta_generic_to_global(address)));
  return chunk;
}

__device__ inline HalfChunk LoadOnce(const HalfChunk* address) {
  HalfChunk half;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v2.u32 {%0, %1}, [%2];"
               : "=r"(half.words[0]), "=r"(half.words[1])
               : "l"(__cvta_generic_to_global(address)));
  return half;
}

// For what the kernel may also write.
template <typename T>
__device__ T LoadMutable(const T* address) {
  return *address;
}

template <typename T>
__device__ void Store(T* address, T value) {
  *address = value;
}

// Hides where a value came from. The compiler can then neither take its computation apart, nor
// keep what was derived from the original in registers to reuse.
template <typename T>
__device__ T* Opaque(T* address) {
  asm("" : "+l"(address));
  return address;
}

__device__ inline int Opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Shared memory.

// Element `index` of the block's dynamic shared memory, seen as an array of T.
template <typename T>
__device__ T& Shared(int index) {
  extern __shared__ Chunk shared_memory[];
  return reinterpret_cast<T*>(shared_memory)[index];
}

// Starts to fill `target`, in shared memory, with `bytes` from `source` and then zeros. With no
// bytes, `source` is not touched.
template <typename T>
__device__ void CopyAsync(T& target, const void* source, int bytes) {
  const auto to = static_cast<uint32_t>(__cvta_generic_to_shared(&target));
  const auto from = __cvta_generic_to_global(source);
  if constexpr (sizeof(T) == kChunkBytes) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(bytes)
                 : "memory");
  } else {
    static_assert(sizeof(T) == 4);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes)
                 : "memory");
  }
}

__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's committed groups of copies, but for the latest `kPending`.
template <int kPending>
__device__ void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Operations of a whole warp. All 32 lanes must reach them.

// `lane` counts within the caller's group of `width` lanes.
template <typename T>
__device__ T Shuffle(T value, int lane, int width) {
  return __shfl_sync(0xffffffff, value, lane, width);
}

template <typename T>
__device__ T ShuffleXor(T value, int mask) {
  return __shfl_xor_sync(0xffffffff, value, mask);
}

// c += a · b on the tensor cores, for 16 × 8 sums. Lane 4g + t holds, in this order,
//   c: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
//   a: words (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4) of its 16 rows of 8 words
//   b: words t and t + 4 of column g
// and a word is two values of `kType`, or one TF32 value for kF32, whose last 13 bits are ignored.
template <Type kType>
__device__ void Mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#define JAX_GEMV_MMA(shape, type)                                                     \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kType == Type::kBf16) {
    JAX_GEMV_MMA("m16n8k16", "bf16");
  } else if constexpr (kType == Type::kF16) {
    JAX_GEMV_MMA("m16n8k16", "f16");
  } else {
    static_assert(kType == Type::kF32);
    JAX_GEMV_MMA("m16n8k8", "tf32");
  }
#undef JAX_GEMV_MMA
}

// Arithmetic.

__device__ inline float AsFloat(uint32_t bits) { return __uint_as_float(bits); }
__device__ inline uint32_t AsBits(float value) { return __float_as_uint(value); }
__device__ inline double AsDouble(uint32_t low, uint32_t high) {
  return __hiloint2double(static_cast<int>(high), static_cast<int>(low));
}

__device__ inline float FromF16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
__device__ inline uint16_t ToF16(float value) { return __half_as_ushort(__float2half_rn(value)); }
__device__ inline uint16_t ToBf16(float value) {
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
}

__device__ inline uint32_t ToTf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// To about an ulp, in one instruction. Subnormals count as 0, going in and coming out.
__device__ inline float Reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

// The nearest value from 0 to 1, and 0 for NaN. It is free after an addition.
__device__ inline float Saturate(float value) { return __saturatef(value); }

__device__ inline bool IsFinite(float value) { return isfinite(value); }

// a · b + c on pairs of bf16, subnormals included.
__device__ inline uint32_t FmaBf16Pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// One bf16 of a pair, in both halves. Spelled so, it is free as an operand of `FmaBf16Pairs`.
__device__ inline uint32_t HalfTwice(uint32_t pair, bool upper) {
  uint32_t result;
  if (upper) {
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h};}" : "=r"(result) : "r"(pair));
  } else {
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}" : "=r"(result) : "r"(pair));
  }
  return result;
}

// (word & mask) | bits in one instruction. With two constants the compiler would spend two.
__device__ inline uint32_t MaskAndSet(uint32_t word, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
}

// Each nibble of `selector` picks one of the eight bytes of `low` and `high`. With 8 added, it
// gives eight copies of that byte's top bit.
__device__ inline uint32_t Permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

}  // namespace jax_gemv::cuda
