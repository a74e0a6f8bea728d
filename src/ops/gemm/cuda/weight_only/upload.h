// Brings a matrix's tiles to a GPU.
#pragma once

#include <cstddef>

#include "ops/gemm/cuda/weight_only/pack.h"

namespace halfbyte::cuda {

/// The host stages one run of panels while the device fetches and packs the run before it. The tiles are
/// complete when it returns. It does not wait for streams from `Runtime::create_stream`.
void upload_tiles(Device device, TileStager& stager, std::byte* tiles);

}  // namespace halfbyte::cuda
