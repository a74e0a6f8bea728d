#include "bench/native/model_bench.h"

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "bench/native/gemm_check.h"
#include "bench/native/random_weights.h"
#include "bench/native/timing.h"
#include "core/arithmetic.h"
#include "core/check.h"
#include "core/runtime.h"
#include "models/decoder.h"
#include "ops/gemm/reference.h"

namespace halfbyte::bench {
namespace {

/// The logits' relative L2 error that rounding may account for. Wrong logits are about 1.4 away.
constexpr double kLogitTolerance = 0.05;

/// The same where eight GEMMs round their inputs to E4M3. The CPU's model has its weights rounded alike.
constexpr double kFp8LogitTolerance = 0.15;

/// Far more than the first sequence makes while the others' prompts are read and the steps are timed.
constexpr std::int64_t kMostDecodedTokens = 4096;

/// On a GPU they replay one graph.
constexpr std::int64_t kCheckedNewTokens = 4;

/// Layers of random weights, made on the device. It can give the same weights again, dense and on the host.
class RandomLayers final : public models::LayerSource {
 public:
  RandomLayers(const ModelOptions& options, const BlockFormats& formats)
      : options_(options), formats_(formats) {}

  std::vector<ops::LinearPtr> linears(const models::ProjectionGroup& group) override {
    const bool bfloat16 = models::activation_dtype(options_) == DType::bfloat16;
    const WeightFormat dense{.element = bfloat16 ? Element::bfloat16 : Element::float16};
    WeightFormat format = group.mixture ? formats_.experts : formats_.others;
    if (group.role != models::ProjectionGroup::Role::block || format.dense()) format = dense;
    format.out_features = group.out_features();
    format.in_features = group.parts.front().in_features;
    if (format.ordered_columns > 0) format.ordered_columns = format.in_features;
    const ops::LinearPtr layer =
        reference::random_linear(format, random_bits(0, layers_made_++), models::linear_options(options_));
    if (!on_host_) return {layer};
    std::vector<float> values(format.out_features * format.in_features);
    const auto weight = [&] {
      return TensorView(values.data(), DType::float32, {format.out_features, format.in_features});
    };
    layer->dequantize(weight());
    if (options_.activations == Activations::fp8 && format.bits() == 4)
      values = reference::weights_in_fp8(std::move(values), format.in_features);
    return {ops::pack_dense_linear(weight(), {}, DType::float32, {})};
  }

  /// Ones, but for decays that leave a state some tens of tokens.
  std::vector<float> vector(const std::string& name, std::initializer_list<std::int64_t> shape) override {
    std::vector<float> values(TensorView(nullptr, DType::float32, shape).elements(),
                              name.ends_with("A_log") ? -3.0F : 1.0F);
    return values;
  }

  void start_again(bool on_host) {
    layers_made_ = 0;
    on_host_ = on_host;
  }

 private:
  ModelOptions options_;
  BlockFormats formats_;
  std::uint64_t layers_made_ = 0;
  bool on_host_ = false;
};

/// Keeps the last row of logits that a network has made for one of its sequences, also in a graph.
class TappedNetwork final : public models::Network {
 public:
  TappedNetwork(NetworkPtr network, std::int64_t sequences)
      : network_(std::move(network)),
        sequences_(sequences),
        row_(Runtime::of(info().device).allocate_staging(row_bytes())) {}

  const models::NetworkInfo& info() const override { return network_->info(); }
  std::size_t scratch_bytes(const models::StepSize& size) const override {
    return network_->scratch_bytes(size);
  }

  models::StepPlan plan(std::span<const std::int32_t> token_starts, std::span<const std::int32_t> lengths,
                        int graph_pages) const override {
    return network_->plan(token_starts, lengths, graph_pages);
  }

  void forward(const models::Step& step) const override {
    network_->forward(step);
    const std::int64_t rows = std::min(step.logits.shape[0], sequences_);  // Any others are padding.
    if (rows > 0)
      Runtime::of(info().device)
          .copy(row_.get(), step.logits.slice(0, rows - 1, 1).data, row_bytes(), step.stream);
  }

  std::span<const float> row() const {
    return {static_cast<const float*>(row_.get()), row_bytes() / sizeof(float)};
  }

 private:
  std::size_t row_bytes() const { return network_->info().vocabulary_size * sizeof(float); }

