// Calibrates a decoder's block. Each step is loaded and run by the decoder itself, once its matrices have
// been quantized for the inputs that the steps before it have left.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "models/calibration.h"
#include "models/decoder.h"
#include "ops/moe/reference.h"
#include "ops/scale/scale.h"

namespace halfbyte::models {
namespace {

using quantize::DeviceArray;
using quantize::to_device;

/// An expert is calibrated on at least this many tokens for each of its inputs.
constexpr std::int64_t kLeastTokensPerInput = 2;

/// The weight of a token that an expert was not given, as a part of what the token's last choice has.
constexpr double kNearMissShare = 0.5;

struct ExpertTokens {
  std::vector<std::int32_t> rows;
  std::vector<float> weights;
};

/// Each expert's tokens, with their routing weights. An expert that has fewer than `least` also takes those
/// which it missed most narrowly, as they are the likeliest to reach it in other text.
std::vector<ExpertTokens> expert_tokens(const quantize::FloatMatrix& logits, const ExpertsConfig& config,
                                        std::int64_t least) {
  std::vector<ExpertTokens> experts(config.experts);
  std::vector<reference::ChosenExpert> last_choices;
  for (std::int32_t t = 0; t < logits.rows(); ++t) {
    const auto chosen = reference::route(std::vector<double>(logits[t].begin(), logits[t].end()), config);
    for (const auto& [expert, weight] : chosen) {
      experts[expert].rows.push_back(t);
      experts[expert].weights.push_back(static_cast<float>(weight));
    }
    last_choices.push_back(chosen.back());
  }
  for (int expert = 0; expert < config.experts; ++expert) {
    auto& [rows, weights] = experts[expert];
    const std::int64_t missing = std::min(least, logits.rows()) - std::ssize(rows);
    if (missing <= 0) continue;
    std::vector<std::pair<float, std::int32_t>> gaps;
    for (std::int32_t t = 0; t < logits.rows(); ++t) {
      if (!std::ranges::binary_search(rows, t))
        gaps.emplace_back(logits[t][last_choices[t].expert] - logits[t][expert], t);
    }
    std::ranges::partial_sort(gaps, gaps.begin() + missing);
    for (const auto& [gap, t] : std::span(gaps).first(missing)) {
      rows.push_back(t);
      weights.push_back(static_cast<float>(kNearMissShare * last_choices[t].weight));
    }
  }
  return experts;
}

/// Takes tokens through steps, in the quantized model and, if there are buffers for it, in the dense one.
class StepPass {
 public:
  StepPass(const DecoderConfig& config, BlockQuantizer& block, const BlockTokens& tokens)
      : config_(config), block_(block), tokens_(tokens) {
    tokens.quantized.resize(kBuffers);
    if (block.fits()) tokens.dense.resize(kBuffers);
  }

  void operator()(const GemmStep& step) {
    if (step.group.role == ProjectionGroup::Role::router) {
      // It has run with its norm as that is now.
      fixed_norm_ = step.norm;
      return run(step);
    }
    quantize(step, {});
    if (step.x != kHidden) drop(step.x);
  }

  void operator()(const AttentionStep& step) {
    run(step);
    drop(step.x);
    producers_[step.y] = {};
    const AttentionSpec& spec = step.spec;
    if (step.keys_are_values() || spec.normalize_values) return;
    // The values are the last rows, and query heads that share a value head share its factors.
    Producer& producer = producers_[step.y] =
        block_.rows_producer(last_part_, last_part_.out_features - step.key_columns(), step.key_columns());
    const int size = spec.head_size;
    const int shared = spec.query_heads / spec.kv_heads;
    producer.sources.resize(step.y_columns());
    for (int i = 0; i < step.y_columns(); ++i) producer.sources[i] = i / size / shared * size + i % size;
  }

  void operator()(const DeltaNetStep& step) {
    run(step);
    drop(step.x);
    producers_[step.y] = {};
  }

  void operator()(const NormStep& step) { run(step); }

  void operator()(const ExpertsStep& step) {
    const DeviceArray x = inputs(tokens_.quantized[step.x], step.norm);
    const DeviceArray dense_x = block_.fits() ? inputs(tokens_.dense[step.x], step.norm) : DeviceArray();
    const std::int64_t widest = std::max(step.y_columns(), step.patterns[1].parts[0].in_features);
    const std::vector<ExpertTokens> experts =
        expert_tokens(router_logits(step), step.config, kLeastTokensPerInput * widest);
    for (int number = 0; number < step.config.experts; ++number) {
      const DeviceArray rows = to_device(experts[number].rows, device());
      const auto gathered = [&](const DeviceArray& all) {
        return all.view ? quantize::copied({.from = all.view, .rows = rows.view}, all.view.dtype) : all;
      };
      quantize_expert(step.expert(number), step.config.gating, gathered(x), gathered(dense_x),
                      experts[number].weights);
    }
    if (!step.shared.empty()) quantize_expert(step.shared, step.config.gating, x, dense_x, {});
    run(step);
  }

 private:
  Device device() const { return tokens_.options.device; }

  void drop(Buffer buffer) {
    tokens_.quantized[buffer] = {};
    if (block_.fits()) tokens_.dense[buffer] = {};
  }

  template <class Kind>
  void run(const Kind& step, Buffers& buffers, const WeightReader& weights) const {
    TensorView& y = buffers[step.y].view;
    if (!y || y.shape[1] != step.y_columns()) {
      const TensorView& x = buffers[step.x].view;
      buffers[step.y] = {{x.shape[0], step.y_columns()}, x.dtype, device()};
    }
    const DecoderPart part{.steps = {step}};
    run_part(*load_decoder(config_, tokens_.options, weights, &part),
             {buffers, tokens_.length, block_.poll()});
  }

