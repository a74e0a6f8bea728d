// Reads Nunchaku's layers. Its W4A16 layers are packed as llm-awq's, and are read in awq.cpp.
#include "weights/nunchaku.h"

#include <cmath>
#include <cstring>
#include <string_view>
#include <vector>

#include "core/arithmetic.h"
#include "core/check.h"
#include "core/floats.h"
#include "core/minifloats.h"
#include "weights/parsed.h"
#include "weights/stored.h"

namespace halfbyte {
namespace layouts {
namespace {

using Kind = NunchakuLayout::Kind;

constexpr DTypes k16BitTypes = {DType::float16, DType::bfloat16};
constexpr std::string_view kSmooth = "smooth or smooth_factor";
constexpr std::string_view kDown = "lora_down or proj_down";
constexpr std::string_view kUp = "lora_up or proj_up";

Kind kind_of(const TensorView& wscales) {
  if (wscales.rank == 1) return Kind::w8a8;
  return wscales.dtype == DType::uint8 ? Kind::nvfp4 : Kind::int4;
}

/// That of the first tensor that has one. An NVFP4 layer may have none.
DType dtype_of(const NunchakuTensors& layer) {
  for (const TensorView& tensor :
       {layer.wscales, layer.smooth, layer.lora_down, layer.bias, layer.wcscales}) {
    if (tensor && (tensor.dtype == DType::float16 || tensor.dtype == DType::bfloat16)) return tensor.dtype;
  }
  return DType::bfloat16;
}

void check_codes_and_scales(const NunchakuTensors& layer, const NunchakuLayout& layout) {
  const bool bytes = layout.kind == Kind::w8a8;
  check_stored("qweight", layer.qweight, {DType::int8, DType::uint8},
               {layout.outputs, bytes ? layout.inputs : layout.inputs / 2});
  if (bytes) {
    check_stored("wscales", layer.wscales, k16BitTypes, {layout.outputs});
  } else if (layout.kind == Kind::int4) {
    check_stored("wscales", layer.wscales, k16BitTypes, {layout.inputs / 64, layout.outputs});
  } else {
    check_stored("wscales", layer.wscales, {DType::uint8}, {layout.inputs / 16, layout.outputs});
  }
}

std::int64_t checked_rank(const NunchakuTensors& layer, const NunchakuLayout& layout) {
  if (!layer.lora_down && !layer.lora_up) return 0;
  check_stored(kDown, layer.lora_down, {layout.dtype}, {layout.inputs, kAnySize});
  const std::int64_t rank = layer.lora_down.shape[1];
  check_stored(kUp, layer.lora_up, {layout.dtype}, {layout.outputs, rank});
  if (rank % NunchakuLayout::kRankMultiple != 0 || rank > LowRank::kMaxRank) {
    fail<CheckpointError>(kDown, ": expected a rank that is a multiple of 16, up to ", LowRank::kMaxRank,
                          ", found ", rank);
  }
  return rank;
}

/// The plain [rows, columns] of a tensor in which `position(row, column)` finds them. They must be finite.
template <class Position>
std::vector<float> gather(std::string_view name, const TensorView& tensor, std::int64_t rows,
                          std::int64_t columns, Position position) {
  std::vector<float> values(rows * columns);
  for (std::int64_t i = 0; i < rows; ++i) {
    for (std::int64_t j = 0; j < columns; ++j) {
      const std::int64_t at = position(i, j);
      const float value = tensor.dtype == DType::uint8
                              ? from_e4m3(static_cast<const std::uint8_t*>(tensor.data)[at])
                              : load_float(tensor.data, tensor.dtype, at);
      if (!std::isfinite(value)) {
        fail<CheckpointError>(name, ": expected finite values, found ",
                              std::isnan(value) ? "NaN" : "infinity");
      }
      values[i * columns + j] = value;
    }
  }
  return values;
}

std::vector<float> read_vector(std::string_view name, const TensorView& tensor, std::int64_t size) {
  if (!tensor) return {};
  return gather(name, tensor, 1, size,
                [](std::int64_t, std::int64_t i) { return NunchakuLayout::in_vector(i); });
}

/// Each nibble in a byte of its own.
constexpr std::uint64_t spread_nibbles(std::uint32_t word) {
  std::uint64_t bits = word;
  bits = (bits | bits << 16) & 0x0000FFFF0000FFFFULL;
  bits = (bits | bits << 8) & 0x00FF00FF00FF00FFULL;
  return (bits | bits << 4) & 0x0F0F0F0F0F0F0F0FULL;
}

/// Flipping the top bit of a two's complement number adds the zero of a symmetric matrix to it.
void read_row(const TensorView& qweight, const NunchakuLayout& layout, std::int64_t n, std::int64_t count,
              std::uint8_t* codes) {
  const auto word = [&](std::int64_t index) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, static_cast<const std::uint8_t*>(qweight.data) + 4 * index, sizeof bits);
    return bits;
  };
  const auto fill = [&](const auto& codes_from) {
    constexpr std::int64_t kStep = sizeof(codes_from(0));
    std::int64_t k = 0;
    for (; k + kStep <= count; k += kStep) {
      const auto run = codes_from(k);
      std::memcpy(codes + k, &run, kStep);
    }
    if (k == count) return;
    const auto run = codes_from(k);
    std::memcpy(codes + k, &run, count - k);
  };
  if (layout.kind == Kind::w8a8) {
    fill([&](std::int64_t k) { return word(layout.word_of_bytes(n, k)) ^ 0x80808080U; });
  } else {
    const std::uint32_t flipped = layout.kind == Kind::int4 ? 0x88888888U : 0;
    fill([&](std::int64_t k) { return spread_nibbles(word(layout.word_of_nibbles(n, k)) ^ flipped); });
  }
}

QuantizedMatrix read_residual(const NunchakuTensors& layer, const NunchakuLayout& layout) {
  ParsedLayer parsed{.packed_name = "qweight", .packed = layer.qweight};
  QuantizedMatrix& matrix = parsed.matrix;
  if (layout.kind == Kind::w8a8) {
    matrix = {layer.out_features, layer.in_features, 8, layer.in_features};
    matrix.int8_inputs = Int8Inputs{};
  } else {
    matrix = {layer.out_features, layer.in_features, 4, layout.kind == Kind::int4 ? 64 : 16};
  }
  matrix.scales = gather("wscales", layer.wscales, matrix.out_features, matrix.groups(),
                         [&](std::int64_t n, std::int64_t group) { return layout.scale(n, group); });
  parsed.read_block = [&](Range block, ByteRows codes) {
    for (std::int64_t i = 0; i < block.count; ++i) {
      read_row(layer.qweight, layout, block.first + i, layer.in_features, codes[i]);
    }
  };
  read_codes(parsed);
  return std::move(matrix);
}

std::vector<float> read_channel_scales(const NunchakuTensors& layer) {
  std::vector<float> scales = read_vector("wcscales", layer.wcscales, layer.out_features);
  if (!layer.wtscale) return scales;
  const float whole = read_vector("wtscale", layer.wtscale, 1).front();
  scales.resize(layer.out_features, 1);
  for (float& scale : scales) {
    scale *= whole;
    if (!std::isfinite(scale)) fail<CheckpointError>("wtscale: its product with wcscales is not finite");
  }
  return scales;
}

std::vector<float> read_smooth(const NunchakuTensors& layer) {
  std::vector<float> smooth = read_vector(kSmooth, layer.smooth, layer.in_features);
  for (std::int64_t k = 0; k < std::ssize(smooth); ++k) {
    if (smooth[k] == 0) fail<CheckpointError>(kSmooth, ": expected divisors, found 0 for input ", k);
  }
  return smooth;
}

}  // namespace

