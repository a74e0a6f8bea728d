// Linear layers with E2M1 and E4M3 weights.
#include <array>
#include <cmath>

#include "bench/native/random_weights.h"
#include "core/minifloats.h"
#include "ops/gemm/linear_fixture.h"
#include "ops/gemm/reference.h"
#include "weights/join.h"
#include "weights/slice.h"

namespace halfbyte::test {
namespace {

using enum Element;

/// NVFP4, MXFP4, and FP8 in blocks.
std::vector<WeightFormat> float_formats(std::int64_t outputs, std::int64_t inputs) {
  return {{outputs, inputs, e2m1, 16}, {outputs, inputs, e2m1, 32}, {outputs, inputs, e4m3, 128}};
}

std::vector<float> weights_of(const ops::Linear& layer) {
  const LinearFormat& format = layer.format();
  std::vector<float> values(format.out_features * format.in_features);
  layer.dequantize({values.data(), DType::float32, {format.out_features, format.in_features}});
  return values;
}

TEST_P(LinearTest, SmallFloatCodesInEveryKernel) {
  for (const WeightFormat& format : float_formats(136, 1064)) {
    check_each_kernel_once(make_layer(format, true));
  }
}

TEST_P(LinearTest, FloatCodesInLongRows) {
  for (const WeightFormat& format : float_formats(40, 4500)) check(make_layer(format), {}, {1, 7});
}

TEST_P(LinearTest, SmallFloatCodesInFusedForms) {
  for (const WeightFormat& format : float_formats(70, 301)) {
    const Layer layer = make_layer(format, true);
    for (const CallSpec& spec : std::vector<CallSpec>{
             {.rows = 1, .norm = true, .combine = Combine::swiglu},
             {.rows = 3, .x = {1, 1}, .row_scales = true, .combine = Combine::residual, .in_place = true},
             {.rows = 35, .norm = true, .row_scales = true, .combine = Combine::swiglu, .workspace = true},
         }) {
      Problem(layer, spec, place(), dtype()).check({layer.packed->kernel(spec.rows)});
    }
  }
}

TEST_P(LinearTest, FloatCodesInAnyGroupsAndOrder) {
  for (const Element element : {e2m1, e4m3}) {
    for (const std::int64_t group : {16, 24, 32, 64, 128, 301}) {
      for (const std::int64_t ordered : {0, 330}) {
        const Layer layer = make_layer({37, 301, element, group, ZeroKind::symmetric, ordered});
        EXPECT_TRUE(weights_of(*layer.packed) == layer.weight) << describe(layer.packed->format());
        for (const std::int64_t rows : {2, 9})
          Problem(layer, {.rows = rows}, place(), dtype()).check({layer.packed->kernel(rows)});
      }
    }
  }
}

// Multiplying by the identity shows each weight as the kernel has it. With these scales no kernel may round
// one.
TEST_P(LinearTest, EveryFloatCodeIsExactInEveryPlace) {
  constexpr std::int64_t kInputs = 128;
  for (const WeightFormat& format : float_formats(256, kInputs)) {
    if (GetParam().int8 && format.element == e2m1) continue;  // The identity itself would be rounded.
    QuantizedMatrix matrix = reference::random_matrix(format, 1);
    matrix.channel_scales.assign(format.out_features, {.multiplier = 3, .divisor = 0x1p10F});
    for (std::int64_t i = 0; i < std::ssize(matrix.codes); ++i) {
      const auto code =
          static_cast<std::uint8_t>((i / kInputs / 2 + i / kInputs % 2 * 128 + i * 37) % (1 << matrix.bits));
      matrix.codes[i] = is_e4m3_nan(code) ? 0 : code;
    }
    for (std::int64_t i = 0; i < std::ssize(matrix.scales); ++i) {
      // Every positive E4M3 number, the largest and the smallest in one row too.
      const float any = from_e4m3(static_cast<std::uint8_t>(1 + i * 125 % 126));
      matrix.scales[i] = format.group_size == 16 ? any : std::ldexp(1.0F, static_cast<int>(i * 7 % 20) - 12);
    }
    const Layer layer = layer_of(matrix);
    std::vector<float> identity(kInputs * kInputs);
    std::vector<float> wanted(layer.weight.size());
    for (std::int64_t k = 0; k < kInputs; ++k) identity[k * kInputs + k] = 1;
    for (std::int64_t i = 0; i < std::ssize(wanted); ++i)
      wanted[i % kInputs * format.out_features + i / kInputs] = layer.weight[i];
    Problem problem(layer, {.rows = kInputs, .float32_y = true}, place(), dtype());
    problem.x.fill(identity);
    EXPECT_TRUE(problem.run() == wanted) << describe(format);
  }
}

TEST_P(LinearTest, FloatCodesWithNegativeZeroAndFarScales) {
  for (const WeightFormat& format : float_formats(40, 512)) {
    QuantizedMatrix matrix = reference::random_matrix(format, 2);
    for (std::size_t i = 0; i < matrix.scales.size(); ++i)
      matrix.scales[i] *= i % 11 == 0 ? 0.0F : i % 5 < 2 ? -1.0F : 1.0F;
    // A group of zeros may have any scale, which must not cost the others their precision.
    std::fill_n(&matrix.codes[512], format.group_size, 0);
    matrix.scales[matrix.groups()] = 0x1p60F;
    for (const float far : {0x1p-20F, 0x1p-127F}) {
      matrix.scales[1] = far;
      const Layer layer = layer_of(matrix);
      EXPECT_TRUE(weights_of(*layer.packed) == layer.weight) << describe(format);
      for (const std::int64_t rows : {2, 20})
        Problem(layer, {.rows = rows}, place(), dtype()).check({layer.packed->kernel(rows)});
    }
  }
}

TEST_P(LinearTest, FloatScalesBeyondTheRangeOfFloat16) {
  for (const WeightFormat& format : float_formats(40, 256)) {
    QuantizedMatrix matrix = reference::random_matrix(format, 3);
    for (std::int64_t i = 0; i < std::ssize(matrix.scales); ++i)
      matrix.scales[i] *= i / matrix.groups() % 2 == 0 ? 0x1p40F : 0x1p-40F;
    const Layer layer = layer_of(matrix);
    EXPECT_TRUE(weights_of(*layer.packed) == layer.weight) << describe(format);
    Problem(layer, {.rows = 2, .float32_y = true}, place(), dtype()).check({layer.packed->kernel(2)});
  }
}

TEST_P(LinearTest, SmallRandomLayersOfFloatCodesFollowTheirPlan) {
  for (const WeightFormat& format : float_formats(64, 512)) {
    SCOPED_TRACE(describe(format));
    Layer layer{reference::random_linear(format, 1, options_for(format))};
    layer.weight = weights_of(*layer.packed);
    double squares = 0;
    for (const double value : layer.weight) squares += value * value;
    EXPECT_NEAR(std::log2(squares / static_cast<double>(format.out_features)), 0, 2);
    const ops::LinearPlan plan = ops::plan_linear(format, 1, options_for(format));
    EXPECT_EQ(plan.kernel, layer.packed->kernel(1));
    if (!on_gpu()) continue;
    // A scale of E2M1 codes has one byte, and each channel has 8 more.
    EXPECT_EQ(plan.bytes, 64 * (512 * format.bits() / 8 + 512 / format.group_size * format.bits() / 4 + 8));
  }
}

TEST(FloatCodes, JoinedAndSlicedRowsKeepTheirChannelScales) {
  const QuantizedMatrix first = reference::random_matrix({4, 96, e2m1, 16}, 1);
  QuantizedMatrix second = reference::random_matrix({4, 96, e2m1, 16}, 2);
  second.channel_scales.clear();
  const QuantizedMatrix stacked = layouts::stack_rows(std::array<const QuantizedMatrix*, 2>{&first, &second});
  EXPECT_EQ(reference::dequantize(layouts::slice_outputs(stacked, 0, 4)), reference::dequantize(first));
  EXPECT_EQ(reference::dequantize(layouts::slice_outputs(stacked, 4, 4)), reference::dequantize(second));
  const QuantizedMatrix interleaved = layouts::interleave_rows(second, first);
  EXPECT_EQ(reference::dequantize(layouts::slice_outputs(interleaved, 5, 1)),
            reference::dequantize(layouts::slice_outputs(first, 2, 1)));
  EXPECT_FALSE(layouts::can_join(first, reference::random_matrix({4, 96, int4, 16}, 1)));

  const std::vector<float> whole = reference::dequantize(first);
  const std::vector<float> part = reference::dequantize(layouts::slice_inputs(first, 24, 48));
  for (std::size_t i = 0; i < part.size(); ++i) EXPECT_EQ(part[i], whole[i / 48 * 96 + 24 + i % 48]);
}

TEST(FloatCodes, WrongMatricesAreRefused) {
  const auto error = [](Element element, auto change, const LinearOptions& options = {}) {
    QuantizedMatrix matrix = reference::random_matrix({4, 64, element, 16}, 1);
    change(matrix);
    return error_of([&] { ops::pack_linear(matrix, {}, options); });
  };
  EXPECT_EQ(error(e4m3, [](QuantizedMatrix& matrix) { matrix.codes[70] = 0xFF; }),
            "ArgumentError: codes: expected finite values, found NaN at 70");
  EXPECT_EQ(error(e2m1, [](QuantizedMatrix& matrix) { matrix.scales[3] = 1.0625F; }),
            "ArgumentError: scales: expected at most four significant bits with E2M1 codes, found 1.0625");
  EXPECT_EQ(error(e2m1, [](QuantizedMatrix& matrix) { matrix.channel_scales[1].divisor = 0; }),
            "ArgumentError: scales: expected weights that float32 holds, found a scale of inf");
  EXPECT_EQ(error(e2m1, [](QuantizedMatrix& matrix) { matrix.channel_scales.resize(3); }),
            "ArgumentError: channel_scales: expected 4 x 1 values, found 3");
  EXPECT_EQ(error(e2m1, [](QuantizedMatrix& matrix) { matrix.zeros.resize(16); }),
            "ArgumentError: float_codes: expected no zeros, offsets or int8_inputs, found zeros or offsets");
  EXPECT_EQ(error(int4, [](QuantizedMatrix& matrix) { matrix.channel_scales.resize(4); }),
            "ArgumentError: channel_scales: expected none without float_codes, found 4");
  EXPECT_EQ(error(e4m3, [](QuantizedMatrix& /*matrix*/) {}, {.activations = Activations::int8}),
            "UnsupportedError: activations: FP8 weights run on float activations, not on int8");
}

}  // namespace
}  // namespace halfbyte::test
