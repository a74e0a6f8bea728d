#include "models/decoder_config.h"

#include <cmath>
#include <set>

#include "core/check.h"
#include "core/check_number.h"
#include "ops/attention/attention.h"
#include "ops/moe/packing.h"

namespace halfbyte::models {
namespace {

void check_named(std::initializer_list<std::pair<const char*, const std::string&>> parts) {
  for (const auto& [part, name] : parts) {
    if (name.empty()) fail(part, ": expected a name, found none");
  }
}

void check_same_biases(const LinearSpec& first, const LinearSpec& other) {
  if (!other.name.empty() && other.bias != first.bias)
    fail<UnsupportedError>(
        "layer_specs: of the projections that read one input, all or none must have a bias");
}

void validate(const MlpSpec& mlp) {
  check_range("intermediate_size", mlp.intermediate_size, 1, kMaxWidth);
  check_same_biases(mlp.gate, mlp.up);
  ops::check_gating(mlp.gating);
  if (mlp.experts == 0) {
    if (mlp.shared.intermediate_size != 0 || !mlp.router_scale.empty() || !mlp.expert_scales.empty())
      fail("layer_specs: expected experts beside a shared expert or a router's scales, found none");
    return;
  }
  ops::check_config({.experts = mlp.experts, .top_k = mlp.top_k});
  check_named({{"router", mlp.router.name}});
  check_range("shared intermediate_size", mlp.shared.intermediate_size, 0, kMaxWidth);
  for (const LinearSpec* linear : {&mlp.gate, &mlp.up, &mlp.down}) {
    if (linear->name.find(kExpertNumber) == std::string::npos)
      fail("layer_specs: expected ", kExpertNumber, " in the name of an expert's matrix, found ",
           linear->name);
  }
}

void validate(const AttentionSpec& attention) {
  check_range("query_heads", attention.query_heads, 1, kMaxCount);
  check_range("kv_heads", attention.kv_heads, 1, kMaxCount);
  check_range("head_size", attention.head_size, 1, kMaxCount);
  if (attention.query_heads % attention.kv_heads != 0) {
    fail("query_heads: expected a multiple of the ", attention.kv_heads, " KV heads, found ",
         attention.query_heads);
  }
  if (attention.head_size % 2 != 0) fail("head_size: expected an even number, found ", attention.head_size);
  models::validate(attention.rope, attention.head_size);
  if (attention.score_scale != 0) check_positive("score_scale", attention.score_scale);
  check_range("window", attention.window, 0);
  check_not_negative("soft_cap", attention.soft_cap);
  if (!attention.value.name.empty()) check_named({{"key", attention.key.name}});
  check_same_biases(attention.query, attention.key);
  check_same_biases(attention.query, attention.value);
}

void validate(const LayerSpec& layer) {
  layer.delta_net ? ops::check_sizes(Device::cpu(), sizes_of(*layer.delta_net)) : validate(layer.attention);
  validate(layer.mlp);
  if (layer.attention_norm.empty() || layer.mlp_norm.empty() ||
      layer.attention.query_norm.empty() != layer.attention.key_norm.empty()) {
    fail(
        "layer_specs: expected both norms of a block, and both or neither of its heads', found one without a "
        "name");
  }
  if (const std::optional<SideMlpSpec>& side = layer.side_mlp) {
    validate(side->mlp);
    check_named({{"side_mlp.norm", side->norm},
                 {"side_mlp.output_norm", side->output_norm},
                 {"side_mlp.own_output_norm", side->own_output_norm}});
  }
  if (layer.side_mlp || !layer.output_scale.empty())
    check_named({{"mlp_output_norm", layer.mlp_output_norm}});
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
  check_not_negative("logit_cap", config.logit_cap);
  check_not_negative("norm_offset", config.norm_offset);
  check_named({{"final_norm", config.final_norm}});
  if (!config.layer_specs.empty() && std::ssize(config.layer_specs) != config.layers) {
    fail("layer_specs: expected none, or one for each of the ", config.layers, " layers, found ",
         config.layer_specs.size());
  }
  std::set<std::int64_t> short_contexts;
  for (int layer = 0; layer < config.layers; ++layer) {
    const LayerSpec spec = config.layer_spec(layer);
    validate(spec);
    if (spec.attention.rope.scaling == RopeScaling::longrope)
      short_contexts.insert(spec.attention.rope.original_context);
  }
  if (short_contexts.size() > 1)
    fail<UnsupportedError>("layer_specs: layers with longrope must have one original_context");
}

void validate(const DecoderConfig& config, const ModelOptions& options) {
  validate(config);
  validate(options);
  if (options.state_dtype) fail("state_dtype: only an RWKV-7 model has a state; leave this option out");
  bool attends = false;
  for (int layer = 0; layer < config.layers; ++layer) {
    const LayerSpec spec = config.layer_spec(layer);
    if (spec.delta_net) {
      ops::check_sizes(options.device, sizes_of(*spec.delta_net));
      continue;
    }
    const int size = spec.attention.head_size;
    ops::check_head_size(options.device, size);
    ops::check_turned_pairs(options.device, size, turned_pairs(spec.attention.rope, size));
    attends = true;
  }
  if (!attends && options.max_cache_tokens != 0)
    fail("max_cache_tokens: this model has no cache of tokens; max_batch limits its states");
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
