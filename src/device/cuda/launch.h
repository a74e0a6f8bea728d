// Launching kernels, with dependent launch wherever the card has it.
#pragma once

#include <atomic>
#include <cstdint>
#include <type_traits>

#include "device/cuda/runtime.h"

namespace halfbyte::cuda {

/// Where work is queued.
struct Queue {
  Device device;
  Stream stream;
};

struct Grid {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
  int cluster_blocks = 1;  ///< Along x.

  /// For blocks that take up to 110 KiB, under half of a Hopper multiprocessor: keeps any two off the same
  /// one, if there are enough multiprocessors.
  bool spreads = false;
};

/// `configured` has a bit for each device on which this kernel's attributes have been set.
void launch_kernel(const void* kernel, std::atomic<std::uint64_t>& configured, const Queue& queue,
                   const Grid& grid, const void* argument);

/// Every kernel takes one struct.
template <auto kKernel, class Argument>
void launch(const Queue& queue, const Grid& grid, const Argument& argument) {
  static_assert(std::is_same_v<decltype(kKernel), void (*)(Argument)>);
  static std::atomic<std::uint64_t> configured;
  launch_kernel(reinterpret_cast<const void*>(kKernel), configured, queue, grid, &argument);
}

}  // namespace halfbyte::cuda
