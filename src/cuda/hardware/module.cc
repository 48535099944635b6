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

// XLA calls this before any of a program's operations runs, so before any collective does.
ffi::Error Initialize(ffi::RemainingArgs /*operands*/, ffi::RemainingRets /*results*/,
                      ffi::Dictionary /*attributes*/) {
  return Guarded(LoadKernels);
}

XLA_FFI_DEFINE_HANDLER(kInitialize, Initialize,
                       ffi::Ffi::BindInitialize().RemainingArgs().RemainingRets().Attrs(),
                       {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER(kExecute, Execute,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<cudaStream_t>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

NB_MODULE(_cuda, module) {
  BindKernels(module, [] {
    nb::dict stages;
    stages["initialize"] = nb::capsule(reinterpret_cast<void*>(kInitialize));
    stages["execute"] = nb::capsule(reinterpret_cast<void*>(kExecute));
    return stages;
  });
  module.def("instance_count", InstanceCount);
  module.def("device_properties", [](int ordinal) {
    nb::dict properties;
    DescribeDevice(ordinal).ForEachField(
        [&](const char* name, const auto& field) { properties[name] = field; });
    return properties;
  });
}

}  // namespace jax_gemv::cuda
