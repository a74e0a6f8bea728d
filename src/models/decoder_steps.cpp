#include "models/decoder_steps.h"

#include <algorithm>

namespace halfbyte::models {
namespace {

using Role = ProjectionGroup::Role;

Projection matrix(const LinearSpec& spec, std::int64_t outputs, std::int64_t inputs) {
  return {spec.name, outputs, inputs, spec.bias};
}

/// Lists one block's steps.
struct Block {
  /// Each of these reads `kHidden`, and adds to `y` if that is `kHidden` too.
  void attend(const std::string& norm, const AttentionSpec& spec, Buffer y) {
    const AttentionStep step{.spec = spec, .x = kQkv, .y = kHeads};
    ProjectionGroup qkv{
        {matrix(spec.query, spec.key.name.empty() ? step.x_columns() : step.query_columns(), hidden)}};
    for (const LinearSpec* part : {&spec.key, &spec.value}) {
      if (!part->name.empty()) qkv.parts.push_back(matrix(*part, step.key_columns(), hidden));
    }
    steps.emplace_back(GemmStep{.group = qkv, .x = kHidden, .y = kQkv, .norm = norm});
    steps.emplace_back(step);
    project({{matrix(spec.output, hidden, step.y_columns())}}, kHeads, y);
  }

  void recur(const std::string& norm, const DeltaNetSpec& spec, Buffer y) {
    const DeltaNetSizes sizes = sizes_of(spec);
    const ProjectionGroup rates{
        .parts = {{spec.decay, spec.value_heads, hidden}, {spec.rate, spec.value_heads, hidden}},
        .role = Role::router};
    const ProjectionGroup inputs{
        {{spec.qkv, sizes.convolved_columns(), hidden}, {spec.gate, sizes.value_columns(), hidden}}};
    steps.emplace_back(GemmStep{.group = rates, .x = kHidden, .y = kSide, .norm = norm});
    steps.emplace_back(GemmStep{.group = inputs, .x = kHidden, .y = kQkv, .norm = norm});
    steps.emplace_back(DeltaNetStep{.spec = spec, .x = kQkv, .rates = kSide, .y = kHeads});
    project({{{spec.output, hidden, sizes.value_columns()}}}, kHeads, y);
  }

  void feed_forward(const std::string& norm, const MlpSpec& mlp, Buffer y) {
    auto [gate_up, down] = projections(mlp.gate, mlp.up, mlp.down, mlp.intermediate_size);
    if (mlp.experts == 0) {
      steps.emplace_back(
          GemmStep{.group = gate_up, .x = kHidden, .y = kInner, .norm = norm, .gating = mlp.gating});
      return project(down, kInner, y);
    }
    const ExpertsConfig mixture{
        .experts = mlp.experts, .top_k = mlp.top_k, .normalize = mlp.normalize, .gating = mlp.gating};
    gate_up.mixture = down.mixture = mixture;
    std::vector<ProjectionGroup> shared;
    if (const SharedExpertSpec& spec = mlp.shared; spec.intermediate_size > 0) {
      std::ranges::copy(projections({spec.gate}, {spec.up}, {spec.down}, spec.intermediate_size),
                        std::back_inserter(shared));
      if (!spec.router.empty()) shared.push_back({.parts = {{spec.router, 1, hidden}}, .role = Role::router});
    }
    steps.emplace_back(
        ExpertsStep{.config = mixture,
                    .router = {.parts = {matrix(mlp.router, mlp.experts, hidden)}, .role = Role::router},
                    .patterns = {gate_up, down},
                    .shared = shared,
                    .x = kHidden,
                    .y = y,
                    .norm = norm,
                    .router_scale = mlp.router_scale,
                    .expert_scales = mlp.expert_scales});
  }

  void project(const ProjectionGroup& group, Buffer x, Buffer y) {
    steps.emplace_back(GemmStep{.group = group, .x = x, .y = y, .residual = y == kHidden});
  }

  void normalize(const std::string& norm, Buffer x, Buffer y, const std::string& scale = {}) {
    if (!norm.empty()) steps.emplace_back(NormStep{hidden, x, y, norm, scale});
  }

  std::array<ProjectionGroup, 2> projections(const LinearSpec& gate, const LinearSpec& up,
                                             const LinearSpec& down, std::int64_t inner) const {
    ProjectionGroup gate_up{{matrix(gate, up.name.empty() ? 2 * inner : inner, hidden)},
                            /*interleaved=*/true};
    if (!up.name.empty()) gate_up.parts.push_back(matrix(up, inner, hidden));
    return {gate_up, {{matrix(down, hidden, inner)}}};
  }

