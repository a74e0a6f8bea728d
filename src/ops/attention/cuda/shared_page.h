// A cache page in shared memory, and the order in which the tensor cores meet its channels.
//
// Codes go from ldmatrix straight into B operands, by masking. A 16-bit unit holds 16 / bits codes, and a
// mask picks the same one from two units. That visits the channels out of order, which costs nothing: queries
// are stored in the order of the keys, and outputs are put back when they are written.
#pragma once

#include "ops/attention/kv_page.h"

namespace halfbyte::cuda {

/// Rows of codes, then the scales and offsets as they are in the cache.
struct SharedPage {
  PageLayout layout;

  /// An odd multiple of 16 bytes, so that ldmatrix meets no bank conflicts.
  HALFBYTE_HOST_DEVICE constexpr int row_pitch() const { return layout.row_bytes() | 16; }
  HALFBYTE_HOST_DEVICE constexpr int scales_byte() const { return kPageTokens * row_pitch(); }
  HALFBYTE_HOST_DEVICE constexpr int offsets_byte() const {
    return scales_byte() + layout.offsets_byte() - layout.scales_byte();
  }
  HALFBYTE_HOST_DEVICE constexpr int bytes() const {
    return scales_byte() + layout.bytes() - layout.scales_byte();
  }
};

/// The tensor core's k at which a key's channel arrives. Lane t of a quad holds word t of each 16 bytes.
HALFBYTE_HOST_DEVICE constexpr int key_order(int bits, int channel) {
  const int per_unit = 16 / bits;
  const int within = channel % (8 * per_unit);
  return channel - within + within % per_unit * 8 + within / per_unit;
}

/// The value channel in column `column` of the accumulator's block of eight number `block`.
HALFBYTE_HOST_DEVICE constexpr int value_channel(int bits, int block, int column) {
  const int per_unit = 16 / bits;
  return (block / per_unit * 8 + column) * per_unit + block % per_unit;
}

}  // namespace halfbyte::cuda
