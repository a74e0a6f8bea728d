#include "ops/vecquant/reference.h"

#include "core/floats.h"
#include "ops/reference.h"

namespace halfbyte::reference {
namespace {

int fields_of(const TensorView& tensor, int bits) { return 8 * size_of(tensor.dtype) / bits; }

double field(const TensorView& tensor, std::int64_t element, std::int64_t place, int bits) {
  const std::uint32_t word = tensor.dtype == DType::uint8
                                 ? static_cast<const std::uint8_t*>(tensor.data)[element]
                                 : static_cast<const std::uint32_t*>(tensor.data)[element];
  return word >> (place * bits) & ((1U << bits) - 1);
}

std::int64_t height(const TensorView& tensor) { return tensor.shape[tensor.rank - 2]; }
std::int64_t width(const TensorView& tensor) { return tensor.shape[tensor.rank - 1]; }

double code(const CodedMatrices& weights, std::int64_t matrix, std::int64_t k, std::int64_t n) {
  const TensorView& codes = weights.codes;
  const int fields = fields_of(codes, weights.bits);
  const std::int64_t first_row = matrix * height(codes);
  if (weights.packed_along == PackedAlong::k) {
    return field(codes, (first_row + k / fields) * width(codes) + n, k % fields, weights.bits);
  }
  return field(codes, (first_row + k) * width(codes) + n / fields, n % fields, weights.bits);
}

double zero(const CodedMatrices& weights, std::int64_t row, std::int64_t i) {
  const TensorView& zeros = weights.zeros;
  const std::int64_t first = row * width(zeros);
  if (is_float(zeros.dtype)) return load_float(zeros.data, zeros.dtype, first + i);
  if (!weights.packed_zeros) return static_cast<const std::int32_t*>(zeros.data)[first + i];
  const int fields = fields_of(zeros, weights.bits);
  return field(zeros, first + i / fields, i % fields, weights.bits);
}

double weight(const CodedMatrices& weights, std::int64_t matrix, std::int64_t k, std::int64_t n) {
  const TensorView& scales = weights.scales;
  const std::int64_t i = weights.scales_per == ScalesPer::row ? k : n;
  std::int64_t row = matrix;
  if (weights.scales_per == ScalesPer::group) {
    row = matrix * height(scales) + static_cast<const std::int32_t*>(weights.g_idx.data)[k];
  }
  return load_float(scales.data, scales.dtype, row * width(scales) + i) *
         (code(weights, matrix, k, n) - (zero(weights, row, i) + weights.zero_offset));
}

}  // namespace

std::vector<double> quantized_matmul(const TensorView& x, const CodedMatrices& weights, const TensorView& out,
                                     bool accumulate) {
  std::vector<double> sums = accumulate ? read(out, 0, out.elements()) : std::vector<double>(out.elements());
  for (std::int64_t row = 0; row * width(out) < out.elements(); ++row) {
    const std::vector<double> inputs = read(x, row * width(x), width(x));
    for (std::int64_t k = 0; k < width(x); ++k) {
      for (std::int64_t n = 0; n < width(out); ++n) {
        sums[row * width(out) + n] += inputs[k] * weight(weights, row / height(x), k, n);
      }
    }
  }
  return sums;
}

}  // namespace halfbyte::reference
