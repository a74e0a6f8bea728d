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

/// The one plain description of a quantized weight matrix W[N, K], on the host. Every checkpoint layout is
/// decoded to it, and every back end packs from it.
///
/// The stored columns are sorted by group. With j = c / group_size, column c of row n holds
///
///     W[n, input_order[c]] = (codes[n, c] - zeros[n, j]) * scales[n, j] + offsets[n, j]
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

  std::int64_t columns() const {
    return input_order.empty() ? in_features : static_cast<std::int64_t>(input_order.size());
  }
  std::int64_t groups() const { return (columns() + group_size - 1) / group_size; }
};

}  // namespace halfbyte
