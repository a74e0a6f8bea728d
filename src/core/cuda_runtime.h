// The CUDA side of core/runtime.h, and what kernel launchers share with it. Only in CUDA builds.
#pragma once

#include <cuda_runtime_api.h>

#include "core/runtime.h"

namespace halfbyte {

Runtime& cuda_runtime(int index);

/// Throws OutOfMemoryError or DeviceError unless `status` is success.
void check_cuda(cudaError_t status, const char* action);

inline cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

/// Makes a GPU current for a scope.
class DeviceScope {
 public:
  explicit DeviceScope(Device device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int previous_ = 0;
  int current_;
};

}  // namespace halfbyte
