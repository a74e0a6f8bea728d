// Unpacking, in two steps. `parse` checks a layer and reads its small tensors, which is enough to describe
// it; `read_codes` then reads the large one. Each packing has a file that defines its `parse`.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "halfbyte/layouts.h"
#include "halfbyte/nunchaku.h"
#include "weights/fields.h"

namespace halfbyte::layouts {

/// Codes are read in blocks of this many outputs. Only the last block is shorter.
inline constexpr std::int64_t kBlockRows = 128;

struct ParsedLayer {
  QuantizedMatrix matrix;  ///< Complete but for its codes.
  std::vector<std::string> warnings;

  std::string_view packed_name;
  TensorView packed;  ///< The tensor of codes. `parse` looks only at its shape and type.

  /// Writes the codes of one block, in the order of the inputs. Runs on many threads and must not throw.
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

/// Fills `layer.matrix.codes`. Throws a CheckpointError if one is NaN.
void read_codes(ParsedLayer& layer);

}  // namespace halfbyte::layouts