NunchakuLayout checked_layout(const NunchakuTensors& layer) {
  const QuantizedMatrix sizes = empty_matrix(layer.out_features, layer.in_features, 4, -1);
  NunchakuLayout layout{kind_of(layer.wscales), dtype_of(layer),
                        round_up(sizes.out_features, NunchakuLayout::kSizeMultiple),
                        round_up(sizes.in_features, NunchakuLayout::kSizeMultiple)};
  if (!layer.wscales) fail<CheckpointError>("wscales: this tensor is missing");
  if (layout.kind == Kind::w8a8 && layer.qweight.shape[1] != layout.inputs) {
    layout.inputs = round_up(sizes.in_features, 64);
  }
  check_codes_and_scales(layer, layout);
  layout.rank = checked_rank(layer, layout);
  if (layer.bias) check_stored("bias", layer.bias, kFloatTypes, {layout.outputs});
  if (layer.smooth) check_stored(kSmooth, layer.smooth, {layout.dtype}, {layout.inputs});
  if (layer.wtscale) check_stored("wtscale", layer.wtscale, kFloatTypes, {1});
  if (layer.wcscales) check_stored("wcscales", layer.wcscales, kFloatTypes, {layout.outputs});
  if (layout.kind != Kind::nvfp4 && (layer.wtscale || layer.wcscales)) {
    fail<CheckpointError>(layer.wtscale ? "wtscale" : "wcscales",
                          ": only NVFP4 layers have this tensor, but wscales is not float8");
  }
  return layout;
}

QuantizedMatrix checked_sizes(const NunchakuW4A16Tensors& layer) {
  check_form("qweight", layer.qweight, {DType::int32}, {kAnySize, kAnySize});
  QuantizedMatrix matrix = empty_matrix(layer.qweight.shape[0] * 4, layer.qweight.shape[1] * 2, 4, 64);
  if (matrix.in_features % 64 != 0) {
    fail<CheckpointError>("qweight: expected a multiple of 32 columns, found ", layer.qweight.shape[1]);
  }
  const std::int64_t padded = round_up(matrix.groups(), 16);
  const std::int64_t rows = layer.wscales.shape[0] == padded ? padded : matrix.groups();
  check_stored("wscales", layer.wscales, k16BitTypes, {rows, matrix.out_features});
  check_stored("wzeros", layer.wzeros, k16BitTypes, {rows, matrix.out_features});
  return matrix;
}

}  // namespace layouts

SvdqWeights unpack(const NunchakuTensors& layer) {
  using namespace layouts;
  const NunchakuLayout layout = checked_layout(layer);
  if (layout.kind == Kind::int4 && !layer.shifted.has_value()) {
    fail("shifted: expected true for an INT4 layer that follows a GELU, and else false, found neither");
  }
  const auto down = [&](std::int64_t r, std::int64_t k) { return layout.down(r, k); };
  const auto up = [&](std::int64_t n, std::int64_t r) { return layout.up(n, r); };
  return {.residual = read_residual(layer, layout),
          .e2m1 = layout.kind == Kind::nvfp4,
          .channel_scales = read_channel_scales(layer),
          .smooth = read_smooth(layer),
          .bias = read_vector("bias", layer.bias, layer.out_features),
          .shifted = layer.shifted.value_or(false) && layout.kind == Kind::int4,
          .low_rank = {layout.rank, gather(kDown, layer.lora_down, layout.rank, layer.in_features, down),
                       gather(kUp, layer.lora_up, layer.out_features, layout.rank, up)},
          .dtype = layout.dtype};
}

QuantizedMatrix unpack(const NunchakuW4A16Tensors& layer) {
  layouts::ParsedLayer parsed = layouts::parse(layer);
  layouts::read_codes(parsed);
  return std::move(parsed.matrix);
}

}  // namespace halfbyte
