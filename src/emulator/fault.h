// Reports what a real GPU would refuse, or get wrong without a word.
#pragma once

#include <sstream>
#include <stdexcept>

namespace jax_gemv::emulator {

template <typename... Parts>
[[noreturn]] void Fault(const Parts&... parts) {
  std::ostringstream message;
  ((message << "emulator: ") << ... << parts);
  throw std::runtime_error(message.str());
}

}  // namespace jax_gemv::emulator
