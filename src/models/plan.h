// What a checkpoint becomes when it is loaded, worked out from the formats of its matrices alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "models/decoder_steps.h"
#include "ops/gemm/linear.h"

namespace halfbyte::models {

/// Throws a CheckpointError unless a matrix of this format can stand for `part`.
void check_format(const Projection& part, const WeightFormat& format);

/// The bits that loading rounds this matrix to, or 0 if it stays as it is.
int rounded_bits(const ProjectionGroup& group, const WeightFormat& format, const ModelOptions& options);

/// A GPU gathers only dense rows. Whether it therefore holds a dense copy of an embedding of this format,
/// which is or becomes quantized. The codes are then kept only as a tied head.
bool has_dense_copy(const ProjectionGroup& group, const WeightFormat& format, const ModelOptions& options);

/// The format of one layer that holds the rows of all parts, if there is one. The parts must also order and
/// round their inputs alike, which a format does not say.
std::optional<WeightFormat> joined_format(std::span<const WeightFormat> parts);

struct StoredFormat {
  WeightFormat format;
  std::int64_t inputs_id = 0;  ///< Equal for matrices with the same `input_order` and `int8_inputs`.
};

struct PlannedLayer {
  std::vector<std::string> parts;  ///< The projections that it joins.
  WeightFormat format;
  ops::LinearPlan decode;      ///< For one row.
  std::string prefill_kernel;  ///< Empty for the embedding and the head.
};

/// The layers that `load_decoder` would make. `formats` takes the name of a projection.
std::vector<PlannedLayer> plan_decoder(const DecoderConfig& config, const ModelOptions& options,
                                       const std::function<StoredFormat(const std::string&)>& formats,
                                       std::int64_t prefill_rows);

/// `module` is the name of a linear layer without ".weight", such as "blocks.0.ffn.value" or "head".
PlannedLayer plan_rwkv_matrix(const std::string& module, WeightFormat format, const ModelOptions& options,
                              std::int64_t prefill_rows);

}  // namespace halfbyte::models
