// The functions that `_cuda` and `_emulator` both give Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cuda/dispatch.h"

namespace jax_gemv::cuda {

namespace nb = nanobind;

// `handler` makes what `jax.ffi.register_ffi_target` takes.
template <typename Handler>
void BindKernels(nb::module_& module, Handler handler) {
  module.def("handlers", [handler] {
    nb::dict handlers;
    for (const std::string& name : KernelNames()) handlers[name.c_str()] = handler();
    return handlers;
  });
  module.def("kernels", KernelNames);
  module.def("launch_counts", LaunchCounts);
}

}  // namespace jax_gemv::cuda
