#pragma once

#include "device/cuda/launch.h"

namespace halfbyte::cuda {

/// A Hopper multiprocessor has 228 KiB of shared memory, and each block takes 2 KiB beside its dynamic part.
/// A grid that `spreads` asks for `kOverHalfBytes`, beside which there is room for one block of up to
/// `kMostSpreadBytes`.
inline constexpr int kOverHalfBytes = 113 * 1024;
inline constexpr int kMostSpreadBytes = (228 - 2 * 2) * 1024 - kOverHalfBytes;

/// Only two blocks of this size fit.
inline constexpr int kOverThirdBytes = 77 * 1024;

/// The clusters of such a grid that run at the same time. A cluster lies within one group of multiprocessors,
/// and those groups differ even between cards of one model. The answer is kept for each kernel and cluster
/// size.
int resident_clusters(const void* kernel, Device device, const Grid& grid);

}  // namespace halfbyte::cuda
