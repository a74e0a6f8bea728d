#include "bench/native/timing.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "bench/native/streaming_read.h"
#include "core/arithmetic.h"
#include "core/check.h"
#include "core/runtime.h"

namespace halfbyte::bench {
namespace {

constexpr double kWarmUpSeconds = 3e-3;
constexpr int kMostWarmUps = kMostReplays - 2 * kReplays - 1;

/// Below this, the microseconds that the host takes to launch a replay would show in its time.
constexpr double kShortReplaySeconds = 2e-3;

/// Repeats a block of random bits by doubling it on the device.
void fill_random(Runtime& runtime, std::byte* data, std::size_t bytes) {
  std::vector<std::uint64_t> block(std::size_t{1} << 17);
  for (std::size_t i = 0; i < block.size(); ++i) block[i] = random_bits(0, i);
  std::size_t filled = std::min(bytes, block.size() * sizeof(block[0]));
  runtime.copy_now(data, block.data(), filled);
  for (; filled < bytes; filled *= 2) runtime.copy_now(data + filled, data, std::min(filled, bytes - filled));
}

}  // namespace

double median_seconds(Device device, Stream stream, const std::function<void()>& replay) {
  Runtime& runtime = Runtime::of(device);
  double latest = runtime.time(stream, replay);
  double warmed = device.kind == DeviceKind::cpu ? latest : 0;  // A graph's first replay also uploads it.
  for (int i = 0; i < kMostWarmUps && warmed < kWarmUpSeconds; ++i) {
    latest = runtime.time(stream, replay);
    warmed += latest;
  }

  std::array<double, kReplays> times{};
  for (double& time : times) {
    // An untimed replay keeps the device busy while the host launches the timed one.
    if (latest < kShortReplaySeconds) replay();
    time = runtime.time(stream, replay);
  }
  std::sort(times.begin(), times.end());
  return times[kReplays / 2];
}

std::size_t copies_to_pass(std::size_t bytes, std::size_t rotation_bytes) {
  if (bytes == 0) fail("bytes: expected at least 1, found 0");
  return rotation_bytes / bytes + 1;
}

double seconds_per_copy(Device device, Stream stream, std::size_t copies,
                        const std::function<void(std::size_t)>& call) {
  const auto replay = Runtime::of(device).capture(stream, [&] {
    for (std::size_t copy = 0; copy < copies; ++copy) call(copy);
  });
  return median_seconds(device, stream, replay) / static_cast<double>(copies);
}

Measurement check_and_time(const TensorView& output, Stream stream, std::size_t copies,
                           const std::function<void(std::size_t)>& call, const std::function<double()>& error,
                           double tolerance) {
  Runtime& runtime = Runtime::of(output.device);
  const auto checked_error = [&](const char* when, const std::function<void()>& work) {
    runtime.fill(output.data, 0xFF, output.elements() * size_of(output.dtype), stream);  // NaN in every type
    work();
    runtime.synchronize(stream);
    const double found = error();
    if (found <= tolerance) return found;
    fail<Error>("wrong result ", when, ": expected a relative error of at most ", tolerance, ", found ",
                found);
  };
  checked_error("from a single call", [&] { call(copies - 1); });
  double seconds = 0;
  const double found = checked_error(
      "after the replays", [&] { seconds = seconds_per_copy(output.device, stream, copies, call); });
  return {seconds, found};
}

double streaming_read_seconds(Device device, std::size_t bytes, std::size_t rotation_bytes) {
  Runtime& runtime = Runtime::of(device);
  const std::size_t copy_bytes = round_up(bytes, 256);
  const std::size_t copies = copies_to_pass(copy_bytes, rotation_bytes);
  const auto memory = runtime.allocate(copies * copy_bytes);
  auto* data = static_cast<std::byte*>(memory.get());
  fill_random(runtime, data, copies * copy_bytes);

  const auto owned_stream = runtime.create_stream();
  const Stream stream{owned_stream.get()};
  const auto read = [&](std::size_t copy) {
    HALFBYTE_ON_DEVICE(device, streaming_read(device, data + copy * copy_bytes, copy_bytes, stream));
  };
  read(0);  // Loads the kernel outside the capture.
  return seconds_per_copy(device, stream, copies, read);
}

}  // namespace halfbyte::bench
