#include "bench/native/experts_bench.h"

#include <cmath>
#include <vector>

#include "bench/native/gemm_check.h"
#include "bench/native/random_weights.h"
#include "bench/native/tensors.h"
#include "core/check_number.h"
#include "ops/moe/experts.h"
#include "ops/moe/reference.h"

namespace halfbyte::bench {
namespace {

constexpr std::int64_t kCheckedTokens = 6;

std::vector<float> dequantize(const ops::Linear& layer) {
  const LinearFormat& format = layer.format();
  std::vector<float> values(format.out_features * format.in_features);
  layer.dequantize({values.data(), DType::float32, {format.out_features, format.in_features}});
  return values;
}

/// The seeded weights of one layer, which it can make again for the check.
struct RandomExperts {
  ops::LinearPtr matrix(WeightFormat format, std::int64_t outputs, std::int64_t inputs, int number) const {
    format.out_features = outputs;
    format.in_features = inputs;
    return reference::random_linear(format, random_bits(seed, number), options);
  }

  ops::LinearPtr router() const {
    return matrix({.element = dense_element(config.dtype)}, config.experts, gate.in_features, 0);
  }

  ops::PackedExpert expert(int number) const {
    return {{matrix(gate, 2 * gate.out_features, gate.in_features, 2 * number + 1)},
            {matrix(gate, gate.in_features, gate.out_features, 2 * number + 2)}};
  }

  reference::FloatExpert exact_expert(int number) const {
    const ops::PackedExpert packed = expert(number);
    const std::vector<float> interleaved = dequantize(*packed.front().layer);
    reference::FloatExpert exact{.down = {dequantize(*packed.back().layer)}};
    for (std::int64_t row = 0; row < 2 * gate.out_features; ++row) {
      std::vector<float>& weight = (row % 2 == 0 ? exact.gate : exact.up).weight;
      const auto first = interleaved.begin() + row * gate.in_features;
      weight.insert(weight.end(), first, first + gate.in_features);
    }
    return exact;
  }

  std::vector<double> expected(const std::vector<float>& rows) const {
    const reference::FloatProjection logits{dequantize(*router())};
    std::vector<double> y(rows.size());
    for (std::int64_t first = 0; first < std::ssize(rows); first += gate.in_features) {
      const std::vector<double> x(rows.begin() + first, rows.begin() + first + gate.in_features);
      for (const auto& [number, weight] : reference::route(logits(x), config)) {
        const std::vector<double> out = exact_expert(number)(x);
        for (std::int64_t i = 0; i < gate.in_features; ++i) y[first + i] += weight * out[i];
      }
    }
    return y;
  }

  ops::Experts layer() const {
    return {config, {.expert = [this](int number) { return expert(number); }, .router = router()}};
  }

  ExpertsConfig config;
  WeightFormat gate;
  LinearOptions options;
  std::uint64_t seed = 0;
};

}  // namespace

ExpertsMeasurement measure_experts(const ExpertsConfig& config, const WeightFormat& gate_format,
                                   const LinearOptions& options, std::int64_t tokens,
                                   std::size_t rotation_bytes) {
  check_range("tokens", tokens, 1);
  const RandomExperts known{config, gate_format, options};
  std::vector<ops::Experts> layers{known.layer()};
  const double unused = std::pow(1 - static_cast<double>(config.top_k) / config.experts, tokens);
  const auto read_bytes = static_cast<std::size_t>(static_cast<double>(layers[0].bytes()) * (1 - unused));
  const std::size_t copies = copies_to_pass(read_bytes, rotation_bytes);
  for (std::uint64_t seed = 1; seed < copies; ++seed)
    layers.insert(layers.begin(), RandomExperts{config, gate_format, options, seed}.layer());

  Tensors tensors;
  const std::shared_ptr<void> stream = Runtime::of(options.device).create_stream();
  const ExpertsCall call{.x = tensors.random(options.device, config.dtype, {tokens, gate_format.in_features}),
                         .y = tensors.empty(options.device, config.dtype, {tokens, gate_format.in_features}),
                         .stream = {stream.get()},
                         .workspace = tensors.workspace(options.device, layers[0].workspace_bytes(tokens))};
  const std::vector<std::int64_t> rows = sample_indices(tokens, kCheckedTokens);
  const std::vector<double> expected = known.expected(fetch_rows(call.x, rows));
  const auto error = [&] {
    const std::vector<float> found = fetch_rows(call.y, rows);
    return relative_error(found, expected, found);
  };
  // A result has passed through three projections.
  return {check_and_time(
              call.y, call.stream, copies, [&](std::size_t copy) { layers[copy].run(call); }, error,
              3 * tolerance(config.dtype, options)),
          read_bytes, copies};
}

}  // namespace halfbyte::bench
