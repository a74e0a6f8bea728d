// Threads and their scratch memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace halfbyte::cpu {

/// The threads that a large operator uses: OpenMP's setting, so `OMP_NUM_THREADS` changes it.
int thread_count();

/// Changes that for the calling thread.
void set_thread_count(int count);

/// Ends the threads that OpenMP keeps for the calling one. Once all teams together outnumber the cores,
/// libgomp stops spinning between regions, and each operator of a busy team pays for waking its threads.
void dismiss_team();

using RangeFunction = void (*)(const void* context, std::int64_t begin, std::int64_t end);
void run_ranges(std::int64_t count, std::int64_t item_cycles, RangeFunction function, const void* context);

/// Calls `body(begin, end)` on ranges that cover 0 to `count`, from as many threads as the work repays.
/// `item_cycles` is a rough cost of one item. An exception from `body` is thrown once all threads are done.
template <class Body>
void parallel_for(std::int64_t count, std::int64_t item_cycles, const Body& body) {
  const RangeFunction function = [](const void* context, std::int64_t begin, std::int64_t end) {
    (*static_cast<const Body*>(context))(begin, end);
  };
  run_ranges(count, item_cycles, function, &body);
}

/// Calls `body(row)` for each row, from all threads. `row_cycles` is a rough cost of one.
/// It is compiled for the baseline, so it cannot inline a body that is compiled for an instruction set.
template <class Body>
void for_each_row(std::int64_t rows, std::int64_t row_cycles, const Body& body) {
  parallel_for(rows, row_cycles, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) body(row);
  });
}

/// Uninitialized memory that grows as needed. Kept `thread_local`, it spares each call an allocation.
class Scratch {
 public:
  /// Ends the life of what it returned before.
  template <class T>
  T* get(std::int64_t count) {
    return static_cast<T*>(reserve(count * sizeof(T)));
  }

 private:
  void* reserve(std::size_t bytes);

  std::shared_ptr<void> memory_;
  std::size_t bytes_ = 0;
};

}  // namespace halfbyte::cpu
