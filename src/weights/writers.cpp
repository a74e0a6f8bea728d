// The packings are described beside their readers, in awq.cpp, gptq.cpp and compressed_tensors.cpp.
#include "weights/writers.h"

#include <algorithm>
#include <array>
#include <vector>

#include "core/arithmetic.h"
#include "core/check.h"
#include "core/floats.h"
#include "core/runtime.h"
#include "weights/code_values.h"
#include "weights/fields.h"
#include "weights/matrix.h"
#include "weights/stored.h"

namespace halfbyte::layouts {
namespace {

/// Rows are packed in blocks, so that those which share a cache line of the result are on one thread.
constexpr std::int64_t kRowsPerBlock = 128;

TensorView add(WrittenLayer& layer, const char* name, DType dtype, Shape shape) {
  WrittenTensor& tensor = layer[name];
  tensor.view = TensorView(nullptr, dtype, shape);
  tensor.memory = Runtime::of(Device::cpu()).allocate(tensor.view.elements() * size_of(dtype));
  tensor.view.data = tensor.memory.get();
  return tensor.view;
}

std::uint32_t* words_of(const TensorView& tensor) { return static_cast<std::uint32_t*>(tensor.data); }

std::int64_t word_count(std::int64_t fields, int bits) { return ceil_div(fields * bits, 32); }

void check_matrix(const QuantizedMatrix& matrix, WrittenPacking packing) {
  validate(matrix);
  check_writable(format_of(matrix), packing);
}

/// Row n of the codes goes to row n of `words`, which may have any strides, in the order of the inputs.
void write_codes(const QuantizedMatrix& matrix, const TensorView& words) {
  std::vector<std::uint8_t> reordered(matrix.input_order.empty() ? 0
                                                                 : matrix.out_features * matrix.in_features);
#pragma omp parallel for schedule(dynamic, kRowsPerBlock) if (matrix.out_features > kRowsPerBlock)
  for (std::int64_t n = 0; n < matrix.out_features; ++n) {
    const std::uint8_t* codes = &matrix.codes[n * matrix.columns()];
    if (!reordered.empty()) {
      std::uint8_t* row = &reordered[n * matrix.in_features];
      for (std::int64_t c = 0; c < matrix.columns(); ++c) {
        if (matrix.input_order[c] >= 0) row[matrix.input_order[c]] = codes[c];
      }
      codes = row;
    }
    write_fields(codes, matrix.bits, matrix.in_features, words_of(words) + n * words.strides[0],
                 words.strides[1]);
  }
}

std::vector<std::uint8_t> all_zeros(const QuantizedMatrix& matrix) {
  if (!matrix.zeros.empty()) return matrix.zeros;
  return std::vector<std::uint8_t>(matrix.scales.size(), 1 << (matrix.bits - 1));
}

/// The zeros of group j, less `offset`, go to row j of `words`, which may have any strides.
void write_zeros(const QuantizedMatrix& matrix, int offset, const TensorView& words) {
  const std::vector<std::uint8_t> zeros = all_zeros(matrix);
  const std::int64_t groups = matrix.groups();
  std::vector<std::uint8_t> fields(matrix.out_features);
  for (std::int64_t j = 0; j < groups; ++j) {
    for (std::int64_t n = 0; n < matrix.out_features; ++n) fields[n] = zeros[n * groups + j] - offset;
    write_fields(fields.data(), matrix.bits, matrix.out_features, words_of(words) + j * words.strides[0],
                 words.strides[1]);
  }
}

/// Bytes [N, count] as words [count, N / 8], each with its even outputs first.
void write_shuffled(const std::vector<std::uint8_t>& fields, const TensorView& words) {
  const std::int64_t count = words.shape[0];
  const std::int64_t pitch = words.shape[1];
#pragma omp parallel for schedule(dynamic, kRowsPerBlock / 8) if (8 * pitch > kRowsPerBlock)
  for (std::int64_t j = 0; j < pitch; ++j) {
    for (std::int64_t i = 0; i < count; ++i) {
      std::uint32_t word = 0;
      for (int n = 0; n < 8; ++n)
        word |= std::uint32_t{fields[(8 * j + n) * count + i]} << 4 * (n / 2 + n % 2 * 4);
      words_of(words)[i * pitch + j] = word;
    }
  }
}

/// The first scale that is not exact in the type, or null.
const float* inexact_scale(const QuantizedMatrix& matrix, DType dtype) {
  const auto found = std::ranges::find_if(
      matrix.scales, [dtype](float scale) { return round_to_dtype(scale, dtype) != scale; });
  return found == matrix.scales.end() ? nullptr : &*found;
}

/// `table` is [N, G], with any strides.
void write_scales(const QuantizedMatrix& matrix, const TensorView& table) {
  if (const float* scale = inexact_scale(matrix, table.dtype)) {
    fail<UnsupportedError>("the scale ", *scale, " is not exact in ", to_string(table.dtype),
                           ", the type of this format's scales");
  }
  const std::int64_t groups = matrix.groups();
  for (std::int64_t n = 0; n < matrix.out_features; ++n) {
    for (std::int64_t j = 0; j < groups; ++j) {
      store_float(table.data, table.dtype, n * table.strides[0] + j * table.strides[1],
                  matrix.scales[n * groups + j]);
    }
  }
}

void write_compressed_scales(const QuantizedMatrix& matrix, DType wanted, WrittenLayer& layer) {
  const std::array dtypes{wanted, DType::float16, DType::bfloat16, DType::float32};
  const DType dtype = *std::ranges::find_if(dtypes, [&](DType type) { return !inexact_scale(matrix, type); });
  write_scales(matrix, add(layer, "weight_scale", dtype, {matrix.out_features, matrix.groups()}));
}

void write_group_indices(const QuantizedMatrix& matrix, const TensorView& indices) {
  for (std::int64_t c = 0; c < matrix.columns(); ++c) {
    const std::int64_t input = matrix.input_order.empty() ? c : matrix.input_order[c];
    if (input >= 0) words_of(indices)[input] = c / matrix.group_size;
  }
}

void check_multiple(const char* what, std::int64_t count, std::int64_t multiple) {
  if (count % multiple == 0) return;
  fail<UnsupportedError>("this format needs a multiple of ", multiple, " ", what, ", and the layer has ",
                         count);
}

}  // namespace

void check_writable(const WeightFormat& format, WrittenPacking packing) {
  if (format.float_codes())
    fail<UnsupportedError>("the layer has FP", format.bits(), " weights, which integers cannot reproduce");
  if (format.int8_inputs) fail<UnsupportedError>("a W8A8 layer would lose the rounding of its activations");
  if (format.zero_kind == ZeroKind::offset) {
    fail<UnsupportedError>("the layer has float offsets, which whole zero points cannot reproduce");
  }
  if (ceil_div(format.columns(), format.group_size) != ceil_div(format.in_features, format.group_size)) {
    fail<UnsupportedError>("the layer's groups differ in size");
  }
  if (packing == WrittenPacking::gptq) {
    const int word_fields = format.bits() == 3 ? 32 : 32 / format.bits();
    check_multiple("inputs", format.in_features, word_fields);
    check_multiple("outputs", format.out_features, word_fields);
    return;
  }
  if (packing != WrittenPacking::awq_gemm) return;
  check_multiple("inputs (whole groups)", format.in_features, format.group_size);
  if (format.bits() != 4)
    fail<UnsupportedError>("this format has only 4 bits, and the layer has ", format.bits());
  if (format.ordered_columns > 0)
    fail<UnsupportedError>("this format has no act-order, which the layer uses");
  check_multiple("outputs", format.out_features, 8);
}

bool has_zero_of_0(const QuantizedMatrix& matrix) {
  return std::ranges::find(matrix.zeros, 0) != matrix.zeros.end();
}

WrittenLayer write_awq(const QuantizedMatrix& matrix) {
  check_matrix(matrix, WrittenPacking::awq_gemm);
  const std::int64_t outputs = matrix.out_features;
  WrittenLayer layer;
  write_scales(matrix, transposed(add(layer, "scales", DType::float16, {matrix.groups(), outputs})));
  write_shuffled(all_zeros(matrix), add(layer, "qzeros", DType::int32, {matrix.groups(), outputs / 8}));
  write_shuffled(matrix.codes, add(layer, "qweight", DType::int32, {matrix.in_features, outputs / 8}));
  return layer;
}

WrittenLayer write_gptq(const QuantizedMatrix& matrix, GptqVersion version) {
  check_matrix(matrix, WrittenPacking::gptq);
  if (version == GptqVersion::v1_legacy_3bit) fail("version: expected v1 or v2, found v1_legacy_3bit");
  if (version == GptqVersion::v1 && has_zero_of_0(matrix)) {
    fail<UnsupportedError>("the layer has a zero point of 0, which only gptq_v2 holds reliably");
  }
  const std::int64_t outputs = matrix.out_features;
  const std::int64_t inputs = matrix.in_features;
  WrittenLayer layer;
  write_scales(matrix, transposed(add(layer, "scales", DType::float16, {matrix.groups(), outputs})));
  write_zeros(matrix, version == GptqVersion::v1 ? 1 : 0,
              add(layer, "qzeros", DType::int32, {matrix.groups(), word_count(outputs, matrix.bits)}));
  write_codes(matrix,
              transposed(add(layer, "qweight", DType::int32, {word_count(inputs, matrix.bits), outputs})));
  write_group_indices(matrix, add(layer, "g_idx", DType::int32, {inputs}));
  return layer;
}

WrittenLayer write_compressed(const QuantizedMatrix& matrix, const CompressedOptions& options) {
  check_matrix(matrix, WrittenPacking::compressed_tensors);
  const std::int64_t outputs = matrix.out_features;
  const std::int64_t inputs = matrix.in_features;
  WrittenLayer layer;
  write_compressed_scales(matrix, options.scale_dtype, layer);
  write_codes(matrix, add(layer, "weight_packed", DType::int32, {outputs, word_count(inputs, matrix.bits)}));
  std::ranges::copy(std::array{outputs, inputs},
                    static_cast<std::int64_t*>(add(layer, "weight_shape", DType::int64, {2}).data));
  if (options.zero_points || !matrix.zeros.empty()) {
    const std::int64_t words = word_count(outputs, matrix.bits);
    write_zeros(matrix, 0,
                transposed(add(layer, "weight_zero_point", DType::int32, {words, matrix.groups()})));
  }
  if (options.group_indices || !matrix.input_order.empty()) {
    write_group_indices(matrix, add(layer, "weight_g_idx", DType::int32, {inputs}));
  }
  return layer;
}

WrittenLayer write_compressed_fp8(const QuantizedMatrix& matrix, DType scale_dtype) {
  validate(matrix);
  if (!matrix.float_codes || matrix.bits != 8 || matrix.groups() != 1 || !matrix.channel_scales.empty())
    fail<UnsupportedError>("this format has only FP8 weights with one scale a row");
  WrittenLayer layer;
  write_compressed_scales(matrix, scale_dtype, layer);
  const TensorView codes = add(layer, "weight", DType::uint8, {matrix.out_features, matrix.in_features});
  std::ranges::copy(matrix.codes, static_cast<std::uint8_t*>(codes.data));
  return layer;
}

}  // namespace halfbyte::layouts
