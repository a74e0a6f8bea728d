#include "cpu/threads.h"

#include <omp.h>

#include <algorithm>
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
  std::exception_ptr error;
#pragma omp parallel default(none) shared(error) firstprivate(count, function, context)
  {
    const std::int64_t begin = count * omp_get_thread_num() / omp_get_num_threads();
    const std::int64_t end = count * (omp_get_thread_num() + 1) / omp_get_num_threads();
    try {
      if (begin < end) function(context, begin, end);
    } catch (...) {
#pragma omp critical(halfbyte_error)
      error = std::current_exception();
    }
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
