// Hands a call to its kernel.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <tuple>

#include "common/call.h"
#include "cpu/isa.h"
#include "cpu/team.h"

namespace jax_gemv::cpu {

// Checks the launch, and spreads the product over threads. The number of threads can't change a bit
// of the result. Throws std::invalid_argument if the call doesn't fit the kernel.
using Runner = void(const Call&, const Routines&, const Pool&);

// In boxes.cc. The launch has `threads`, the most to use; `vectors`, `outputs` and `depth`, a box's
// size; and for cpu_dot, `method`. Nor can `outputs` change a bit.
Runner RunDot, RunAxpy, RunPanel;

// In sweeps.cc. The launch has `threads`, and `slices`, the parts that the rows are cut into.
Runner RunSymmetric, RunGram;

struct Kernel {
  std::string_view name;
  Runner* run;
};

inline constexpr std::array kKernels{
    Kernel{"cpu_dot", RunDot},     Kernel{"cpu_axpy", RunAxpy},
    Kernel{"cpu_panel", RunPanel}, Kernel{"cpu_symmetric", RunSymmetric},
    Kernel{"cpu_gram", RunGram},
};

// Runs the kernel that the call names.
Runner RunProduct;

// In attention.cc.
void RunAttention(const Attention&, int64_t threads, const Routines&, const Pool&);

// Those of `kKernels`, and then the kernels that take no `Call`.
inline constexpr auto kKernelNames = std::apply(
    [](auto... kernels) {
      return std::to_array<std::string_view>({kernels.name..., "cpu_attention", "cpu_sparse"});
    },
    kKernels);

void CountLaunch(std::string_view kernel);

// How often each of `kKernelNames` has run.
std::array<int64_t, kKernelNames.size()> LaunchCounts();

// The wrapping sum of the words. Products are measured against its speed.
uint32_t StreamingRead(std::span<const uint32_t> words, const Routines& routines, const Pool& pool);

}  // namespace jax_gemv::cpu
