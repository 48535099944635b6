#include "emulator/memory.h"

#include <cstring>

#include "cuda/plan.h"
#include "emulator/fault.h"

namespace jax_gemv::emulator {
namespace {

// How many weights there are up to the last that may be read.
int64_t Weights(const Problem& p) {
  const int64_t columns = IsQuantized(p.packing) ? cuda::RoundUp(p.columns(), kBlock) : p.columns();
  return (p.stack - 1) * p.matrix_stride + (p.rows() - 1) * p.row_stride + columns;
}

}  // namespace

Call MapToDevice(Call call) {
  buffers = {};
  uintptr_t number = kMatrixBuffer;
  const auto map = [&]<typename T>(const char* name, T*& pointer, int64_t bytes) {
    if (pointer == nullptr) return;
    const uintptr_t address = reinterpret_cast<uintptr_t>(pointer) | number << kNumberShift;
    buffers[number++] = {name, address, static_cast<uintptr_t>(bytes), !std::is_const_v<T>};
    pointer = reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
  };

  if (call.scratch != nullptr) std::memset(call.scratch, kPoison, call.scratch_bytes);
  Problem& p = call.problem;
  const int64_t results = p.batch * p.vectors * p.outputs;
  const int64_t scales = p.scale_count * p.scale_bytes();
  const int64_t scalars = ((p.batch * p.vectors - 1) * p.scalar_stride + 1) * Bytes(p.sum_type);
  map("a", p.a, Weights(p) * LowBits(p.packing) / 8);
  map("high_bits", p.high_bits, Weights(p) * HighBits(p.packing) / 8);
  map("subscales", p.subscales, p.subscale_bytes(Weights(p)));
  map("x", p.x, ((p.batch - 1) * p.x_batch_stride + p.vectors * p.depth) * Bytes(p.x_type));
  map("scales", p.scales, scales);
  map("offsets", p.offsets, scales);
  map("alpha", p.alpha, scalars);
  map("beta", p.beta, scalars);
  map("y", p.y, results * Bytes(p.y_type));
  map("out", p.out, results * Bytes(p.out_type));
  map("scratch", call.scratch, call.scratch_bytes);
  return call;  // The index and the cutoffs stay host addresses: `Problem` reads them directly.
}

void ThrowGlobalFault(uintptr_t address, size_t bytes, size_t alignment, bool write) {
  const Buffer& buffer = buffers[(address >> kNumberShift) % kMostBuffers];
  const char* kind = address % alignment != 0    ? "misaligned"
                     : write && !buffer.writable ? "forbidden"
                                                 : "out-of-bounds";
  Fault(kind, write ? " store of " : " load of ", bytes, " bytes at offset ",
        static_cast<int64_t>(address - buffer.begin), " of ", buffer.name, ", which has ",
        buffer.size);
}

void ThrowSharedFault(int64_t offset, size_t bytes) {
  Fault("out-of-bounds access of ", bytes, " bytes at offset ", offset,
        " of shared memory, which has ", shared_memory.size());
}

}  // namespace jax_gemv::emulator
