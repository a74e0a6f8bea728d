// Getting and releasing what CUDA owns, while any thread may be capturing a graph.
#pragma once

#include <memory>

#include "device/cuda/runtime.h"
#include "halfbyte/error.h"

namespace halfbyte::cuda {

/// The driver's codes are the runtime's.
inline void check_driver(CUresult status, const char* action) {
  check_cuda(static_cast<cudaError_t>(status), action);
}

/// A `DeviceScope` for calls that allocate, free or wait. By default CUDA refuses those during a capture of
/// this thread or a global one of any thread, and spoils that capture.
class BlockingScope {
 public:
  explicit BlockingScope(Device device) : device_(device) { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~BlockingScope() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  BlockingScope(const BlockingScope&) = delete;
  BlockingScope& operator=(const BlockingScope&) = delete;

 private:
  DeviceScope device_;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// For deleters, which must not throw: after a fault or at exit, CUDA refuses every call and owns nothing
/// more.
template <class Release>
void release_on(Device device, Release release) noexcept {
  try {
    const BlockingScope scope(device);
    release();
    check_cuda(cudaPeekAtLastError(), "releasing memory");
  } catch (const Error&) {
    return;
  }
}

/// Destroys the handle in its device's context. Without a current context, CUDA would open that of GPU 0.
template <class Object>
std::shared_ptr<Object> own(Device device, Object* handle, cudaError_t (*destroy)(Object*)) {
  return {handle, [device, destroy](Object* dropped) { release_on(device, [&] { destroy(dropped); }); }};
}

}  // namespace halfbyte::cuda
