#include "models/decoder_quantizer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/floats.h"
#include "models/decoder_config.h"
#include "models/sequence_attention.h"
#include "models/weight_checks.h"
#include "quantize/awq.h"
#include "quantize/gptq.h"

namespace halfbyte::models {
namespace {

using quantize::DenseGemm;
using quantize::FloatMatrix;
using quantize::for_each_row;

/// What makes a group's input, and can take AWQ's factors.
struct Producer {
  std::vector<std::int32_t> sources;  ///< Its channel behind each input.

  /// Divides its channels by the factors, which it may first move a little so that the division is exact.
  std::function<void(std::vector<float>& factors)> divide;
};

std::vector<std::int32_t> identity(std::int64_t size) {
  std::vector<std::int32_t> values(size);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

/// The work on one block.
class BlockPass {
 public:
  BlockPass(const DecoderConfig& config, const QuantizerOptions& options, const WeightReader& reader,
            const std::function<void(std::int64_t)>& progress)
      : config_(config), options_(options), reader_(reader), poll_([this, &progress] { progress(done_); }) {}

  void attend(const BlockModules& modules, std::int64_t sequence_tokens, const FloatMatrix& hidden) {
    const auto head_norm = [&](const std::string& name) {
      return config_.qk_norm ? to_floats(read(name + ".weight", {config_.head_size}).tensor)
                             : std::vector<float>();
    };
    const SequenceAttention attention(config_, sequence_tokens, head_norm(modules.query_norm),
                                      head_norm(modules.key_norm), options_.device);
    const FloatMatrix x = normalize(hidden, modules.attention_norm);
    const DenseGemm qkv = quantize(modules.qkv, x, norm_producer(modules.attention_norm));
    const FloatMatrix heads(x.rows(), modules.output.parts[0].in_features);
    const FloatMatrix projected(sequence_tokens, out_features(modules.qkv));
    for (std::int64_t first = 0; first < x.rows(); first += sequence_tokens) {
      qkv.run(x.view().slice(0, first, sequence_tokens), projected.view(), Ending::none, poll_);
      attention.run(projected.view(), heads.view().slice(0, first, sequence_tokens));
    }

    // Query heads that share a value head share its factors.
    const int size = config_.head_size;
    const int shared = config_.query_heads / config_.kv_heads;
    std::vector<std::int32_t> sources = identity(heads.columns());
    for (std::int32_t& input : sources) input = input / size / shared * size + input % size;
    quantize(modules.output, heads, layer_producer(modules.qkv.parts[2], std::move(sources)))
        .run(heads.view(), hidden.view(), Ending::add, poll_);
  }

  void feed_forward(const BlockModules& modules, const FloatMatrix& hidden) {
    const FloatMatrix inner(hidden.rows(), config_.intermediate_size);
    {
      const FloatMatrix x = normalize(hidden, modules.mlp_norm);
      quantize(modules.gate_up, x, norm_producer(modules.mlp_norm))
          .run(x.view(), inner.view(), Ending::swiglu, poll_);
    }
    quantize(modules.down, inner, layer_producer(modules.gate_up.parts[1], identity(inner.columns())))
        .run(inner.view(), hidden.view(), Ending::add, poll_);
  }

  QuantizedBlock take_result() { return std::move(block_); }

 private:
  DenseWeight read(const std::string& name, std::initializer_list<std::int64_t> shape) const {
    Weight weight = required_weight(reader_, name);
    auto* dense = std::get_if<DenseWeight>(&weight);
    if (dense == nullptr) fail(name, ": expected dense weights, found quantized ones");
    check_dense(name, dense->tensor, shape);
    check_finite(name, dense->tensor);
    return std::move(*dense);
  }

  std::vector<float> read_bias(const Projection& part) const {
    return to_floats(read(part.name + ".bias", {part.out_features}).tensor);
  }

  FloatMatrix normalize(FloatMatrix x, const std::string& norm) const {
    const std::int64_t width = x.columns();
    const std::vector<float> weight = to_floats(read(norm + ".weight", {width}).tensor);
    for_each_row(x.rows(), width, [&](std::int64_t t) {
      const float mean_square = quantize::dot(x[t].data(), x[t].data(), width) / static_cast<float>(width);
      const float inverse = 1 / std::sqrt(mean_square + config_.norm_epsilon);
      for (std::int64_t i = 0; i < width; ++i) x[t][i] *= inverse * weight[i];
    });
    return x;
  }

  Producer norm_producer(const std::string& norm) {
    const auto divide = [this, name = norm + ".weight"](std::vector<float>& factors) {
      const DenseWeight stored = read(name, {config_.hidden_size});
      const DType dtype = stored.tensor.dtype;
      std::vector<float>& weights = block_.vectors[name] = to_floats(stored.tensor);
      for (std::size_t i = 0; i < weights.size(); ++i) {
        float divided = weights[i] / factors[i];
        if (dtype != DType::float32) divided = from_16_bits(to_16_bits(divided, dtype), dtype);
        if (!std::isnormal(divided)) {
          if (weights[i] != 0) factors[i] = 1;
          continue;
        }
        factors[i] = weights[i] / divided;
        weights[i] = divided;
      }
    };
    return {identity(config_.hidden_size), divide};
  }

  /// The layer has been quantized already.
  Producer layer_producer(const Projection& part, std::vector<std::int32_t> sources) {
    const auto divide = [this, &part](std::vector<float>& factors) {
      quantize::divide_rows(block_.matrices.at(part.name), factors, options_.rule);
      if (!part.has_bias) return;
      std::vector<float>& bias = block_.vectors[part.name + ".bias"] = read_bias(part);
      std::ranges::transform(bias, factors, bias.begin(), std::divides());
    };
    return {std::move(sources), divide};
  }

  /// Adds the group's matrices to the result, and returns the layer that they make for the undivided `x`.
  DenseGemm quantize(const ProjectionGroup& group, const FloatMatrix& x, const Producer& producer) {
    std::vector<FloatMatrix> weights;
    weights.reserve(group.parts.size());
    for (const Projection& part : group.parts) {
      weights.emplace_back(read(part.name + ".weight", {part.out_features, part.in_features}).tensor);
    }
    const FloatMatrix moments = quantize::second_moments(x.view(), options_.device, poll_);
    if (!moments.is_finite()) {
      fail<CheckpointError>(group.parts[0].name, ": expected finite inputs, found an infinity or a NaN");
    }

    std::vector<float> factors(x.columns(), 1);
    std::optional<quantize::Gptq> gptq;
    if (options_.method == CalibratedMethod::gptq) {
      gptq.emplace(moments, poll_);
    } else {
      std::vector<float> by_source =
          quantize::search_factors(weights, moments, producer.sources, options_.rule, options_.device, poll_);
      producer.divide(by_source);
      std::ranges::transform(producer.sources, factors.begin(), [&](std::int32_t i) { return by_source[i]; });
    }
    for (std::size_t i = 0; i < weights.size(); ++i) {
      block_.matrices[group.parts[i].name] =
          gptq ? gptq->quantize(weights[i], options_.rule, options_.act_order)
               : quantize::round_with_factors(weights[i], moments, factors, options_.rule, poll_);
      done_ += weights[i].view().elements();
      weights[i] = {};
    }
    return joined_layer(group, factors);
  }

  DenseGemm joined_layer(const ProjectionGroup& group, std::span<const float> factors) const {
    FloatMatrix joined(out_features(group), std::ssize(factors));
    std::vector<float> biases(group.parts[0].has_bias ? joined.rows() : 0);
    const std::int64_t stride = group.interleaved ? std::ssize(group.parts) : 1;
    std::int64_t first = 0;
    for (const Projection& part : group.parts) {
      const FloatMatrix values = quantize::dequantize(block_.matrices.at(part.name));
      const std::vector<float> bias = part.has_bias ? read_bias(part) : std::vector<float>();
      for_each_row(values.rows(), values.columns(), [&](std::int64_t n) {
        std::ranges::transform(values[n], factors, joined[first + n * stride].begin(), std::divides());
        if (part.has_bias) biases[first + n * stride] = bias[n];
      });
      first += group.interleaved ? 1 : part.out_features;
    }
    return {joined.view(), options_.device, biases};
  }

  const DecoderConfig& config_;
  const QuantizerOptions& options_;
  const WeightReader& reader_;
  quantize::Poll poll_;
  std::int64_t done_ = 0;
  QuantizedBlock block_;
};

}  // namespace

DecoderQuantizer::DecoderQuantizer(const DecoderConfig& config, const QuantizerOptions& options,
                                   const TensorView& embeddings)
    : config_(config), options_(options), sequence_tokens_(embeddings.shape[1]) {
  validate(config, {.device = options.device});
  check_host_floats("embeddings", embeddings, {kAnySize, kAnySize, config.hidden_size});
  if (embeddings.elements() == 0) fail("embeddings: expected at least one token, found none");
  hidden_ = FloatMatrix(TensorView(embeddings.data, embeddings.dtype,
                                   {embeddings.shape[0] * sequence_tokens_, config.hidden_size}));
}

QuantizedBlock DecoderQuantizer::quantize_next_block(const WeightReader& weights,
                                                     const std::function<void(std::int64_t)>& progress) {
  if (next_block_ == config_.layers) fail("all ", config_.layers, " blocks have been quantized");
  const BlockModules modules = block_modules(config_, next_block_++);
  BlockPass pass(config_, options_, weights, progress);
  pass.attend(modules, sequence_tokens_, hidden_);
  pass.feed_forward(modules, hidden_);
  return pass.take_result();
}

}  // namespace halfbyte::models
