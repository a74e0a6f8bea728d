#include "models/decoder_layers.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "ops/gemm/cuda/weight_only/choice.h"

namespace halfbyte::models {
namespace {

LayerPages layer_pages(const AttentionSpec& spec, const ModelOptions& options) {
  const int bits =
      options.kv_cache_bits != 0 ? options.kv_cache_bits : 8 * size_of(activation_dtype(options));
  return {spec.kv_heads, spec.head_size, bits, bits};
}

/// A window that no sequence outgrows is none.
cache::PageKind page_kind(const AttentionSpec& spec, std::int64_t max_context) {
  return spec.window > 0 && spec.window < max_context ? cache::kWindowed : cache::kWhole;
}

std::size_t state_bytes(const DeltaNetSpec& spec) { return sizes_of(spec).state_floats() * sizeof(float); }

class Loader {
 public:
  Loader(const DecoderConfig& config, const ModelOptions& options, LayerSource& source)
      : config_(config), options_(options), source_(source) {}

  DecoderLayers load_part(const DecoderPart& part) && {
    Linears embedding;
    if (part.embedding || (part.head && config_.tied_head))
      embedding = load_linears(embedding_projection(config_));
    if (part.embedding) layers_.embedding = embedding.front();
    for (const BlockStep& step : part.steps) {
      std::visit(
          [&](const auto& kind) {
            layers_.columns[kind.y] = std::max(layers_.columns[kind.y], kind.y_columns());
            layers_.steps.emplace_back(load(kind));
          },
          step);
    }
    if (part.head) {
      layers_.final_norm = load_vector(weight_of(config_.final_norm), config_.hidden_size,
                                       config_.norm_offset, config_.logit_scale);
      layers_.head = config_.tied_head ? embedding.back() : load_linears(head_projection(config_)).front();
    }
    check_fp8_use(options_, has_fp8_kernel_);
    return std::move(layers_);
  }

 private:
  TensorView upload(const std::vector<float>& values) { return layers_.upload(values, options_.device); }

  Linears load_linears(const ProjectionGroup& group) {
    Linears layers = source_.linears(group);
    for (const ops::LinearPtr& layer : layers) layers_.bytes += layer->bytes();
    return layers;
  }

  /// Each element becomes (itself + offset) * factor. Without a name it is no tensor.
  TensorView load_vector(const std::string& name, std::int64_t size, float offset = 0, float factor = 1) {
    if (name.empty()) return {};
    std::vector<float> values = source_.vector(name, {size});
    for (float& value : values) value = (value + offset) * factor;
    return upload(values);
  }

  /// Neighbouring steps may share a norm.
  TensorView load_norm(const std::string& name, std::int64_t size) {
    if (name != last_norm_.first)
      last_norm_ = {name, load_vector(weight_of(name), size, config_.norm_offset)};
    return last_norm_.second;
  }

  LoadedGemm load(const GemmStep& step) {
    LoadedGemm gemm{step, load_norm(step.norm, step.group.parts[0].in_features), load_linears(step.group)};
    for (const ops::LinearPtr& layer : gemm.layers) has_fp8_kernel_ |= ops::has_fp8_kernel(layer->format());
    return gemm;
  }

  LoadedAttention load(const AttentionStep& step) {
    const AttentionSpec& spec = step.spec;
    const auto [table, is_new] = frequencies_.try_emplace(rope_frequencies(spec.rope, spec.head_size));
    if (is_new && !table->first.empty()) table->second = upload(table->first);
    TensorView frequencies = table->second;
    if (frequencies && spec.rope.scaling == RopeScaling::longrope)
      frequencies = {frequencies.data, DType::float32, {2, frequencies.shape[0] / 2}, options_.device};
    const ops::AttentionShape shape{
        spec.query_heads, spec.kv_heads,
        spec.head_size,   options_.batch_invariant,
        spec.window,      uses_gpu(options_.device) && gpu_info(options_.device).hopper_kernels};
    const std::size_t plan = std::ranges::find(layers_.shapes, shape) - layers_.shapes.begin();
    if (plan == layers_.shapes.size()) layers_.shapes.push_back(shape);
    const cache::PageKind kind = page_kind(spec, config_.max_context);
    const LayerPages pages = layer_pages(spec, options_);
    return {step,
            pages,
            kind,
            place(kind, pages.bytes()),
            plan,
            frequencies,
            load_norm(spec.query_norm, spec.head_size),
            load_norm(spec.key_norm, spec.head_size),
            load_vector(spec.sinks, spec.query_heads)};
  }

