#include "models/tiny_decoder.h"

#include <cmath>

#include <algorithm>
#include "core/arithmetic.h"
#include "models/decoder_steps.h"

namespace halfbyte::test {
namespace {

constexpr int kVocabularySize = 200;

}  // namespace

TinyDecoder::TinyDecoder()
    : config{.vocabulary_size = kVocabularySize,
             .hidden_size = 128,
             .intermediate_size = 192,
             .layers = 2,
             .query_heads = 4,
             .kv_heads = 2,
             .head_size = 64,
             .max_context = 4096,
             .qkv_bias = true,
             .mlp_bias = true} {
  make_weights();
}

void TinyDecoder::make_weights() {
  weights.clear();
  const auto add = [&](const models::ProjectionGroup& group) {
    for (const auto& [name, rows, columns, has_bias] : group.parts) {
      const bool embedding = group.role == models::ProjectionGroup::Role::embedding;
      const float amplitude = embedding ? 2 : std::sqrt(3.0F / columns);
      weights[name + ".weight"] =
          dense_weight(random_floats(rows * columns, weights.size(), amplitude), {rows, columns});
      if (has_bias) weights[name + ".bias"] = dense_weight(random_floats(rows, weights.size(), 0.3F), {rows});
    }
  };
  const models::Modules modules = models::decoder_modules(config);
  std::ranges::for_each(modules.groups, add);
  for (const std::string& norm : modules.vectors) {
    weights[norm] =
        dense_weight(random_floats(config.hidden_size, weights.size(), 1.5F), {config.hidden_size});
  }
}

WeightReader TinyDecoder::reader() const {
  return [this](const std::string& name) {
    return weights.contains(name) ? std::optional(weights.at(name)) : std::nullopt;
  };
}

DenseWeight dense_weight(std::vector<float> values, const std::vector<std::int64_t>& shape) {
  const auto owner = std::make_shared<std::vector<float>>(std::move(values));
  return {TensorView(owner->data(), DType::float32, shape), owner};
}

std::vector<std::int32_t> random_tokens(std::int64_t count, std::uint64_t seed) {
  std::vector<std::int32_t> tokens(count);
  for (std::int64_t i = 0; i < count; ++i) tokens[i] = random_bits(seed, i) % kVocabularySize;
  return tokens;
}

std::vector<float> logits_of(const Model& model, const std::vector<std::int32_t>& tokens) {
  std::vector<float> logits(tokens.size() * model.vocabulary_size(), NAN);
  model.logits(tokens, {logits.data(), DType::float32, {std::ssize(tokens), model.vocabulary_size()}});
  return logits;
}

std::vector<Backend> model_backends() {
  return {{Device::cpu(), cpu::best_isa(), DType::float32},
          {Device::cuda(), std::nullopt, DType::float16},
          {Device::cuda(), std::nullopt, DType::bfloat16}};
}

}  // namespace halfbyte::test
