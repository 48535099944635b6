#include "cpu/product.h"

#include <algorithm>
#include <atomic>

namespace jax_gemv::cpu {
namespace {

std::array<std::atomic<int64_t>, kKernelNames.size()> launch_counts;

}  // namespace

void RunProduct(const Call& call, const Routines& routines, const Pool& pool) {
  const auto* kernel = std::find_if(kKernels.begin(), kKernels.end(),
                                    [&](const Kernel& entry) { return entry.name == call.kernel; });
  Require(kernel != kKernels.end(), "the CPU has no kernel '", call.kernel, "'");
  const int64_t threads = call.launch["threads"];
  Require(threads >= 1, "threads must be at least 1, not ", threads);
  kernel->run(call, routines, pool);
  CountLaunch(kernel->name);
}

void CountLaunch(std::string_view kernel) {
  const auto is_it = [&](std::string_view name) { return SameName(name, kernel); };
  const auto number = std::ranges::find_if(kKernelNames, is_it) - kKernelNames.begin();
  launch_counts.at(number).fetch_add(1, std::memory_order_relaxed);
}

std::array<int64_t, kKernelNames.size()> LaunchCounts() {
  std::array<int64_t, kKernelNames.size()> counts{};
  std::copy(launch_counts.begin(), launch_counts.end(), counts.begin());
  return counts;
}

uint32_t StreamingRead(std::span<const uint32_t> words, const Routines& routines,
                       const Pool& pool) {
  constexpr int64_t kWordsPerTask = 1 << 18;
  const Range all{0, std::ssize(words)};
  std::atomic<uint32_t> total = 0;
  RunTasks(pool, pool.threads, CeilDiv(all.size, kWordsPerTask), [&](Tasks& tasks) {
    uint32_t own = 0;
    while (const auto task = tasks.Next()) {
      const Range part = all.Part(*task * kWordsPerTask, kWordsPerTask);
      own += routines.read(&words[part.first], part.size);
    }
    total += own;
  });
  return total;
}

}  // namespace jax_gemv::cpu
