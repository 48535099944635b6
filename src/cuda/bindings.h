// The functions that `_cuda` and `_emulator` both give Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cuda/dispatch.h"

namespace jax_gemv::cuda {

namespace nb = nanobind;

inline void BindKernels(nb::module_& module) {
  module.def("kernels", KernelNames);
  module.def("launch_counts", LaunchCounts);
}

}  // namespace jax_gemv::cuda
