#include "models/calibration.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/floats.h"
#include "models/weight_checks.h"
#include "quantize/awq.h"
#include "quantize/factors.h"
#include "quantize/gptq.h"
#include "weights/slice.h"

namespace halfbyte::models {
namespace {

using quantize::DeviceArray;
using quantize::FloatMatrix;

// More damping than GPTQ's authors use holds up better on text unlike the calibration's.
constexpr double kPublishedDamping = 0.01;
constexpr double kFittedDamping = 0.05;

std::vector<std::int32_t> identity(std::int64_t size) {
  std::vector<std::int32_t> values(size);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

bool is_finite(const DeviceArray& matrix) {
  return !matrix.view || std::ranges::all_of(quantize::diagonal(matrix.view),
                                             [](float value) { return std::isfinite(value); });
}

}  // namespace

BlockQuantizer::BlockQuantizer(const Calibration& calibration, const WeightReader& dense,
                               const BlockProgress& progress)
    : calibration_(calibration), dense_(dense), poll_([this, &progress] { progress(done_); }) {
  quantized_ = [this](const std::string& name) -> std::optional<Weight> {
    if (const auto found = block_.vectors.find(name); found != block_.vectors.end())
      return DenseWeight{{found->second.data(), DType::float32, {std::ssize(found->second)}}};
    const auto found = block_.matrices.find(name.substr(0, name.rfind('.')));
    if (found != block_.matrices.end() && name.ends_with(".weight")) return found->second;
    return dense_(name);
  };
}

DenseWeight BlockQuantizer::read(const std::string& name, std::initializer_list<std::int64_t> shape) const {
  Weight weight = required_weight(dense_, name);
  auto* stored = std::get_if<DenseWeight>(&weight);
  if (stored == nullptr) fail(name, ": expected dense weights, found quantized ones");
  check_dense(name, stored->tensor, shape);
  check_finite(name, stored->tensor);
  return std::move(*stored);
}

std::vector<float> BlockQuantizer::floats(const std::string& name, std::int64_t size) const {
  return to_floats(read(name, {size}).tensor);
}

DeviceArray BlockQuantizer::stacked_weights(std::span<const Projection> parts, Device device) const {
  std::int64_t rows = 0;
  for (const Projection& part : parts) rows += part.out_features;
  const DeviceArray stacked({rows, parts[0].in_features}, DType::float32, device);
  std::int64_t first = 0;
  for (const Projection& part : parts) {
    const DenseWeight weight = read(part.name + ".weight", {part.out_features, part.in_features});
    quantize::copy({.from = quantize::to_device(weight.tensor, device).view,
                    .to = stacked.view.slice(0, first, part.out_features)});
    first += part.out_features;
  }
  return stacked;
}

std::vector<float> BlockQuantizer::quantize(std::span<const Projection> parts,
                                            const quantize::LayerSample& sample, const Producer& producer) {
  const auto named = calibration_.rules.find(parts[0].name);
  if (named == calibration_.rules.end()) fail("rules: expected one for ", parts[0].name, ", found none");
  const quantize::GridRule& rule = named->second;
  const Device device = sample.x.device;
  const DeviceArray stored = stacked_weights(parts, device);
  const quantize::Moments moments(sample, poll_);
  if (!is_finite(moments.inputs) || !is_finite(moments.drifts[0].inputs) ||
      !is_finite(moments.drifts[1].inputs))
    fail<CheckpointError>(parts[0].name, ": expected finite inputs, found an infinity or a NaN");

  std::vector<float> factors(parts[0].in_features, 1);
  const bool divides = producer.divide && calibration_.method != CalibratedMethod::gptq;
  const auto divide = [&](std::vector<float> by_source) {
    producer.divide(by_source);
    std::ranges::transform(producer.sources, factors.begin(), [&](std::int32_t i) { return by_source[i]; });
  };
  QuantizedMatrix matrix;
  if (calibration_.method == CalibratedMethod::awq) {
    const FloatMatrix weight = quantize::to_host({.from = stored.view});
    const FloatMatrix inputs = quantize::to_host({.from = moments.inputs.view, .mirrored = true});
    if (divides) divide(quantize::search_factors(weight, inputs, producer.sources, rule, device, poll_));
    matrix = quantize::round_with_factors(weight, inputs, factors, rule, poll_);
  } else {
    const quantize::Gptq gptq(moments.inputs.view, fits() ? kFittedDamping : kPublishedDamping, poll_);
    const FloatMatrix weight =
        fits() ? gptq.fit(stored.view, moments) : quantize::to_host({.from = stored.view});
    if (divides)
      divide(quantize::balance_factors(weight, gptq.importance(), producer.sources, rule.group_size));
    matrix = gptq.quantize(weight, factors, rule, calibration_.act_order);
  }

  std::int64_t first = 0;
  for (const Projection& part : parts) {
    block_.matrices[part.name] = layouts::slice_outputs(matrix, first, part.out_features);
    first += part.out_features;
  }
  done_ += stored.view.elements();
  return divides ? factors : std::vector<float>();
}

Producer BlockQuantizer::norm_producer(const std::string& norm, std::int64_t size, float offset) {
  const auto divide = [this, name = weight_of(norm), size, offset](std::vector<float>& factors) {
    const DenseWeight stored = read(name, {size});
    const DType dtype = stored.tensor.dtype;
    std::vector<float>& weights = block_.vectors[name] = to_floats(stored.tensor);
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const float effective = weights[i] + offset;
      float divided = effective / factors[i] - offset;
      if (dtype != DType::float32) divided = from_16_bits(to_16_bits(divided, dtype), dtype);
      if (!std::isnormal(divided + offset)) {
        if (effective != 0) factors[i] = 1;
        continue;
      }
      factors[i] = effective / (divided + offset);
      weights[i] = divided;
    }
  };
  return {identity(size), divide};
}

Producer BlockQuantizer::rows_producer(const Projection& part, std::int64_t first, std::int64_t count,
                                       float power) {
  const auto divide = [this, part, first, power](std::vector<float>& factors) {
    std::vector<float> divisors(part.out_features, 1);
    std::ranges::transform(factors, divisors.begin() + first,
                           [&](float factor) { return std::pow(factor, 1 / power); });
    quantize::divide_rows(block_.matrices.at(part.name), divisors, calibration_.rules.at(part.name));
    if (!part.has_bias) return;
    std::vector<float>& bias = block_.vectors[part.name + ".bias"] =
        floats(part.name + ".bias", part.out_features);
    std::ranges::transform(bias, divisors, bias.begin(), std::divides());
  };
  return {identity(count), divide};
}

Calibrator::Calibrator(const AnyConfig& config, Device device, Calibration calibration,
                       std::span<const std::int32_t> tokens, std::int64_t length, const WeightReader& weights)
    : calibration_(std::move(calibration)), quantized_(config, device, tokens, length, weights) {
  if (calibration_.method == CalibratedMethod::fitted) dense_ = clone(quantized_.buffers());
}

QuantizedBlock Calibrator::quantize_next_block(const WeightReader& weights, const BlockProgress& progress) {
  BlockQuantizer block(calibration_, weights, progress);
  const BlockTokens tokens{quantized_.buffers(), dense_, quantized_.length(), quantized_.options()};
  std::visit([&](const auto& config) { quantize_block(config, quantized_.take_block(), block, tokens); },
             quantized_.config());
  return block.take_result();
}

}  // namespace halfbyte::models
