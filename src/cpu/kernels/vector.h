// The vector types, and the operations that the compiler gets right on every instruction set.
#pragma once

#include "cpu/kernels/target.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

#if defined(JAX_GEMV_AVX512)
inline constexpr int kRegisterBytes = 64;
#elif defined(JAX_GEMV_AVX2)
inline constexpr int kRegisterBytes = 32;
#else
inline constexpr int kRegisterBytes = 16;
#endif

#if defined(JAX_GEMV_AVX512) || defined(__aarch64__)
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = 16;
#endif

template <typename T, int kBytes>
struct VecOf {
  using Type [[gnu::vector_size(kBytes)]] = T;
};

template <typename T, int kBytes = kRegisterBytes>
using Vec = typename VecOf<T, kBytes>::Type;

template <typename T>
inline constexpr int64_t kLanes = kRegisterBytes / sizeof(T);

// A cast between vector types keeps the bits.
using Floats = Vec<float>;
using Ints = Vec<int32_t>;
using Words = Vec<uint32_t>;
using Halves = Vec<uint16_t, kRegisterBytes / 2>;  // As many lanes as `Floats`.
using Pairs = Vec<uint16_t>;                       // Two lanes for each of those.
using HalfOfFloats = Vec<float, kRegisterBytes / 2>;
using Bytes16 = Vec<uint8_t, 16>;

// GCC sometimes sends a `memcpy` into a register through the stack.
template <typename V>
struct [[gnu::packed, gnu::may_alias]] Unaligned {
  V value;
};

template <typename V>
JAX_GEMV_INLINE V Load(const void* from) {
  return static_cast<const Unaligned<V>*>(from)->value;
}

template <typename V>
JAX_GEMV_INLINE void Store(void* to, V value) {
  static_cast<Unaligned<V>*>(to)->value = value;
}

template <typename T>
JAX_GEMV_INLINE void AddTo(T* sums, Vec<T> terms) {
  Store(sums, Load<Vec<T>>(sums) + terms);
}

// `= {}` would clear them in memory, in pieces too narrow to load back at once.
template <typename V, size_t kRows, size_t kColumns>
JAX_GEMV_INLINE void Clear(V (&registers)[kRows][kColumns]) {
  JAX_GEMV_UNROLL
  for (size_t i = 0; i < kRows * kColumns; ++i) registers[i / kColumns][i % kColumns] = V{};
}

template <typename T>
JAX_GEMV_INLINE Vec<T> Splat(T value) {
  return value - Vec<T>{};
}

JAX_GEMV_INLINE Floats ToFloats(Ints values) { return __builtin_convertvector(values, Floats); }

JAX_GEMV_INLINE Floats Abs(Floats values) { return Floats(Words(values) & 0x7fffffff); }

template <typename V>
JAX_GEMV_INLINE V Max(V a, V b) {
  return a > b ? a : b;
}

// The same address, but unknown to the compiler. Otherwise GCC keeps what it loaded from there for
// a second use, and with too few registers it does so by copying it to the stack.
template <typename T>
JAX_GEMV_INLINE const T* Reloaded(const T* address) {
  if (kRegisters == 16) asm volatile("" : "+r"(address));
  return address;
}

// Where a shuffle's lane i comes from, among the 2n lanes of its two operands.
using LaneSource = int (*)(int i, int n);

template <LaneSource kSource, typename V, int... kLane>
JAX_GEMV_INLINE V Shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource(kLane, sizeof...(kLane))...);
#else
  return __builtin_shuffle(a, b, decltype(a == b){kSource(kLane, sizeof...(kLane))...});
#endif
}

template <LaneSource kSource, typename V>
JAX_GEMV_INLINE V Shuffle(V a, V b) {
  return Shuffle<kSource>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>());
}

// The even (0) or the odd (1) lanes.
template <int kParity>
constexpr int Unzip(int i, int /*n*/) {
  return 2 * i + kParity;
}

// The first (0) or the second (1) halves, taking turns. It undoes `Unzip`.
template <int kHalf>
constexpr int Zip(int i, int n) {
  return i % 2 * n + kHalf * n / 2 + i / 2;
}

// The first half of one, and the second half of the other.
constexpr int Join(int i, int n) { return i < n / 2 ? i : n + i; }

// `Unzip` within each 16-byte piece, which x86 does in one instruction.
template <int kParity>
constexpr int UnzipPieces(int i, int n) {
  const int piece = n * 16 / kRegisterBytes;
  const int lane = Unzip<kParity>(i % piece, piece);
  return lane / piece * n + i / piece * piece + lane % piece;
}

// Likewise for `Zip`.
template <int kHalf>
constexpr int ZipPieces(int i, int n) {
  const int piece = n * 16 / kRegisterBytes;
  const int lane = Zip<kHalf>(i % piece, piece);
  return lane / piece * n + i / piece * piece + lane % piece;
}

// Swaps each register's number with the place of its lanes within their 16-byte piece.
template <typename V, size_t kCount>
JAX_GEMV_INLINE void TransposePieces(V (&v)[kCount]) {
  JAX_GEMV_UNROLL
  for (size_t size = 1; size < kCount; size *= 2) {
    V next[kCount];
    JAX_GEMV_UNROLL
    for (size_t i = 0; i < kCount / 2; ++i) {
      next[i] = Shuffle<UnzipPieces<0>>(v[2 * i], v[2 * i + 1]);
      next[i + kCount / 2] = Shuffle<UnzipPieces<1>>(v[2 * i], v[2 * i + 1]);
    }
    JAX_GEMV_UNROLL
    for (size_t i = 0; i < kCount; ++i) v[i] = next[i];
  }
}

template <typename V>
JAX_GEMV_INLINE V AddNeighbours(V a, V b) {
  return Shuffle<UnzipPieces<0>>(a, b) + Shuffle<UnzipPieces<1>>(a, b);
}

template <typename T>
JAX_GEMV_INLINE Vec<T, 16> SumPieces(Vec<T> terms) {
  Vec<T, 16> pieces[kRegisterBytes / 16];
  Store(pieces, terms);
  JAX_GEMV_UNROLL
  for (int i = 1; i < kRegisterBytes / 16; ++i) pieces[0] += pieces[i];
  return pieces[0];
}

JAX_GEMV_INLINE float SumOfLanes(Floats terms) {
  const Vec<float, 16> piece = SumPieces<float>(terms);
  return (piece[0] + piece[1]) + (piece[2] + piece[3]);
}

template <typename T>
JAX_GEMV_INLINE T LargestLane(Vec<T> values) {
  Vec<T, 16> pieces[kRegisterBytes / 16];
  Store(pieces, values);
  JAX_GEMV_UNROLL
  for (int i = 1; i < kRegisterBytes / 16; ++i) pieces[0] = Max(pieces[0], pieces[i]);
  T largest = pieces[0][0];
  JAX_GEMV_UNROLL
  for (size_t i = 1; i < 16 / sizeof(T); ++i) largest = Max<T>(largest, pieces[0][i]);
  return largest;
}

// Sets `sums[i]` to the sum of the lanes of `terms[i]`, for 4 of them.
template <typename T>
JAX_GEMV_INLINE void SumLanes(const Vec<T>* terms, T* sums) {
  const Vec<T> first = AddNeighbours(terms[0], terms[1]);
  const Vec<T> second = AddNeighbours(terms[2], terms[3]);
  if constexpr (sizeof(T) == 4) {
    Store(sums, SumPieces<T>(AddNeighbours(first, second)));
  } else {
    Store(sums, SumPieces<T>(first));
    Store(sums + 2, SumPieces<T>(second));
  }
}

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
