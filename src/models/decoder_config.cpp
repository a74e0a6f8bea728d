#include "models/decoder_config.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/check.h"
#include "ops/attention/attention.h"

namespace halfbyte::models {
namespace {

void check_positive(const char* name, double value) {
  if (!std::isfinite(value) || value <= 0) fail(name, ": expected a positive number, found ", value);
}

void validate(const RopeConfig& rope) {
  check_positive("rope theta", rope.theta);
  check_positive("rope factor", rope.factor);
  if (rope.scaling != RopeScaling::llama3) return;
  check_positive("rope original_context", static_cast<double>(rope.original_context));
  check_positive("rope low_frequency_factor", rope.low_frequency_factor);
  check_positive("rope high_frequency_factor - low_frequency_factor",
                 rope.high_frequency_factor - rope.low_frequency_factor);
}

}  // namespace

void validate(const DecoderConfig& config) {
  constexpr std::int64_t kMaxWidth = std::int64_t{1} << 24;
  constexpr std::int64_t kMaxCount = 4096;
  check_size("vocabulary_size", config.vocabulary_size, kMaxWidth);
  check_size("hidden_size", config.hidden_size, kMaxWidth);
  check_size("intermediate_size", config.intermediate_size, kMaxWidth);
  check_size("max_context", config.max_context, kMaxWidth);  // Positions must be exact in float32.
  check_size("layers", config.layers, kMaxCount);
  check_size("query_heads", config.query_heads, kMaxCount);
  check_size("kv_heads", config.kv_heads, kMaxCount);
  check_size("head_size", config.head_size, kMaxCount);
  if (config.query_heads % config.kv_heads != 0) {
    fail("query_heads: expected a multiple of the ", config.kv_heads, " KV heads, found ",
         config.query_heads);
  }
  if (config.head_size % 2 != 0) fail("head_size: expected an even number, found ", config.head_size);
  check_positive("norm_epsilon", config.norm_epsilon);
  validate(config.rope);
}

void validate(const DecoderConfig& config, const ModelOptions& options) {
  validate(config);
  validate(options);
  if (options.state_dtype) fail("state_dtype: only an RWKV-7 model has a state; leave this option out");
  ops::check_head_size(options.device, config.head_size);
}

std::vector<float> rope_frequencies(const RopeConfig& rope, int head_size) {
  std::vector<float> frequencies(head_size / 2);
  for (int i = 0; i < head_size / 2; ++i) {
    const double frequency = std::pow(rope.theta, -2.0 * i / head_size);
    double unscaled_share = rope.scaling == RopeScaling::none ? 1 : 0;
    if (rope.scaling == RopeScaling::llama3) {
      const double turns = static_cast<double>(rope.original_context) * frequency / (2 * std::numbers::pi);
      const double band = rope.high_frequency_factor - rope.low_frequency_factor;
      unscaled_share = std::clamp((turns - rope.low_frequency_factor) / band, 0.0, 1.0);
    }
    frequencies[i] = static_cast<float>(std::lerp(frequency / rope.factor, frequency, unscaled_share));
  }
  return frequencies;
}

BlockModules block_modules(const DecoderConfig& config, int layer) {
  const std::string prefix = concat("model.layers.", layer, '.');
  const std::string attention = prefix + "self_attn.";
  const std::string mlp = prefix + "mlp.";
  const std::int64_t hidden = config.hidden_size;
  const std::int64_t query_width = std::int64_t{config.query_heads} * config.head_size;
  const std::int64_t kv_width = std::int64_t{config.kv_heads} * config.head_size;
  BlockModules block;
  block.qkv.parts = {{attention + "q_proj", query_width, hidden, config.qkv_bias},
                     {attention + "k_proj", kv_width, hidden, config.qkv_bias},
                     {attention + "v_proj", kv_width, hidden, config.qkv_bias}};
  block.output.parts = {{attention + "o_proj", hidden, query_width, config.output_bias}};
  block.gate_up.parts = {{mlp + "gate_proj", config.intermediate_size, hidden, config.mlp_bias},
                         {mlp + "up_proj", config.intermediate_size, hidden, config.mlp_bias}};
  block.gate_up.interleaved = true;
  block.down.parts = {{mlp + "down_proj", hidden, config.intermediate_size, config.mlp_bias}};
  block.attention_norm = prefix + "input_layernorm";
  block.mlp_norm = prefix + "post_attention_layernorm";
  block.query_norm = attention + "q_norm";
  block.key_norm = attention + "k_norm";
  return block;
}

ProjectionGroup embedding_projection(const DecoderConfig& config) {
  return {.parts = {{"model.embed_tokens", config.vocabulary_size, config.hidden_size}},
          .role = ProjectionGroup::Role::embedding,
          .tied = config.tied_head};
}

ProjectionGroup head_projection(const DecoderConfig& config) {
  return {.parts = {{"lm_head", config.vocabulary_size, config.hidden_size}},
          .role = ProjectionGroup::Role::head};
}

ModuleNames module_names(const DecoderConfig& config) {
  ModuleNames names;
  const auto add = [&](const ProjectionGroup& group) {
    for (const Projection& part : group.parts) names.matrices.push_back(part.name);
  };
  add(embedding_projection(config));
  for (int layer = 0; layer < config.layers; ++layer) {
    const BlockModules block = block_modules(config, layer);
    for (const ProjectionGroup* group : block.groups()) add(*group);
    names.norms.insert(names.norms.end(), {block.attention_norm, block.mlp_norm});
    if (config.qk_norm) names.norms.insert(names.norms.end(), {block.query_norm, block.key_norm});
  }
  names.norms.emplace_back(kFinalNorm);
  if (!config.tied_head) add(head_projection(config));
  return names;
}

std::int64_t out_features(const ProjectionGroup& group) {
  std::int64_t rows = 0;
  for (const Projection& part : group.parts) rows += part.out_features;
  return rows;
}

}  // namespace halfbyte::models
