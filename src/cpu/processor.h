// What this processor has, of the features that kernels/target.h turns on or that XLA uses.
#pragma once

#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

namespace jax_gemv::cpu {

#ifdef __APPLE__
// 0 if this system doesn't know the name.
inline int SystemValue(const char* name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
}
#endif

// 0 where the cores aren't told apart. A slower core would hold every product up.
inline int PerformanceCores() {
#ifdef __APPLE__
  return SystemValue("hw.perflevel0.logicalcpu");
#else
  return 0;
#endif
}

#if defined(__x86_64__)

// For the features that older compilers have no name for.
struct Cpuid {
  Cpuid(unsigned leaf, unsigned subleaf) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }

  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
};

inline bool CanRun(std::string_view isa) {
  __builtin_cpu_init();  // This runs while the module loads.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    (Cpuid(1, 0).ecx & bit_F16C) != 0;
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  constexpr unsigned kAvxVnni = 1U << 4;
  if (isa == "avx2") return avx2;
  if (isa == "avx_vnni") return avx2 && Cpuid(7, 0).eax >= 1 && (Cpuid(7, 1).eax & kAvxVnni) != 0;
  if (isa == "avx512bw") return avx512;
  if (isa == "avx512") return avx512 && __builtin_cpu_supports("avx512vnni");
  return isa == "portable";
}

inline bool HasAmxForBf16() {
  constexpr unsigned kAmxBf16 = 1U << 22;
  return (Cpuid(7, 0).edx & kAmxBf16) != 0;
}

#else

inline bool CanRun(std::string_view isa) {
#if defined(__aarch64__) && defined(__linux__)
  // Older headers lack these: HWCAP_ASIMDDP and HWCAP2_I8MM.
  const bool dots = (getauxval(AT_HWCAP) >> 20 & 1) != 0;
  const bool i8mm = (getauxval(AT_HWCAP2) >> 13 & 1) != 0;
#elif defined(__aarch64__) && defined(__APPLE__)
  const bool dots = true;  // Since the M1.
  const bool i8mm = SystemValue("hw.optional.arm.FEAT_I8MM") != 0;
#else
  const bool dots = false;
  const bool i8mm = false;
#endif
  return isa == "portable" || (dots && (isa == "neon" || (i8mm && isa == "neon_i8mm")));
}

inline bool HasAmxForBf16() { return false; }

#endif

}  // namespace jax_gemv::cpu
