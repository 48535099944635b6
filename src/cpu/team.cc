#include "cpu/team.h"

#include <algorithm>
#include <array>
#include <cfenv>
#include <chrono>
#include <thread>
#include <vector>

namespace jax_gemv::cpu {
namespace {

using Clock = std::chrono::steady_clock;
using std::memory_order_relaxed;

// How long helpers keep their threads from the pool after a job. Measured: it spans the operations
// that XLA runs between two products of a decoder.
constexpr std::chrono::microseconds kLinger{100};
// Derived: a helper that only smaller jobs have passed for so long is not needed every layer.
constexpr std::chrono::milliseconds kMostIdle{2};
// Derived: where helpers once stayed in vain, they stay again after so many quick successors. That
// bounds how often they are in the way of an operation of XLA's that needs their threads.
constexpr uint8_t kQuickSuccessors = 8;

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

struct Job {
  const Pool& pool;
  const std::function<void(Tasks&)>& work;
  std::vector<Tasks::Share> shares;  // The caller has the first.
  std::fenv_t environment{};         // Whether subnormals flush must not depend on the thread.
  std::atomic<int64_t> to_wake = 0;
  std::atomic<uint64_t> finished = 0;  // Helpers.
};

// Where one caller offers its job. A helper takes a seat with a single addition, and no lock.
struct alignas(kCacheLine) Table {
  static constexpr int kShift = 32;

  static uint64_t Seats(uint64_t tickets) { return tickets >> kShift; }
  static uint64_t Drawn(uint64_t tickets) { return tickets & ((uint64_t{1} << kShift) - 1); }
  static bool HasSeat(uint64_t tickets) { return Drawn(tickets) < Seats(tickets); }

  std::atomic<uint64_t> tickets = 0;  // The seats, and how many tickets have been drawn.
  std::atomic<Job*> job = nullptr;
};

struct Board {
  std::array<Table, 8> tables;  // A caller that finds none free works alone.
  alignas(kCacheLine) std::atomic<Clock::time_point> stay_until{};
  alignas(kCacheLine) std::atomic<int64_t> helpers = 0;  // Scheduled, working or lingering.
  std::atomic<int64_t> seats = 0;                        // At all the tables.
  // By a job's site, how many quick successors it needs before helpers stay for the next.
  std::array<std::atomic<uint8_t>, 256> distrust{};
  std::atomic<uint8_t> last_site = 0;
  std::atomic<Clock::time_point> last_end{};
};

constinit Board board;  // NOLINT(bugprone-throwing-static-initialization): it is constant.

void Help();

// Each woken helper wakes two more, so that the caller doesn't wait for them all in turn.
void WakeSome(Job& job) {
  for (int i = 0; i < 2 && job.to_wake.load(memory_order_relaxed) > 0; ++i) {
    if (job.to_wake-- <= 0) return;
    ++board.helpers;
    job.pool.schedule(Help);
  }
}

bool TryToHelp(Table& table) {
  if (!Table::HasSeat(table.tickets)) return false;
  const uint64_t ticket = table.tickets++;
  if (!Table::HasSeat(ticket)) return false;
  Job& job = *table.job;
  WakeSome(job);
  std::fesetenv(&job.environment);
  Tasks tasks(job.shares, Table::Drawn(ticket) + 1);
  try {
    job.work(tasks);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the others take its share.
  }
  ++job.finished;
  return true;
}

bool HasAnySeat() {
  return std::ranges::any_of(board.tables,
                             [](Table& each) { return Table::HasSeat(each.tickets); });
}

void Help() {
  std::fenv_t own;
  std::fegetenv(&own);
  auto worked = Clock::now();
  const auto may_leave = [&] {
    const auto now = Clock::now();
    if (now > worked + kMostIdle) return true;
    return now > board.stay_until.load() &&
           std::ranges::none_of(board.tables, [](Table& each) { return each.job != nullptr; });
  };
  while (true) {
    if (std::ranges::any_of(board.tables, TryToHelp)) worked = Clock::now();
    SpinUntil([&] { return HasAnySeat() || may_leave(); });
    if (HasAnySeat()) continue;
    --board.helpers;
    if (!HasAnySeat()) break;  // A caller may have counted on this one just now.
    ++board.helpers;
  }
  std::fesetenv(&own);
}

// Keeps a job on a table, and alive until its last helper has left.
class Offer {
 public:
  Offer(Job& job, uint8_t site) : job_(job), site_(site), seats_(std::ssize(job.shares) - 1) {
    std::atomic<uint8_t>& distrust = board.distrust[board.last_site.load(memory_order_relaxed)];
    const bool is_quick = Clock::now() < board.last_end.load(memory_order_relaxed) + kLinger;
    const int left =
        is_quick ? std::max(distrust.load(memory_order_relaxed) - 1, 0) : kQuickSuccessors;
    distrust.store(left, memory_order_relaxed);

    for (Table& table : board.tables) {
      Job* none = nullptr;
      if (!table.job.compare_exchange_strong(none, &job)) continue;
      table_ = &table;
      table.tickets = static_cast<uint64_t>(seats_) << Table::kShift;
      job.to_wake = std::min(board.seats += seats_, job.pool.threads) - board.helpers;
      WakeSome(job);
      return;
    }
  }

  ~Offer() {
    if (table_ == nullptr) return;
    const uint64_t tickets = table_->tickets.exchange(0);
    const uint64_t seated = std::min(Table::Drawn(tickets), Table::Seats(tickets));
    SpinUntil([&] { return job_.finished == seated; });
    const auto now = Clock::now();
    const bool stays = board.distrust[site_].load(memory_order_relaxed) == 0;
    board.stay_until = stays ? now + kLinger : now;
    board.last_site.store(site_, memory_order_relaxed);
    board.last_end.store(now, memory_order_relaxed);
    board.seats -= seats_;
    table_->job = nullptr;
  }

 private:
  Job& job_;
  uint8_t site_;
  int64_t seats_;
  Table* table_ = nullptr;
};

}  // namespace

std::optional<int64_t> Tasks::Next() {
  for (; exhausted_ < shares_.size(); ++exhausted_) {
    Share& share = shares_[(own_ + exhausted_) % shares_.size()];
    // Looking first keeps the threads that are done from writing to every share.
    if (share.next.load(memory_order_relaxed) >= share.end) continue;
    const int64_t task = share.next.fetch_add(1, memory_order_relaxed);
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

  Job job{pool, work, std::vector<Tasks::Share>(threads)};
  for (int64_t i = 0; i < threads; ++i) {
    job.shares[i].next.store(count * i / threads, memory_order_relaxed);
    job.shares[i].end = count * (i + 1) / threads;
  }
  std::fegetenv(&job.environment);
  const Offer offer(job, (pool.site + count) * 0x9e3779b97f4a7c15 >> 56);
  Tasks tasks(job.shares, 0);
  work(tasks);
}

}  // namespace jax_gemv::cpu
