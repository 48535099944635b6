// From a box's sums to its part of the result: `alpha · sum + beta · y`, rounded once.
#pragma once

#include "cpu/kernels/convert.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

template <typename T>
void Scale(T* sums, int64_t count, T alpha) {
  for (int64_t i = 0; i < count; i += kLanes<T>) {
    Store(sums + i, alpha == 0 ? Vec<T>{} : Load<Vec<T>>(sums + i) * alpha);
  }
}

template <typename T>
void AddY(const Problem& p, Range elements, T beta, T* sums) {
  constexpr int64_t kChunk = 256;
  T y[kChunk];
  for (int64_t first = 0; first < elements.size; first += kChunk) {
    const Range chunk = elements.Part(first, kChunk);
    Widen(p.y, p.y_type, chunk, y);
    for (int64_t i = 0; i < chunk.size; i += kLanes<T>) {
      T* sum = sums + first + i;
      Store(sum, Fma(Load<Vec<T>>(y + i), Splat(beta), Load<Vec<T>>(sum)));
    }
  }
}

template <typename T>
void AddSlices(T* sums, int64_t count, int64_t slices, int64_t slice_bytes) {
  for (int64_t slice = 1; slice < slices; ++slice) {
    const T* terms = sums + slice * slice_bytes / int64_t{sizeof(T)};
    for (int64_t i = 0; i < count; i += kLanes<T>) AddTo(sums + i, Load<Vec<T>>(terms + i));
  }
}

// What the result holds for one of a box's vectors.
template <typename T>
class Outputs {
 public:
  Outputs(const Problem& p, const Box& box, int64_t v)
      : p_(p),
        vector_(box.batch * p.vectors + box.vectors.first + v),
        elements_{vector_ * p.outputs + box.outputs.first, box.outputs.size} {}

  T alpha() const { return p_.alpha == nullptr ? 1 : Scalar(p_.alpha); }
  T beta() const { return p_.beta == nullptr ? 0 : Scalar(p_.beta); }

  void ApplyEpilogue(T* sums) const {
    if (p_.alpha != nullptr) Scale(sums, elements_.size, alpha());
    if (beta() != 0) AddY(p_, elements_, beta(), sums);
  }

  void Write(const T* values) const { Narrow(values, p_.out, p_.out_type, elements_); }

 private:
  T Scalar(const void* array) const {
    return static_cast<const T*>(array)[vector_ * p_.scalar_stride];
  }

  const Problem& p_;
  int64_t vector_;
  Range elements_;
};

template <typename T>
void Finish(const Problem& p, const Box& box, int64_t slices, int64_t slice_bytes) {
  for (int64_t v = 0; v < box.vectors.size; ++v) {
    T* sums = static_cast<T*>(box.sums) + v * SumStride(box.outputs.size);
    AddSlices(sums, box.outputs.size, slices, slice_bytes);
    const Outputs<T> outputs(p, box, v);
    outputs.ApplyEpilogue(sums);
    outputs.Write(sums);
  }
}

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
