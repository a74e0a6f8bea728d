#include "bench/native/random_weights.h"

#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "core/arithmetic.h"
#include "core/floats.h"
#include "core/minifloats.h"

namespace halfbyte::reference {
namespace {

std::vector<std::uint8_t> random_codes(std::int64_t count, int bits, std::uint64_t seed) {
  const std::uint64_t mask = 0x0101010101010101ULL * ((1U << bits) - 1);
  std::vector<std::uint8_t> codes(round_up(count, 8));
  for (std::int64_t i = 0; i < count; i += 8) {
    const std::uint64_t word = random_bits(seed, i) & mask;
    std::memcpy(&codes[i], &word, sizeof word);
  }
  codes.resize(count);
  return codes;
}

std::vector<std::int32_t> random_order(const WeightFormat& format, std::uint64_t seed) {
  std::vector<std::int32_t> order(format.ordered_columns, -1);
  std::iota(order.begin(), order.begin() + format.in_features, 0);
  for (std::size_t i = 1; i < order.size(); ++i) std::swap(order[i], order[random_bits(seed, i) % (i + 1)]);
  return order;
}

/// The width of a uniform distribution whose standard deviation is 1 / sqrt(K).
float weight_range(const WeightFormat& format) {
  return std::sqrt(12.0F / static_cast<float>(format.in_features));
}

/// Gives random codes the scales of NVFP4, MXFP4 or FP8, as their bits and groups suggest.
void add_float_scales(QuantizedMatrix& matrix, std::uint64_t seed) {
  matrix.float_codes = true;
  const bool e2m1 = matrix.bits == 4;
  for (std::uint8_t& code : matrix.codes) code ^= is_e4m3_nan(code) ? 0x40 : 0;
  const float step =
      1 / (random_code_deviation(matrix.bits) * std::sqrt(static_cast<float>(matrix.in_features)));
  const bool nvfp4 = e2m1 && matrix.group_size == 16;
  const int shared_by = matrix.fp8_inputs ? kFp8BlockChannels : 1;
  for (std::int64_t i = 0; i < matrix.out_features * matrix.groups(); ++i) {
    const std::int64_t block = i / matrix.groups() / shared_by * matrix.groups() + i % matrix.groups();
    const float size = 0.5F + random_unit(random_bits(seed, 2), block);
    if (nvfp4) {
      matrix.scales.push_back(from_e4m3(to_e4m3(256 * size)));
    } else {
      matrix.scales.push_back(e2m1 ? std::exp2(std::round(std::log2(step * size))) : step * size);
    }
  }
  for (std::int64_t n = 0; nvfp4 && n < matrix.out_features; ++n) {
    matrix.channel_scales.push_back(
        {.divisor = 256 / step * (0.75F + 0.5F * random_unit(random_bits(seed, 3), n))});
  }
}

}  // namespace

QuantizedMatrix random_matrix(const WeightFormat& format, std::uint64_t seed) {
  QuantizedMatrix matrix{format.out_features, format.in_features, format.bits(), format.group_size};
  if (format.int8_inputs) matrix.int8_inputs = Int8Inputs{};
  if (format.ordered_columns > 0) matrix.input_order = random_order(format, random_bits(seed, 0));
  matrix.codes = random_codes(matrix.out_features * matrix.columns(), format.bits(), random_bits(seed, 1));

  if (format.float_codes()) {
    matrix.fp8_inputs = format.fp8_inputs;
    add_float_scales(matrix, seed);
    return matrix;
  }
  const std::int64_t groups = matrix.out_features * matrix.groups();
  const auto levels = static_cast<float>(1 << format.bits());
  // A random zero doubles the variance.
  const float step = weight_range(format) / levels * (format.zero_kind == ZeroKind::integer ? 0.7F : 1.0F);
  for (std::int64_t i = 0; i < groups; ++i) {
    const float scale = step * (0.5F + random_unit(random_bits(seed, 2), i));
    matrix.scales.push_back(from_float16(to_float16(scale)));
    if (format.zero_kind == ZeroKind::offset) {
      const float zero = (levels - 1) * (0.25F + 0.5F * random_unit(random_bits(seed, 3), i));
      matrix.offsets.push_back(from_float16(to_float16(-zero * scale)));
    }
  }
  if (format.zero_kind == ZeroKind::integer) {
    matrix.zeros = random_codes(groups, format.bits(), random_bits(seed, 3));
  }
  return matrix;
}

std::vector<std::byte> random_dense_matrix(const WeightFormat& format, std::uint64_t seed) {
  const std::int64_t count = format.out_features * format.in_features;
  const float range = weight_range(format);
  std::vector<std::byte> memory(count * size_of(format.dense_dtype()));
  for (std::int64_t i = 0; i < count; ++i) {
    store_float(memory.data(), format.dense_dtype(), i, (random_unit(seed, i) - 0.5F) * range);
  }
  return memory;
}

ops::LinearPtr random_linear(const WeightFormat& format, std::uint64_t seed, const LinearOptions& options) {
  ops::plan_linear(format, 1, options);  // Checks the format and the options.
  const auto from_host = [&] {
    if (!format.dense()) return ops::pack_linear(random_matrix(format, seed), {}, options);
    const std::vector<std::byte> memory = random_dense_matrix(format, seed);
    const TensorView weight(memory.data(), format.dense_dtype(), {format.out_features, format.in_features});
    return ops::pack_dense_linear(weight, {}, format.dense_dtype(), options);
  };
  if (format.int8_inputs) return from_host();
  return HALFBYTE_CPU_OR_CUDA(options.device, from_host(), cuda::random_weight_only(format, seed, options));
}

}  // namespace halfbyte::reference
