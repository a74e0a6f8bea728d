// The part of pack.h that writes and reads E2M1 and E4M3 weights. Formats and matrices are in kernel groups.
#pragma once

#include "ops/gemm/cuda/weight_only/pack.h"

namespace halfbyte::cuda {

/// Stages the scales of one channel, and returns whether the tiles hold them exactly. Staged scales have no
/// sign, so it moves theirs into the matrix's codes, and it clears the codes of groups whose weights are 0.
bool stage_float_scales(QuantizedMatrix& matrix, std::int64_t channel, const TileLayout& layout,
                        const StagedChannel& staged, ChannelAffine& affine, int& exponent);

/// As `unpack_weights`.
void unpack_float_codes(const WeightFormat& format, const PackedImage& image, const ExactParameters& exact,
                        float* weight);

}  // namespace halfbyte::cuda