  std::int64_t hidden;
  std::vector<BlockStep> steps;
};

/// Adds what a step reads from a checkpoint.
struct Lister {
  void operator()(const GemmStep& step) const {
    modules.groups.push_back(step.group);
    add({weight_of(step.norm)});
  }
  void operator()(const AttentionStep& step) const {
    add({weight_of(step.spec.query_norm), weight_of(step.spec.key_norm), step.spec.sinks});
  }
  void operator()(const DeltaNetStep& step) const {
    add({step.spec.convolution, step.spec.decay_logs, step.spec.decay_biases, weight_of(step.spec.norm)});
  }
  void operator()(const ExpertsStep& step) const {
    modules.groups.push_back(step.router);
    modules.groups.insert(modules.groups.end(), step.shared.begin(), step.shared.end());
    for (int number = 0; number < step.config.experts; ++number)
      std::ranges::move(step.expert(number), std::back_inserter(modules.groups));
    add({weight_of(step.norm), step.router_scale, step.expert_scales});
  }
  void operator()(const NormStep& step) const { add({weight_of(step.norm), step.scale}); }

  void add(std::initializer_list<std::string> names) const {
    for (const std::string& name : names) {
      if (!name.empty() && (modules.vectors.empty() || name != modules.vectors.back()))
        modules.vectors.push_back(name);
    }
  }

  Modules& modules;
};

}  // namespace

// A Llama's block is five operator calls. Norms, the rotation, SiLU and the residual adds all happen inside
// them:
//
//     qkv    = qkv_proj(norm(hidden))
//     heads  = attention(qkv)
//     hidden = hidden + o_proj(heads)
//     inner  = swiglu(gate_up_proj(norm(hidden)))
//     hidden = hidden + down_proj(inner)
//
// With experts, one call takes the place of the last two. A norm of a branch's output is a call of its own.
std::vector<BlockStep> block_steps(const DecoderConfig& config, int layer) {
  const LayerSpec spec = config.layer_spec(layer);
  const auto branch = [](const std::string& output_norm) { return output_norm.empty() ? kHidden : kBranch; };
  Block block{config.hidden_size};
  spec.delta_net ? block.recur(spec.attention_norm, *spec.delta_net, branch(spec.attention_output_norm))
                 : block.attend(spec.attention_norm, spec.attention, branch(spec.attention_output_norm));
  block.normalize(spec.attention_output_norm, kBranch, kHidden);
  block.feed_forward(spec.mlp_norm, spec.mlp, branch(spec.mlp_output_norm));
  if (const std::optional<SideMlpSpec>& side = spec.side_mlp) {
    block.normalize(side->own_output_norm, kBranch, kBranch);
    block.feed_forward(side->norm, side->mlp, kSide);
    block.normalize(side->output_norm, kSide, kBranch);
  }
  block.normalize(spec.mlp_output_norm, kBranch, kHidden, spec.output_scale);
  return block.steps;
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
    for (const BlockStep& step : block_steps(config, layer)) std::visit(Lister{modules}, step);
  }
  modules.vectors.push_back(weight_of(config.final_norm));
  if (!config.tied_head) modules.groups.push_back(head_projection(config));
  return modules;
}

std::int64_t ProjectionGroup::out_features() const {
  std::int64_t rows = 0;
  for (const Projection& part : parts) rows += part.out_features;
  return rows;
}

AttentionCall AttentionStep::call(const TensorView& qkv, const TensorView& heads) const {
  // The keys' share of the rope's factor goes to the queries.
  return {.query_heads = spec.query_heads,
          .kv_heads = spec.kv_heads,
          .head_size = spec.head_size,
          .queries = qkv.slice(1, 0, query_columns()),
          .keys = qkv.slice(1, query_columns(), key_columns()),
          .values = qkv.slice(1, x_columns() - key_columns(), key_columns()),
          .out = heads,
          .scale = spec.score_scale,
          .window = spec.window,
          .soft_cap = spec.soft_cap,
          .turned_factor = static_cast<float>(spec.rope.attention_factor * spec.rope.attention_factor),
          .normalize_values = spec.normalize_values,
          .gated = spec.gated};
}

}  // namespace halfbyte::models
