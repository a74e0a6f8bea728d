// Descriptions of global memory for TMA. Boxes that reach past an edge are filled with
// zeros.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

#include "halfbyte/tensor.h"

namespace halfbyte::cuda {

/// A matrix with 16-byte aligned rows, copied in boxes of `box_rows` rows by 128 bytes, swizzled for wgmma.
CUtensorMap swizzled_matrix_map(const TensorView& matrix, int box_rows);

/// The same for a 16-bit tensor of four axes, of which the last two are a matrix. A box has all of its rows.
CUtensorMap swizzled_blocks_map(const TensorView& blocks);

/// A contiguous array of 8-byte words. `sizes` and `box` list the fastest axis first; a box side is at most
/// 256.
CUtensorMap word_array_map(Device device, const void* data, std::array<std::uint64_t, 3> sizes,
                           std::array<std::uint32_t, 3> box);

}  // namespace halfbyte::cuda