  NetworkPtr network_;
  std::int64_t sequences_;
  std::shared_ptr<void> row_;
};

std::vector<Request> random_requests(const engine::Engine& engine, int sequences, std::int64_t prompt_tokens,
                                     std::int64_t new_tokens) {
  std::vector<Request> requests(sequences, {.max_tokens = new_tokens});
  for (int sequence = 0; sequence < sequences; ++sequence) {
    for (std::int64_t i = 0; i < prompt_tokens; ++i) {
      const std::uint64_t token = random_bits(sequence, i) % engine.info().vocabulary_size;
      requests[sequence].prompt.push_back(static_cast<std::int32_t>(token));
    }
  }
  return requests;
}

void finish(Generation generation) {
  while (!generation.done()) generation.step();
}

/// The same prompts come again and again, and must be read each time. Sequences whose prompts are read
/// `in_step` keep pace with one another.
std::shared_ptr<engine::Engine> engine_for(const NetworkPtr& network, ModelOptions options,
                                           const ModelProblem& problem, bool in_step) {
  options.reuse_prefixes = false;
  if (in_step) options.prefill_chunk = static_cast<int>(problem.sequences * problem.context);
  return std::make_shared<engine::Engine>(network, options);
}

/// The host has the tokens when `work` returns, so its clock times it.
double median_host_seconds(const std::function<void()>& work) {
  return median_seconds(Device::cpu(), {}, work);
}

double decode_seconds(engine::Engine& engine, const ModelProblem& problem) {
  const std::size_t sequences = problem.sequences;
  auto requests = random_requests(engine, problem.sequences, problem.context, engine.info().max_context);
  for (Request& request : requests) {
    request.top_p = problem.top_p;
    request.temperature = problem.top_p < 1 ? 0.7F : 0;
  }
  Generation generation = engine.start(requests);
  std::vector<bool> begun(sequences);
  while (std::ranges::count(begun, false) > 0) {
    for (const TokenEvent& event : generation.step()) begun[event.request] = true;
  }
  std::size_t tokens = 0;
  const auto step = [&] {
    while (tokens < sequences) {
      for (const TokenEvent& event : generation.step()) {
        if (event.finish != Finish::none) fail<Error>("decode step: a sequence ended while it was timed");
        ++tokens;
      }
    }
    tokens -= sequences;
  };
  step();  // It may have recorded a graph.
  return median_host_seconds(step);
}

double prefill_seconds(engine::Engine& engine, const ModelProblem& problem) {
  const auto requests = random_requests(engine, problem.sequences, problem.context, 1);
  return median_host_seconds([&] { finish(engine.start(requests)); });
}

}  // namespace

void check_logits(const NetworkPtr& network, const NetworkPtr& independent, const ModelOptions& options,
                  const ModelProblem& problem) {
  if (problem.sequences < 1) fail("sequences: expected at least 1, found ", problem.sequences);
  const auto found = std::make_shared<TappedNetwork>(network, problem.sequences);
  const auto engine = engine_for(found, options, problem, /*in_step=*/!problem.prefill);
  const auto requests =
      random_requests(*engine, problem.sequences, problem.context, problem.prefill ? 1 : kCheckedNewTokens);
  Request whole{.prompt = requests.back().prompt, .max_tokens = 1};
  for (Generation generation = engine->start(requests); !generation.done();) {
    for (const TokenEvent& event : generation.step()) {
      if (event.request + 1 == requests.size() && event.finish == Finish::none)
        whole.prompt.push_back(event.token);
    }
  }
  const auto wanted = std::make_shared<TappedNetwork>(independent, 1);
  finish(engine_for(wanted, {}, problem, /*in_step=*/false)->start({whole}));

  const std::vector<double> expected(wanted->row().begin(), wanted->row().end());
  const double error = relative_error(found->row(), expected, found->row());
  const double allowed = options.activations == Activations::fp8 ? kFp8LogitTolerance : kLogitTolerance;
  if (!(error <= allowed)) {
    fail<Error>("wrong result: expected logits within ", allowed, " of the float32 CPU model's after ",
                whole.prompt.size(), " tokens, found an error of ", error);
  }
}

ModelMeasurement measure_decoder(DecoderConfig config, const ModelOptions& options,
                                 const BlockFormats& formats, const ModelProblem& problem) {
  constexpr std::int64_t kCheckedVocabulary = 4096;
  constexpr std::int64_t kMostCheckedTokens = 2304;  // More than one step.
  config.norm_offset = 0;
  config.max_context = problem.context + kMostDecodedTokens;
  RandomLayers layers(options, formats);
  {
    DecoderConfig two_blocks = config;
    two_blocks.layers = std::min(config.layers, kCheckedLayers);
    two_blocks.layer_specs = {config.layer_spec(0), config.layer_spec(config.layers - 1)};
    two_blocks.layer_specs.resize(two_blocks.layers);
    two_blocks.vocabulary_size = std::min(config.vocabulary_size, kCheckedVocabulary);
    const NetworkPtr network = models::make_decoder(two_blocks, options, layers);
    layers.start_again(/*on_host=*/true);
    check_logits(network, models::make_decoder(two_blocks, {.kv_cache_bits = options.kv_cache_bits}, layers),
                 options,
                 {problem.sequences, std::min(problem.context, kMostCheckedTokens), problem.prefill});
  }
  layers.start_again(/*on_host=*/false);
  const std::size_t free_before = Runtime::of(options.device).free_bytes();
  return measure_network(models::make_decoder(config, options, layers), options, problem, free_before);
}

ModelMeasurement measure_network(const NetworkPtr& network, const ModelOptions& options,
                                 const ModelProblem& problem, std::size_t free_before) {
  const Runtime& runtime = Runtime::of(options.device);
  const auto engine = engine_for(network, options, problem, /*in_step=*/false);
  const double seconds = (problem.prefill ? prefill_seconds : decode_seconds)(*engine, problem);
  return {seconds, engine->memory_use(), free_before - std::min(free_before, runtime.free_bytes())};
}

}  // namespace halfbyte::bench
