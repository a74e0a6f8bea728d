// The calibrated methods for a whole model, one block at a time.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "models/blockwise.h"
#include "models/decoder_steps.h"
#include "quantize/grid.h"
#include "quantize/moments.h"

namespace halfbyte::models {

/// `fitted` fits each layer to the dense model's outputs, and then applies AWQ's factors and GPTQ's rounding.
enum class CalibratedMethod { fitted, gptq, awq };

struct Calibration {
  CalibratedMethod method = CalibratedMethod::fitted;
  bool act_order = false;  ///< Not for `awq`.

  /// By the matrices' names without ".weight". Those that read one input have the rule of the first.
  std::map<std::string, quantize::GridRule> rules;
};

struct QuantizedBlock {
  std::map<std::string, QuantizedMatrix> matrices;  ///< By their names without ".weight".

  /// By their full names: the norm weights and biases that AWQ's factors have changed.
  std::map<std::string, std::vector<float>> vectors;
};

/// Is called often, with the number of a block's weights that are done, and may throw.
using BlockProgress = std::function<void(std::int64_t)>;

/// What makes a layer's inputs, if that can take AWQ's factors.
struct Producer {
  std::vector<std::int32_t> sources;  ///< Its channel behind each input.

  /// Divides its channels by the factors, which it may first move a little so that the division is exact.
  std::function<void(std::vector<float>& factors)> divide;
};

/// Quantizes the layers of one block, in the order in which a model family's code runs them.
class BlockQuantizer {
 public:
  BlockQuantizer(const Calibration& calibration, const WeightReader& dense, const BlockProgress& progress);
  BlockQuantizer(const BlockQuantizer&) = delete;
  BlockQuantizer& operator=(const BlockQuantizer&) = delete;

  /// Whether samples are to have the dense model's activations too.
  bool fits() const { return calibration_.method == CalibratedMethod::fitted; }

  const WeightReader& dense() const { return dense_; }

  /// The dense weights, but for those that have been quantized or divided.
  const WeightReader& quantized() const { return quantized_; }

  const quantize::Poll& poll() const { return poll_; }

  /// Quantizes matrices that read one input. Returns the factors by which the producer now divides each
  /// input, or none.
  std::vector<float> quantize(std::span<const Projection> parts, const quantize::LayerSample& sample,
                              const Producer& producer = {});

  /// A norm of so many channels, whose weights count with `offset` added.
  Producer norm_producer(const std::string& norm, std::int64_t size, float offset);

  /// Rows of a matrix that has been quantized. The inputs grow with those rows to the given power.
  Producer rows_producer(const Projection& part, std::int64_t first, std::int64_t count, float power = 1);

  /// A vector of the dense model, by its whole name.
  std::vector<float> floats(const std::string& name, std::int64_t size) const;

  QuantizedBlock take_result() { return std::move(block_); }

 private:
  DenseWeight read(const std::string& name, std::initializer_list<std::int64_t> shape) const;
  quantize::DeviceArray stacked_weights(std::span<const Projection> parts, Device device) const;

  const Calibration& calibration_;
  const WeightReader& dense_;
  WeightReader quantized_;
  quantize::Poll poll_;
  std::int64_t done_ = 0;
  QuantizedBlock block_;
};

/// The calibration tokens before a block. Without `BlockQuantizer::fits`, `dense` is empty.
struct BlockTokens {
  Buffers& quantized;
  Buffers& dense;
  std::int64_t length;
  const ModelOptions& options;
};

/// Both take the tokens through the block, and are defined in the family's *_quantizer.cpp.
void quantize_block(const DecoderConfig& config, int layer, BlockQuantizer& block, const BlockTokens& tokens);
void quantize_block(const RwkvConfig& config, int layer, BlockQuantizer& block, const BlockTokens& tokens);

/// Each layer is quantized for the inputs that the layers quantized before it give, and then run.
class Calibrator {
 public:
  /// `tokens` and `weights` are as for Blockwise.
  Calibrator(const AnyConfig& config, Device device, Calibration calibration,
             std::span<const std::int32_t> tokens, std::int64_t length, const WeightReader& weights);

  /// `weights` gives dense ones, each more than once. After any exception the calibrator is of no more use.
  QuantizedBlock quantize_next_block(const WeightReader& weights, const BlockProgress& progress);

 private:
  Calibration calibration_;
  Blockwise quantized_;
  Buffers dense_;
};

}  // namespace halfbyte::models
