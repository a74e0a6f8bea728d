#include "bench/native/model_bench.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>
#include <span>
#include <vector>

#include "bench/native/timing.h"
#include "core/arithmetic.h"
#include "core/check.h"
#include "core/runtime.h"
#include "models/decoder.h"

namespace halfbyte::bench {
namespace {

constexpr std::int64_t kCheckedPromptTokens = 20;
constexpr std::int64_t kCheckedNewTokens = 4;

/// The share of the way from the best logit down to the mean that rounding may account for. A token chosen
/// from wrong logits lies about the whole way down.
constexpr double kLogitSlack = 0.2;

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

/// A step has finished on the device when it returns, so the host's clock times it.
double median_host_seconds(const std::function<void()>& step) {
  return median_seconds(Device::cpu(), {}, step);
}

double decode_seconds(engine::Engine& engine, const ModelProblem& problem) {
  const std::size_t sequences = problem.sequences;
  Generation generation =
      engine.start(random_requests(engine, problem.sequences, problem.context, kMostReplays + 1));
  for (std::size_t started = 0; started < sequences;) started += generation.step().size();
  return median_host_seconds([&] {
    const std::size_t tokens = generation.step().size();
    if (tokens != sequences) fail<Error>("decode step: expected ", sequences, " tokens, found ", tokens);
  });
}

double prefill_seconds(engine::Engine& engine, const ModelProblem& problem) {
  const auto requests = random_requests(engine, problem.sequences, problem.context, 1);
  return median_host_seconds([&] { finish(engine.start(requests)); });
}

}  // namespace

void check_decoding(engine::Engine& engine, int sequences) {
  const auto requests = random_requests(engine, sequences, kCheckedPromptTokens, kCheckedNewTokens);
  std::vector<std::int32_t> text = requests.back().prompt;
  for (Generation generation = engine.start(requests); !generation.done();) {
    for (const TokenEvent& event : generation.step()) {
      if (event.request + 1 == requests.size()) text.push_back(event.token);
    }
  }

  const std::int64_t vocabulary = engine.info().vocabulary_size;
  std::vector<float> logits(text.size() * vocabulary);
  finish(
      engine.start_logits(text, TensorView(logits.data(), DType::float32, {std::ssize(text), vocabulary})));
  for (std::size_t position = kCheckedPromptTokens; position < text.size(); ++position) {
    const auto row = std::span(logits).subspan((position - 1) * vocabulary, vocabulary);
    const double mean = std::accumulate(row.begin(), row.end(), 0.0) / static_cast<double>(vocabulary);
    if (!std::isfinite(mean)) fail<Error>("wrong result: the model's logits are not finite");
    const double best = *std::max_element(row.begin(), row.end());
    if (row[text[position]] <= best - kLogitSlack * (best - mean)) {
      fail<Error>("wrong result: expected new token ", position - kCheckedPromptTokens,
                  " to have a logit near ", best, ", found ", row[text[position]]);
    }
  }
}

ModelMeasurement measure_decoder(DecoderConfig config, const ModelOptions& options,
                                 const WeightFormat& block_format, const ModelProblem& problem) {
  config.max_context = std::max(problem.context, kCheckedPromptTokens) + kMostReplays;
  const std::size_t free_before = Runtime::of(options.device).free_bytes();
  return measure_network(models::random_decoder(config, options, block_format, 0), options, problem,
                         free_before);
}

ModelMeasurement measure_network(const std::shared_ptr<const models::Network>& network,
                                 const ModelOptions& options, const ModelProblem& problem,
                                 std::size_t free_before) {
  if (problem.sequences < 1) fail("sequences: expected at least 1, found ", problem.sequences);
  const Runtime& runtime = Runtime::of(options.device);

  // The check has its own engine, so that its buffers for logits do not count as the model's memory.
  check_decoding(*std::make_shared<engine::Engine>(network, options), problem.sequences);

  const auto engine = std::make_shared<engine::Engine>(network, options);
  const double seconds = (problem.prefill ? prefill_seconds : decode_seconds)(*engine, problem);
  return {seconds, engine->memory_use(), free_before - std::min(free_before, runtime.free_bytes())};
}

}  // namespace halfbyte::bench
