// Writes Nunchaku's INT4 and W4A16 layers, with the padding that its converter gives them.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <string_view>
#include <vector>

#include "core/blame.h"
#include "core/floats.h"
#include "weights/matrix.h"
#include "weights/nunchaku.h"
#include "weights/stored.h"

namespace halfbyte {
namespace {

using layouts::NunchakuLayout;

/// What would be damage in a checkpoint is a wrong argument here.
template <class Check>
auto checked_output(const Check& check) {
  return blame<ArgumentError, CheckpointError>("", check);
}

void check_groups_of_64(const QuantizedMatrix& matrix) {
  layouts::validate(matrix);
  if (matrix.float_codes || matrix.bits != 4 || matrix.group_size != 64 || !matrix.input_order.empty()) {
    fail<UnsupportedError>("only 4-bit integers in groups of 64, without an input order, can be written");
  }
}

void check_size(std::string_view name, const std::vector<float>& values, std::int64_t size) {
  if (std::ssize(values) != size) fail(name, ": expected ", size, " values, found ", values.size());
}

void fill(const TensorView& tensor, float padding) {
  for (std::int64_t i = 0; i < tensor.elements(); ++i) store_float(tensor.data, tensor.dtype, i, padding);
}

void store(std::string_view name, const TensorView& tensor, std::int64_t index, float value) {
  store_float(tensor.data, tensor.dtype, index, value);
  if (!std::isfinite(load_float(tensor.data, tensor.dtype, index))) {
    fail(name, ": expected values that fit ", to_string(tensor.dtype), ", found ", value);
  }
}

/// An empty vector stands for `size` times `absent`.
void write_vector(std::string_view name, const std::vector<float>& values, std::int64_t size, float absent,
                  const TensorView& out) {
  if (!out) fail(name, ": expected a tensor, found none");
  if (!values.empty()) check_size(name, values, size);
  fill(out, 1);
  for (std::int64_t i = 0; i < size; ++i) {
    store(name, out, NunchakuLayout::in_vector(i), values.empty() ? absent : values[i]);
  }
}

void write_codes(const QuantizedMatrix& matrix, const NunchakuLayout& layout, const TensorView& out) {
  auto* bytes = static_cast<std::uint8_t*>(out.data);
  std::memset(bytes, 0, out.elements());
#pragma omp parallel for if (matrix.out_features > NunchakuLayout::kSizeMultiple)
  for (std::int64_t n = 0; n < matrix.out_features; ++n) {
    const std::uint8_t* row = &matrix.codes[n * matrix.in_features];
    for (std::int64_t k = 0; k < matrix.in_features; k += 8) {
      std::uint32_t word = 0;
      for (std::int64_t i = 0; i < std::min<std::int64_t>(8, matrix.in_features - k); ++i) {
        word |= (row[k + i] ^ 8U) << (4 * i);
      }
      std::memcpy(bytes + 4 * layout.word_of_nibbles(n, k), &word, sizeof word);
    }
  }
}

/// The format has no channel scales, so they go into the groups'.
void write_scales(const SvdqWeights& weights, const NunchakuLayout& layout, const TensorView& out) {
  const QuantizedMatrix& matrix = weights.residual;
  const bool scaled = !weights.channel_scales.empty();
  if (scaled) check_size("channel_scales", weights.channel_scales, matrix.out_features);
  fill(out, 1);
  for (std::int64_t n = 0; n < matrix.out_features; ++n) {
    for (std::int64_t group = 0; group < matrix.groups(); ++group) {
      const float scale = matrix.scales[n * matrix.groups() + group];
      store("wscales", out, layout.scale(n, group), scaled ? scale * weights.channel_scales[n] : scale);
    }
  }
}

void write_low_rank(const LowRank& branch, const NunchakuLayout& layout, const NunchakuTensors& out) {
  if (branch.rank < 0 || branch.rank > layout.rank) {
    fail("lora_down: expected room for ", branch.rank, " ranks, found ", layout.rank);
  }
  check_size("down", branch.down, branch.rank * out.in_features);
  check_size("up", branch.up, out.out_features * branch.rank);
  if (layout.rank == 0) return;
  fill(out.lora_down, 0);
  fill(out.lora_up, 0);
  for (std::int64_t r = 0; r < branch.rank; ++r) {
    for (std::int64_t k = 0; k < out.in_features; ++k) {
      store("lora_down", out.lora_down, layout.down(r, k), branch.down[r * out.in_features + k]);
    }
    for (std::int64_t n = 0; n < out.out_features; ++n) {
      store("lora_up", out.lora_up, layout.up(n, r), branch.up[n * branch.rank + r]);
    }
  }
}

/// The inverse of `read_tiles` in awq.cpp.
void write_tiles(const QuantizedMatrix& matrix, const TensorView& out) {
  const std::int64_t inputs = matrix.in_features;
#pragma omp parallel for if (matrix.out_features > NunchakuLayout::kSizeMultiple)
  for (std::int64_t n = 0; n < matrix.out_features; ++n) {
    std::uint8_t* row = static_cast<std::uint8_t*>(out.data) + n / 4 * 2 * inputs + n % 4 * 32;
    for (std::int64_t k = 0; k < inputs; k += 32) {
      const std::uint8_t* codes = &matrix.codes[n * inputs + k];
      std::uint8_t* to = row + k / 64 * 128 + k % 64 / 2;
      for (int i = 0; i < 8; ++i) {
        *to++ = codes[i] | codes[i + 8] << 4;
        *to++ = codes[i + 16] | codes[i + 24] << 4;
      }
    }
  }
}

}  // namespace

void pack(const SvdqWeights& weights, const NunchakuTensors& out) {
  const QuantizedMatrix& matrix = weights.residual;
  check_groups_of_64(matrix);
  if (!matrix.zeros.empty() || !matrix.offsets.empty()) fail("residual: expected a symmetric matrix");
  NunchakuTensors sized = out;
  sized.out_features = matrix.out_features;
  sized.in_features = matrix.in_features;
  const NunchakuLayout layout = checked_output([&] { return layouts::checked_layout(sized); });
  if (layout.kind != NunchakuLayout::Kind::int4) fail("wscales: expected a matrix of 16-bit floats");

  write_codes(matrix, layout, out.qweight);
  write_scales(weights, layout, out.wscales);
  write_vector("bias", weights.bias, matrix.out_features, 0, out.bias);
  write_vector("smooth", weights.smooth, matrix.in_features, 1, out.smooth);
  write_low_rank(weights.low_rank, layout, sized);
}

void pack(const QuantizedMatrix& matrix, const NunchakuW4A16Tensors& out) {
  check_groups_of_64(matrix);
  const QuantizedMatrix sizes = checked_output([&] { return layouts::checked_sizes(out); });
  if (sizes.out_features != matrix.out_features || sizes.in_features != matrix.in_features) {
    fail("qweight: expected room for ", matrix.out_features, " x ", matrix.in_features, " codes, found ",
         sizes.out_features, " x ", sizes.in_features);
  }
  layouts::check_readable("qweight", out.qweight);
  write_tiles(matrix, out.qweight);
  fill(out.wscales, 0);
  fill(out.wzeros, 0);
  for (std::int64_t i = 0; i < std::ssize(matrix.scales); ++i) {
    const std::int64_t at = i % matrix.groups() * matrix.out_features + i / matrix.groups();
    store("wscales", out.wscales, at, matrix.scales[i]);
    const float zero = matrix.zeros.empty() ? 8.0F : static_cast<float>(matrix.zeros[i]);
    const float stored_scale = load_float(out.wscales.data, out.wscales.dtype, at);
    store("wzeros", out.wzeros, at, matrix.offsets.empty() ? -zero * stored_scale : matrix.offsets[i]);
  }
}

}  // namespace halfbyte
