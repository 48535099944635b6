#include "cpu/isa.h"

#include <atomic>
#include <string>

#include "common/call.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace jax_gemv::cpu {

// clang-format off
namespace portable { extern const Routines kRoutines; }
namespace avx2 { extern const Routines kRoutines; }
namespace avx512 { extern const Routines kRoutines; }
// clang-format on

namespace {

// The features here are those that kernels/target.h turns on.
std::vector<Isa> Detect() {
  std::vector<Isa> isas{{"portable", &portable::kRoutines}};
#ifdef __x86_64__
  __builtin_cpu_init();  // This runs while the module loads.
  unsigned ecx = 0;
  unsigned unused = 0;
  __get_cpuid(1, &unused, &unused, &ecx, &unused);  // Older Clangs have no name for F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !(ecx & bit_F16C)) {
    return isas;
  }
  isas.push_back({"avx2", &avx2::kRoutines});
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni")) {
    isas.push_back({"avx512", &avx512::kRoutines});
  }
#endif
  return isas;
}

std::atomic<const Isa*>& Current() {
  static std::atomic<const Isa*> current = &Isas().back();
  return current;
}

}  // namespace

const std::vector<Isa>& Isas() {
  static const std::vector<Isa> isas = Detect();
  return isas;
}

// Measured. A Zen 5 needs its whole latency covered. On a Zen 3, which has no AVX-512, more than
// the gap at each new page only gets in the way of the processor's own prefetcher.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): it only allocates a short list.
const int64_t kPrefetchBytes = Isas().back().name == "avx512" ? 2048 : 384;

const Isa& CurrentIsa() { return *Current().load(); }

void SetIsa(std::string_view name) {
  std::string known;
  for (const Isa& isa : Isas()) {
    if (isa.name == name) return Current().store(&isa);
    known.append(known.empty() ? "" : ", ").append(isa.name);
  }
  Require(false, "this processor has no instruction set '", name, "'; it has ", known);
}

}  // namespace jax_gemv::cpu
