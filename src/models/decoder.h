// The decoder.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "models/decoder_steps.h"
#include "models/network.h"
#include "ops/gemm/linear.h"
#include "ops/moe/packing.h"

namespace halfbyte::models {

/// Where a decoder's weights come from.
class LayerSource {
 public:
  virtual ~LayerSource() = default;

  /// One layer for the whole group, or else one for each part. A tied embedding may be followed by its head.
  virtual std::vector<ops::LinearPtr> linears(const ProjectionGroup& group) = 0;

  /// By default from `linears`, whose layers must then have one input order for all experts.
  virtual ops::PackedExpert expert(const ExpertsStep& step, int number);

  /// Any tensor but a matrix, by its whole name.
  virtual std::vector<float> vector(const std::string& name, std::initializer_list<std::int64_t> shape) = 0;
};

/// What a network is to load and run, where that is not the whole decoder.
struct DecoderPart {
  bool embedding = false;
  std::vector<BlockStep> steps{};
  bool head = false;
};

std::shared_ptr<const Network> make_decoder(const DecoderConfig& config, const ModelOptions& options,
                                            LayerSource& source, const DecoderPart* part = nullptr);

/// A decoder of named weights. Defined in decoder_weights.cpp.
std::shared_ptr<const Network> load_decoder(const DecoderConfig& config, const ModelOptions& options,
                                            const WeightReader& weights, const DecoderPart* part = nullptr);

/// The cache of a decoder.
cache::CacheFormat cache_format(const DecoderConfig& config, const ModelOptions& options);

}  // namespace halfbyte::models
