// AWQ's three packings of 4-bit codes. N is the outputs, K the inputs and G the groups.
#include <algorithm>
#include <array>
#include <utility>

#include "core/arithmetic.h"
#include "core/check.h"
#include "core/floats.h"
#include "weights/nunchaku.h"
#include "weights/parsed.h"
#include "weights/stored.h"

namespace halfbyte::layouts {
namespace {

QuantizedMatrix empty_awq_matrix(std::int64_t outputs, std::int64_t inputs, const AwqTensors& layer) {
  QuantizedMatrix matrix = empty_matrix(outputs, inputs, 4, layer.group_size);
  if (inputs % matrix.group_size != 0) {
    fail<CheckpointError>("qweight: expected whole groups of ", matrix.group_size, ", found ", inputs,
                          " inputs");
  }
  return matrix;
}

/// Reads a `gemm` matrix of words [count, N / 8] as [N, count]. A word holds 8 outputs, the even ones first.
void read_shuffled(const TensorView& words, Range outputs, ByteRows fields) {
  constexpr std::int64_t kTileRows = 256;
  std::array<std::array<std::uint32_t, kTileRows>, kBlockRows / 8 + 1> tile;
  const std::int64_t skipped = outputs.first % 8;
  const std::int64_t pitch = words.shape[1];
  for (std::int64_t row = 0; row < words.shape[0]; row += kTileRows) {
    const std::int64_t height = std::min(kTileRows, words.shape[0] - row);
    const std::uint32_t* source =
        static_cast<const std::uint32_t*>(words.data) + row * pitch + outputs.first / 8;
    for (std::int64_t i = 0; i < height; ++i) {
      for (std::int64_t j = 0; j < ceil_div(skipped + outputs.count, 8); ++j)
        tile[j][i] = source[i * pitch + j];
    }
    for (std::int64_t n = skipped; n < skipped + outputs.count; ++n) {
      const auto shift = static_cast<int>(4 * (n % 8 / 2 + n % 2 * 4));
      std::uint8_t* to = fields[n - skipped] + row;
      for (std::int64_t i = 0; i < height; ++i) to[i] = (tile[n / 8][i] >> shift) & 15;
    }
  }
}

/// qweight [K, N / 8] and qzeros [G, N / 8], both shuffled; scales [G, N].
void parse_gemm(const AwqTensors& layer, ParsedLayer& parsed) {
  check_form("qweight", layer.qweight, {DType::int32}, {kAnySize, kAnySize});
  QuantizedMatrix& matrix = parsed.matrix;
  matrix = empty_awq_matrix(layer.qweight.shape[1] * 8, layer.qweight.shape[0], layer);
  const std::int64_t outputs = matrix.out_features;
  const std::int64_t groups = matrix.groups();
  check_stored("scales", layer.scales, kFloatTypes, {groups, outputs});
  check_stored("qzeros", layer.qzeros, {DType::int32}, {groups, outputs / 8});

  matrix.scales = read_table("scales", transposed(layer.scales), matrix);
  matrix.zeros.resize(outputs * groups);
  for (std::int64_t n = 0; n < outputs; n += kBlockRows) {
    read_shuffled(layer.qzeros, {n, std::min(kBlockRows, outputs - n)}, {&matrix.zeros[n * groups], groups});
  }
  parsed.read_block = [words = layer.qweight](Range block, ByteRows codes) {
    read_shuffled(words, block, codes);
  };
}

/// P, the length to which `gemv` and `gemv_fast` pad the axis of the groups.
std::int64_t padded_groups(const AwqTensors& layer, const QuantizedMatrix& matrix) {
  const std::int64_t size = layer.group_size == -1 ? matrix.in_features : layer.group_size;
  if (size < 128 && size != 64 && size != 32) {
    fail<CheckpointError>("group_size: expected 32, 64 or at least 128 for this packing, found ", size);
  }
  return round_up(matrix.groups(), 8 * std::max<std::int64_t>(1, 128 / size));
}

/// Reads scales [N, P]. Several group sizes give the same P, so only the zero padding can expose a wrong one.
void read_padded_scales(const TensorView& scales, ParsedLayer& parsed) {
  parsed.matrix.scales = read_table("scales", scales, parsed.matrix);
  const auto is_padding = [&scales](std::int64_t group) {
    for (std::int64_t n = 0; n < scales.shape[0]; ++n) {
      if (load_float(scales.data, scales.dtype, n * scales.strides[0] + group * scales.strides[1]) != 0)
        return false;
    }
    return true;
  };
  std::int64_t filled = scales.shape[1];
  while (filled > 0 && is_padding(filled - 1)) --filled;
  if (filled != parsed.matrix.groups()) {
    parsed.warnings.push_back(concat("group_size ", parsed.matrix.group_size, " gives ",
                                     parsed.matrix.groups(), " groups, but scales holds values for ",
                                     filled));
  }
}

/// qweight [N, K / 8] and qzeros [N, P / 8], bit streams along their rows; scales [N, P].
void parse_gemv(const AwqTensors& layer, ParsedLayer& parsed) {
  check_form("qweight", layer.qweight, {DType::int32}, {kAnySize, kAnySize});
  QuantizedMatrix& matrix = parsed.matrix;
  matrix = empty_awq_matrix(layer.qweight.shape[0], layer.qweight.shape[1] * 8, layer);
  const std::int64_t padded = padded_groups(layer, matrix);
  check_stored("scales", layer.scales, kFloatTypes, {matrix.out_features, padded});
  check_stored("qzeros", layer.qzeros, {DType::int32}, {matrix.out_features, padded / 8});

  read_padded_scales(layer.scales, parsed);
  matrix.zeros.resize(matrix.scales.size());
  read_rows(layer.qzeros, {0, matrix.out_features}, 4, matrix.groups(),
            {matrix.zeros.data(), matrix.groups()});
  parsed.read_block = [words = layer.qweight, inputs = matrix.in_features](Range block, ByteRows codes) {
    read_rows(words, block, 4, inputs, codes);
  };
}

/// Each 64 words are a tile of 4 outputs by 64 inputs, with 16 words for each output. Of these, each 8 hold
/// 32 inputs: input r is nibble r / 8 of word r % 8.
void read_tiles(const TensorView& words, Range outputs, ByteRows codes) {
  const std::int64_t inputs = words.shape[1];
  for (std::int64_t i = 0; i < outputs.count; ++i) {
    const std::int64_t n = outputs.first + i;
    const std::uint16_t* row = static_cast<const std::uint16_t*>(words.data) + n / 4 * inputs + n % 4 * 16;
    for (std::int64_t k = 0; k < inputs; k += 32) {
      std::array<std::uint16_t, 8> run;
      std::copy_n(row + k / 64 * 64 + k % 64 / 4, run.size(), run.begin());
      std::uint8_t* to = codes[i] + k;
      for (int nibble = 0; nibble < 4; ++nibble) {
        for (const std::uint16_t word : run) *to++ = (word >> (4 * nibble)) & 15;
      }
    }
  }
}

/// qweight int16 [N / 4, K], in tiles; scales and float offsets [P, N].
void parse_gemv_fast(const AwqTensors& layer, ParsedLayer& parsed) {
  check_form("qweight", layer.qweight, {DType::int16}, {kAnySize, kAnySize});
  QuantizedMatrix& matrix = parsed.matrix;
  matrix = empty_awq_matrix(layer.qweight.shape[0] * 4, layer.qweight.shape[1], layer);
  if (matrix.in_features % 64 != 0) {
    fail<CheckpointError>("qweight: expected a multiple of 64 columns, found ", matrix.in_features);
  }
  constexpr std::string_view kOffsets = "qzeros or scaled_zeros";
  const std::int64_t padded = padded_groups(layer, matrix);
  check_stored("scales", layer.scales, kFloatTypes, {padded, matrix.out_features});
  check_stored(kOffsets, layer.qzeros, kFloatTypes, {padded, matrix.out_features});

  read_padded_scales(transposed(layer.scales), parsed);
  matrix.offsets = read_table(kOffsets, transposed(layer.qzeros), matrix);
  parsed.read_block = [words = layer.qweight](Range block, ByteRows codes) {
    read_tiles(words, block, codes);
  };
}

}  // namespace

ParsedLayer parse(const AwqTensors& layer) {
  ParsedLayer parsed{.packed_name = "qweight", .packed = layer.qweight};
  switch (layer.packing) {
    case AwqPacking::gemm:
      parse_gemm(layer, parsed);
      break;
    case AwqPacking::gemv:
      parse_gemv(layer, parsed);
      break;
    case AwqPacking::gemv_fast:
      parse_gemv_fast(layer, parsed);
      break;
  }
  drop_symmetric_zeros(parsed.matrix);
  return parsed;
}

/// `gemv_fast` in groups of 64, with its words declared as int32.
ParsedLayer parse(const NunchakuW4A16Tensors& layer) {
  ParsedLayer parsed{.matrix = checked_sizes(layer), .packed_name = "qweight", .packed = layer.qweight};
  QuantizedMatrix& matrix = parsed.matrix;
  matrix.scales = read_table("wscales", transposed(layer.wscales), matrix);
  matrix.offsets = read_table("wzeros", transposed(layer.wzeros), matrix);
  const TensorView words(layer.qweight.data, DType::int16, {matrix.out_features / 4, matrix.in_features});
  parsed.read_block = [words](Range block, ByteRows codes) { read_tiles(words, block, codes); };
  return parsed;
}

}  // namespace halfbyte::layouts
