// Times whole steps of a model, from token ids on the host to sampled token ids on the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "engine/engine.h"
#include "halfbyte/model.h"
#include "weights/format.h"

namespace halfbyte::bench {

using NetworkPtr = std::shared_ptr<const models::Network>;

/// A model is checked by so many blocks, which the CPU can follow. The others run the same kernels.
inline constexpr int kCheckedLayers = 2;

struct ModelProblem {
  int sequences = 1;
  std::int64_t context = 0;  ///< Prompt tokens of each sequence.
  bool prefill = false;      ///< Times the reading of the prompts, not the steps that follow it.
  float top_p = 1;           ///< Below 1, the timed decode steps sample with it at temperature 0.7.
};

/// Of the matrices in a decoder's blocks. Their sizes are not read.
struct BlockFormats {
  WeightFormat experts;
  WeightFormat others;
};

struct ModelMeasurement {
  double seconds = 0;  ///< Of one decode step, or of the whole prefill.
  engine::MemoryUse memory;

  /// How far the device's free memory fell, which also counts graphs, kernels and the allocator's rounding.
  std::size_t taken_bytes = 0;
};

/// Times a network. `free_before` is the device's free memory before that was made.
ModelMeasurement measure_network(const NetworkPtr& network, const ModelOptions& options,
                                 const ModelProblem& problem, std::size_t free_before);

/// Checks and times a decoder of random weights. The check has its first and its last block, and at most 2304
/// tokens of each prompt. It sets `config.max_context` itself.
ModelMeasurement measure_decoder(DecoderConfig config, const ModelOptions& options,
                                 const BlockFormats& formats, const ModelProblem& problem);

/// Runs the problem's batch at its context, and throws an Error unless the last sequence's last logits are
/// those that `independent`, the same network in float32 on the CPU, gives for its whole text.
void check_logits(const NetworkPtr& network, const NetworkPtr& independent, const ModelOptions& options,
                  const ModelProblem& problem);

}  // namespace halfbyte::bench
