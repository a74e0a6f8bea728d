// FP8, NVFP4 and MXFP4. Every tensor is plain row-major, and byte j of a row of E2M1 codes has input 2j in
// its low nibble. So the writers differ only in their scales.
#include <algorithm>
#include <array>
#include <cmath>

#include "core/arithmetic.h"
#include "core/check.h"
#include "core/floats.h"
#include "core/minifloats.h"
#include "weights/matrix.h"
#include "weights/parsed.h"
#include "weights/stored.h"

namespace halfbyte::layouts {
namespace {

constexpr std::int64_t kNvfp4Group = 16;
constexpr std::int64_t kMxfp4Group = 32;

const std::uint8_t* bytes_of(const TensorView& tensor) {
  return static_cast<const std::uint8_t*>(tensor.data);
}

/// A layer of `row_bytes` bytes of codes for each output, without its scales.
ParsedLayer start_layer(std::string_view name, const TensorView& codes, std::int64_t row_bytes, int bits,
                        std::int64_t group_size) {
  ParsedLayer parsed{.matrix = empty_matrix(codes.shape[0], row_bytes * 8 / bits, bits, group_size),
                     .packed_name = name,
                     .packed = codes};
  parsed.matrix.float_codes = true;
  parsed.read_block = [bytes = bytes_of(codes), row_bytes, bits](Range block, ByteRows rows) {
    for (std::int64_t n = 0; n < block.count; ++n) {
      read_fields(bytes + (block.first + n) * row_bytes, bits, row_bytes * 8 / bits, rows[n]);
    }
  };
  return parsed;
}

void check_scales(std::string_view name, const QuantizedMatrix& matrix) {
  const std::int64_t at = find_unbounded_scale(matrix);
  if (at < 0) return;
  const std::int64_t output = at / matrix.groups();
  const bool nan = std::isnan(matrix.channel_scale(output).applied_to(matrix.scales[at]));
  fail<CheckpointError>(name, ": expected finite values, found ",
                        nan ? "NaN" : "a scale that makes weights infinite", " for output ", output,
                        ", group ", at % matrix.groups());
}

/// Reads and checks the scales of an FP4 layer, which have a byte each.
void read_scale_bytes(std::string_view name, const TensorView& table, float (*decode)(std::uint8_t),
                      QuantizedMatrix& matrix) {
  check_stored(name, table, {DType::uint8}, {matrix.out_features, matrix.groups()});
  matrix.scales.resize(table.elements());
  std::array<float, 256> values{};
  for (int byte = 0; byte < std::ssize(values); ++byte) values[byte] = decode(byte);
  std::transform(bytes_of(table), bytes_of(table) + table.elements(), matrix.scales.begin(),
                 [&values](std::uint8_t byte) { return values[byte]; });
  check_scales(name, matrix);
}

ChannelScale read_tensor_scale(const Nvfp4Tensors& layer) {
  if (layer.weight_global_scale && layer.weight_scale_2) {
    fail<CheckpointError>("expected weight_global_scale or weight_scale_2, found both");
  }
  const bool multiplies = static_cast<bool>(layer.weight_scale_2);
  const char* name = multiplies ? "weight_scale_2" : "weight_global_scale";
  const TensorView& tensor = multiplies ? layer.weight_scale_2 : layer.weight_global_scale;
  check_stored(name, tensor, kFloatTypes, {1});
  const float value = load_float(tensor.data, tensor.dtype, 0);
  if (!std::isfinite(value))
    fail<CheckpointError>(name, ": expected a finite value, found ", std::isnan(value) ? "NaN" : "infinity");
  if (multiplies) return {.multiplier = value};
  if (!std::isnormal(value))
    fail<CheckpointError>(name, ": expected a value that can be divided by, found ", value);
  return {.divisor = value};
}

}  // namespace

ParsedLayer parse(const Fp8Tensors& layer) {
  check_form("weight", layer.weight, {DType::uint8}, {kAnySize, kAnySize});
  if (layer.block_rows < 1 && layer.block_rows != -1) {
    fail<CheckpointError>("the rows of a block: expected -1 or at least 1, found ", layer.block_rows);
  }
  ParsedLayer parsed = start_layer("weight", layer.weight, layer.weight.shape[1], 8, layer.block_columns);
  QuantizedMatrix& matrix = parsed.matrix;
  matrix.fp8_inputs = layer.fp8_inputs;
  const std::int64_t outputs = matrix.out_features;
  const std::int64_t groups = matrix.groups();
  const std::int64_t block_rows = layer.block_rows == -1 ? outputs : std::min(layer.block_rows, outputs);

  const TensorView& table = layer.weight_scale;
  const DTypes dtypes = {DType::float32, DType::bfloat16, DType::float16, DType::uint8};
  if (table.rank == 1 && layer.block_columns == -1) {
    check_stored(layer.scale_name, table, dtypes, {ceil_div(outputs, block_rows)});
  } else {
    check_stored(layer.scale_name, table, dtypes, {ceil_div(outputs, block_rows), groups});
  }
  matrix.scales.reserve(outputs * groups);
  for (std::int64_t n = 0; n < outputs; ++n) {
    for (std::int64_t at = n / block_rows * groups, end = at + groups; at < end; ++at) {
      matrix.scales.push_back(table.dtype == DType::uint8 ? from_e8m0(bytes_of(table)[at])
                                                          : load_float(table.data, table.dtype, at));
    }
  }
  check_scales(layer.scale_name, matrix);

  // A row's only scale becomes its channel scale, which no kernel rounds.
  for (std::int64_t n = 0; groups == 1 && n < outputs; ++n) {
    matrix.channel_scales.push_back({.multiplier = matrix.scales[n]});
    matrix.scales[n] = 1;
  }
  return parsed;
}

ParsedLayer parse(const Nvfp4Tensors& layer) {
  const char* name = layer.weight_scale_2 ? "weight" : "weight_packed";
  check_form(name, layer.weight, {DType::uint8}, {kAnySize, kAnySize});
  ParsedLayer parsed = start_layer(name, layer.weight, layer.weight.shape[1], 4, kNvfp4Group);
  parsed.matrix.channel_scales.assign(parsed.matrix.out_features, read_tensor_scale(layer));
  read_scale_bytes("weight_scale", layer.weight_scale, from_e4m3, parsed.matrix);
  return parsed;
}

ParsedLayer parse(const Mxfp4Tensors& layer) {
  const TensorView& codes = layer.weight_packed;
  check_form("weight_packed", codes, {DType::uint8}, {kAnySize, kAnySize});
  ParsedLayer parsed = start_layer("weight_packed", codes, codes.shape[1], 4, kMxfp4Group);
  read_scale_bytes("weight_scale", layer.weight_scale, from_e8m0, parsed.matrix);
  return parsed;
}

ParsedLayer parse(const Mxfp4BlockTensors& layer) {
  const TensorView& codes = layer.blocks;
  check_form("blocks", codes, {DType::uint8}, {kAnySize, kAnySize, kMxfp4Group / 2});
  ParsedLayer parsed = start_layer("blocks", codes, codes.shape[1] * codes.shape[2], 4, kMxfp4Group);
  read_scale_bytes("scales", layer.scales, from_e8m0, parsed.matrix);
  return parsed;
}

}  // namespace halfbyte::layouts
