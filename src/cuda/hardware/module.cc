// The extension module `_cuda`. Importing it doesn't touch the driver.
#include <cuda_runtime_api.h>

#include "common/decode.h"
#include "cuda/bindings.h"
#include "cuda/dispatch.h"
#include "cuda/hardware/runtime.h"

namespace jax_gemv::cuda {
namespace {

ffi::Error Execute(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return Handle(operands, results, attributes, [&](const Call& call) { Dispatch(call, stream); });
}

XLA_FFI_DEFINE_HANDLER(kHandler, Execute,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<cudaStream_t>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

NB_MODULE(_cuda, module) {
  BindKernels(module, reinterpret_cast<void*>(kHandler));
  module.def("device_properties", [](int ordinal) {
    nb::dict properties;
    DescribeDevice(ordinal).ForEachField(
        [&](const char* name, const auto& field) { properties[name] = field; });
    return properties;
  });
}

}  // namespace jax_gemv::cuda
