#include "models/decoder_steps.h"

namespace halfbyte::models {

// A block is five operator calls. Norms, the rotation, SiLU and the residual adds all happen inside them:
//
//     qkv    = qkv_proj(norm(hidden))
//     heads  = attention(qkv)
//     hidden = hidden + o_proj(heads)
//     inner  = swiglu(gate_up_proj(norm(hidden)))
//     hidden = hidden + down_proj(inner)
std::vector<BlockStep> block_steps(const DecoderConfig& config, int layer) {
  const auto [attention_norm, attention, mlp_norm, mlp] = config.layer_spec(layer);
  const std::int64_t hidden = config.hidden_size;
  const std::int64_t queries = std::int64_t{attention.query_heads} * attention.head_size;
  const std::int64_t keys = std::int64_t{attention.kv_heads} * attention.head_size;
  const std::int64_t inner = mlp.intermediate_size;
  const auto matrix = [](const LinearSpec& spec, std::int64_t outputs, std::int64_t inputs) {
    return Projection{spec.name, outputs, inputs, spec.bias};
  };
  const ProjectionGroup qkv{{matrix(attention.query, queries, hidden), matrix(attention.key, keys, hidden),
                             matrix(attention.value, keys, hidden)}};
  const ProjectionGroup output{{matrix(attention.output, hidden, queries)}};
  const ProjectionGroup gate_up{{matrix(mlp.gate, inner, hidden), matrix(mlp.up, inner, hidden)},
                                /*interleaved=*/true};
  const ProjectionGroup down{{matrix(mlp.down, hidden, inner)}};
  return {
      GemmStep{.group = qkv, .x = kHidden, .y = kQkv, .norm = attention_norm},
      AttentionStep{.spec = attention, .x = kQkv, .y = kHeads},
      GemmStep{.group = output, .x = kHeads, .y = kHidden, .residual = true},
      GemmStep{.group = gate_up, .x = kHidden, .y = kInner, .norm = mlp_norm},
      GemmStep{.group = down, .x = kInner, .y = kHidden, .residual = true},
  };
}

ProjectionGroup embedding_projection(const DecoderConfig& config) {
  return {.parts = {{config.embedding, config.vocabulary_size, config.hidden_size}},
          .role = ProjectionGroup::Role::embedding,
          .tied = config.tied_head};
}

ProjectionGroup head_projection(const DecoderConfig& config) {
  return {.parts = {{config.head, config.vocabulary_size, config.hidden_size}},
          .role = ProjectionGroup::Role::head};
}

Modules decoder_modules(const DecoderConfig& config) {
  Modules modules{{embedding_projection(config)}};
  for (int layer = 0; layer < config.layers; ++layer) {
    for (const BlockStep& step : block_steps(config, layer)) {
      if (const auto* gemm = std::get_if<GemmStep>(&step)) {
        modules.groups.push_back(gemm->group);
        modules.norms.push_back(gemm->norm);
      } else {
        const AttentionSpec& spec = std::get<AttentionStep>(step).spec;
        modules.norms.insert(modules.norms.end(), {spec.query_norm, spec.key_norm});
      }
    }
  }
  std::erase(modules.norms, "");
  modules.norms.push_back(config.final_norm);
  if (!config.tied_head) modules.groups.push_back(head_projection(config));
  return modules;
}

std::int64_t ProjectionGroup::out_features() const {
  std::int64_t rows = 0;
  for (const Projection& part : parts) rows += part.out_features;
  return rows;
}

AttentionCall AttentionStep::call(const TensorView& qkv, const TensorView& heads) const {
  const std::int64_t keys = std::int64_t{spec.kv_heads} * spec.head_size;
  return {.query_heads = spec.query_heads,
          .kv_heads = spec.kv_heads,
          .head_size = spec.head_size,
          .queries = qkv.slice(1, 0, y_columns()),
          .keys = qkv.slice(1, y_columns(), keys),
          .values = qkv.slice(1, y_columns() + keys, keys),
          .out = heads};
}

}  // namespace halfbyte::models
