// Cuts a product into boxes, for cpu_dot, cpu_axpy and cpu_panel, and spreads those over threads.
#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "common/format_table.h"
#include "cpu/product.h"

namespace jax_gemv::cpu {
namespace {

// What the decoders take for granted of a format.
constexpr bool IsDecoded(const NamedFormat& named) {
  const Format& format = named.format;
  for (int i = 0; i < 16; ++i) {
    if ((format.table[i / 4] >> i % 4 * 8 & 0xff) == 0x80) return false;
  }
  if (named.packing == Packing::kUint5 && format.bias != 0 && format.bias != 16) return false;
  const bool simple = format.exponent_scales || format.subscales == Subscales::kFp8;
  return (format.subgroup != kBlock / 2 || MaySplitBlocks(named.packing)) &&
         (format.has_offsets ? MayHaveOffsets(named.packing) && !simple
                             : !HasOffsets(named.packing));
}
static_assert(std::ranges::all_of(kFormats, IsDecoded));

Workspace& ThreadWorkspace() {
  thread_local const auto workspace = std::make_unique_for_overwrite<Workspace>();
  workspace->prepared = -1;
  workspace->widened = {};
  return *workspace;
}

// The boxes of a product, numbered so that neighbours share their part of x: by batch, then
// vectors, then depth, then outputs.
class Grid {
 public:
  Grid(const Problem& p, int64_t vectors, int64_t outputs, int64_t depth, DotMethod method)
      : method_(method),
        batch_(p.batch),
        vectors_(p.vectors, vectors),
        depth_(p.depth, depth),
        outputs_(p.outputs, outputs) {}

  // Covers only what lies within the longest cutoff, which is at least 1. The boxes are cut anew,
  // so that threads get equal shares. Along the depth that changes the bits, so there it must not
  // follow the threads, or the cutoff of another batch.
  void Shorten(const Problem& p, int64_t longest, int64_t threads) {
    Axis& axis = p.cuts_depth ? depth_ : outputs_;
    const int64_t needed = CeilDiv(longest, axis.step);
    const auto power_of_two = static_cast<int64_t>(std::bit_ceil(uint64_t(needed)));
    const int64_t even = p.cuts_depth ? std::max<int64_t>(power_of_two, 2)
                                      : RoundUp(needed, std::min(threads, axis.count));
    const int64_t step = RoundUp(CeilDiv(longest, std::min(even, axis.count)), kBlock);
    const bool keeps_step = p.cuts_depth && p.cutoff_stride != 0;
    axis = Axis(longest, keeps_step ? axis.step : std::min(step, axis.step));
  }

  // Cuts the boxes down to about so many bytes of the matrix, which doesn't change the bits.
  void Narrow(const Problem& p, int64_t bytes, int64_t least_outputs) {
    const int64_t fitting = RoundUp(CeilDiv(8 * bytes, depth_.step * Bits(p.packing)), kBlock);
    outputs_ = Axis(outputs_.size, std::min(outputs_.step, std::max(fitting, least_outputs)));
  }

  int64_t size() const { return batch_ * vectors_.count * depth_.count * outputs_.count; }
  DotMethod method() const { return method_; }
  int64_t slices() const { return depth_.count; }
  int64_t boxes_per_slice() const { return outputs_.count; }
  int64_t sums_per_box() const { return vectors_.step * SumStride(outputs_.step); }

  Box At(int64_t number, void* sums) const {
    Box box{};
    box.outputs = outputs_.Take(number);
    box.depth = depth_.Take(number);
    box.vectors = vectors_.Take(number);
    box.batch = number;
    box.method = method_;
    box.sums = sums;
    return box;
  }

 private:
  struct Axis {
    Axis(int64_t size, int64_t most)
        : size(size), step(std::min(size, most)), count(CeilDiv(size, step)) {}

    // Removes this axis's digit from a box's number.
    Range Take(int64_t& number) const {
      const int64_t digit = number % count;
      number /= count;
      return Range{0, size}.Part(digit * step, step);
    }

    int64_t size;
    int64_t step;
    int64_t count;
  };

