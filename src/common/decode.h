// Turns an FFI call's buffers and attributes into a `Call`. Every back end's handler starts here.
#pragma once

#include <exception>
#include <string>

#include "common/call.h"
#include "xla/ffi/api/ffi.h"

namespace jax_gemv {

namespace ffi = xla::ffi;

// The attribute `operands` names the operands, which may come in any order, with spaces between.
// They are `a` and `x`; those of `high_bits`, `scales`, `offsets` and `subscales` that the format
// has; and `[index, [places]], [rows], [diagonal], [alpha, [beta, y]]`. The results are `out,
// [scratch]`. A complex `a` is read as a real one of twice the width.
//
// Throws std::invalid_argument unless every read and write that the problem describes lies inside
// its buffer, and no write can change what is still to be read.
Call Decode(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes);

// No exception may cross into XLA, so each becomes an error.
template <typename Run>
ffi::Error Guarded(Run run) {
  try {
    run();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jax_gemv: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_gemv: ") + error.what());
  }
}

// Decodes the call and hands it to `run`.
template <typename Run>
ffi::Error Handle(ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes, Run run) {
  return Guarded([&] { run(Decode(operands, results, attributes)); });
}

}  // namespace jax_gemv
