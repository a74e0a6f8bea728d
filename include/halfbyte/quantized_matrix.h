#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace halfbyte {

/// How a W8A8 layer rounds its inputs: code = clamp(round(x / scale) + zero, -128, 127).
struct Int8Inputs {
  float scale = 0;  ///< 0 gives each row a scale of its own, max |x| / `levels`.
  int zero = 0;     ///< Only with a fixed scale.
  float levels = 127;

  friend bool operator==(const Int8Inputs&, const Int8Inputs&) = default;
};

/// What all the group scales of one output share, such as the tensor scale of NVFP4. Some writers store a
/// multiplier and some a divisor, and the reciprocal of one would round the weights differently.
struct ChannelScale {
  float multiplier = 1;
  float divisor = 1;

  float applied_to(float scale) const { return scale * multiplier / divisor; }
};

/// The one plain description of a quantized weight matrix W[N, K], on the host. Every checkpoint layout is
/// decoded to it, and every back end packs from it.
///
/// The stored columns are sorted by group. With j = c / group_size, column c of row n holds
///
///     W[n, input_order[c]] = (codes[n, c] - zeros[n, j]) * scales[n, j] + offsets[n, j]
///
/// or, with `float_codes`,
///
///     W[n, input_order[c]] = value(codes[n, c]) * channel_scales[n].applied_to(scales[n, j])
struct QuantizedMatrix {
  std::int64_t out_features = 0;  ///< N
  std::int64_t in_features = 0;   ///< K
  int bits = 4;                   ///< 2, 3, 4 or 8. Codes and zeros are below 2^bits.
  std::int64_t group_size = 0;    ///< Columns that share a scale. The last group may be short.

  std::vector<std::uint8_t> codes;  ///< [N, columns()]
  std::vector<float> scales;        ///< [N, groups()]. May be negative.

  /// At most one of these two is filled, with [N, groups()] values. With `offsets` the zeros are 0. With
  /// neither the matrix is symmetric: the zeros are 2^(bits-1) and the offsets 0.
  std::vector<std::uint8_t> zeros;
  std::vector<float> offsets;

  /// The input that each column multiplies; empty if column c is input c. Every input appears once. An entry
  /// of -1 is a column that only pads its group to full size, and multiplies nothing.
  std::vector<std::int32_t> input_order;

  /// Makes it a W8A8 layer, whose weights have 8 bits, one symmetric group and no input order.
  std::optional<Int8Inputs> int8_inputs;

  /// The codes are floats: E2M1 at 4 bits, and E4M3, but never its NaN, at 8. There are no zeros or offsets.
  /// The scales of E2M1 codes have at most four significant bits, as E4M3 numbers and powers of two do.
  bool float_codes = false;

  /// [N], or empty for ones. Only with `float_codes`. Kernels apply them to the float32 sums.
  std::vector<ChannelScale> channel_scales;

  /// With E4M3 codes: the checkpoint prescribes inputs that are rounded to E4M3 too.
  bool fp8_inputs = false;

  std::int64_t columns() const {
    return input_order.empty() ? in_features : static_cast<std::int64_t>(input_order.size());
  }
  std::int64_t groups() const { return (columns() + group_size - 1) / group_size; }
  ChannelScale channel_scale(std::int64_t n) const {
    return channel_scales.empty() ? ChannelScale{} : channel_scales[n];
  }
};

}  // namespace halfbyte
