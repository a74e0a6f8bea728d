#include "models/decoder_config.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/check.h"
#include "core/check_number.h"
#include "ops/attention/attention.h"
#include "ops/moe/packing.h"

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

void validate_experts(const MlpSpec& mlp) {
  ops::check_config({.experts = mlp.experts, .top_k = mlp.top_k});
  if (mlp.router.name.empty()) fail("router: expected a name, found none");
  for (const LinearSpec* linear : {&mlp.gate, &mlp.up, &mlp.down}) {
    if (linear->name.find(kExpertNumber) == std::string::npos)
      fail("layer_specs: expected ", kExpertNumber, " in the name of an expert's matrix, found ",
           linear->name);
  }
}

void validate(const LayerSpec& layer) {
  const AttentionSpec& attention = layer.attention;
  check_range("intermediate_size", layer.mlp.intermediate_size, 1, kMaxWidth);
  check_range("query_heads", attention.query_heads, 1, kMaxCount);
  check_range("kv_heads", attention.kv_heads, 1, kMaxCount);
  check_range("head_size", attention.head_size, 1, kMaxCount);
  if (attention.query_heads % attention.kv_heads != 0) {
    fail("query_heads: expected a multiple of the ", attention.kv_heads, " KV heads, found ",
         attention.query_heads);
  }
  if (attention.head_size % 2 != 0) fail("head_size: expected an even number, found ", attention.head_size);
  validate(attention.rope);
  if (attention.score_scale != 0) check_positive("score_scale", attention.score_scale);
  if (layer.mlp.experts != 0) validate_experts(layer.mlp);
  if (layer.attention_norm.empty() || layer.mlp_norm.empty() ||
      attention.query_norm.empty() != attention.key_norm.empty()) {
    fail(
        "layer_specs: expected both norms of a block, and both or neither of its heads', found one without a "
        "name");
  }
  if (attention.key.bias != attention.query.bias || attention.value.bias != attention.query.bias ||
      layer.mlp.up.bias != layer.mlp.gate.bias) {
    fail<UnsupportedError>(
        "layer_specs: of the projections that read one input, all or none must have a bias");
  }
}

}  // namespace

void validate(const DecoderConfig& config) {
  check_range("vocabulary_size", config.vocabulary_size, 1, kMaxWidth);
  check_range("hidden_size", config.hidden_size, 1, kMaxWidth);
  check_range("max_context", config.max_context, 1, kMaxWidth);  // Positions must be exact in float32.
  check_range("layers", config.layers, 1, kMaxCount);
  check_positive("norm_epsilon", config.norm_epsilon);
  check_positive("embedding_scale", config.embedding_scale);
  check_positive("residual_scale", config.residual_scale);
  check_positive("logit_scale", config.logit_scale);
  check_positive("embedding_scale / residual_scale", embedding_factor(config));
  check_positive("norm_epsilon / residual_scale^2", hidden_epsilon(config));
  if (config.final_norm.empty()) fail("final_norm: expected a name, found none");
  if (!config.layer_specs.empty() && std::ssize(config.layer_specs) != config.layers) {
    fail("layer_specs: expected none, or one for each of the ", config.layers, " layers, found ",
         config.layer_specs.size());
  }
  for (int layer = 0; layer < config.layers; ++layer) validate(config.layer_spec(layer));
}

void validate(const DecoderConfig& config, const ModelOptions& options) {
  validate(config);
  validate(options);
  if (options.state_dtype) fail("state_dtype: only an RWKV-7 model has a state; leave this option out");
  for (int layer = 0; layer < config.layers; ++layer)
    ops::check_head_size(options.device, config.layer_spec(layer).attention.head_size);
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

}  // namespace halfbyte::models

halfbyte::LayerSpec halfbyte::DecoderConfig::layer_spec(int layer) const {
  check_range("layer", layer, 0, (layer_specs.empty() ? layers : std::ssize(layer_specs)) - 1);
  if (!layer_specs.empty()) return layer_specs[layer];
  const std::string block = concat("model.layers.", layer, '.');
  const std::string attention = block + "self_attn.";
  const std::string mlp = block + (experts == 0 ? "mlp." : "mlp.experts.{}.");
  return {block + "input_layernorm",
          {query_heads,
           kv_heads,
           head_size,
           rope,
           {attention + "q_proj", qkv_bias},
           {attention + "k_proj", qkv_bias},
           {attention + "v_proj", qkv_bias},
           {attention + "o_proj", output_bias},
           qk_norm ? attention + "q_norm" : "",
           qk_norm ? attention + "k_norm" : ""},
          block + "post_attention_layernorm",
          {intermediate_size,
           {mlp + "gate_proj", mlp_bias},
           {mlp + "up_proj", mlp_bias},
           {mlp + "down_proj", mlp_bias},
           experts,
           top_k,
           /*normalize=*/true,
           {experts == 0 ? "" : block + "mlp.gate"}}};
}
