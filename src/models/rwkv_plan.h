// What an RWKV-7 matrix becomes when it is loaded, worked out from its format alone.
#pragma once

#include <cstdint>
#include <string>

#include "models/decoder_plan.h"

namespace halfbyte::models {

/// `module` is the name of a linear layer without ".weight", such as "blocks.0.ffn.value" or "head".
PlannedLayer plan_rwkv_matrix(const std::string& module, WeightFormat format, const ModelOptions& options,
                              std::int64_t prefill_rows);

}  // namespace halfbyte::models
