// What every model family makes of the options.
#pragma once

#include <cstdint>

#include "halfbyte/model.h"

namespace halfbyte::models {

/// Throws unless the device can be used, and the types and the numbers of bits are among those that it takes.
void validate(const ModelOptions& options);

/// The largest width, and the largest number of layers, heads or ranks, in a configuration.
inline constexpr std::int64_t kMaxWidth = std::int64_t{1} << 24;
inline constexpr std::int64_t kMaxCount = 4096;

DType activation_dtype(const ModelOptions& options);
LinearOptions linear_options(const ModelOptions& options);

/// Refuses FP8 activations for a model in which no layer would use them.
void check_fp8_use(const ModelOptions& options, bool used);

}  // namespace halfbyte::models
