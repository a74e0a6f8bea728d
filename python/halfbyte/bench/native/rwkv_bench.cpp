#include "bench/native/rwkv_bench.h"

#include <algorithm>
#include <vector>

#include "core/arithmetic.h"
#include "core/floats.h"
#include "core/runtime.h"

namespace halfbyte::bench {
namespace {

constexpr int kCountedTokens = 16;

/// Waits for the device in every layer, so its steps cannot be captured.
class CountingNetwork final : public models::Network {
 public:
  CountingNetwork(const models::Rwkv& network, std::vector<float>& activations)
      : network_(network), activations_(activations) {}

  const models::NetworkInfo& info() const override { return network_.info(); }
  std::size_t scratch_bytes(const models::StepSize& size) const override {
    return network_.scratch_bytes(size);
  }

  void forward(const models::Step& step) const override {
    network_.forward(step, [&](const TensorView& hidden) {
      Runtime& runtime = Runtime::of(hidden.device);
      std::vector<std::byte> copy(hidden.elements() * size_of(hidden.dtype));
      runtime.copy(copy.data(), hidden.data, copy.size(), step.stream);
      runtime.synchronize(step.stream);
      const std::vector<float> values = to_floats({copy.data(), hidden.dtype, {hidden.elements()}});
      activations_.insert(activations_.end(), values.begin(), values.end());
    });
  }

 private:
  const models::Rwkv& network_;
  std::vector<float>& activations_;
};

NetworkPtr first_blocks(RwkvConfig config, const WeightReader& weights, const ModelOptions& options) {
  config.layers = std::min(config.layers, kCheckedLayers);
  return std::make_shared<models::Rwkv>(config, options, weights);
}

}  // namespace

RwkvBench::RwkvBench(const RwkvConfig& config, const WeightReader& weights, const ModelOptions& options)
    : options_(options),
      checked_(first_blocks(config, weights, options)),
      independent_(first_blocks(config, weights,
                                {.weight_bits = options.weight_bits,
                                 .activations = Activations::floating,
                                 .head_bits = options.head_bits})),
      free_before_(Runtime::of(options.device).free_bytes()),
      network_(std::make_shared<models::Rwkv>(config, options, weights)) {}

ModelMeasurement RwkvBench::measure(const ModelProblem& problem) const {
  check_logits(checked_, independent_, options_, problem);
  return measure_network(network_, options_, problem, free_before_);
}

double RwkvBench::nonzero_share() const {
  std::vector<float> activations;
  const auto engine =
      std::make_shared<engine::Engine>(std::make_shared<CountingNetwork>(*network_, activations), options_);
  const std::int64_t vocabulary = network_->info().vocabulary_size;
  std::vector<std::int32_t> text(kCountedTokens);
  for (int i = 0; i < kCountedTokens; ++i)
    text[i] = static_cast<std::int32_t>(random_bits(0, i) % vocabulary);
  std::vector<float> logits(kCountedTokens * vocabulary);
  Generation generation =
      engine->start_logits(text, {logits.data(), DType::float32, {kCountedTokens, vocabulary}});
  while (!generation.done()) generation.step();
  const auto positive = std::ranges::count_if(activations, [](float value) { return value > 0; });
  return static_cast<double>(positive) / static_cast<double>(activations.size());
}

}  // namespace halfbyte::bench
