#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace halfbyte {

enum class DeviceKind { cpu, cuda };

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {DeviceKind::cuda, index}; }
  friend bool operator==(const Device&, const Device&) = default;
};

/// "cpu" or "cuda:N".
std::string to_string(Device device);

/// Reads "cpu", "cuda" or "cuda:N".
Device parse_device(std::string_view text);

/// The GPUs that this build can use: 0 without the CUDA back end or without a driver.
int cuda_device_count();

/// The GPU architectures compiled in, such as "80 90a". Empty without the CUDA back end.
std::string cuda_architectures();

/// A `cudaStream_t`. Null is the legacy default stream. CPU operators ignore it and finish before they
/// return.
struct Stream {
  void* handle = nullptr;
};

/// Device memory, aligned to 256 bytes, that one call may overwrite. Calls on one stream can share it.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

}  // namespace halfbyte
