#include "cpu/team.h"

#include <algorithm>
#include <cfenv>
#include <chrono>
#include <mutex>
#include <thread>
#include <vector>

namespace jax_gemv::cpu {
namespace {

// How long an idle helper keeps its thread from the pool. Measured: it spans the operations that
// XLA runs between two products of a decoder.
constexpr std::chrono::microseconds kLinger{100};

// Waits by spinning, but lets any other thread that wants this core have it.
template <typename Condition>
void SpinUntil(Condition done) {
  constexpr unsigned kSpinsPerYield = 128;
  for (unsigned spins = 1; !done(); ++spins) {
    if (spins % kSpinsPerYield == 0) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
}

// A mutex would put its loser to sleep, which is the cost that lingering avoids.
class SpinLock {
 public:
  void lock() {
    SpinUntil([this] { return !held_.exchange(true, std::memory_order_acquire); });
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_ = false;
};

struct Job {
  const std::function<void(Tasks&)>& work;
  std::vector<Tasks::Share> shares;
  std::fenv_t environment{};  // Whether subnormals flush must not depend on the thread.
  size_t seated = 1;          // Under the board's lock. The caller has share 0.
  std::atomic<int> working = 0;
};

// Where helpers find the newest job. An older one keeps the helpers that it has.
struct Board {
  SpinLock lock;
  Job* job = nullptr;
  std::atomic<uint64_t> posted = 0;
  alignas(kCacheLine) std::atomic<int64_t> helpers = 0;  // Scheduled, working or lingering.
};

constinit Board board;

// Works on the board's job if it has a free share. Returns whether it had.
bool TryToHelp() {
  std::unique_lock lock(board.lock);
  Job* job = board.job;
  if (job == nullptr || job->seated == job->shares.size()) return false;
  Tasks tasks(job->shares, job->seated++);
  ++job->working;
  lock.unlock();

  std::fesetenv(&job->environment);
  try {
    job->work(tasks);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the others take its share.
  }
  --job->working;
  return true;
}

void Help() {
  using Clock = std::chrono::steady_clock;
  std::fenv_t own;
  std::fegetenv(&own);
  auto deadline = Clock::now() + kLinger;
  while (Clock::now() < deadline) {
    const uint64_t seen = board.posted;
    if (TryToHelp()) deadline = Clock::now() + kLinger;
    SpinUntil([&] { return board.posted != seen || Clock::now() >= deadline; });
  }
  std::fesetenv(&own);
  --board.helpers;
}

// Keeps a job on the board, and alive until its last helper has left.
class Posting {
 public:
  explicit Posting(Job& job) : job_(job) {
    {
      const std::lock_guard lock(board.lock);
      board.job = &job;
    }
    ++board.posted;
  }

  ~Posting() {
    {
      const std::lock_guard lock(board.lock);
      if (board.job == &job_) board.job = nullptr;
    }
    SpinUntil([this] { return job_.working == 0; });
  }

 private:
  Job& job_;
};

}  // namespace

std::optional<int64_t> Tasks::Next() {
  for (; exhausted_ < shares_.size(); ++exhausted_) {
    Share& share = shares_[(own_ + exhausted_) % shares_.size()];
    const int64_t task = share.next.fetch_add(1, std::memory_order_relaxed);
    if (task < share.end) return task;
  }
  return std::nullopt;
}

void RunTasks(const Pool& pool, int64_t threads, int64_t count,
              const std::function<void(Tasks&)>& work) {
  threads = std::min({threads, pool.threads, count});
  if (threads <= 1) {
    Tasks::Share all{0, count};
    Tasks tasks({&all, 1}, 0);
    return work(tasks);
  }

  Job job{work, std::vector<Tasks::Share>(threads)};
  for (int64_t i = 0; i < threads; ++i) {
    job.shares[i].next.store(count * i / threads, std::memory_order_relaxed);
    job.shares[i].end = count * (i + 1) / threads;
  }
  std::fegetenv(&job.environment);
  const Posting posting(job);
  for (int64_t missing = threads - 1 - board.helpers; missing > 0; --missing) {
    ++board.helpers;
    pool.schedule(Help);
  }
  Tasks tasks(job.shares, 0);
  work(tasks);
}

}  // namespace jax_gemv::cpu
