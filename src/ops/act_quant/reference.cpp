#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "ops/act_quant/reference.h"
#include "ops/reference.h"
#include "weights/code_values.h"

namespace halfbyte::reference {
namespace {

float largest_magnitude(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) {
    if (std::isnan(value)) return value;
    largest = std::max(largest, std::abs(value));
  }
  return largest;
}

float levels_of(const ActivationQuantizer& quantizer) {
  if (quantizer.type == CodeType::int8) return quantizer.int8.levels;
  if (quantizer.type == CodeType::e4m3) return kLargestE4m3;
  if (quantizer.type == CodeType::e2m1) return kLargestE2m1;
  return quantizer.type == CodeType::uint4 ? 15 : 7;
}

std::uint8_t encode(float steps, const ActivationQuantizer& quantizer) {
  if (quantizer.type == CodeType::e4m3) return to_e4m3(steps);
  if (quantizer.type == CodeType::e2m1) return to_e2m1(steps);
  const int count = 1 << bits_of(quantizer.type);
  const int lowest = quantizer.type == CodeType::uint4 ? 0 : -count / 2;
  const double level = std::nearbyint(double{steps}) + quantizer.int8.zero;
  return static_cast<int>(std::fmin(std::fmax(level, lowest), lowest + count - 1)) & (count - 1);
}

/// Writes a byte for each value, and returns the scale.
float quantize_group(std::span<const float> u, const ActivationQuantizer& quantizer, std::uint8_t* codes) {
  const auto r = [&](float value) { return round_to_dtype(value, quantizer.dtype); };
  const CodeType type = quantizer.type;
  const float a = largest_magnitude(u);
  const float levels = levels_of(quantizer);
  float s = type == CodeType::int8 || quantizer.by_reciprocal ? a / levels : a * (1 / levels);
  if (quantizer.int8.scale != 0) s = quantizer.int8.scale;
  if (s < std::numeric_limits<float>::min()) return 0;
  if (type == CodeType::e2m1) s = std::isfinite(s) ? std::min(s, kLargestE4m3) : std::nanf("");

  const float reciprocal = std::isinf(r(levels / a)) ? levels / a : r(levels / a);
  for (const float value : u) {
    float steps = type == CodeType::e4m3 ? value * (1 / s) : value / s;
    if (quantizer.by_reciprocal) steps = r(value * reciprocal);
    *codes++ = encode(steps, quantizer);
  }
  if (type == CodeType::e2m1) return from_e4m3(to_e4m3(s));
  return type == CodeType::e4m3 ? s : r(s);
}

std::vector<float> smoothed(std::span<const double> row, const ActivationQuantizer& quantizer) {
  const auto r = [&](double value) { return round_to_dtype(static_cast<float>(value), quantizer.dtype); };
  std::vector<float> u(row.size() / (quantizer.glu ? 2 : 1));
  for (std::size_t k = 0; k < u.size(); ++k) {
    const float v = quantizer.glu ? r(row[2 * k] * r(gelu(row[2 * k + 1]))) : static_cast<float>(row[k]);
    const float smooth = quantizer.smooth ? static_cast<const float*>(quantizer.smooth.data)[k] : 1;
    u[k] = quantizer.type == CodeType::e4m3 ? (v + quantizer.shift) * (1 / smooth)
                                            : r(r(v + quantizer.shift) / smooth);
  }
  return u;
}

}  // namespace

ActivationCodes Codes::view() const {
  const auto matrix = [this](const auto& values, DType dtype) {
    return TensorView(values.data(), dtype, {rows, std::ssize(values) / std::max<std::int64_t>(rows, 1)});
  };
  return {type, matrix(codes, DType::uint8), matrix(scales, DType::float32),
          low_rank.empty() ? TensorView() : matrix(low_rank, DType::float32)};
}

Codes quantize(const TensorView& x, const ActivationQuantizer& quantizer) {
  Codes result{quantizer.type, x.shape[0]};
  for (std::int64_t m = 0; m < result.rows; ++m) {
    const std::vector<double> row = row_of(x, m);
    for (std::int64_t r = 0; r < quantizer.down.shape[0]; ++r) {
      result.low_rank.push_back(static_cast<float>(dot(row, row_of(quantizer.down, r))));
    }

    const std::vector<float> u = smoothed(row, quantizer);
    const std::int64_t width = std::ssize(u);
    const std::int64_t group = group_size_of(quantizer.type, width);
    std::vector<std::uint8_t> codes(groups_of(quantizer.type, width) * group);
    for (std::int64_t k = 0; k < width; k += group) {
      result.scales.push_back(
          quantize_group(std::span(u).subspan(k, std::min(group, width - k)), quantizer, &codes[k]));
    }
    const bool nibbles = bits_of(quantizer.type) == 4;
    for (std::size_t k = 0; k < codes.size(); k += nibbles ? 2 : 1) {
      result.codes.push_back(nibbles ? codes[k] | codes[k + 1] << 4 : codes[k]);
    }
  }
  return result;
}

}  // namespace halfbyte::reference
