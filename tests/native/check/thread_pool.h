#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

namespace jax_gemv::check {

// Stands in for XLA's.
class ThreadPool {
 public:
  explicit ThreadPool(int count) {
    for (int i = 0; i < count; ++i) threads_.emplace_back([this] { Serve(); });
  }

  ~ThreadPool() {
    for (size_t i = 0; i < threads_.size(); ++i) Schedule(nullptr);
    for (std::thread& thread : threads_) thread.join();
  }

  void Schedule(void (*task)()) {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(task);
    ready_.notify_one();
  }

 private:
  void Serve() {
    while (true) {
      std::unique_lock lock(mutex_);
      ready_.wait(lock, [this] { return !tasks_.empty(); });
      const auto task = tasks_.front();
      tasks_.pop_front();
      lock.unlock();
      if (task == nullptr) return;
      task();
    }
  }

  std::mutex mutex_;
  std::condition_variable ready_;
  std::deque<void (*)()> tasks_;
  std::vector<std::thread> threads_;
};

}  // namespace jax_gemv::check
