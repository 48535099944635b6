// check [EXAMPLES [ISA]]: runs random problems on every instruction set that this processor has, or
// on its best, which must be the named one, from several callers at once. Each result must meet the
// numerical contract, and have the same bits on one thread as on several.
#include <atomic>
#include <iostream>
#include <numeric>
#include <string>
#include <thread>

#include "attention_example.h"
#include "cpu/product.h"
#include "example.h"
#include "sparse_example.h"
#include "thread_pool.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

// clang-format off
namespace jax_gemv::cpu {
namespace simulated_avx_vnni { extern const IntegerRoutines kIntegerRoutines; }
namespace simulated_avx512bw { extern const Routines kRoutines; extern const IntegerRoutines kIntegerRoutines; }
namespace simulated_avx512 { extern const IntegerRoutines kIntegerRoutines; }
}
// clang-format on

namespace jax_gemv::check {
namespace {

constexpr int kCallers = 3;
constexpr int kThreads = 4;

#ifdef __FP_FAST_FMAF
constexpr bool kPortableFuses = true;
#else
constexpr bool kPortableFuses = false;
#endif

// As XLA does on the thread that calls a handler.
void FlushSubnormals() {
#if defined(__x86_64__)
  _mm_setcsr(_mm_getcsr() | 0x8040);
#elif defined(__aarch64__)
  uint64_t control;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  asm volatile("msr fpcr, %0" : : "r"(control | 1 << 24));
#endif
}

void CheckProduct(int seed, const cpu::Isa& isa, const cpu::Pool& pool) {
  Example example(seed);
  cpu::RunProduct(example.WithThreads(1), isa.routines, pool);
  example.Verify(kPortableFuses || isa.name != "portable");
  const auto alone = example.Result();
  cpu::RunProduct(example.WithThreads(2 + seed % kThreads), isa.routines, pool);
  Require(example.Result() == alone, "the bits depend on the number of threads");
}

template <typename Other, typename... Where>
void CheckOther(int seed, const Where&... where) {
  Other example(seed);
  const auto alone = example.Run(1, where...);
  example.Verify();
  Require(example.Run(2 + seed % kThreads, where...) == alone,
          "the bits depend on the number of threads");
}

void CheckRead(int seed, const cpu::Isa& isa, const cpu::Pool& pool) {
  std::vector<uint32_t> words(seed * 997 % 200000);
  std::iota(words.begin(), words.end(), seed);
  Require(cpu::StreamingRead(words, isa.routines, pool) ==
              std::accumulate(words.begin(), words.end(), uint32_t{0}),
          "the streaming read missed some words");
}

int CountFailures(int examples, const cpu::Isa& isa, const cpu::Pool& pool) {
  static std::atomic<int> sparse_seed = 0;
  std::atomic<int> next = 0;
  std::atomic<int> failures = 0;
  const auto call = [&] {
    FlushSubnormals();
    for (int seed = next++; seed < examples; seed = next++) {
      try {
        CheckProduct(seed, isa, pool);
        CheckRead(seed, isa, pool);
        if (seed % 4 == 0) CheckOther<AttentionExample>(seed, isa.routines, pool);
        // All instruction sets share its code, so each gets other examples.
        if (seed % 4 == 1) CheckOther<SparseExample>(sparse_seed++, pool);
      } catch (const std::invalid_argument& error) {
        ++failures;
        std::cerr << "seed " + std::to_string(seed) + ": " + error.what() + "\n";
      }
    }
  };
  std::array<std::thread, kCallers> callers;
  for (std::thread& caller : callers) caller = std::thread(call);
  for (std::thread& caller : callers) caller.join();
  return failures;
}

}  // namespace
}  // namespace jax_gemv::check

int main(int argc, char** argv) {
  using namespace jax_gemv;
  const int examples = argc > 1 ? std::stoi(argv[1]) : 1000;
  check::ThreadPool threads(check::kThreads);
  const cpu::Pool pool{check::kThreads, [&](void (*task)()) { threads.Schedule(task); }};
  std::vector<cpu::Isa> isas = cpu::Isas();
#ifdef JAX_GEMV_SIMULATED
  using namespace cpu;
  isas = {{"simulated avx_vnni", isas.back().routines},
          {"simulated avx512bw", simulated_avx512bw::kRoutines},
          {"simulated avx512", simulated_avx512bw::kRoutines}};
  isas[0].routines.integers = simulated_avx_vnni::kIntegerRoutines;
  isas[1].routines.integers = simulated_avx512bw::kIntegerRoutines;
  isas[2].routines.integers = simulated_avx512::kIntegerRoutines;
#endif
  if (argc > 2 && isas.back().name != argv[2]) {
    std::cerr << "this processor's best is " << isas.back().name << ", not " << argv[2] << "\n";
    return 1;
  }
  if (argc > 2) isas = {isas.back()};
  bool passed = true;
  for (const cpu::Isa& isa : isas) {
    const int failures = check::CountFailures(examples, isa, pool);
    std::cout << isa.name << ": " << failures << " of " << examples << " examples failed\n";
    passed = passed && failures == 0;
  }
  const auto counts = cpu::LaunchCounts();
  for (size_t i = 0; i < counts.size(); ++i) {
    std::cout << cpu::kKernelNames[i] << " ran " << counts[i] << " times\n";
  }
  return passed ? 0 : 1;
}
