// Takes a fixed set of tokens through a model that is loaded a part at a time. The parts are networks like
// any other, so calibrating and scoring use the forward pass that `load` runs, in the memory of one block.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "halfbyte/model.h"
#include "models/network.h"
#include "quantize/device_matrix.h"

namespace halfbyte::models {

using AnyConfig = std::variant<DecoderConfig, RwkvConfig>;

/// As `Step::buffers`, with a row for each token of all sequences. Both families have their hidden rows
/// first.
using Buffers = std::vector<quantize::DeviceArray>;

/// What a part runs on. Every sequence starts afresh, and all but the last have `length` tokens.
struct PartCall {
  const Buffers& buffers;
  std::int64_t length;
  quantize::Poll poll{};
  TensorView tokens{};  ///< For the embedding: int32, on the device.
  TensorView logits{};  ///< For the head: float32 [tokens, vocabulary], on the host.
};

void run_part(const Network& part, const PartCall& call);

Buffers clone(const Buffers& buffers);

/// The tokens' activations between two blocks. They have the device's `working_dtype`, and are never
/// quantized.
class Blockwise {
 public:
  /// Runs the embedding. `tokens` are whole sequences of `length`.
  Blockwise(AnyConfig config, Device device, std::span<const std::int32_t> tokens, std::int64_t length,
            const WeightReader& weights);

  void run_next_block(const WeightReader& weights, const quantize::Poll& poll = {});

  /// `run_next_block`, which also tries each of the `others` in place of `weights`. For each it returns the
  /// mean over the tokens of the squared change of their hidden rows, relative to those rows.
  std::vector<double> compare_next_block(const WeightReader& weights, std::span<const WeightReader> others,
                                         const quantize::Poll& poll = {});

  /// After the last block. `logits` is a contiguous float32 host tensor [tokens, vocabulary].
  void run_head(const WeightReader& weights, const TensorView& logits) const;

  // For a caller that takes the buffers through a block by itself.
  const AnyConfig& config() const { return config_; }
  const ModelOptions& options() const { return options_; }
  std::int64_t length() const { return length_; }
  Buffers& buffers() { return buffers_; }

  /// The number of the next block, which then counts as done.
  int take_block();

 private:
  std::shared_ptr<const Network> load_block(int layer, const WeightReader& weights) const;
  std::shared_ptr<const Network> load_end(bool head, const WeightReader& weights) const;

  AnyConfig config_;
  ModelOptions options_;
  std::int64_t length_;
  int next_block_ = 0;
  Buffers buffers_;
};

}  // namespace halfbyte::models
