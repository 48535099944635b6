// team: the logic of sharing tasks, with a pool of 64 threads. Tasks sleep until something has
// happened, so it needs no more than one core, and times nothing.
#include "cpu/team.h"

#include <chrono>
#include <iostream>

#include "common/call.h"
#include "thread_pool.h"

namespace jax_gemv::check {
namespace {

using cpu::Pool;
using cpu::RunTasks;
using cpu::Tasks;

constexpr int kThreads = 64;

// Gives up after so long that only a fault can be the cause.
template <typename Condition>
bool SleepUntil(Condition done) {
  for (int i = 0; i < 20000 && !done(); ++i)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return done();
}

// Each task waits for all the others to start, so it ends only if it gets a thread for each.
bool AllMeet(const Pool& pool, int threads, const std::function<void()>& meanwhile = [] {}) {
  std::atomic<int> arrived = 0;
  std::atomic<bool> met = true;
  RunTasks(pool, threads, threads, [&](Tasks& tasks) {
    while (const auto task = tasks.Next()) {
      if (*task == 0) meanwhile();
      ++arrived;
      if (!SleepUntil([&] { return arrived == threads; })) met = false;
    }
  });
  return met;
}

void EveryTaskRunsOnce(const Pool& pool) {
  std::atomic<bool> right = true;
  const auto call = [&](int seed) {
    for (int round = 0; round < 40; ++round) {
      std::vector<int> runs(1 + (seed * 131 + round * 37) % 300);
      RunTasks(pool, 2 + (seed + round * 7) % kThreads, std::ssize(runs), [&](Tasks& tasks) {
        while (const auto task = tasks.Next()) {
          if (*task % 16 == 0) std::this_thread::sleep_for(std::chrono::microseconds(20));
          ++runs[*task];
        }
      });
      if (std::ranges::count(runs, 1) != std::ssize(runs)) right = false;
    }
  };
  std::vector<std::thread> callers;  // More than there are tables.
  callers.reserve(12);
  for (int seed = 0; seed < 12; ++seed) callers.emplace_back(call, seed);
  for (std::thread& caller : callers) caller.join();
  Require(right, "a task ran twice, or not at all");
}

// The large job's helpers are held back until a small job has come and gone.
void ASmallJobTakesNoHelpersFromALargeOne(const Pool& pool) {
  std::atomic<bool> small_is_done = false;
  std::vector<std::thread> late;
  std::mutex mutex;
  const Pool slow{kThreads, [&](void (*task)()) {
                    const std::lock_guard lock(mutex);
                    late.emplace_back([&, task] {
                      SleepUntil([&] { return small_is_done.load(); });
                      pool.schedule(task);
                    });
                  }};
  const bool met = AllMeet(slow, 16, [&] {
    std::thread([&] {
      RunTasks(slow, 2, 2, [](Tasks& tasks) {
        while (tasks.Next()) {
        }
      });
    }).join();
    small_is_done = true;
  });
  for (std::thread& thread : late) thread.join();
  Require(met, "a large job lost its helpers to a small one");
}

void HelpersWakeEachOther(const Pool& pool) {
  const auto caller = std::this_thread::get_id();
  std::atomic<int> by_caller = 0;
  const Pool counting{kThreads, [&](void (*task)()) {
                        by_caller += std::this_thread::get_id() == caller;
                        pool.schedule(task);
                      }};
  Require(AllMeet(counting, kThreads), "a job didn't get all its threads");
  Require(by_caller <= 2, "the caller woke ", by_caller.load(), " helpers itself");
}

// Only once every helper has left can this many tasks of the pool's own meet.
void HelpersGiveTheirThreadsBack(const Pool& pool) {
  static std::atomic<int> arrived;
  static std::atomic<int> left;
  arrived = left = 0;
  for (int i = 0; i < kThreads; ++i) {
    pool.schedule([] {
      ++arrived;
      left += SleepUntil([] { return arrived == kThreads; });
    });
  }
  Require(SleepUntil([] { return left == kThreads; }), "a helper kept its thread");
}

}  // namespace
}  // namespace jax_gemv::check

int main() {
  using namespace jax_gemv::check;
  try {
    ThreadPool threads(kThreads);
    const Pool pool{kThreads, [&](void (*task)()) { threads.Schedule(task); }};
    for (const auto test :
         {ASmallJobTakesNoHelpersFromALargeOne, HelpersWakeEachOther, EveryTaskRunsOnce}) {
      test(pool);
      HelpersGiveTheirThreadsBack(pool);
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
  std::cout << "the team shares its tasks as it should\n";
}
