#include "weights/parsed.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"
#include "core/check.h"
#include "weights/matrix.h"
#include "weights/stored.h"

namespace halfbyte {
namespace layouts {

void read_codes(ParsedLayer& layer) {
  check_readable(layer.packed_name, layer.packed);
  QuantizedMatrix& matrix = layer.matrix;
  const std::int64_t inputs = matrix.in_features;
  const std::int64_t columns = matrix.columns();
  const std::int64_t blocks = ceil_div(matrix.out_features, kBlockRows);
  reserve_codes(matrix, matrix.out_features);
  matrix.codes.resize(matrix.out_features * columns);

  // To reorder a row, its block copies it to a spare row. That has a zero in front, for the columns of -1.
  const bool ordered = !matrix.input_order.empty();
  const std::int32_t* order = matrix.input_order.data();
  std::vector<std::uint8_t> spare_rows(ordered ? blocks * (inputs + 1) : 0);

#pragma omp parallel for schedule(dynamic) if (blocks > 1)
  for (std::int64_t block = 0; block < blocks; ++block) {
    const Range outputs{block * kBlockRows, std::min(kBlockRows, matrix.out_features - block * kBlockRows)};
    const ByteRows codes{&matrix.codes[outputs.first * columns], columns};
    layer.read_block(outputs, codes);
    for (std::int64_t n = 0; ordered && n < outputs.count; ++n) {
      std::uint8_t* spare = &spare_rows[block * (inputs + 1) + 1];
      std::copy_n(codes[n], inputs, spare);
      std::transform(order, order + columns, codes[n], [spare](std::int32_t input) { return spare[input]; });
    }
  }
  if (const std::int64_t at = find_nan_code(matrix); at >= 0) {
    fail<CheckpointError>(layer.packed_name, ": expected finite values, found NaN for output ", at / columns,
                          ", input ", at % columns);
  }
}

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
