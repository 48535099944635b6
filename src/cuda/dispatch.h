// The table of CUDA kernels.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "common/call.h"
#include "cuda/plan.h"

namespace jax_gemv::cuda {

// Checks the call's plan, and puts its kernel on the stream.
void Dispatch(const Call& call, Stream stream);

std::vector<std::string> KernelNames();

// How many calls each kernel has served. Replays of a CUDA graph don't come through here.
std::map<std::string, int64_t> LaunchCounts();

}  // namespace jax_gemv::cuda
