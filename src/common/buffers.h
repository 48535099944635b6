// Reads an FFI call's buffers and attributes. Each function throws std::invalid_argument.
#pragma once

#include <type_traits>

#include "common/decode.h"

namespace jax_gemv {

using ffi::AnyBuffer;
using ffi::DataType;

inline Type TypeOf(const AnyBuffer& buffer, const char* name) {
  switch (buffer.element_type()) {
    case DataType::F32:
      return Type::kF32;
    case DataType::F64:
      return Type::kF64;
    case DataType::BF16:
      return Type::kBf16;
    case DataType::F16:
      return Type::kF16;
    default:
      throw std::invalid_argument(std::string(name) + " must be f32, f64, bf16 or f16");
  }
}

inline int64_t Count(const AnyBuffer& buffer) {
  return static_cast<int64_t>(buffer.element_count());
}

template <typename T>
T Attribute(const ffi::Dictionary& attributes, std::string_view name) {
  // XLA's search by name is the slower, but only integers can be had by position.
  if constexpr (std::is_integral_v<T>) {
    for (auto entry = attributes.begin(); entry != attributes.end(); ++entry) {
      if (!SameName(*entry, name)) continue;
      if (const auto value = attributes.get<T>(entry); value.has_value()) return *value;
    }
  } else if (const auto value = attributes.get<T>(name); value.has_value()) {
    return *value;
  }
  Refuse("the attribute '", name, "' is missing or has the wrong type");
}

}  // namespace jax_gemv
