// Turns an FFI call's buffers and attributes into an `Attention`.
#pragma once

#include "common/decode.h"
#include "cpu/attention.h"

namespace jax_gemv::cpu {

// The operands are `key`, `query` and `value`, and then those of `index`, `value_index`, `bias`,
// `mask`, `token_counts` and `slot_counts` that have an attribute of their name. That holds an
// operand's strides: one for each batch axis of the result, and then its inner ones.
//
// Throws std::invalid_argument unless every read and write lies inside its buffer.
Attention CheckedAttention(ffi::RemainingArgs operands, ffi::RemainingRets results,
                           const ffi::Dictionary& attributes);

}  // namespace jax_gemv::cpu