  DotMethod method_;
  int64_t batch_;
  Axis vectors_;
  Axis depth_;
  Axis outputs_;
};

// Derived: doubtful rows are read again when their box is done, so it should stay in the
// second-level cache. Smaller boxes cost little as long as they share one prepared part of x.
constexpr int64_t kReviewedWeights = 1 << 20;
constexpr int64_t kPreparedColumns = 16384;

// Derived: a box of a matrix that several batches share stays in the second-level cache. Down the
// columns that would take strips too narrow to read well, so there it is the third level.
constexpr int64_t kSharedBoxBytes = 256 << 10;
constexpr int64_t kSharedStripBytes = 2 << 20;
constexpr int64_t kNarrowestStrip = 512;

// The order of the boxes. Batches that read the same matrix, as tokens do an expert, take turns on
// each of its boxes, so that memory is read only once. Their arithmetic stays apart, since no
// vector's bits may depend on which others share its matrix.
class Turns {
 public:
  explicit Turns(const Problem& p) {
    if (p.index == nullptr || p.batch == 1) return;
    std::vector<std::pair<int64_t, int64_t>> sorted(p.batch);
    for (int64_t b = 0; b < p.batch; ++b) sorted[b] = {p.matrix(b), b};
    std::ranges::sort(sorted);
    const auto same = [](auto first, auto second) { return first.first == second.first; };
    if (std::ranges::adjacent_find(sorted, same) == sorted.end()) return;
    for (int64_t first = 0, end = 0; first < p.batch; first = end) {
      while (end < p.batch && same(sorted[end], sorted[first])) ++end;
      for (int64_t i = first; i < end; ++i)
        places_.push_back({sorted[i].second, {first, end - first}});
    }
  }

  bool any() const { return !places_.empty(); }

  int64_t BoxOf(int64_t task, int64_t per_batch) const {
    if (!any()) return task;
    const Range sharing = places_[task / per_batch].sharing;
    const int64_t turn = task - sharing.first * per_batch;
    return places_[sharing.first + turn % sharing.size].batch * per_batch + turn / sharing.size;
  }

 private:
  struct Place {
    int64_t batch;
    Range sharing;  // The places of all that have its matrix.
  };

  std::vector<Place> places_;
};

// What a kernel takes.
struct Capacity {
  int64_t vectors;
  int64_t sums;
  bool has_methods;
};

void RequireLayout(const Call& call, bool transposed) {
  Require(transposed == call.problem.transposed, call.kernel, " needs the contraction to run ",
          transposed ? "down the columns" : "along the rows");
}

// `usual` is the method of a kernel whose launch names none.
Grid CheckedGrid(const Call& call, Capacity most, DotMethod usual = DotMethod::kFloat) {
  Require(call.problem.structure == Structure::kGeneral, call.kernel, " takes no structure");
  const size_t count = most.has_methods ? 5 : 4;
  Require(call.launch.size() == count, call.kernel, " takes ", count, " launch parameters, not ",
          call.launch.size());
  const int64_t vectors = call.launch["vectors"];
  const int64_t outputs = call.launch["outputs"];
  const int64_t depth = call.launch["depth"];
  const int64_t method = most.has_methods ? call.launch["method"] : static_cast<int>(usual);
  Require(method >= 0 && method <= static_cast<int64_t>(DotMethod::kInteger),
          "method must be 0, 1 or 2, not ", method);
  Require(vectors >= 1 && vectors <= most.vectors, "a box has 1 to ", most.vectors,
          " vectors, not ", vectors);
  Require(outputs >= 1 && outputs <= most.sums / vectors, "a box of ", vectors,
          " vectors has 1 to ", most.sums / vectors, " outputs, not ", outputs);
  const int64_t least_depth = CeilDiv(call.problem.depth, kMaxSlices);
  Require(depth >= least_depth, "a box's depth must be at least ", least_depth, ", not ", depth);
  const int64_t columns = call.problem.transposed ? outputs : depth;
  Require(columns % kBlock == 0, "a box's length along the stored rows must be a multiple of ",
          kBlock, ", not ", columns);
  const auto how = static_cast<DotMethod>(method);
  const int64_t width = std::min(depth, call.problem.depth);
  const bool is_reviewed = how == DotMethod::kInteger && !call.problem.rounds_x && vectors == 1 &&
                           width <= kPreparedColumns;
  const int64_t rows = is_reviewed ? RoundUp(kReviewedWeights / width, kBlock) : outputs;
  return {call.problem, vectors, std::min(outputs, rows), depth, how};
}

// Writes the zeros that the cutoffs call for, and returns the longest cutoff.
int64_t ClearBeyondCutoffs(const Problem& p) {
  const int64_t size = Bytes(p.out_type);
  int64_t longest = 0;
  for (int64_t b = 0; b < p.batch; ++b) {
    const int64_t cutoff = p.cutoff(b);
    const int64_t kept = p.cuts_depth && cutoff > 0 ? p.outputs : cutoff;
    for (int64_t vector = b * p.vectors; vector < (b + 1) * p.vectors; ++vector) {
      std::memset(static_cast<std::byte*>(p.out) + (vector * p.outputs + kept) * size, 0,
                  (p.outputs - kept) * size);
    }
    longest = std::max(longest, cutoff);
  }
  return longest;
}

// One product on its way through the threads.
struct Run {
  int64_t BoxOf(int64_t task) const { return turns.BoxOf(task, grid.size() / problem.batch); }

  // Its part within the cutoff, which may be empty.
  Box At(int64_t number, void* sums) const {
    Box box = grid.At(number, sums);
    if (problem.cutoffs == nullptr) return box;
    Range& range = problem.cuts_depth ? box.depth : box.outputs;
    range.size = std::clamp<int64_t>(problem.cutoff(box.batch) - range.first, 0, range.size);
    return box;
  }

