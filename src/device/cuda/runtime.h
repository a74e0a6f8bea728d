// The CUDA side of core/runtime.h, and what kernel launchers share with it. Only in CUDA builds.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "core/runtime.h"

namespace halfbyte {

/// Throws OutOfMemoryError or DeviceError unless `status` is success.
void check_cuda(cudaError_t status, const char* action);

inline cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

void* find_driver_function(const char* name);

/// A function of the driver. It is looked up at run time, so that the library loads on machines without one.
#define HALFBYTE_DRIVER_FUNCTION(name) reinterpret_cast<decltype(&(name))>(find_driver_function(#name))

/// Makes a GPU's primary context current for a scope, and then puts back the thread's own, or none. Going
/// back with cudaSetDevice would open a context on GPU 0 in every thread that has not chosen a device.
class DeviceScope {
 public:
  explicit DeviceScope(Device device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  CUcontext previous_ = nullptr;
  CUcontext current_;
};

}  // namespace halfbyte
