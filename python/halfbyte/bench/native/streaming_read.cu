// Copies memory into shared memory and drops it. Like a layer, it takes half of each multiprocessor and fills
// its buffer before it waits for the previous kernel.
#include "bench/native/streaming_read.h"
#include "device/cuda/launch.h"
#include "device/cuda/ptx/cp_async.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kStages = 12;

struct Arguments {
  const uint4* data;
  std::size_t vectors;
};

__global__ void __launch_bounds__(kThreads)
    streaming_read_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ uint4 buffer[];
  ptx::griddepcontrol_launch_dependents();
  std::size_t next = blockIdx.x * kThreads + threadIdx.x;
  const auto request = [&](int stage) {
    if (next < arguments.vectors)
      ptx::cp_async(&buffer[stage * kThreads + threadIdx.x], arguments.data + next);
    ptx::cp_async_commit_group();
    next += gridDim.x * kThreads;
  };
  for (int stage = 0; stage < kStages; ++stage) request(stage);
  ptx::griddepcontrol_wait();
  for (int stage = 0; next < arguments.vectors; stage = (stage + 1) % kStages) {
    ptx::cp_async_wait_group<kStages - 1>();
    request(stage);
  }
  ptx::cp_async_wait_group<0>();
}

}  // namespace

std::uint8_t streaming_read(Device device, const void* data, std::size_t bytes, Stream stream) {
  launch<streaming_read_kernel>(
      {device, stream},
      {dim3(gpu_info(device).multiprocessors), kThreads, kStages * kThreads * sizeof(uint4)},
      Arguments{static_cast<const uint4*>(data), bytes / sizeof(uint4)});
  return 0;
}

}  // namespace halfbyte::cuda
