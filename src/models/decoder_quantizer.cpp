#include "models/decoder_quantizer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <array>
#include <utility>
#include "core/floats.h"
#include "models/decoder_steps.h"
#include "models/sequence_attention.h"
#include "models/weight_checks.h"
#include "ops/scale/scale.h"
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

using Buffers = std::array<FloatMatrix, kBuffers>;

/// Takes the tokens through one block's steps.
class BlockPass {
 public:
  BlockPass(const DecoderConfig& config, const QuantizerOptions& options, const WeightReader& reader,
            const std::function<void(std::int64_t)>& progress, Buffers& buffers, std::int64_t sequence_tokens)
      : config_(config),
        options_(options),
        reader_(reader),
        poll_([this, &progress] { progress(done_); }),
        buffers_(buffers),
        sequence_tokens_(sequence_tokens) {}

  void operator()(const GemmStep& step) {
    FloatMatrix x = take(step.x);
    if (!step.norm.empty()) x = normalize(std::move(x), step.norm);
    const DenseGemm layer =
        quantize(step.group, x, step.norm.empty() ? producers_[step.x] : norm_producer(step.norm));
    if (!step.residual) buffers_[step.y] = FloatMatrix(x.rows(), step.y_columns());
    const TensorView y = buffers_[step.y].view();
    layer.run(x.view(), y,
              {.nonlinearity = step.group.interleaved ? Nonlinearity::swiglu : Nonlinearity::none,
               .residual = step.residual ? y : TensorView{}},
              poll_);
    // What follows is linear in the last part: the values, or the up projection.
    producers_[step.y] = layer_producer(step.group.parts.back());
  }

  void operator()(const AttentionStep& step) {
    const AttentionSpec& spec = step.spec;
    const auto head_norm = [&](const std::string& name) {
      return name.empty() ? std::vector<float>() : to_floats(read(name + ".weight", {spec.head_size}).tensor);
    };
    const SequenceAttention attention(step, sequence_tokens_, head_norm(spec.query_norm),
                                      head_norm(spec.key_norm), config_.norm_epsilon, options_.device);
    const FloatMatrix qkv = take(step.x);
    const FloatMatrix& heads = buffers_[step.y] = FloatMatrix(qkv.rows(), step.y_columns());
    for (std::int64_t first = 0; first < qkv.rows(); first += sequence_tokens_) {
      attention.run(qkv.view().slice(0, first, sequence_tokens_),
                    heads.view().slice(0, first, sequence_tokens_));
      poll_();
    }
    // Query heads that share a value head share its factors.
    const int size = spec.head_size;
    const int shared = spec.query_heads / spec.kv_heads;
    Producer& producer = producers_[step.y] = {identity(heads.columns()), producers_[step.x].divide};
    for (std::int32_t& input : producer.sources) input = input / size / shared * size + input % size;
  }

  QuantizedBlock take_result() { return std::move(block_); }

 private:
  /// Only the hidden rows are read twice.
  FloatMatrix take(Buffer buffer) {
    return buffer == kHidden ? buffers_[buffer] : std::exchange(buffers_[buffer], {});
  }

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
      const float inverse = 1 / std::sqrt(mean_square + hidden_epsilon(config_));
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
  Producer layer_producer(const Projection& part) {
    const auto divide = [this, part](std::vector<float>& factors) {
      quantize::divide_rows(block_.matrices.at(part.name), factors, options_.rule);
      if (!part.has_bias) return;
      std::vector<float>& bias = block_.vectors[part.name + ".bias"] = read_bias(part);
      std::ranges::transform(bias, factors, bias.begin(), std::divides());
    };
    return {identity(part.out_features), divide};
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
    FloatMatrix joined(group.out_features(), std::ssize(factors));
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
  Buffers& buffers_;
  std::int64_t sequence_tokens_;
  std::array<Producer, kBuffers> producers_;
  std::int64_t done_ = 0;
  QuantizedBlock block_;
};

void check_can_calibrate(const DecoderConfig& config, const LayerSpec& spec) {
  if (spec.mlp.experts != 0)
    fail<UnsupportedError>(spec.mlp.router.name, ": a mixture of experts cannot be calibrated");
  const AttentionSpec& attention = spec.attention;
  for (const auto& [found, what] :
       {std::pair{spec.delta_net.has_value(), "Gated DeltaNet"},
        {!spec.attention_output_norm.empty() || !spec.mlp_output_norm.empty(), "norms after its branches"},
        {config.norm_offset != 0, "an offset in its norms"},
        {spec.mlp.gating != Gating{}, "another gate than SiLU"},
        {attention.value.name.empty() || spec.mlp.up.name.empty(), "fused projections"},
        {attention.rope.scaling == RopeScaling::longrope, "LongRoPE"},
        {!attention.sinks.empty() || attention.gated || attention.normalize_values,
         "sinks, gates or a norm of the values"}}) {
    if (found) fail<UnsupportedError>("a block with ", what, " cannot be calibrated");
  }
}

}  // namespace

DecoderQuantizer::DecoderQuantizer(const DecoderConfig& config, const QuantizerOptions& options,
                                   const TensorView& embeddings)
    : config_(config), options_(options), sequence_tokens_(embeddings.shape[1]) {
  validate(config, {.device = options.device});
  for (int layer = 0; layer < config.layers; ++layer) check_can_calibrate(config, config.layer_spec(layer));
  check_host_floats("embeddings", embeddings, {kAnySize, kAnySize, config.hidden_size});
  if (embeddings.elements() == 0) fail("embeddings: expected at least one token, found none");
  hidden_ = FloatMatrix(TensorView(embeddings.data, embeddings.dtype,
                                   {embeddings.shape[0] * sequence_tokens_, config.hidden_size}));
  ops::scale({.x = hidden_.view(), .y = hidden_.view(), .factor = embedding_factor(config)});
}

QuantizedBlock DecoderQuantizer::quantize_next_block(const WeightReader& weights,
                                                     const std::function<void(std::int64_t)>& progress) {
  if (next_block_ == config_.layers) fail("all ", config_.layers, " blocks have been quantized");
  Buffers buffers{std::move(hidden_)};
  BlockPass pass(config_, options_, weights, progress, buffers, sequence_tokens_);
  for (const BlockStep& step : block_steps(config_, next_block_++)) {
    const auto* gemm = std::get_if<GemmStep>(&step);
    gemm != nullptr ? pass(*gemm) : pass(std::get<AttentionStep>(step));
  }
  hidden_ = std::move(buffers[kHidden]);
  return pass.take_result();
}

}  // namespace halfbyte::models
