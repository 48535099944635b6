// The instruction sets that the kernels are compiled for, and which one is in use.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "common/problem.h"
#include "cpu/attention.h"
#include "cpu/box.h"

namespace jax_gemv::cpu {

// Sets the box's sums.
using SumBox = void (*)(const Problem&, const Box&, Workspace&);

// Sets `box.sums` to what the rows `box.outputs` add to the whole result, with `SweepBytes` of
// scratch memory.
using SweepRows = void (*)(const Problem&, const Box&, void* scratch);

// The entry points of one compilation of kernels/integers.cc. All are null where there is none.
struct IntegerRoutines {
  bool (*serves)(const Problem&);
  SumBox dot;
  SumBox panel;  // Only for a problem that rounds x.
};

// Those of one compilation of the other kernels.
struct Routines {
  SumBox dot;
  SumBox axpy;
  SumBox panel;
  SweepRows symmetric;
  SweepRows gram;
  // Comes between `dot` and `finish`, unless the method is `kFloat`. It adds up the slices, as
  // `finish` would, and computes the doubtful sums again. The box's depth is the whole contraction.
  void (*review)(const Problem&, const Box&, int64_t slices, int64_t slice_bytes, Workspace&);
  // Adds up `slices` copies of the box's sums, `slice_bytes` apart, and writes the result.
  void (*finish)(const Problem&, const Box&, int64_t slices, int64_t slice_bytes);
  // The wrapping sum of `count` words, read as fast as memory allows.
  uint32_t (*read)(const uint32_t* words, int64_t count);
  const AttentionRoutines* attention;
  IntegerRoutines integers;
};

struct Isa {
  std::string_view name;
  Routines routines;
};

// Those that were built and that this processor can run, weakest first.
const std::vector<Isa>& Isas();

// The strongest, until `SetIsa`.
const Isa& CurrentIsa();

// Throws std::invalid_argument unless `name` is among `Isas()`.
void SetIsa(std::string_view name);

// How far ahead of its reads a kernel prefetches on this processor.
extern const int64_t kPrefetchBytes;

// Asks for the line `distance` bytes on, which may lie outside the buffer.
[[gnu::always_inline]] inline void Prefetch(const void* address, int64_t distance) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a pointer may not leave its buffer.
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) + distance));
}

}  // namespace jax_gemv::cpu
