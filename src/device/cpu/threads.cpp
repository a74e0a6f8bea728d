#include "device/cpu/threads.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <exception>

#include "core/runtime.h"
#include "device/cpu/team_size.h"

namespace halfbyte::cpu {

int thread_count() { return omp_get_max_threads(); }
void set_thread_count(int count) { omp_set_num_threads(count); }
void dismiss_team() { omp_pause_resource_all(omp_pause_soft); }

void run_ranges(std::int64_t count, std::int64_t item_cycles, RangeFunction function, const void* context) {
  constexpr std::int64_t kLeastCycles = 6000;  // About what starting and joining the team costs.
  if (count < 2 || count * item_cycles < kLeastCycles) {
    function(context, 0, count);
    return;
  }
  // The team's size does not follow the work: OpenMP would end the threads that a smaller one leaves out, and
  // start them again for the next.
  using Clock = TeamSize::Clock;
  thread_local TeamSize team_size;
  const Clock::time_point started = Clock::now();
  const int threads = team_size.choose(thread_count(), started);
  if (threads == 1) {
    function(context, 0, count);
    return;
  }
  // Cores are not equally fast or equally free, so long work is cut finer, and threads come back for more.
  constexpr std::int64_t kRangeCycles = 100000;
  const std::int64_t ranges = std::min(
      count, threads * std::clamp<std::int64_t>(count * item_cycles / threads / kRangeCycles, 1, 16));
  std::atomic<std::int64_t> taken = 0;
  std::exception_ptr error;
  Clock::duration worked{};
#pragma omp parallel num_threads(threads) default(none) shared(taken, error, worked) \
    firstprivate(count, ranges, function, context)
  try {
    const Clock::time_point joined = Clock::now();
    const int team = omp_get_num_threads();
    for (std::int64_t i = omp_get_thread_num(); i < ranges; i = (team < ranges) ? team + taken++ : ranges) {
      function(context, count * i / ranges, count * (i + 1) / ranges);
    }
    if (omp_get_thread_num() == 0) worked = Clock::now() - joined;
  } catch (...) {
#pragma omp critical(halfbyte_error)
    error = std::current_exception();
  }
  if (error) std::rethrow_exception(error);
  const Clock::time_point ended = Clock::now();
  team_size.record(worked, ended - started - worked, ended);
}

void* Scratch::reserve(std::size_t bytes) {
  if (bytes > bytes_) {
    memory_ = Runtime::of(Device::cpu()).allocate(bytes);
    bytes_ = bytes;
  }
  return memory_.get();
}

}  // namespace halfbyte::cpu
