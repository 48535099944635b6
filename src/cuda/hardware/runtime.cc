#include "cuda/hardware/runtime.h"

#include <cuda_runtime_api.h>

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

namespace jax_gemv::cuda {
namespace {

void Check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so that the next call starts clean.
  throw std::runtime_error(std::string(action) + " failed: " + cudaGetErrorString(status) + " (" +
                           cudaGetErrorName(status) + ")");
}

int Attribute(cudaDeviceAttr attribute, int ordinal) {
  int value = 0;
  Check(cudaDeviceGetAttribute(&value, attribute, ordinal), "reading the GPU's properties");
  return value;
}

void CheckDriver() {
  int version = 0;
  Check(cudaDriverGetVersion(&version), "reading the driver's version");
  if (version == 0) throw std::runtime_error("no NVIDIA driver is installed");
  // A runtime works on any driver of its own major version.
  if (version / 1000 < CUDART_VERSION / 1000) {
    throw std::runtime_error("the NVIDIA driver supports CUDA " + std::to_string(version / 1000) +
                             "." + std::to_string(version % 1000 / 10) +
                             ", but the kernels need CUDA " +
                             std::to_string(CUDART_VERSION / 1000) + ": update the driver");
  }
}

std::vector<const void*>& Instances() {
  static std::vector<const void*> instances;
  return instances;
}

// The most shared memory that a block can have on the GPU that XLA has made current. The first call
// there loads every instance, and lets it ask for that much.
int PreparedSharedLimit() {
  struct Preparation {
    std::once_flag once;
    int limit = 0;
  };
  static std::mutex mutex;
  static std::map<int, Preparation> by_ordinal;

  int ordinal = 0;
  Check(cudaGetDevice(&ordinal), "finding the current GPU");
  std::unique_lock lock(mutex);
  Preparation& own = by_ordinal[ordinal];
  lock.unlock();  // One GPU's loading must not hold up another's launches.
  std::call_once(own.once, [&] {
    own.limit = Attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal);
    for (const void* kernel : Instances()) {
      cudaFuncAttributes attributes{};
      Check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
      Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 own.limit - static_cast<int>(attributes.sharedSizeBytes)),
            "raising a kernel's limit of shared memory");
    }
  });
  return own.limit;
}

}  // namespace

bool Enlist(const void* kernel) noexcept {
  Instances().push_back(kernel);
  return true;
}

size_t InstanceCount() { return Instances().size(); }

void LoadKernels() { PreparedSharedLimit(); }

void Enqueue(const void* kernel, const Grid& grid, Stream stream, void** arguments) {
  RequireSharedMemory(grid, PreparedSharedLimit());
  Check(cudaLaunchKernel(kernel, dim3(grid.blocks), dim3(grid.threads), arguments,
                         grid.shared_bytes, static_cast<cudaStream_t>(stream)),
        "launching a kernel");
}

Device DescribeDevice(int ordinal) {
  CheckDriver();
  cudaDeviceProp properties{};
  Check(cudaGetDeviceProperties(&properties, ordinal), "reading the GPU's properties");
  const double memory_clock = 1e3 * Attribute(cudaDevAttrMemoryClockRate, ordinal);
  return {
      .name = properties.name,
      .capability = 10 * properties.major + properties.minor,
      .sms = properties.multiProcessorCount,
      .threads_per_sm = properties.maxThreadsPerMultiProcessor,
      .blocks_per_sm = properties.maxBlocksPerMultiProcessor,
      .registers_per_sm = properties.regsPerMultiprocessor,
      .shared_per_sm = static_cast<int>(properties.sharedMemPerMultiprocessor),
      .shared_per_block = static_cast<int>(properties.sharedMemPerBlockOptin),
      .l2_bytes = properties.l2CacheSize,
      .bandwidth = 2 * memory_clock * properties.memoryBusWidth / 8,  // Two transfers a cycle.
      .clock = 1e3 * Attribute(cudaDevAttrClockRate, ordinal),
  };
}

}  // namespace jax_gemv::cuda
