// What follows from a decoder's configuration alone.
#pragma once

#include <string_view>

#include "halfbyte/model.h"
#include "models/options.h"
#include "models/rope.h"
#include "ops/recurrence/delta_net.h"

namespace halfbyte::models {

/// Throws unless the sizes make sense and, in the second form, the device can run them with these options.
void validate(const DecoderConfig& config);
void validate(const DecoderConfig& config, const ModelOptions& options);

/// What an expert's number replaces in the names of an MlpSpec.
inline constexpr std::string_view kExpertNumber = "{}";

// The hidden rows are kept divided by `residual_scale`, so that each branch is added as it is. Only RMS norms
// read them, and those give the same result if their epsilon is divided by that scale's square.
inline float embedding_factor(const DecoderConfig& config) {
  return config.embedding_scale / config.residual_scale;
}
inline float hidden_epsilon(const DecoderConfig& config) {
  return config.norm_epsilon / (config.residual_scale * config.residual_scale);
}

constexpr DeltaNetSizes sizes_of(const DeltaNetSpec& spec) {
  return {spec.key_heads, spec.value_heads, spec.key_size, spec.value_size};
}

}  // namespace halfbyte::models
