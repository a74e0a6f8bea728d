// Unpacking, in two steps. `parse` checks a layer and reads its small tensors, which is enough to describe
// it; a `code_reader` then reads the large one. Each packing has a file that defines its `parse`.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "halfbyte/layouts.h"
#include "halfbyte/nunchaku.h"
#include "weights/code_reader.h"

namespace halfbyte::layouts {

/// Codes are read in blocks of up to this many outputs.
inline constexpr std::int64_t kBlockRows = 128;

struct ParsedLayer {
  QuantizedMatrix matrix;  ///< Complete but for its codes.
  std::vector<std::string> warnings;

  std::string_view packed_name;
  TensorView packed;  ///< The tensor of codes. `parse` looks only at its shape and type.

  /// Writes the codes of one block, in the order of the inputs. Runs on many threads.
  std::function<void(Range outputs, ByteRows codes)> read_block;
};

ParsedLayer parse(const AwqTensors& layer);
ParsedLayer parse(const GptqTensors& layer);
ParsedLayer parse(const CompressedTensors& layer);
ParsedLayer parse(const CompressedInt8Tensors& layer);
ParsedLayer parse(const Fp8Tensors& layer);
ParsedLayer parse(const Nvfp4Tensors& layer);
ParsedLayer parse(const Mxfp4Tensors& layer);
ParsedLayer parse(const Mxfp4BlockTensors& layer);
ParsedLayer parse(const NunchakuW4A16Tensors& layer);

/// It refers to the tensor of codes, and keeps `owner`. Throws a CheckpointError if a code is NaN.
CodeReader code_reader(const ParsedLayer& layer, std::shared_ptr<const void> owner = nullptr);

/// Fills `layer.matrix.codes`.
void read_codes(ParsedLayer& layer);

}  // namespace halfbyte::layouts
