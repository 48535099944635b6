// The extension module `_emulator`: the CUDA kernels as a handler for XLA's CPU platform.
#include <cfenv>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>

#include "common/decode.h"
#include "cuda/bindings.h"
#include "cuda/dispatch.h"
#include "emulator/memory.h"
#include "emulator/threads.h"

namespace jax_gemv::emulator {
namespace {

namespace nb = nanobind;

std::mutex turn;

// XLA's threads flush subnormals to zero, and a GPU doesn't.
class KeepSubnormals {
 public:
  KeepSubnormals() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~KeepSubnormals() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

ffi::Error Execute(ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return Handle(operands, results, attributes, [](const Call& call) {
    const std::scoped_lock lock(turn);
    const KeepSubnormals subnormals;
    cuda::Dispatch(MapToDevice(call), nullptr);
  });
}

XLA_FFI_DEFINE_HANDLER(kHandler, Execute, ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());

Order OrderNamed(const std::string& name) {
  if (name == "ascending") return Order::kAscending;
  if (name == "descending") return Order::kDescending;
  Require(name == "shuffled", "order must be ascending, descending or shuffled, not '", name, "'");
  return Order::kShuffled;
}

// Of a device's limits, only this one differs among the GPUs that have kernels.
void SetDevice(const nb::dict& properties) {
  const auto shared_per_block = nb::cast<size_t>(properties["shared_per_block"]);
  const std::scoped_lock lock(turn);
  settings.shared_per_block = shared_per_block;
}

void SetWarpOrder(const std::string& order, uint32_t seed) {
  const std::scoped_lock lock(turn);
  settings.order = OrderNamed(order);
  settings.seed = seed;
}

nb::dict TakeRecord() {
  const std::scoped_lock lock(turn);
  const Record taken = std::exchange(record, {});
  nb::dict result;
  result["instances"] = std::vector(taken.instances.begin(), taken.instances.end());
  const auto [blocks, threads, shared_bytes] = taken.first_grid;
  result["first_grid"] = nb::make_tuple(blocks, threads, shared_bytes);
  result["non_finite_sums"] = taken.non_finite_sums;
  result["matrix_bytes"] = taken.matrix_bytes;
  result["most_block_bytes"] = taken.most_block_bytes;
  return result;
}

}  // namespace

NB_MODULE(_emulator, module) {
  cuda::BindKernels(module, [] { return nb::capsule(reinterpret_cast<void*>(kHandler)); });
  module.def("set_device", SetDevice, nb::arg("properties"));
  module.def("set_warp_order", SetWarpOrder, nb::arg("order"), nb::arg("seed") = 0);
  module.def("take_record", TakeRecord);
}

}  // namespace jax_gemv::emulator
