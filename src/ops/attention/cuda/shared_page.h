// A cache page in shared memory, and the order in which the tensor cores meet its channels.
//
// Codes go from ldmatrix straight into operands, by masking. A 16-bit unit holds 16 / bits codes, and a
// mask picks the same one from two units. That visits the channels out of order, which costs nothing: queries
// are stored in the order of the keys, and outputs are put back when they are written.
#pragma once

#include "ops/attention/kv_page.h"

namespace halfbyte::cuda {

/// Where a byte of a slot's codes lies. Scales and offsets lie as they do in the cache.
///
/// Within each 128 bytes, runs of 16 change places, so that ldmatrix meets no bank conflicts, or with heads
/// of 96 few. Padded rows would do that too, but cp.async fills them several percent more slowly.
HALFBYTE_HOST_DEVICE constexpr unsigned swizzled_byte(const PageLayout& layout, unsigned slot,
                                                      unsigned byte) {
  const unsigned place = slot * layout.row_bytes() + byte;
  return place ^ (layout.row_bytes() % 128 == 0 ? slot : place / 128) % 8 * 16;
}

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
