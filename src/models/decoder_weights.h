// Loading a decoder from weights whose codes stay in the checkpoint's packing until their layer is packed.
#pragma once

#include "models/decoder.h"
#include "weights/code_reader.h"

namespace halfbyte::models {

struct StoredWeight {
  Weight weight;
  layouts::CodeReader codes{};  ///< Of a QuantizedMatrix that has none of its own.
};

/// As a WeightReader.
using StoredReader = std::function<std::optional<StoredWeight>(const std::string& name)>;

std::shared_ptr<const Network> load_stored_decoder(const DecoderConfig& config, const ModelOptions& options,
                                                   const StoredReader& weights,
                                                   const DecoderPart* part = nullptr);

}  // namespace halfbyte::models