  LoadedDeltaNet load(const DeltaNetStep& step) {
    const DeltaNetSpec& spec = step.spec;
    const DeltaNetSizes sizes = sizes_of(spec);
    return {step,
            place(cache::kState, state_bytes(spec)),
            {.sizes = sizes,
             .convolution = upload(
                 source_.vector(spec.convolution, {sizes.convolved_columns(), 1, DeltaNetSizes::kTaps})),
             .decay_logs = load_vector(spec.decay_logs, spec.value_heads),
             .decay_biases = load_vector(spec.decay_biases, spec.value_heads),
             .norm_weight = load_vector(weight_of(spec.norm), spec.value_size),
             .norm_epsilon = config_.norm_epsilon}};
  }

  LoadedExperts load(const ExpertsStep& step) {
    const std::int64_t hidden = step.y_columns();
    const ExpertsCall constants{.norm_weight = load_norm(step.norm, hidden),
                                .router_norm_weight = load_vector(step.router_scale, hidden, 0,
                                                                  1 / std::sqrt(static_cast<float>(hidden))),
                                .norm_epsilon = hidden_epsilon(config_),
                                .expert_scales = load_vector(step.expert_scales, step.config.experts),
                                .residual = step.x == step.y};
    ops::ExpertsLayers layers{.expert = [&](int number) { return source_.expert(step, number); },
                              .router = source_.linears(step.router).front()};
    for (const ProjectionGroup& group : step.shared) {
      const Linears own = source_.linears(group);
      if (group.role == ProjectionGroup::Role::router) {
        layers.shared_gate = own.front();
      } else {
        layers.shared.insert(layers.shared.end(), own.begin(), own.end());
      }
    }
    const auto layer = std::make_shared<ops::Experts>(step.config, layers);
    layers_.bytes += layer->bytes();
    return {step.x, step.y, constants, layer};
  }

  LoadedNorm load(const NormStep& step) {
    return {step, load_norm(step.norm, step.columns),
            step.scale.empty() ? 1 : source_.vector(step.scale, {1}).front()};
  }

  /// Gives a layer its part of each page.
  std::size_t place(cache::PageKind kind, std::size_t bytes) {
    return std::exchange(layers_.page_bytes[kind], layers_.page_bytes[kind] + bytes);
  }

  const DecoderConfig& config_;
  const ModelOptions& options_;
  LayerSource& source_;
  DecoderLayers layers_;
  std::map<std::vector<float>, TensorView> frequencies_;
  std::pair<std::string, TensorView> last_norm_;
  bool has_fp8_kernel_ = false;  ///< In any block.
};

}  // namespace

DecoderLayers load_layers(const DecoderConfig& config, const ModelOptions& options, LayerSource& source,
                          const DecoderPart& part) {
  return Loader(config, options, source).load_part(part);
}

ops::PackedExpert LayerSource::expert(const ExpertsStep& step, int number) {
  ops::PackedExpert packed;
  for (const ProjectionGroup& group : step.expert(number)) {
    for (const ops::LinearPtr& layer : linears(group)) packed.push_back({layer});
  }
  return packed;
}

cache::CacheFormat cache_format(const DecoderConfig& config, const ModelOptions& options) {
  cache::CacheFormat format;
  for (int layer = 0; layer < config.layers; ++layer) {
    const LayerSpec spec = config.layer_spec(layer);
    if (spec.delta_net) {
      format.bytes[cache::kState] += state_bytes(*spec.delta_net);
      continue;
    }
    const AttentionSpec& attention = spec.attention;
    const cache::PageKind kind = page_kind(attention, config.max_context);
    format.page_tokens = kPageTokens;
    format.bytes[kind] += layer_pages(attention, options).bytes();
    if (kind == cache::kWindowed) format.window = std::max<std::int64_t>(format.window, attention.window);
    if (attention.rope.scaling == RopeScaling::longrope)
      format.short_context = attention.rope.original_context;
  }
  return format;
}

}  // namespace halfbyte::models
