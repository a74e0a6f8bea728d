// Times whole steps of a model, from token ids on the host to sampled token ids on the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "engine/engine.h"
#include "halfbyte/model.h"
#include "weights/format.h"

namespace halfbyte::bench {

struct ModelProblem {
  int sequences = 1;
  std::int64_t context = 0;  ///< Prompt tokens of each sequence.
  bool prefill = false;      ///< Times the reading of the prompts, not the steps that follow it.
};

struct ModelMeasurement {
  double seconds = 0;  ///< Of one decode step, or of the whole prefill.
  engine::MemoryUse memory;

  /// How far the device's free memory fell, which also counts graphs, kernels and the allocator's rounding.
  std::size_t taken_bytes = 0;
};

/// Checks and times a network. `free_before` is the device's free memory before that was made.
ModelMeasurement measure_network(const std::shared_ptr<const models::Network>& network,
                                 const ModelOptions& options, const ModelProblem& problem,
                                 std::size_t free_before);

/// Checks and times a decoder of random weights. It sets `config.max_context` itself.
ModelMeasurement measure_decoder(DecoderConfig config, const ModelOptions& options,
                                 const WeightFormat& block_format, const ModelProblem& problem);

/// Throws an Error unless the logits are finite, and the tokens of a short batched greedy run are, up to
/// rounding, the best by the logits of the same text read in one piece.
void check_decoding(engine::Engine& engine, int sequences);

}  // namespace halfbyte::bench
