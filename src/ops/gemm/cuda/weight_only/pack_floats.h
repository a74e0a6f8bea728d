// The part of pack.h that writes and reads E2M1 and E4M3 weights. Formats and matrices are in kernel groups.
#pragma once

#include "ops/gemm/cuda/weight_only/pack.h"

namespace halfbyte::cuda {

/// Fills the tiles of a blank image, and the scales of its `affine`.
void pack_float_codes(const QuantizedMatrix& matrix, PackedImage& image, ExactParameters& exact);

/// As `unpack_weights`.
void unpack_float_codes(const WeightFormat& format, const PackedImage& image, const ExactParameters& exact,
                        float* weight);

}  // namespace halfbyte::cuda
