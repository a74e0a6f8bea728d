// Times whole steps of RWKV-7, whose speed also depends on how sparse its activations are.
#pragma once

#include <cstddef>
#include <memory>

#include "bench/native/model_bench.h"
#include "models/rwkv.h"

namespace halfbyte::bench {

/// Keeps its weights from one measurement to the next.
class RwkvBench {
 public:
  RwkvBench(const RwkvConfig& config, const WeightReader& weights, const ModelOptions& options);

  ModelMeasurement measure(const ModelProblem& problem) const;

  /// The share of the channel mixes' activations that are not zero, over all layers and a short random text.
  double nonzero_share() const;

 private:
  ModelOptions options_;
  NetworkPtr checked_;
  NetworkPtr independent_;
  std::size_t free_before_;
  std::shared_ptr<const models::Rwkv> network_;
};

}  // namespace halfbyte::bench
