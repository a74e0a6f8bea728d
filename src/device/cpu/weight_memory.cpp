#include "device/cpu/weight_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <mutex>

#include "core/arithmetic.h"
#include "core/runtime.h"

namespace halfbyte::cpu {
namespace {

/// A chunk takes memory only where it is written.
constexpr std::size_t kChunkBytes = std::size_t{64} << 20;

/// Smaller layers would lose too much to rounding, and larger ones nearly fill their own huge pages.
constexpr std::size_t kLeastSharedBytes = std::size_t{64} << 10;
constexpr std::size_t kMostSharedBytes = kChunkBytes / 4;

}  // namespace

std::shared_ptr<void> allocate_weights(std::size_t bytes) {
  Runtime& runtime = Runtime::of(Device::cpu());
#if defined(__linux__) && !defined(HALFBYTE_SANITIZED)  // ASan cannot tell the layers of a chunk apart.
  if (bytes >= kLeastSharedBytes && bytes <= kMostSharedBytes) {
    static std::mutex mutex;
    static std::weak_ptr<void> newest;
    static std::size_t used = 0;
    const std::size_t size = round_up(bytes, sysconf(_SC_PAGESIZE));

    const std::scoped_lock lock(mutex);
    std::shared_ptr<void> chunk = newest.lock();
    if (!chunk || used + size > kChunkBytes) {
      newest = chunk = runtime.allocate(kChunkBytes);
      used = 0;
    }
    void* data = static_cast<std::byte*>(chunk.get()) + used;
    used += size;
    // A layer gives its pages back at once, however long its neighbours keep the chunk.
    return {data, [chunk, size](void* start) { madvise(start, size, MADV_DONTNEED); }};
  }
#endif
  return runtime.allocate(bytes);
}

}  // namespace halfbyte::cpu
