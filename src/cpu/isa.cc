#include "cpu/isa.h"

#include <atomic>
#include <string>

#include "common/call.h"
#include "cpu/processor.h"

namespace jax_gemv::cpu {

// clang-format off
namespace portable { extern const Routines kRoutines; }
namespace avx2 { extern const Routines kRoutines; extern const IntegerRoutines kIntegerRoutines; }
namespace avx_vnni { extern const IntegerRoutines kIntegerRoutines; }
namespace avx512bw { extern const Routines kRoutines; extern const IntegerRoutines kIntegerRoutines; }
namespace avx512 { extern const IntegerRoutines kIntegerRoutines; }
namespace neon { extern const Routines kRoutines; extern const IntegerRoutines kIntegerRoutines; }
namespace neon_i8mm { extern const IntegerRoutines kIntegerRoutines; }
// clang-format on

namespace {

std::vector<Isa> Detect() {
  std::vector<Isa> isas;
  const auto add = [&](std::string_view name, Routines floats, IntegerRoutines integers) {
    floats.integers = integers;
    if (CanRun(name)) isas.push_back({name, floats});
  };
#ifdef JAX_GEMV_WITH_PORTABLE
  add("portable", portable::kRoutines, {});
#endif
#ifdef JAX_GEMV_WITH_AVX2
  add("avx2", avx2::kRoutines, avx2::kIntegerRoutines);
#endif
#ifdef JAX_GEMV_WITH_AVX_VNNI
  add("avx_vnni", avx2::kRoutines, avx_vnni::kIntegerRoutines);
#endif
#ifdef JAX_GEMV_WITH_AVX512BW
  add("avx512bw", avx512bw::kRoutines, avx512bw::kIntegerRoutines);
#endif
#ifdef JAX_GEMV_WITH_AVX512
  add("avx512", avx512bw::kRoutines, avx512::kIntegerRoutines);
#endif
#ifdef JAX_GEMV_WITH_NEON
  add("neon", neon::kRoutines, neon::kIntegerRoutines);
#endif
#ifdef JAX_GEMV_WITH_NEON_I8MM
  add("neon_i8mm", neon::kRoutines, neon_i8mm::kIntegerRoutines);
#endif
  return isas;
}

std::atomic<const Isa*>& Current() {
  static std::atomic<const Isa*> current = Isas().empty() ? nullptr : &Isas().back();
  return current;
}

}  // namespace

const std::vector<Isa>& Isas() {
  static const std::vector<Isa> isas = Detect();
  return isas;
}

// Measured. A Zen 5 needs its whole latency covered. On a Zen 3, which has no AVX-512, more than
// the gap at each new page only gets in the way of the processor's own prefetcher.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): it only asks the processor.
const int64_t kPrefetchBytes = CanRun("avx512bw") ? 2048 : 384;

const Isa& CurrentIsa() {
  const Isa* isa = Current().load();
  Require(isa != nullptr, "the kernels were built for another processor");
  return *isa;
}

void SetIsa(std::string_view name) {
  std::string known;
  for (const Isa& isa : Isas()) {
    if (isa.name == name) return Current().store(&isa);
    known.append(known.empty() ? "" : ", ").append(isa.name);
  }
  Require(false, "this processor has no instruction set '", name, "'; it has ", known);
}

}  // namespace jax_gemv::cpu
