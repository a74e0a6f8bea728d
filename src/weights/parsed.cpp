#include "weights/parsed.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "weights/matrix.h"
#include "weights/stored.h"

namespace halfbyte {
namespace layouts {

CodeReader code_reader(const ParsedLayer& layer, std::shared_ptr<const void> owner) {
  check_readable(layer.packed_name, layer.packed);
  const QuantizedMatrix& matrix = layer.matrix;
  const std::int64_t inputs = matrix.in_features;
  if (format_of(matrix).element == Element::e4m3) {  // Such codes are stored as a plain matrix of bytes.
    const std::span bytes(static_cast<const std::uint8_t*>(layer.packed.data), layer.packed.elements());
    if (const std::int64_t at = find_nan_code(bytes); at >= 0) {
      fail<CheckpointError>(layer.packed_name, ": expected finite values, found NaN for output ", at / inputs,
                            ", input ", at % inputs);
    }
  }
  return [read_block = layer.read_block, order = matrix.input_order, inputs, owner = std::move(owner)](
             Range outputs, ByteRows codes) {
    for (std::int64_t n = 0; n < outputs.count; n += kBlockRows)
      read_block({outputs.first + n, std::min(kBlockRows, outputs.count - n)}, {codes[n], codes.pitch});
    if (order.empty()) return;

    // A row is reordered from a copy. That has a zero in front, for the columns of -1.
    std::vector<std::uint8_t> spare(1 + inputs);
    std::uint8_t* copy = &spare[1];
    for (std::int64_t n = 0; n < outputs.count; ++n) {
      std::copy_n(codes[n], inputs, copy);
      std::ranges::transform(order, codes[n], [copy](std::int32_t input) { return copy[input]; });
    }
  };
}

void read_codes(ParsedLayer& layer) { read_codes(layer.matrix, code_reader(layer)); }

}  // namespace layouts

namespace {

QuantizedMatrix finish(layouts::ParsedLayer layer, std::vector<std::string>* warnings) {
  layouts::read_codes(layer);
  if (warnings != nullptr) warnings->insert(warnings->end(), layer.warnings.begin(), layer.warnings.end());
  return std::move(layer.matrix);
}

}  // namespace

QuantizedMatrix unpack(const AwqTensors& layer, std::vector<std::string>* warnings) {
  return finish(layouts::parse(layer), warnings);
}

QuantizedMatrix unpack(const GptqTensors& layer, std::vector<std::string>* warnings) {
  return finish(layouts::parse(layer), warnings);
}

QuantizedMatrix unpack(const CompressedTensors& layer, std::vector<std::string>* warnings) {
  return finish(layouts::parse(layer), warnings);
}

QuantizedMatrix unpack(const CompressedInt8Tensors& layer, std::vector<std::string>* warnings) {
  return finish(layouts::parse(layer), warnings);
}

QuantizedMatrix unpack(const Fp8Tensors& layer) { return finish(layouts::parse(layer), nullptr); }
QuantizedMatrix unpack(const Nvfp4Tensors& layer) { return finish(layouts::parse(layer), nullptr); }
QuantizedMatrix unpack(const Mxfp4Tensors& layer) { return finish(layouts::parse(layer), nullptr); }
QuantizedMatrix unpack(const Mxfp4BlockTensors& layer) { return finish(layouts::parse(layer), nullptr); }

}  // namespace halfbyte
