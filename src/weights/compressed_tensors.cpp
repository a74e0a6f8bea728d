// compressed-tensors' `pack-quantized`. With N outputs, K inputs, G groups and b bits:
//
//     weight_packed     [N, K b / 32]   bit streams along the rows
//     weight_scale      [N, G], or [1] for the whole matrix
//     weight_zero_point [N b / 32, G]   bit streams down the columns; or int8, shaped like the scales
//     weight_g_idx      [K]             the group of each input
//
// Its integers are signed. Packed ones are stored plus 2^(b-1), which is just what a QuantizedMatrix holds.
//
// `int-quantized` has the same tables beside a plain int8 `weight` [N, K].
#include <algorithm>
#include <cmath>

#include "core/arithmetic.h"
#include "core/check.h"
#include "core/floats.h"
#include "weights/parsed.h"
#include "weights/stored.h"

namespace halfbyte::layouts {
namespace {

/// How fields fill the int32 words.
struct Packing {
  int bits = 0;
  bool spare_bits = false;  ///< Each word holds 32 / bits whole fields, and some bits are left over.

  std::int64_t words_for(std::int64_t fields) const {
    return spare_bits ? ceil_div(fields, 32 / bits) : ceil_div(fields * bits, 32);
  }

  /// With `spare_bits`: `count` fields from words that are `stride` apart.
  void read_spaced(const std::uint32_t* words, std::int64_t stride, std::int64_t count,
                   std::uint8_t* fields) const {
    const int word_fields = 32 / bits;
    for (std::int64_t i = 0; i < count; i += word_fields, words += stride) {
      read_fields(words, bits, std::min<std::int64_t>(word_fields, count - i), fields + i);
    }
  }
};

bool is_per_tensor(const TensorView& table, const CompressedTensors& layer) {
  return table.rank == 1 && layer.group_size == -1;
}

/// The table as [N, G], once checked.
TensorView checked_table(std::string_view name, TensorView table, DTypes dtypes,
                         const CompressedTensors& layer, const QuantizedMatrix& matrix) {
  if (is_per_tensor(table, layer)) {
    check_stored(name, table, dtypes, {1});
    table.strides = {0, 0};
  } else {
    check_stored(name, table, dtypes, {matrix.out_features, matrix.groups()});
  }
  return table;
}

std::vector<std::uint8_t> read_plain_zeros(const CompressedTensors& layer, const QuantizedMatrix& matrix) {
  const TensorView table =
      checked_table("weight_zero_point", layer.weight_zero_point, {DType::int8}, layer, matrix);
  const auto* values = static_cast<const std::int8_t*>(table.data);
  const int middle = 1 << (layer.bits - 1);
  std::vector<std::uint8_t> zeros(matrix.scales.size());
  for (std::int64_t i = 0; i < std::ssize(zeros); ++i) {
    const int zero = values[table.rank == 1 ? 0 : i] + middle;
    if (zero < 0 || zero >= 2 * middle) {
      fail<CheckpointError>("weight_zero_point: expected ", -middle, " to ", middle - 1, ", found ",
                            zero - middle);
    }
    zeros[i] = zero;
  }
  return zeros;
}

std::vector<std::uint8_t> read_packed_zeros(const TensorView& words, Packing packing,
                                            const QuantizedMatrix& matrix) {
  const std::int64_t outputs = matrix.out_features;
  const std::int64_t groups = matrix.groups();
  check_stored("weight_zero_point", words, {DType::int32, DType::int8}, {packing.words_for(outputs), groups});
  std::vector<std::uint8_t> fields(groups * outputs);
  const ByteRows rows{fields.data(), outputs};
  if (packing.spare_bits) {
    for (std::int64_t j = 0; j < groups; ++j) {
      packing.read_spaced(static_cast<const std::uint32_t*>(words.data) + j, groups, outputs, rows[j]);
    }
  } else {
    read_columns(words, {0, groups}, packing.bits, outputs, rows);
  }
  return zeros_by_output(fields, matrix);
}

void read_tables(const CompressedTensors& layer, Packing packing, ParsedLayer& parsed) {
  QuantizedMatrix& matrix = parsed.matrix;
  const TensorView scales = checked_table("weight_scale", layer.weight_scale, kFloatTypes, layer, matrix);
  matrix.scales = read_table("weight_scale", scales, matrix);
  if (layer.weight_zero_point) {
    matrix.zeros = layer.weight_zero_point.dtype == DType::int8
                       ? read_plain_zeros(layer, matrix)
                       : read_packed_zeros(layer.weight_zero_point, packing, matrix);
    drop_symmetric_zeros(matrix);
  }
  if (layer.weight_g_idx) {
    // The writer fills this tensor with -1 when it makes it, and may leave it so.
    const std::vector<std::int64_t> groups =
        read_integers("weight_g_idx", layer.weight_g_idx, matrix.in_features);
    const std::int64_t unset = std::ranges::count(groups, -1);
    if (unset == 0) {
      sort_by_group("weight_g_idx", groups, matrix);
    } else if (unset < matrix.in_features) {
      fail<CheckpointError>("weight_g_idx: ", unset, " of its ", matrix.in_features,
                            " entries are -1, so the groups of those inputs are unknown");
    }
  }
}

Int8Inputs read_inputs(const CompressedInt8Tensors& layer) {
  // The writer spreads a row's range over all 255 steps.
  if (layer.inputs == CompressedInt8Tensors::Inputs::dynamic) return {.levels = 127.5F};
  check_stored("input_scale", layer.input_scale, kFloatTypes, {1});
  Int8Inputs inputs{.scale = load_float(layer.input_scale.data, layer.input_scale.dtype, 0)};
  if (!std::isnormal(inputs.scale) || inputs.scale < 0) {
    fail<CheckpointError>("input_scale: expected a finite value above 0, found ", inputs.scale);
  }
  if (layer.input_zero_point) {
    check_stored("input_zero_point", layer.input_zero_point, {DType::int8}, {1});
    inputs.zero = int{*static_cast<const std::int8_t*>(layer.input_zero_point.data)};
  }
  return inputs;
}

}  // namespace

ParsedLayer parse(const CompressedTensors& layer) {
  const std::vector<std::int64_t> shape = read_integers("weight_shape", layer.weight_shape, 2);
  ParsedLayer parsed{.packed_name = "weight_packed", .packed = layer.weight_packed};
  QuantizedMatrix& matrix = parsed.matrix;
  matrix = empty_matrix(shape[0], shape[1], layer.bits, layer.group_size);
  const std::int64_t inputs = matrix.in_features;
  const Packing packing{layer.bits, layer.whole_fields && 32 % layer.bits != 0};
  check_form("weight_packed", layer.weight_packed, {DType::int32},
             {matrix.out_features, packing.words_for(inputs)});
  read_tables(layer, packing, parsed);

  parsed.read_block = [words = layer.weight_packed, packing, inputs](Range block, ByteRows codes) {
    if (!packing.spare_bits) {
      read_rows(words, block, packing.bits, inputs, codes);
      return;
    }
    const auto* first = static_cast<const std::uint32_t*>(words.data) + block.first * words.shape[1];
    for (std::int64_t n = 0; n < block.count; ++n)
      packing.read_spaced(first + n * words.shape[1], 1, inputs, codes[n]);
  };
  return parsed;
}

ParsedLayer parse(const CompressedInt8Tensors& layer) {
  check_form("weight", layer.weight, {DType::int8}, {kAnySize, kAnySize});
  ParsedLayer parsed{.packed_name = "weight", .packed = layer.weight};
  QuantizedMatrix& matrix = parsed.matrix;
  matrix = empty_matrix(layer.weight.shape[0], layer.weight.shape[1], 8, layer.group_size);
  read_tables({.weight_scale = layer.weight_scale,
               .weight_zero_point = layer.weight_zero_point,
               .weight_g_idx = layer.weight_g_idx,
               .bits = 8,
               .group_size = layer.group_size},
              {8}, parsed);
  if (layer.inputs != CompressedInt8Tensors::Inputs::unquantized) {
    if (matrix.groups() > 1 || !matrix.zeros.empty()) {
      fail<UnsupportedError>("W8A8 weights with ", matrix.zeros.empty() ? "groups" : "zero points",
                             " are not supported");
    }
    matrix.int8_inputs = read_inputs(layer);
  }

  parsed.read_block = [weight = layer.weight](Range block, ByteRows codes) {
    const std::int64_t inputs = weight.shape[1];
    for (std::int64_t n = 0; n < block.count; ++n) {
      const auto* row = static_cast<const std::uint8_t*>(weight.data) + (block.first + n) * inputs;
      std::transform(row, row + inputs, codes[n], [](std::uint8_t value) { return value ^ 0x80U; });
    }
  };
  return parsed;
}

}  // namespace halfbyte::layouts
