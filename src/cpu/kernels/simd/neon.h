// The operations of simd.h for Armv8.2 with dot products.
#pragma once

#include "cpu/kernels/vector.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

JAX_GEMV_INLINE Floats Fma(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

JAX_GEMV_INLINE Vec<double> Fma(Vec<double> a, Vec<double> b, Vec<double> c) {
  return Vec<double>(vfmaq_f64(float64x2_t(c), float64x2_t(a), float64x2_t(b)));
}

// Four bytes, in a register's lower half.
JAX_GEMV_INLINE uint32x2_t LoadFour(const void* from) { return vdup_n_u32(Load<uint32_t>(from)); }

JAX_GEMV_INLINE Halves ExtendToHalves(const void* from) {
  return Halves(vget_low_s16(vmovl_s8(int8x8_t(LoadFour(from)))));
}

template <typename T>
JAX_GEMV_INLINE Ints Extend(const void* from) {
  if constexpr (std::is_same_v<T, int8_t>) {
    return Ints(vmovl_s16(int16x4_t(ExtendToHalves(from))));
  } else if constexpr (std::is_same_v<T, uint8_t>) {
    return Ints(vmovl_u16(vget_low_u16(vmovl_u8(uint8x8_t(LoadFour(from))))));
  } else {
    return Ints(vmovl_u16(uint16x4_t(Load<Halves>(from))));
  }
}

JAX_GEMV_INLINE Floats FromF16(Halves bits) { return Floats(vcvt_f32_f16(float16x4_t(bits))); }

JAX_GEMV_INLINE Vec<double> ToDoubles(HalfOfFloats values) {
  return Vec<double>(vcvt_f64_f32(float32x2_t(values)));
}

JAX_GEMV_INLINE Floats LoadPieces(const float* from, int64_t /*stride*/) {
  return Load<Floats>(from);
}

JAX_GEMV_INLINE Bytes16 LookUp(Bytes16 table, Bytes16 at) {
  return Bytes16(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(at)));
}

JAX_GEMV_INLINE Words LookUp(Words table, Words at) {
  return Words(LookUp(Bytes16(table), Bytes16(at)));
}

JAX_GEMV_INLINE Ints Round(Floats values) { return Ints(vcvtnq_s32_f32(float32x4_t(values))); }

JAX_GEMV_INLINE Ints PickOrder(Ints lanes) { return lanes * 0x04040404 + 0x03020100; }

template <int kChoices>
JAX_GEMV_INLINE Floats Pick(const float* from, Ints order) {
  return Floats(LookUp(Load<Words>(from), Words(order)));
}

template <int kBytes>
JAX_GEMV_INLINE Words LoadRepeated(const void* from) {
  return kBytes == 8 ? Words(Splat(Load<uint64_t>(from))) : Load<Words>(from);
}

JAX_GEMV_INLINE Words AddByteDots(Words sums, Words a, Words b) {
  return Words(vdotq_s32(int32x4_t(sums), int8x16_t(a), int8x16_t(b)));
}

// The same, with one lane of `b` for all of `a`'s.
template <int kLane>
JAX_GEMV_INLINE Words AddLaneDots(Words sums, Words a, Words b) {
  return Words(vdotq_laneq_s32(int32x4_t(sums), int8x16_t(a), int8x16_t(b), kLane));
}

#ifdef JAX_GEMV_I8MM

// Lane 2i + j gets the dot of `a`'s i-th 8 bytes with `b`'s j-th.
JAX_GEMV_INLINE Words AddOctetDots(Words sums, Words a, Words b) {
  return Words(vmmlaq_s32(int32x4_t(sums), int8x16_t(a), int8x16_t(b)));
}

#endif

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
