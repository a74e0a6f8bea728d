// Memory, streams and graphs, with one interface for the CPU and for GPUs.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "halfbyte/device.h"

namespace halfbyte {

/// What kernel choice needs to know about a GPU. Tests describe cards that are not there.
struct GpuInfo {
  std::string name;
  int compute_capability = 0;   ///< Such as 80 or 90.
  bool hopper_kernels = false;  ///< The card is sm_90 and this build holds sm_90a code.
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;
  double memory_bytes_per_second = 0;
};

/// A point in a stream, for the host to wait for.
class Event {
 public:
  virtual ~Event() = default;
  virtual void record(Stream stream) = 0;
  virtual bool reached() = 0;
  virtual void wait() = 0;
};

/// Memory that grows at its end, by mapping more. Nothing is copied, and nothing is waited for.
class Mapping {
 public:
  virtual ~Mapping() = default;

  /// To at least `bytes`. Throws OutOfMemoryError, and has then not changed.
  virtual void grow(std::size_t bytes) = 0;

  /// On a GPU it never changes.
  virtual void* data() const = 0;
  virtual std::size_t bytes() const = 0;

  /// The addresses from `data()` on that no other memory has.
  virtual std::size_t reserved_bytes() const = 0;
};

/// One device. Its methods leave the thread's current CUDA device as they found it.
///
/// Dropping its memory waits for the work on all streams. That breaks no capture, on any thread.
class Runtime {
 public:
  /// Throws a DeviceError that says why, if the device cannot be used.
  static Runtime& of(Device device);

  virtual ~Runtime() = default;

  /// Uninitialized memory, aligned to 256 bytes. Throws OutOfMemoryError.
  virtual std::shared_ptr<void> allocate(std::size_t bytes) = 0;

  /// As yet of no bytes.
  virtual std::unique_ptr<Mapping> create_mapping() = 0;

  /// Host memory that `copy` can read and write without blocking, and that kernels can use in place.
  virtual std::shared_ptr<void> allocate_staging(std::size_t bytes) = 0;

  /// Memory whose allocation and release are ordered on `stream`, so that it may be dropped while work that
  /// uses it is still queued.
  virtual std::shared_ptr<void> allocate_on(Stream stream, std::size_t bytes) = 0;

  /// Queues a copy between this device and itself or the host.
  virtual void copy(void* to, const void* from, std::size_t bytes, Stream stream) = 0;
  virtual void fill(void* to, unsigned char byte, std::size_t bytes, Stream stream) = 0;

  /// A new stream that does not synchronize with the default one. The pointer is the `Stream::handle`.
  virtual std::shared_ptr<void> create_stream() = 0;
  virtual void synchronize(Stream stream) = 0;
  virtual std::unique_ptr<Event> create_event() = 0;

  /// Whether work on `stream` is now being recorded as a graph.
  virtual bool is_capturing(Stream stream) = 0;

  /// Returns a function that queues on `stream` what `work` queues there. On a GPU `work` runs once, now, and
  /// is recorded as a graph; on the CPU it runs at every call, so it must own or outlive what it refers to.
  virtual std::function<void()> capture(Stream stream, std::function<void()> work) = 0;

  /// `capture` for work that only launches this library's kernels and copies. It builds the graph node by
  /// node, so CUDA is never in a capture, which another thread's wait for the device would break.
  virtual std::function<void()> record(Stream stream, std::function<void()> work) = 0;

  /// The seconds that the device takes for what `work` queues on `stream`.
  virtual double time(Stream stream, const std::function<void()>& work) = 0;

  /// The processor's or the card's name.
  virtual std::string name() const = 0;
  virtual std::size_t free_bytes() const = 0;

  /// A copy that has finished when it returns. It does not wait for streams from `create_stream`.
  void copy_now(void* to, const void* from, std::size_t bytes) {
    copy(to, from, bytes, {});
    synchronize({});
  }
};

/// Throws as `Runtime::of` does.
inline bool uses_gpu(Device device) {
  Runtime::of(device);
  return device.kind == DeviceKind::cuda;
}

// These two are defined in device/cuda/, or throw in a build without it.
Runtime& cuda_runtime(int index);
const GpuInfo& gpu_info(Device device);

/// Whether a build for targets such as "80 90a" has code for a card. A plain target's PTX serves later cards.
bool targets_run_on(const std::string& targets, int compute_capability);

}  // namespace halfbyte
