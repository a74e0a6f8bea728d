// GPTQ and AWQ for the Llama-style decoder, one block at a time.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "halfbyte/model.h"
#include "quantize/float_matrix.h"
#include "quantize/grid.h"

namespace halfbyte::models {

enum class CalibratedMethod { gptq, awq };

struct QuantizerOptions {
  CalibratedMethod method = CalibratedMethod::gptq;
  quantize::GridRule rule;
  bool act_order = false;  ///< For GPTQ.
  Device device;
};

struct QuantizedBlock {
  std::map<std::string, QuantizedMatrix> matrices;  ///< By their names without ".weight".

  /// By their full names: the norm weights and biases that AWQ has changed.
  std::map<std::string, std::vector<float>> vectors;
};

/// Holds the calibration tokens' hidden states between the blocks. Each layer is quantized for the inputs
/// that the layers quantized before it give, and then run, so the tokens go through the model once.
class DecoderQuantizer {
 public:
  /// `embeddings` is a contiguous float host tensor [sequences, tokens, hidden_size].
  DecoderQuantizer(const DecoderConfig& config, const QuantizerOptions& options,
                   const TensorView& embeddings);

  /// `weights` gives dense ones. `progress` is called often, with the number of this block's weights that are
  /// done, and may throw. After any exception the quantizer is of no more use.
  QuantizedBlock quantize_next_block(const WeightReader& weights,
                                     const std::function<void(std::int64_t)>& progress);

 private:
  DecoderConfig config_;
  QuantizerOptions options_;
  std::int64_t sequence_tokens_ = 0;
  int next_block_ = 0;
  quantize::FloatMatrix hidden_;
};

}  // namespace halfbyte::models
