// Calibrates a block of RWKV-7. A mix is run by the network itself, and run again whenever some of its
// matrices have been quantized, to find the inputs of the next.
//
// Only the channel mix's value takes AWQ's factors. The norms' outputs are part of a state, and a quantized
// copy takes the states of its source.
#include <utility>

#include "models/calibration.h"
#include "models/rwkv.h"

namespace halfbyte::models {
namespace {

class MixPass {
 public:
  /// `inputs` are the buffers that the mix's matrices read.
  MixPass(const RwkvConfig& config, const RwkvPart& part, std::vector<Rwkv::Buffer> inputs,
          BlockQuantizer& block, const BlockTokens& tokens)
      : config_(config), part_(part), inputs_(std::move(inputs)), block_(block), tokens_(tokens) {
    if (block.fits()) dense_ = run(tokens.dense, block.dense());
    run_again();
  }

  void run_again() {
    quantized_.clear();
    quantized_ = run(tokens_.quantized, block_.quantized());
  }

  /// A matrix whose outputs are the mix's has `residual`.
  void quantize(const Projection& matrix, Rwkv::Buffer input, bool residual, const Producer& producer = {}) {
    quantize::LayerSample sample{.x = quantized_[input].view};
    if (block_.fits()) sample.dense_x = dense_[input].view;
    if (block_.fits() && residual) {
      sample.residual = tokens_.quantized[Rwkv::kResidual].view;
      sample.dense_residual = tokens_.dense[Rwkv::kResidual].view;
      sample.weights = quantize::relative_weights(dense_[Rwkv::kResidual].view);
    }
    block_.quantize({&matrix, 1}, sample, producer);
  }

  /// Moves the tokens on to the next mix.
  void finish() {
    run_again();
    tokens_.quantized.assign(quantized_.begin(), quantized_.begin() + Rwkv::kInput);
    if (block_.fits()) tokens_.dense.assign(dense_.begin(), dense_.begin() + Rwkv::kInput);
  }

 private:
  Buffers run(const Buffers& before, const WeightReader& weights) const {
    Buffers buffers = clone(before);
    buffers.resize(Rwkv::kBuffers);
    const TensorView like = buffers[Rwkv::kFirstValue].view;
    for (const Rwkv::Buffer input : inputs_) {
      const std::int64_t width = input == Rwkv::kInner ? config_.intermediate_size : config_.hidden_size;
      buffers[input] = {{like.shape[0], width}, like.dtype, like.device};
    }
    run_part(Rwkv(config_, tokens_.options, weights, &part_), {buffers, tokens_.length, block_.poll()});
    if (const TensorView& inner = buffers[Rwkv::kInner].view)
      quantize::copy({.from = inner, .to = inner, .squared_relu = true});
    return buffers;
  }

  const RwkvConfig& config_;
  RwkvPart part_;
  std::vector<Rwkv::Buffer> inputs_;
  BlockQuantizer& block_;
  BlockTokens tokens_;
  Buffers quantized_, dense_;  ///< After the mix.
};

void quantize_time_mix(const RwkvConfig& config, int layer, BlockQuantizer& block,
                       const BlockTokens& tokens) {
  const auto matrix = [&](const char* name) {
    return Projection{concat("blocks.", layer, ".att.", name), config.hidden_size, config.hidden_size};
  };
  MixPass pass(config, {.layer = layer, .time_mix = true},
               {Rwkv::kInput, Rwkv::kKeyInput, Rwkv::kValueInput, Rwkv::kHeads}, block, tokens);
  pass.quantize(matrix("receptance"), Rwkv::kInput, /*residual=*/false);
  pass.quantize(matrix("key"), Rwkv::kKeyInput, /*residual=*/false);
  pass.quantize(matrix("value"), Rwkv::kValueInput, /*residual=*/false);
  pass.run_again();
  pass.quantize(matrix("output"), Rwkv::kHeads, /*residual=*/true);
  pass.finish();
}

void quantize_channel_mix(const RwkvConfig& config, int layer, BlockQuantizer& block,
                          const BlockTokens& tokens) {
  const Projection key{concat("blocks.", layer, ".ffn.key"), config.intermediate_size, config.hidden_size};
  const Projection value{concat("blocks.", layer, ".ffn.value"), config.hidden_size,
                         config.intermediate_size};
  MixPass pass(config, {.layer = layer, .channel_mix = true}, {Rwkv::kInput, Rwkv::kInner}, block, tokens);
  pass.quantize(key, Rwkv::kInput, /*residual=*/false);
  pass.run_again();
  pass.quantize(value, Rwkv::kInner, /*residual=*/true,
                block.rows_producer(key, 0, key.out_features, /*power=*/2));
  pass.finish();
}

}  // namespace

void quantize_block(const RwkvConfig& config, int layer, BlockQuantizer& block, const BlockTokens& tokens) {
  quantize_time_mix(config, layer, block, tokens);
  quantize_channel_mix(config, layer, block, tokens);
}

}  // namespace halfbyte::models
