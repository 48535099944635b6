// Turns an FFI call's buffers into a `Sparse`.
#pragma once

#include "common/decode.h"
#include "cpu/sparse.h"

namespace jax_gemv::cpu {

// The operands are the values, x, the indices and, for compressed rows, their starts.
//
// Throws std::invalid_argument unless their types and sizes agree.
Sparse CheckedSparse(ffi::RemainingArgs operands, ffi::AnyBuffer y, ffi::AnyBuffer scratch,
                     bool transposed);

}  // namespace jax_gemv::cpu
