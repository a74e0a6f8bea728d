#include "halfbyte/model.h"

#include "engine/engine.h"
#include "engine/requests.h"
#include "models/decoder.h"
#include "models/rwkv.h"

namespace halfbyte {

std::unique_ptr<engine::Engine> engine::load(const DecoderConfig& config, const WeightReader& weights,
                                             const ModelOptions& options) {
  engine::validate(options);  // Before the weights are read, which may take minutes.
  return std::make_unique<Engine>(models::load_decoder(config, options, weights), options);
}

std::unique_ptr<engine::Engine> engine::load(const RwkvConfig& config, const WeightReader& weights,
                                             const ModelOptions& options) {
  engine::validate(options);
  return std::make_unique<Engine>(std::make_shared<models::Rwkv>(config, options, weights), options);
}

Model::Model(const DecoderConfig& config, const WeightReader& weights, const ModelOptions& options)
    : engine_(engine::load(config, weights, options)) {}

Model::Model(const RwkvConfig& config, const WeightReader& weights, const ModelOptions& options)
    : engine_(engine::load(config, weights, options)) {}

void Model::logits(std::span<const std::int32_t> tokens, const TensorView& logits,
                   const std::optional<RwkvState>& state) const {
  Generation generation = engine_->start_logits(tokens, logits, state);
  while (!generation.done()) generation.step();
}

RwkvState Model::prefill(std::span<const std::int32_t> tokens, const std::optional<RwkvState>& state) const {
  std::optional<RwkvState> result;
  Generation generation = engine_->start_prefill(tokens, state, result);
  while (!generation.done()) generation.step();
  return result.value();  // NOLINT(bugprone-unchecked-optional-access): the last step sets it, or throws.
}

std::vector<std::vector<std::int32_t>> Model::generate(std::vector<Request> requests) const {
  std::vector<std::vector<std::int32_t>> continuations(requests.size());
  Generation generation = start(std::move(requests));
  while (!generation.done()) {
    for (const TokenEvent& event : generation.step()) {
      if (event.finish != Finish::stop) continuations[event.request].push_back(event.token);
    }
  }
  return continuations;
}

Generation Model::start(std::vector<Request> requests) const { return engine_->start(std::move(requests)); }

std::int64_t Model::vocabulary_size() const { return engine_->info().vocabulary_size; }
std::int64_t Model::max_context() const { return engine_->info().max_context; }
Device Model::device() const { return engine_->info().device; }

ModelStats Model::stats() const { return engine_->stats(); }

std::size_t Model::bytes() const {
  const engine::MemoryUse use = engine_->memory_use();
  return use.weight_bytes + use.cache_bytes + use.buffer_bytes;
}

}  // namespace halfbyte
