// Rounding a dense matrix to the nearest 4- or 8-bit codes, without calibration data.
#pragma once

#include <cstdint>

#include "halfbyte/quantized_matrix.h"
#include "quantize/grid.h"
#include "weights/format.h"

namespace halfbyte::quantize {

/// The format that `round_to_nearest` gives. The group is the largest of 128, 64 and 32 that divides K; if
/// none does it is 32, and the last group is short. 4 bits have integer zeros, and 8 bits are symmetric.
WeightFormat rounded_format(std::int64_t out_features, std::int64_t in_features, int bits);

/// Rounds a contiguous float host tensor [N, K], on all threads. At 4 bits each group takes, of a few ranges
/// up to its full one, that with the least squared error. Scales are never 0, and are exact in float16
/// unless they are too large for it. A weight that is not finite is an ArgumentError.
QuantizedMatrix round_to_nearest(const TensorView& weight, int bits);

/// The same, in another format.
QuantizedMatrix round_to_nearest(const TensorView& weight, const GridRule& rule);

/// To E4M3 with one scale a row, for inputs that are rounded to E4M3 too. The scales are as in a GridRule.
QuantizedMatrix round_to_fp8(const TensorView& weight, bool bfloat16_scales);

/// Fills uint8 `blocks` [N, K / 32, 16] and `scales` [N, K / 32] as gpt-oss stores them. A group takes the
/// least scale that clips nothing, or half of it if that leaves less error. MXFP4's own values stay exact.
void round_to_mxfp4(const TensorView& weight, const TensorView& blocks, const TensorView& scales);

}  // namespace halfbyte::quantize
