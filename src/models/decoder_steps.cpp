#include "models/decoder_steps.h"

namespace halfbyte::models {

// A block is five operator calls. Norms, the rotation, SiLU and the residual adds all happen inside them:
//
//     qkv    = qkv_proj(norm(hidden))
//     heads  = attention(qkv)
//     hidden = hidden + o_proj(heads)
//     inner  = swiglu(gate_up_proj(norm(hidden)))
//     hidden = hidden + down_proj(inner)
//
// With experts, one call takes the place of the last two.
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
  ProjectionGroup gate_up{{matrix(mlp.gate, inner, hidden), matrix(mlp.up, inner, hidden)},
                          /*interleaved=*/true};
  ProjectionGroup down{{matrix(mlp.down, hidden, inner)}};
  std::vector<BlockStep> steps{
      GemmStep{.group = qkv, .x = kHidden, .y = kQkv, .norm = attention_norm},
      AttentionStep{.spec = attention, .x = kQkv, .y = kHeads},
      GemmStep{.group = output, .x = kHeads, .y = kHidden, .residual = true},
  };
  if (mlp.experts == 0) {
    steps.emplace_back(GemmStep{.group = gate_up, .x = kHidden, .y = kInner, .norm = mlp_norm});
    steps.emplace_back(GemmStep{.group = down, .x = kInner, .y = kHidden, .residual = true});
    return steps;
  }
  const ExpertsConfig mixture{.experts = mlp.experts, .top_k = mlp.top_k, .normalize = mlp.normalize};
  gate_up.mixture = down.mixture = mixture;
  const ProjectionGroup router{.parts = {matrix(mlp.router, mlp.experts, hidden)},
                               .role = ProjectionGroup::Role::router};
  steps.emplace_back(ExpertsStep{
      .config = mixture, .router = router, .patterns = {gate_up, down}, .y = kHidden, .norm = mlp_norm});
  return steps;
}

std::array<ProjectionGroup, 2> ExpertsStep::expert(int number) const {
  std::array<ProjectionGroup, 2> groups = patterns;
  for (ProjectionGroup& group : groups) {
    for (Projection& part : group.parts)
      part.name.replace(part.name.find(kExpertNumber), kExpertNumber.size(), std::to_string(number));
  }
  return groups;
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
      } else if (const auto* experts = std::get_if<ExpertsStep>(&step)) {
        modules.groups.push_back(experts->router);
        for (int number = 0; number < experts->config.experts; ++number) {
          for (ProjectionGroup& group : experts->expert(number)) modules.groups.push_back(std::move(group));
        }
        modules.norms.push_back(experts->norm);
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
          .out = heads,
          .scale = spec.score_scale};
}

}  // namespace halfbyte::models