  void Sum(const Box& box, Workspace& workspace) const {
    if (box.outputs.size == 0 || box.depth.size == 0) {
      const int64_t count = box.vectors.size * SumStride(box.outputs.size);
      std::memset(box.sums, 0, count * Bytes(problem.sum_type));
      return;
    }
    // Batches may share x, and yet prepare different lengths of it.
    if (problem.cuts_depth) workspace.prepared = -1;
    sum(problem, box, workspace);
  }

  // The box is that of the first slice.
  void Finish(Box box, int64_t slices, int64_t slice_bytes, Workspace& workspace) const {
    if (box.method != DotMethod::kFloat && IsQuantized(problem.packing)) {
      box.depth = {0, problem.cuts_depth ? problem.cutoff(box.batch) : problem.depth};
      routines.review(problem, box, std::exchange(slices, 1), slice_bytes, workspace);
    }
    routines.finish(problem, box, slices, slice_bytes);
  }

  // Where boxes span the contraction, each is finished by the thread that summed it.
  void Whole() const {
    RunTasks(pool, threads, grid.size(), [this](Tasks& tasks) {
      Workspace& workspace = ThreadWorkspace();
      while (const auto task = tasks.Next()) {
        const Box box = At(BoxOf(*task), workspace.sums);
        Sum(box, workspace);
        Finish(box, 1, 0, workspace);
      }
    });
  }

  // Otherwise every box keeps its sums, and a second round adds them up in a fixed order.
  void Sliced() const {
    const int64_t sum_bytes = Bytes(problem.sum_type);
    const int64_t lines = grid.sums_per_box() * sum_bytes / kCacheLine;
    const auto partial = std::make_unique_for_overwrite<Line[]>(grid.size() * lines);
    const auto box = [&](int64_t number) { return At(number, &partial[number * lines]); };

    RunTasks(pool, threads, grid.size(), [&](Tasks& tasks) {
      Workspace& workspace = ThreadWorkspace();
      while (const auto task = tasks.Next()) Sum(box(BoxOf(*task)), workspace);
    });
    const int64_t width = grid.boxes_per_slice();
    RunTasks(pool, threads, grid.size() / grid.slices(), [&](Tasks& tasks) {
      Workspace& workspace = ThreadWorkspace();
      while (const auto task = tasks.Next()) {
        const int64_t in_first_slice = *task / width * width * grid.slices() + *task % width;
        Finish(box(in_first_slice), grid.slices(), width * lines * kCacheLine, workspace);
      }
    });
  }

  const Problem& problem;
  Grid grid;
  const Turns& turns;
  const Routines& routines;
  SumBox sum;
  const Pool& pool;
  int64_t threads;
};

void RunBoxes(const Call& call, Grid grid, const Routines& routines, SumBox sum, const Pool& pool) {
  const int64_t threads = call.launch["threads"];
  if (call.problem.cutoffs != nullptr) {
    const int64_t longest = ClearBeyondCutoffs(call.problem);
    if (longest == 0) return;
    grid.Shorten(call.problem, longest, threads);
  }
  const Turns turns(call.problem);
  if (turns.any() && call.problem.transposed) {
    grid.Narrow(call.problem, kSharedStripBytes, kNarrowestStrip);
  } else if (turns.any()) {
    grid.Narrow(call.problem, kSharedBoxBytes, kBlock);
  }
  const Run run{call.problem, grid, turns, routines, sum, pool, threads};
  grid.slices() == 1 ? run.Whole() : run.Sliced();
}

bool HasIntegers(const Call& call, const Routines& routines) {
  return routines.integers.serves != nullptr && routines.integers.serves(call.problem);
}

}  // namespace

void RunDot(const Call& call, const Routines& routines, const Pool& pool) {
  RequireLayout(call, false);
  const Grid grid = CheckedGrid(call, {kMaxVectors, kMaxSums, true});
  const bool in_integers = grid.method() == DotMethod::kInteger && HasIntegers(call, routines);
  RunBoxes(call, grid, routines, in_integers ? routines.integers.dot : routines.dot, pool);
}

void RunAxpy(const Call& call, const Routines& routines, const Pool& pool) {
  RequireLayout(call, true);
  RunBoxes(call, CheckedGrid(call, {kMaxVectors, kMaxSums, false}), routines, routines.axpy, pool);
}

void RunPanel(const Call& call, const Routines& routines, const Pool& pool) {
  const bool in_integers = call.problem.rounds_x && HasIntegers(call, routines);
  const Grid grid = CheckedGrid(call, {kMaxPanelVectors, kMaxPanelSums, false},
                                in_integers ? DotMethod::kInteger : DotMethod::kFloat);
  RunBoxes(call, grid, routines, in_integers ? routines.integers.panel : routines.panel, pool);
}

}  // namespace jax_gemv::cpu
