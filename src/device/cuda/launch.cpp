#include "device/cuda/launch.h"

#include <array>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>
#include <tuple>

#include "device/cuda/graph.h"
#include "device/cuda/occupancy.h"

namespace halfbyte::cuda {
namespace {

bool dependent_launch_allowed() {
  static const bool allowed = [] {
    const char* setting = std::getenv("HALFBYTE_DEPENDENT_LAUNCH");
    return setting == nullptr || std::string_view(setting) != "0";
  }();
  return allowed;
}

void configure(const void* kernel, const GpuInfo& gpu) {
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  const int dynamic_bytes = gpu.shared_bytes_per_block - static_cast<int>(attributes.sharedSizeBytes);
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes),
             "raising a kernel's shared memory");
  // Kernels can only share a multiprocessor, and so overlap, if they agree on how its memory is divided.
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                  cudaSharedmemCarveoutMaxShared),
             "setting a kernel's shared memory");
}

/// A kernel that starts early gets whatever room is free, so its blocks can pair up on some multiprocessors
/// and leave others idle. The kernels after it find the same uneven room, and a whole decode step runs on two
/// thirds of the card. So such a kernel asks for just over half of the shared memory. The next one need not,
/// and could then not start beside it: it finds room for exactly one block everywhere.
int shared_bytes_of(const Grid& grid, const GpuInfo& gpu) {
  thread_local bool last_took_more = false;
  const bool takes_more = grid.spreads && !last_took_more &&
                          static_cast<int>(grid.blocks.x * grid.blocks.y) <= gpu.multiprocessors;
  last_took_more = takes_more;
  return takes_more ? kOverHalfBytes : grid.shared_bytes;
}

}  // namespace

int resident_clusters(const void* kernel, Device device, const Grid& grid) {
  static std::mutex mutex;
  static std::map<std::tuple<const void*, int, int>, int> known;
  const std::scoped_lock lock(mutex);
  int& clusters = known[{kernel, device.index, grid.cluster_blocks}];
  if (clusters > 0) return clusters;

  const DeviceScope scope(device);
  configure(kernel, gpu_info(device));
  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  const cudaLaunchConfig_t config{
      grid.blocks, dim3(grid.threads), static_cast<std::size_t>(grid.shared_bytes), nullptr, &cluster, 1};
  check_cuda(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config), "counting a kernel's clusters");
  return clusters;
}

void launch_kernel(const void* kernel, std::atomic<std::uint64_t>& configured, const Queue& queue,
                   const Grid& grid, const void* argument) {
  const GpuInfo& gpu = gpu_info(queue.device);
  const DeviceScope scope(queue.device);
  const std::uint64_t device_bit = queue.device.index < 64 ? std::uint64_t{1} << queue.device.index : 0;
  if ((configured & device_bit) == 0) {
    configure(kernel, gpu);
    configured |= device_bit;
  }

  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config{
      grid.blocks,          dim3(grid.threads), static_cast<std::size_t>(shared_bytes_of(grid, gpu)),
      native(queue.stream), attributes.data(),  0};
  if (gpu.hopper_kernels && dependent_launch_allowed()) {
    cudaLaunchAttribute& dependent = attributes[config.numAttrs++];
    dependent.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    dependent.val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster_blocks > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  }
  void* pointer = const_cast<void*>(argument);
  if (Recording* recording = Recording::of(queue.stream))
    return recording->add_kernel(config, kernel, &pointer);
  check_cuda(cudaLaunchKernelExC(&config, kernel, &pointer), "launching a kernel");
}

}  // namespace halfbyte::cuda
