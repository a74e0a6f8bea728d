// A small decoder of random named weights, on each device.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "halfbyte/model.h"
#include "support/backends.h"

namespace halfbyte::test {

struct TinyDecoder {
  TinyDecoder();

  /// Anew, for a config that has been changed.
  void make_weights();

  WeightReader reader() const;
  Model load(const ModelOptions& options) const { return {config, reader(), options}; }

  DecoderConfig config;
  std::map<std::string, Weight> weights;
};

DenseWeight dense_weight(std::vector<float> values, const std::vector<std::int64_t>& shape);

std::vector<std::int32_t> random_tokens(std::int64_t count, std::uint64_t seed);
std::vector<float> logits_of(const Model& model, const std::vector<std::int32_t>& tokens);

/// The CPU in float32, and a GPU in both its types.
std::vector<Backend> model_backends();

class ModelTest : public BackendTest {
 protected:
  static ModelOptions options() {
    return {.device = GetParam().device, .dtype = dtype(), .activations = Activations::floating};
  }
};

}  // namespace halfbyte::test