  template <class Kind>
  void run(const Kind& step) const {
    run(step, tokens_.quantized, block_.quantized());
    if (block_.fits()) run(step, tokens_.dense, block_.dense());
  }

  DeviceArray normalized(const DeviceArray& x, std::span<const float> weight) const {
    const DeviceArray y({x.view.shape[0], x.view.shape[1]}, x.view.dtype, device());
    ops::scale({.x = x.view,
                .y = y.view,
                .norm_weight = to_device(weight, device()).view,
                .norm_epsilon = hidden_epsilon(config_)});
    return y;
  }

  /// What the matrices of a step with this norm read.
  DeviceArray inputs(const DeviceArray& x, const std::string& norm) const {
    if (norm.empty()) return x;
    std::vector<float> weight = block_.floats(weight_of(norm), x.view.shape[1]);
    for (float& value : weight) value += config_.norm_offset;
    return normalized(x, weight);
  }

  quantize::FloatMatrix router_logits(const ExpertsStep& step) const {
    const DeviceArray& hidden = tokens_.quantized[step.x];
    Buffers buffers(kBuffers);
    if (step.router_scale.empty()) {
      buffers[kHidden] = inputs(hidden, step.norm);
    } else {
      std::vector<float> weight = block_.floats(step.router_scale, step.y_columns());
      for (float& value : weight) value /= std::sqrt(static_cast<float>(step.y_columns()));
      buffers[kHidden] = normalized(hidden, weight);
    }
    run(GemmStep{.group = step.router, .x = kHidden, .y = kSide}, buffers, block_.dense());
    quantize::FloatMatrix logits = quantize::to_host({.from = buffers[kSide].view});
    if (!logits.is_finite())
      fail<CheckpointError>(step.router.parts[0].name,
                            ": expected finite inputs, found an infinity or a NaN");
    return logits;
  }

  /// As a plain MLP on its own tokens. The dense expert gets the same tokens, whatever its router would
  /// choose.
  void quantize_expert(std::span<const ProjectionGroup> groups, const Gating& gating, const DeviceArray& x,
                       const DeviceArray& dense_x, const std::vector<float>& weights) const {
    Buffers quantized{x};
    Buffers dense{dense_x};
    StepPass pass(config_, block_, {quantized, dense, tokens_.length, tokens_.options});
    pass.quantize({.group = groups[0], .x = kHidden, .y = kInner, .gating = gating}, weights);
    block_.quantize(groups[1].parts,
                    {.x = quantized[kInner].view, .dense_x = pass.dense(kInner).view, .weights = weights},
                    pass.producers_[kInner]);
  }

  DeviceArray dense(Buffer buffer) const { return block_.fits() ? tokens_.dense[buffer] : DeviceArray(); }

  /// And runs it.
  void quantize(const GemmStep& step, const std::vector<float>& weights) {
    const DeviceArray x = inputs(tokens_.quantized[step.x], step.norm);
    quantize::LayerSample sample{.x = x.view, .weights = weights};
    DeviceArray dense_x;
    DeviceArray dense_residual;
    if (block_.fits()) {
      sample.dense_x = (dense_x = inputs(dense(step.x), step.norm)).view;
      if (step.residual) {
        sample.residual = tokens_.quantized[step.y].view;
        sample.dense_residual = (dense_residual = clone({dense(step.y)}).front()).view;
      }
      run(step, tokens_.dense, block_.dense());
      // Only norms read these two.
      if (step.y == kHidden || step.y == kBranch)
        sample.weights = quantize::relative_weights(dense(step.y).view);
    }

    Producer producer = producers_[step.x];
    if (!step.norm.empty() && step.norm != fixed_norm_)
      producer = block_.norm_producer(step.norm, x.view.shape[1], config_.norm_offset);
    std::vector<float> factors = block_.quantize(step.group.parts, sample, producer);
    if (step.norm.empty() && !factors.empty()) {
      // The inputs were made before their producer was divided.
      for (float& factor : factors) factor = 1 / factor;
      quantize::copy({.from = x.view, .to = x.view, .column_factors = to_device(factors, device()).view});
    }
    run(step, tokens_.quantized, block_.quantized());

    // The inner rows are linear in the up projection, which comes last, unless that is clamped or shifted.
    last_part_ = step.group.parts.back();
    const bool linear = step.group.interleaved && std::isinf(step.gating.limit) && step.gating.shift == 0;
    producers_[step.y] = linear ? block_.rows_producer(last_part_, last_part_.out_features - step.y_columns(),
                                                       step.y_columns())
                                : Producer{};
  }

  const DecoderConfig& config_;
  BlockQuantizer& block_;
  BlockTokens tokens_;
  std::array<Producer, kBuffers> producers_;
  Projection last_part_;    ///< Of the last GEMM that was quantized.
  std::string fixed_norm_;  ///< It can take no factors.
};

}  // namespace

void quantize_block(const DecoderConfig& config, int layer, BlockQuantizer& block,
                    const BlockTokens& tokens) {
  StepPass pass(config, block, tokens);
  for (const BlockStep& step : block_steps(config, layer)) std::visit(pass, step);
  tokens.quantized.resize(1);
  if (block.fits()) tokens.dense.resize(1);
}

}  // namespace halfbyte::models
