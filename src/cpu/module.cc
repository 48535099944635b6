// jax_gemv._cpu: the CPU kernels as FFI handlers.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include "common/buffers.h"
#include "cpu/attention_call.h"
#include "cpu/isa.h"
#include "cpu/processor.h"
#include "cpu/product.h"
#include "cpu/sparse_call.h"

namespace jax_gemv::cpu {
namespace {

namespace nb = nanobind;

Pool Borrow(ffi::ThreadPool& pool, uint64_t site = 0) {
  return {pool.num_threads(), [&pool](void (*task)()) { pool.Schedule([task] { task(); }); }, site};
}

ffi::Error Product(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return Handle(operands, results, attributes, [&](const Call& call) {
    const Problem& p = call.problem;
    const uint64_t site = (uint64_t(p.outputs) * 8191 + p.depth) * 8191 + p.vectors;
    RunProduct(call, CurrentIsa().routines, Borrow(pool, site));
  });
}

ffi::Error Attend(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  return Guarded([&] {
    const Attention a = CheckedAttention(operands, results, attributes);
    const auto threads = Attribute<int64_t>(attributes, "threads");
    RunAttention(a, threads, CurrentIsa().routines, Borrow(pool, a.slots));
  });
}

ffi::Error MultiplySparse(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                          ffi::Result<ffi::AnyBuffer> out, ffi::Result<ffi::AnyBuffer> scratch,
                          ffi::Dictionary attributes) {
  return Guarded([&] {
    const Sparse s =
        CheckedSparse(operands, *out, *scratch, Attribute<bool>(attributes, "transposed"));
    RunSparse(s, Attribute<int64_t>(attributes, "threads"), Borrow(pool, s.entries));
  });
}

// For timing: its result is its first operand, in place, but only once the others are ready.
ffi::Error After(ffi::RemainingArgs /*operands*/, ffi::RemainingRets /*results*/) {
  return ffi::Error::Success();
}

// For timing: the streaming read. `after` is not read; it only puts the calls in sequence.
ffi::Error Read(ffi::ThreadPool pool, ffi::Buffer<ffi::U32> words, ffi::AnyBuffer /*after*/,
                ffi::ResultBufferR0<ffi::U32> sum) {
  *sum->typed_data() = StreamingRead({words.typed_data(), words.element_count()},
                                     CurrentIsa().routines, Borrow(pool));
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(
    kProduct, Product,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());

XLA_FFI_DEFINE_HANDLER(
    kAttend, Attend,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());

XLA_FFI_DEFINE_HANDLER(kMultiplySparse, MultiplySparse,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .RemainingArgs()
                           .Ret<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Attrs());

XLA_FFI_DEFINE_HANDLER(kAfter, After, ffi::Ffi::Bind().RemainingArgs().RemainingRets());

XLA_FFI_DEFINE_HANDLER(kRead, Read,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Arg<ffi::Buffer<ffi::U32>>()
                           .Arg<ffi::AnyBuffer>()
                           .Ret<ffi::BufferR0<ffi::U32>>());

nb::capsule Capsule(XLA_FFI_Handler* handler) {
  return nb::capsule(reinterpret_cast<void*>(handler));
}

nb::dict Handlers() {
  nb::dict handlers;
  for (const Kernel& kernel : kKernels) handlers[nb::cast(kernel.name)] = Capsule(kProduct);
  handlers["cpu_attention"] = Capsule(kAttend);
  handlers["cpu_sparse"] = Capsule(kMultiplySparse);
  return handlers;
}

nb::dict TimingHandlers() {
  nb::dict handlers;
  handlers["after"] = Capsule(kAfter);
  handlers["read"] = Capsule(kRead);
  return handlers;
}

template <typename Entries>
nb::list Names(const Entries& entries) {
  nb::list names;
  for (const auto& entry : entries) names.append(entry.name);
  return names;
}

nb::dict LaunchCountsByName() {
  nb::dict by_name;
  const auto counts = LaunchCounts();
  for (size_t i = 0; i < counts.size(); ++i) by_name[nb::cast(kKernelNames[i])] = counts[i];
  return by_name;
}

}  // namespace

NB_MODULE(_cpu, m) {
  m.def("handlers", Handlers);
  m.def("timing_handlers", TimingHandlers);
  m.def("kernels", [] { return Names(kKernels); });
  m.def("launch_counts", LaunchCountsByName);
  m.def("isas", [] { return Names(Isas()); });
  m.def("isa", [] { return CurrentIsa().name; });
  m.def("set_isa", SetIsa);
  m.def("has_amx", HasAmxForBf16);
  m.def("performance_cores", PerformanceCores);
}

}  // namespace jax_gemv::cpu
