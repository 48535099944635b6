// Our calls into the CUDA runtime. Each throws std::runtime_error with the cause of a failure.
#pragma once

#include "cuda/device.h"
#include "cuda/plan.h"

namespace jax_gemv::cuda {

// Neither allocates nor waits, so XLA can record it into a CUDA graph.
void Enqueue(const void* kernel, const Grid& grid, Stream stream, void** arguments);

Device DescribeDevice(int ordinal);

}  // namespace jax_gemv::cuda
