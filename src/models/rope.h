// From a RopeConfig to what attention takes.
#pragma once

#include <vector>

#include "halfbyte/model.h"

namespace halfbyte::models {

void validate(const RopeConfig& rope, int head_size);

/// How many frequencies a head has.
int turned_pairs(const RopeConfig& rope, int head_size);

/// With `longrope`, those of short sequences and then those of long ones.
std::vector<float> rope_frequencies(const RopeConfig& rope, int head_size);

}  // namespace halfbyte::models
