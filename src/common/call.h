// One checked call of a kernel: the problem, and the plan that Python chose for it.
#pragma once

#include <cstdint>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string_view>

#include "common/problem.h"

namespace jax_gemv {

struct Call {
  Problem problem;
  std::string_view kernel;
  std::span<const int64_t> launch;  // The kernel's own parameters, which it must check.
  void* scratch;                    // Uninitialized; null if the plan asked for none.
  int64_t scratch_bytes;
};

// Throws the message's parts, joined, unless `condition` holds. The handler returns them as an
// error.
template <typename... Parts>
void Require(bool condition, const Parts&... parts) {
  if (condition) [[likely]] {
    return;
  }
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

}  // namespace jax_gemv
