#include "cpu/threads.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <exception>

#include "core/runtime.h"

namespace halfbyte::cpu {

int thread_count() { return omp_get_max_threads(); }

void run_ranges(std::int64_t count, std::int64_t item_cycles, RangeFunction function, const void* context) {
  // Starting and joining the team costs a few thousand cycles. The team always has its full size: OpenMP
  // would end the threads that a smaller one leaves out, and start them again for the next.
  constexpr std::int64_t kLeastCycles = 6000;
  if (count < 2 || count * item_cycles < kLeastCycles || thread_count() == 1) {
    function(context, 0, count);
    return;
  }
  // Cores are not equally fast or equally free, so long work is cut finer, and threads come back for more.
  constexpr std::int64_t kRangeCycles = 100000;
  const std::int64_t threads = thread_count();
  const std::int64_t ranges = std::min(
      count, threads * std::clamp<std::int64_t>(count * item_cycles / threads / kRangeCycles, 1, 16));
  std::atomic<std::int64_t> taken = 0;
  std::exception_ptr error;
#pragma omp parallel default(none) shared(taken, error) firstprivate(count, ranges, function, context)
  try {
    const int team = omp_get_num_threads();
    for (std::int64_t i = omp_get_thread_num(); i<ranges; i = ranges> team ? team + taken++ : ranges) {
      function(context, count * i / ranges, count * (i + 1) / ranges);
    }
  } catch (...) {
#pragma omp critical(halfbyte_error)
    error = std::current_exception();
  }
  if (error) std::rethrow_exception(error);
}

void* Scratch::reserve(std::size_t bytes) {
  if (bytes > bytes_) {
    memory_ = Runtime::of(Device::cpu()).allocate(bytes);
    bytes_ = bytes;
  }
  return memory_.get();
}

}  // namespace halfbyte::cpu
