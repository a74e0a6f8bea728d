#include "weights/matrix.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/arithmetic.h"
#include "core/check.h"
#include "core/check_number.h"
#include "core/minifloats.h"
#include "weights/find.h"

namespace halfbyte::layouts {
namespace {

template <class T>
void check_count(const char* name, const std::vector<T>& values, std::int64_t rows, std::int64_t columns) {
  if (std::ssize(values) != rows * columns) {
    fail(name, ": expected ", rows, " x ", columns, " values, found ", values.size());
  }
}

void check_below(const char* name, const std::vector<std::uint8_t>& values, int bits) {
  std::uint8_t largest = 0;
  for (const std::uint8_t value : values) largest = std::max(largest, value);
  if (largest >= 1 << bits) fail(name, ": expected values below ", 1 << bits, ", found ", int{largest});
}

void check_finite(const char* name, const std::vector<float>& values) {
  const std::int64_t at = find_not_finite(values);
  if (at >= 0) fail(name, ": expected finite values, found ", values[at]);
}

void check_order(const QuantizedMatrix& matrix) {
  std::vector<bool> seen(matrix.in_features);
  for (const std::int32_t input : matrix.input_order) {
    if (input == -1) continue;
    if (input < 0 || input >= matrix.in_features) {
      fail("input_order: expected entries from -1 to ", matrix.in_features - 1, ", found ", input);
    }
    if (seen[input]) fail("input_order: expected every input once, found ", input, " twice");
    seen[input] = true;
  }
  const auto missing = std::find(seen.begin(), seen.end(), false);
  if (missing != seen.end())
    fail("input_order: expected every input once, found no ", missing - seen.begin());
}

void check_float_codes(const QuantizedMatrix& matrix) {
  if (matrix.bits < 4) fail("bits: expected 4 or 8 with float_codes, found ", matrix.bits);
  if (!matrix.zeros.empty() || !matrix.offsets.empty() || matrix.int8_inputs) {
    fail("float_codes: expected no zeros, offsets or int8_inputs, found ",
         matrix.int8_inputs ? "int8_inputs" : "zeros or offsets");
  }
  if (!matrix.channel_scales.empty())
    check_count("channel_scales", matrix.channel_scales, matrix.out_features, 1);
  if (const std::int64_t at = find_unbounded_scale(matrix); at >= 0) {
    fail("scales: expected weights that float32 holds, found a scale of ",
         matrix.channel_scale(at / matrix.groups()).applied_to(matrix.scales[at]));
  }
  if (matrix.bits == 8) return;
  const auto too_precise = [scales = matrix.scales.data()](std::int64_t i) {
    return std::bit_cast<std::uint64_t>(double{scales[i]}) << 15 != 0;
  };
  if (const std::int64_t at = find_fault(std::ssize(matrix.scales), too_precise); at >= 0) {
    fail("scales: expected at most four significant bits with E2M1 codes, found ", matrix.scales[at]);
  }
}

/// The columns from the start of one source group to the next, once each is padded.
std::int64_t group_pitch(const WeightFormat& format, int smallest, int largest) {
  const std::int64_t columns = format.columns();
  return format.group_size >= columns ? round_up(columns, largest) : round_up(format.group_size, smallest);
}

}  // namespace

void validate(const QuantizedMatrix& matrix) {
  validate_tables(matrix);
  check_count("codes", matrix.codes, matrix.out_features, matrix.columns());
  check_below("codes", matrix.codes, matrix.bits);
  if (format_of(matrix).element != Element::e4m3) return;
  if (const std::int64_t at = find_nan_code(matrix.codes); at >= 0)
    fail("codes: expected finite values, found NaN at ", at);
}

void validate_tables(const QuantizedMatrix& matrix) {
  check_range("out_features", matrix.out_features, 1, kMaxSize);
  check_range("in_features", matrix.in_features, 1, kMaxSize);
  check_range("group_size", matrix.group_size, 1, kMaxSize);
  if (matrix.bits != 8 && (matrix.bits < 2 || matrix.bits > 4)) {
    fail("bits: expected 2, 3, 4 or 8, found ", matrix.bits);
  }
  if (!matrix.zeros.empty() && !matrix.offsets.empty()) fail("weight: expected zeros or offsets, found both");
  check_count("scales", matrix.scales, matrix.out_features, matrix.groups());
  if (!matrix.zeros.empty()) check_count("zeros", matrix.zeros, matrix.out_features, matrix.groups());
  if (!matrix.offsets.empty()) check_count("offsets", matrix.offsets, matrix.out_features, matrix.groups());
  check_below("zeros", matrix.zeros, matrix.bits);
  check_finite("scales", matrix.scales);
  check_finite("offsets", matrix.offsets);
  if (!matrix.input_order.empty()) check_order(matrix);
  if (matrix.float_codes) {
    check_float_codes(matrix);
  } else if (!matrix.channel_scales.empty()) {
    fail("channel_scales: expected none without float_codes, found ", matrix.channel_scales.size());
  }
  check_int8_inputs(format_of(matrix));
  if (matrix.fp8_inputs && format_of(matrix).element != Element::e4m3)
    fail("fp8_inputs: expected E4M3 codes, found others");
  if (matrix.int8_inputs) validate(*matrix.int8_inputs);
}

void validate(const Int8Inputs& inputs) {
  if (inputs.scale != 0 && !(std::isnormal(inputs.scale) && inputs.scale > 0)) {
    fail("input scale: expected a positive number, or 0 for a scale of each row's own, found ", inputs.scale);
  }
  if (inputs.zero < -128 || inputs.zero > 127) fail("input zero: expected -128 to 127, found ", inputs.zero);
  if (inputs.zero != 0 && inputs.scale == 0)
    fail("input zero: expected 0 without a fixed scale, found ", inputs.zero);
  if (!(inputs.levels >= 1 && inputs.levels <= 128))
    fail("input levels: expected 1 to 128, found ", inputs.levels);
}

std::int64_t find_nan_code(std::span<const std::uint8_t> codes) {
  return find_fault(std::ssize(codes), [codes](std::int64_t i) { return is_e4m3_nan(codes[i]); });
}

std::int64_t find_unbounded_scale(const QuantizedMatrix& matrix) {
  const std::int64_t groups = matrix.groups();
  const auto unbounded_group = [&](std::int64_t n) -> std::int64_t {
    const ChannelScale shared = matrix.channel_scale(n);
    if (!std::isfinite(shared.applied_to(1))) return 0;
    for (std::int64_t j = 0; j < groups; ++j) {
      const float scale = shared.applied_to(matrix.scales[n * groups + j]);
      if (!std::isfinite(scale * largest_float_code(matrix.bits))) return j;
    }
    return -1;
  };
  const std::int64_t n = find_fault(
      matrix.out_features, [&](std::int64_t row) { return unbounded_group(row) >= 0; }, groups);
  return n < 0 ? -1 : n * groups + unbounded_group(n);
}

void check_int8_inputs(const WeightFormat& format) {
  if (!format.int8_inputs) return;
  if (format.bits() != 8 || format.group_size < format.in_features) {
    fail("int8_inputs: expected 8 bits in one group, found ", format.bits(), " bits in groups of ",
         format.group_size);
  }
  if (format.zero_kind != ZeroKind::symmetric || format.ordered_columns != 0) {
    fail("int8_inputs: expected a symmetric matrix without an input order, found ",
         format.ordered_columns == 0 ? "zeros or offsets" : "an input order");
  }
}

WeightFormat format_of(const QuantizedMatrix& matrix) {
  WeightFormat format{matrix.out_features, matrix.in_features,
                      matrix.float_codes ? float_element(matrix.bits) : integer_element(matrix.bits),
                      matrix.group_size};
  if (!matrix.zeros.empty()) format.zero_kind = ZeroKind::integer;
  if (!matrix.offsets.empty()) format.zero_kind = ZeroKind::offset;
  format.ordered_columns = std::ssize(matrix.input_order);
  format.int8_inputs = matrix.int8_inputs.has_value();
  format.fp8_inputs = matrix.fp8_inputs;
  return format;
}

WeightFormat kernel_format(const WeightFormat& format, int smallest, int largest) {
  if (format.dense()) return format;
  WeightFormat result = format;
  if (format.bits() < 4) result.element = Element::int4;
  result.int8_inputs = false;
  const std::int64_t pitch = group_pitch(format, smallest, largest);
  result.group_size = std::gcd(pitch, largest);
  const std::int64_t columns = format.columns();
  const std::int64_t padding = (ceil_div(columns, format.group_size) - 1) * (pitch - format.group_size);
  if (padding > 0) result.ordered_columns = columns + padding;
  return result;
}

bool is_kernel_format(const QuantizedMatrix& matrix, int smallest, int largest) {
  const WeightFormat wanted = kernel_format(format_of(matrix), smallest, largest);
  return wanted.bits() == matrix.bits && wanted.group_size == matrix.group_size;
}

QuantizedMatrix to_kernel_format(const QuantizedMatrix& matrix, int smallest, int largest) {
  const WeightFormat format = kernel_format(format_of(matrix), smallest, largest);
  const std::int64_t pitch = group_pitch(format_of(matrix), smallest, largest);
  QuantizedMatrix result{matrix.out_features, matrix.in_features, format.bits(), format.group_size};
  result.float_codes = matrix.float_codes;
  result.channel_scales = matrix.channel_scales;
  result.input_order.assign(format.ordered_columns, -1);
  for (std::int64_t c = 0; format.ordered_columns > 0 && c < matrix.columns(); ++c) {
    result.input_order[c / matrix.group_size * pitch + c % matrix.group_size] =
        matrix.input_order.empty() ? static_cast<std::int32_t>(c) : matrix.input_order[c];
  }

  // A symmetric matrix stays symmetric when it is widened: its codes move up with the implied zero.
  const bool symmetric = format.zero_kind == ZeroKind::symmetric;
  const int shift = symmetric ? (1 << (format.bits() - 1)) - (1 << (matrix.bits - 1)) : 0;
  const std::int64_t rows = matrix.codes.empty() ? 0 : matrix.out_features;
  result.codes.resize(rows * result.columns());
  for (std::int64_t n = 0; n < rows; ++n) {
    for (std::int64_t j = 0; j < matrix.groups(); ++j) {
      const std::uint8_t* from = &matrix.codes[n * matrix.columns() + j * matrix.group_size];
      const std::int64_t count = std::min(matrix.group_size, matrix.columns() - j * matrix.group_size);
      std::transform(from, from + count, &result.codes[n * result.columns() + j * pitch],
                     [shift](std::uint8_t code) { return code + shift; });
    }
  }

  const auto spread = [&]<class T>(const std::vector<T>& values) {
    std::vector<T> pieces(values.empty() ? 0 : result.out_features * result.groups());
    for (std::int64_t i = 0; i < std::ssize(pieces); ++i) {
      pieces[i] =
          values[i / result.groups() * matrix.groups() + i % result.groups() * result.group_size / pitch];
    }
    return pieces;
  };
  result.scales = spread(matrix.scales);
  result.zeros = spread(matrix.zeros);
  result.offsets = spread(matrix.offsets);
  return result;
}

}  // namespace halfbyte::layouts
