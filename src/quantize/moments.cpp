#include "quantize/moments.h"

#include <algorithm>
#include <cmath>

#include "weights/stored.h"

namespace halfbyte::quantize {

Moments::Moments(const LayerSample& sample, const Poll& poll) {
  const std::int64_t tokens = sample.x.shape[0];
  const Device device = sample.x.device;
  const std::int64_t width = sample.x.shape[1];
  const std::int64_t outputs = sample.residual.shape[1];
  inputs = zeros(width, width, device);
  for (Drift& drift : drifts) {
    if (sample.dense_x) drift.inputs = zeros(width, width, device);
    if (sample.residual) drift.residual = zeros(width, outputs, device);
  }

  const std::int64_t piece = std::min<std::int64_t>(tokens, device.kind == DeviceKind::cpu ? 256 : 4096);
  const DeviceArray weights = to_device(sample.weights, device);
  const DeviceArray left({piece, width}, DType::float32, device);
  const DeviceArray right({piece, std::max(width, outputs)}, DType::float32, device);
  const float share = 1 / static_cast<float>(tokens);
  const std::int64_t middle = tokens / 2;
  for (std::int64_t first = 0, count = 0; first < tokens; first += count) {
    count = std::min(piece, (first < middle ? middle : tokens) - first);
    const Drift& drift = drifts[first < middle ? 0 : 1];
    const auto own = [&](const TensorView& all) { return all ? all.slice(0, first, count) : all; };
    const auto weighted = [&](const TensorView& from, const TensorView& minus, const DeviceArray& memory) {
      const TensorView to = memory.view.slice(0, 0, count).slice(1, 0, from.shape[1]);
      copy({.from = own(from), .to = to, .minus = own(minus), .row_factors = own(weights.view)});
      return to;
    };
    const TensorView x = weighted(sample.x, {}, left);
    const TensorView channels = layouts::transposed(x);
    add_product({channels, x, inputs.view, share, /*upper=*/true});
    if (sample.dense_x)
      add_product({channels, weighted(sample.x, sample.dense_x, right), drift.inputs.view, share});
    if (sample.residual)
      add_product(
          {channels, weighted(sample.residual, sample.dense_residual, right), drift.residual.view, share});
    if (poll) poll();
  }
}

std::vector<float> relative_weights(const TensorView& y) {
  std::vector<float> weights = row_squares(y);
  for (float& square : weights) square = std::isfinite(square) ? square : 0;
  std::vector<float> sorted = weights;
  std::ranges::nth_element(sorted, sorted.begin() + std::ssize(sorted) / 2);
  const float usual = sorted[sorted.size() / 2];
  for (float& weight : weights) weight = usual > 0 ? 1 / std::sqrt(std::max(weight / usual, 0.1F)) : 1;
  return weights;
}

}  // namespace halfbyte::quantize
