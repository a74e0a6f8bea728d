// A page of the KV cache: 64 positions of one head's keys or values. The bytes are the same on every device.
//
// An unquantized page is [64, head_size] of the activations' type. A quantized page holds
//   codes    [64, head_size], unsigned, the even channel in a byte's low nibble
//   scales   float32 [64]
//   offsets  KeyOffset [kKeyOffsets], for keys only
// and a row is (code - 2^(bits-1)) * scale. To quantize a row, take e, its largest element if that is at
// least minus its smallest, else its smallest. The scale is -e / 2^(bits-1), and codes are rounded to nearest
// and clamped. A row of zeros has scale 0, and a row with a NaN or an infinity has scale NaN.
//
// Values are quantized as they are. Keys have channels far larger than the rest, which would use up the
// range:
//  1. Before the rotary embedding, the page's offsets are subtracted. Attention adds them back, rotated,
//     so it does not matter how fast their channels turn.
//  2. After it, the row is multiplied by an orthogonal, symmetric Hadamard matrix that spreads what is left.
//     Queries get the same.
//
// A row depends only on itself and on the first key of its page. So the bytes do not depend on how appends
// were split, and cropping a sequence changes nothing that stays.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"

namespace halfbyte {

inline constexpr int kPageTokens = 64;

/// Keys are stored so that channels i and i + head_size / 2 are a rotary pair. If only the first `turned`
/// pairs of a head turn, and so pair i with i + turned, that moves channels: this is the caller's for a
/// stored one.
HALFBYTE_HOST_DEVICE constexpr int given_channel(int head_size, int turned, int pair, bool high) {
  if (pair < turned) return high ? pair + turned : pair;
  return high ? pair + head_size / 2 : pair + turned;
}

/// The first page of which the query at `position` sees anything, in a window of so many tokens or 0 for
/// none.
HALFBYTE_HOST_DEVICE constexpr int first_seen_page(int position, int window) {
  return window == 0 || position < window ? 0 : (position - window + 1) / kPageTokens;
}

/// The value that channels `pair` and `pair + head_size / 2` have in a page's first key, after the key norm
/// and before the rotation. At each position it is turned by the float32 product position * frequency.
///
/// A pair's size is low^2 + high^2, and the median is element (head_size / 2) / 2 of the sorted sizes. A page
/// lists the largest pairs above `kOutlierRatio` medians, largest first and the lower pair first among
/// equals. Unused entries are all zero.
struct KeyOffset {
  std::int32_t pair;
  float frequency;
  float low;
  float high;
};

inline constexpr int kKeyOffsets = 8;
inline constexpr float kOutlierRatio = 16;

/// The Hadamard matrix is butterflies (a + b, a - b) between channels 1, 2, 4, ... block / 2 apart within
/// each half of the head, and one between the halves, divided by sqrt(2 * block).
HALFBYTE_HOST_DEVICE constexpr int hadamard_block(int head_size) {
  const int half = head_size / 2;
  return (half & -half) < 64 ? half & -half : 64;
}

struct PageLayout {
  int head_size = 0;
  int bits = 16;  ///< 4 or 8; or the size of the activations' type, 16 or 32.
  bool keys = false;

  HALFBYTE_HOST_DEVICE constexpr bool quantized() const { return bits < 16; }
  HALFBYTE_HOST_DEVICE constexpr int row_bytes() const { return head_size * bits / 8; }
  HALFBYTE_HOST_DEVICE constexpr int scales_byte() const { return kPageTokens * row_bytes(); }
  HALFBYTE_HOST_DEVICE constexpr int offsets_byte() const { return scales_byte() + kPageTokens * 4; }

  /// A multiple of 16.
  HALFBYTE_HOST_DEVICE constexpr int bytes() const {
    if (!quantized()) return scales_byte();
    return offsets_byte() + (keys ? kKeyOffsets * static_cast<int>(sizeof(KeyOffset)) : 0);
  }
};

}  // namespace halfbyte
