// Spreads tasks over the calling thread and helpers borrowed from a thread pool.
//
// The caller works too, and never waits for a helper that has not started, so a busy pool costs
// speed but can't deadlock. Waking a sleeping thread takes about as long as a decoder's whole
// product, so helpers stay for a moment after a job in case another follows. They don't where none
// followed lately, since XLA may then want their threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "cpu/box.h"

namespace jax_gemv::cpu {

struct Pool {
  int64_t threads;
  std::function<void(void (*)())> schedule;  // From any thread.
  uint64_t site = 0;  // Tells a program's products apart, as far as their sizes can.
};

// One thread's way to draw tasks. Each thread has a share of consecutive ones, so that what it
// prefetches is what it reads next. When those are done it helps with the others' shares.
class Tasks {
 public:
  struct alignas(kCacheLine) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  Tasks(std::span<Share> shares, size_t own) : shares_(shares), own_(own) {}

  std::optional<int64_t> Next();

 private:
  std::span<Share> shares_;
  size_t own_;
  size_t exhausted_ = 0;
};

// Calls `work` on up to `threads` threads, which between them draw each of `count` tasks once.
// `work` may throw only before it draws one.
void RunTasks(const Pool& pool, int64_t threads, int64_t count,
              const std::function<void(Tasks&)>& work);

}  // namespace jax_gemv::cpu
