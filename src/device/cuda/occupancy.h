#pragma once

#include "device/cuda/launch.h"

namespace halfbyte::cuda {

/// The clusters of such a grid that run at the same time. A cluster lies within one group of multiprocessors,
/// and those groups differ even between cards of one model. The answer is kept for each kernel and cluster
/// size.
int resident_clusters(const void* kernel, Device device, const Grid& grid);

}  // namespace halfbyte::cuda
