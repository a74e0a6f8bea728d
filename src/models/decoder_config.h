// What follows from a decoder's configuration alone: its checks and its rotary frequencies.
#pragma once

#include <vector>

#include "halfbyte/model.h"
#include "models/options.h"

namespace halfbyte::models {

/// Throws unless the sizes make sense and, in the second form, the device can run them with these options.
void validate(const DecoderConfig& config);
void validate(const DecoderConfig& config, const ModelOptions& options);

/// [head_size / 2]
std::vector<float> rope_frequencies(const RopeConfig& rope, int head_size);

}  // namespace halfbyte::models
