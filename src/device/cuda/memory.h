// A GPU's long-lived memory.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>

#include "device/cuda/runtime.h"

namespace halfbyte::cuda {

/// As `check_cuda`, for a call that allocates `bytes`.
void check_allocation(cudaError_t status, std::size_t bytes);

/// One for each GPU. It is never destroyed, since what it hands out may be dropped at any time.
class Memory {
 public:
  explicit Memory(Device device) : device_(device) {}

  std::shared_ptr<void> allocate(std::size_t bytes);
  std::unique_ptr<Mapping> create_mapping();

 private:
  class VirtualMapping;

  void prepare_fence();

  /// Returns when the work that any stream has now is done. Needs a `BlockingScope`.
  void wait_for_streams();

  Device device_;
  std::once_flag prepared_;
  std::mutex mutex_;
  void* fence_ = nullptr;
  void* anchor_ = nullptr;  ///< Keeps the fence's block mapped, so that a new fence is quick and always fits.
};

}  // namespace halfbyte::cuda
