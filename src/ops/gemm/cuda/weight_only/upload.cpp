#include "ops/gemm/cuda/weight_only/upload.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <memory>
#include <mutex>

#include "core/runtime.h"

namespace halfbyte::cuda {
namespace {

/// Enough to give 16 threads a run of channels each, in a layer of 16,000 inputs.
constexpr std::int64_t kBufferBytes = std::int64_t{16} << 20;

/// Pinned memory, and the point after which the device has read it.
struct Buffer {
  Buffer(Runtime& runtime, std::int64_t bytes)
      : memory(runtime.allocate_staging(bytes)), read(runtime.create_event()) {}

  std::shared_ptr<void> memory;
  std::unique_ptr<Event> read;
};

using Buffers = std::array<Buffer, 2>;

/// Pinning memory takes longer than packing a layer, and freeing it waits for the device. So each device
/// keeps its buffers, and uploads take turns with them.
struct KeptBuffers {
  explicit KeptBuffers(Runtime& runtime) : buffers{{{runtime, kBufferBytes}, {runtime, kBufferBytes}}} {}

  static KeptBuffers& of(Device device) {
    static std::mutex mutex;
    static auto& all = *new std::map<int, KeptBuffers>;  // CUDA may be gone when statics are destroyed.
    const std::scoped_lock lock(mutex);
    return all.try_emplace(device.index, Runtime::of(device)).first->second;
  }

  std::mutex mutex;
  Buffers buffers;
};

void upload_through(Buffers& buffers, int run_panels, Device device, TileStager& stager, std::byte* tiles) {
  const TileLayout& layout = stager.layout();
  for (int first = 0; first < layout.channel_tiles; first += run_panels) {
    const int panels = std::min(run_panels, layout.channel_tiles - first);
    Buffer& buffer = buffers[first / run_panels % buffers.size()];
    auto* staged = static_cast<std::byte*>(buffer.memory.get());
    buffer.read->wait();
    try {
      stager.stage(first, panels, staged);
    } catch (...) {
      Runtime::of(device).synchronize({});  // The caller drops the tiles, which earlier runs may be writing.
      throw;
    }
    pack_tiles(device, {}, layout, staged, std::int64_t{panels} * layout.k_blocks,
               tiles + layout.tile_offset(first, 0));
    buffer.read->record({});
  }
  Runtime::of(device).synchronize({});
}

}  // namespace

void upload_tiles(Device device, TileStager& stager, std::byte* tiles) {
  const std::int64_t panel_bytes = staged_layout(stager.layout()).tile_offset(1, 0);
  if (panel_bytes > kBufferBytes) {
    Buffers own{{{Runtime::of(device), panel_bytes}, {Runtime::of(device), panel_bytes}}};
    return upload_through(own, 1, device, stager, tiles);
  }
  // A power of two divides evenly among most numbers of threads.
  const auto run_panels = std::bit_floor(static_cast<unsigned>(kBufferBytes / panel_bytes));
  KeptBuffers& kept = KeptBuffers::of(device);
  const std::scoped_lock lock(kept.mutex);
  upload_through(kept.buffers, static_cast<int>(run_panels), device, stager, tiles);
}

}  // namespace halfbyte::cuda
