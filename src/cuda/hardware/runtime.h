// Our calls into the CUDA runtime. Each throws std::runtime_error with the cause of a failure.
#pragma once

#include "cuda/device.h"
#include "cuda/plan.h"

namespace jax_gemv::cuda {

// Enters a kernel instance in the list of them all, while the module loads.
bool Enlist(const void* kernel) noexcept;

size_t InstanceCount();

// Loads every instance onto the current GPU, the first time that it is called there. CUDA would
// load each at its first launch, which waits for the whole device, and so deadlocks beside NCCL.
void LoadKernels();

// Neither allocates nor waits, so XLA can record it into a CUDA graph.
void Enqueue(const void* kernel, const Grid& grid, Stream stream, void** arguments);

Device DescribeDevice(int ordinal);

}  // namespace jax_gemv::cuda
