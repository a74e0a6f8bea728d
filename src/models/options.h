// What every model family makes of the options.
#pragma once

#include <cstdint>

#include "halfbyte/model.h"

namespace halfbyte::models {

/// Throws unless the device can be used, and the types and the numbers of bits are among those that it takes.
void validate(const ModelOptions& options);

/// Throws unless a size in a configuration is from 1 to `largest`.
void check_size(const char* name, std::int64_t size, std::int64_t largest);

DType activation_dtype(const ModelOptions& options);
LinearOptions linear_options(const ModelOptions& options);

}  // namespace halfbyte::models
