#include "bench/native/gemm_check.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <numeric>

#include "core/arithmetic.h"
#include "core/floats.h"
#include "core/runtime.h"
#include "ops/gemm/call.h"
#include "ops/gemm/reference.h"
#include "ops/reference.h"

namespace halfbyte::bench {
namespace {

constexpr std::int64_t kSampledRows = 12;
constexpr std::int64_t kSampledChannels = 96;

/// Some rows of a table that has `all_rows` rows, or is empty.
template <class T>
std::vector<T> pick_rows(const std::vector<T>& table, std::int64_t all_rows,
                         const std::vector<std::int64_t>& rows) {
  const std::int64_t width = std::ssize(table) / all_rows;
  std::vector<T> picked;
  for (const std::int64_t row : rows) {
    picked.insert(picked.end(), table.begin() + row * width, table.begin() + (row + 1) * width);
  }
  return picked;
}

}  // namespace

std::vector<float> fetch_rows(const TensorView& matrix, const std::vector<std::int64_t>& rows) {
  const std::int64_t row_bytes = matrix.shape[1] * size_of(matrix.dtype);
  std::vector<std::byte> host(rows.size() * row_bytes);
  for (std::size_t i = 0; i < rows.size(); ++i) {
    Runtime::of(matrix.device).copy_now(&host[i * row_bytes], matrix.slice(0, rows[i], 1).data, row_bytes);
  }
  return to_floats(TensorView(host.data(), matrix.dtype, {std::ssize(rows), matrix.shape[1]}));
}

float random_bell(std::uint64_t seed, std::uint64_t index) {
  const std::uint64_t bits = random_bits(seed, index);
  const std::uint64_t sum = (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
  return (static_cast<float>(static_cast<int>(sum)) * 0x1p-16F - 2) * 1.7320508F;
}

double relative_error(std::span<const float> sample, std::span<const double> expected,
                      std::span<const float> all) {
  for (const float value : all) {
    if (!std::isfinite(value)) return std::numeric_limits<double>::infinity();
  }
  double squared_error = 0;
  double squared_norm = 0;
  for (std::size_t i = 0; i < sample.size(); ++i) {
    const double difference = sample[i] - expected[i];
    squared_error += difference * difference;
    squared_norm += expected[i] * expected[i];
  }
  return std::sqrt(squared_error / squared_norm);
}

std::vector<std::int64_t> sample_indices(std::int64_t size, std::int64_t count) {
  std::vector<std::int64_t> indices(std::min(size, count));
  std::iota(indices.begin(), indices.end(), 0);
  if (size <= count) return indices;
  for (std::int64_t i = 1; i + 1 < count; ++i) {
    const std::int64_t first = i * size / count;
    const std::int64_t end = (i + 1) * size / count;
    indices[i] = first + static_cast<std::int64_t>(random_bits(size, i) % (end - first));
  }
  indices.back() = size - 1;
  return indices;
}

ChannelSample::ChannelSample(const QuantizedMatrix& matrix)
    : channels(sample_indices(matrix.out_features, kSampledChannels)),
      weights(reference::dequantize(
          {.out_features = std::ssize(channels),
           .in_features = matrix.in_features,
           .bits = matrix.bits,
           .group_size = matrix.group_size,
           .codes = pick_rows(matrix.codes, matrix.out_features, channels),
           .scales = pick_rows(matrix.scales, matrix.out_features, channels),
           .zeros = pick_rows(matrix.zeros, matrix.out_features, channels),
           .offsets = pick_rows(matrix.offsets, matrix.out_features, channels),
           .input_order = matrix.input_order,
           .float_codes = matrix.float_codes,
           .channel_scales = pick_rows(matrix.channel_scales, matrix.out_features, channels)})) {}

GemmCheck::GemmCheck(const ChannelSample& sample, const TensorView& x, int fp8_weight_bits)
    : rows_(sample_indices(x.shape[0], kSampledRows)), channels_(sample.channels) {
  std::vector<float> inputs = fetch_rows(x, rows_);
  const std::int64_t columns = x.shape[1];
  if (fp8_weight_bits != 0)
    inputs = reference::rounded_to_fp8(inputs, columns, fp8_weight_bits == 8 ? 128 : columns);
  const GemmCall call{.x = TensorView(inputs.data(), DType::float32, {std::ssize(rows_), columns})};
  expected_ = reference::linear(call, fp8_weight_bits == 0 || fp8_weight_bits == 8
                                          ? sample.weights
                                          : reference::weights_in_fp8(sample.weights, columns));
}

double GemmCheck::error(const TensorView& y) const {
  const std::vector<float> found = fetch_rows(y, rows_);
  std::vector<float> sample;
  for (std::size_t row = 0; row < rows_.size(); ++row) {
    for (const std::int64_t channel : channels_) sample.push_back(found[row * y.shape[1] + channel]);
  }
  return relative_error(sample, expected_, found);
}

double tolerance(DType dtype, const LinearOptions& options) {
  if (options.device.kind == DeviceKind::cpu && options.activations != Activations::floating) return 2e-2;
  if (dtype == DType::bfloat16) return 8e-3;
  return dtype == DType::float16 ? 1e-3 : 1e-4;
}

}  // namespace halfbyte::bench
