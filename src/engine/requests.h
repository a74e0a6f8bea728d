// The checks of what callers give the engine. Each throws an ArgumentError that names the field.
#pragma once

#include <cstdint>
#include <span>

#include "halfbyte/model.h"

namespace halfbyte::engine {

/// Those of the options that belong to the engine.
void validate(const ModelOptions& options);

/// The tokens of one step that reads prompts.
std::int64_t prefill_chunk(const ModelOptions& options);

/// All but its state.
void check_request(const Request& request, std::int64_t vocabulary_size, std::int64_t max_context);

void check_mask(std::span<const std::uint32_t> mask, const Request& request, std::int64_t vocabulary_size);

}  // namespace halfbyte::engine
