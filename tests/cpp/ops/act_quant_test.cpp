// The quantizers of activations and weights, and the narrow floats that they write.
#include <cmath>
#include <limits>

#include "core/check.h"
#include "halfbyte/svdq.h"
#include "ops/act_quant/act_quant.h"
#include "ops/gemm/reference.h"
#include "ops/gemm/w4a4_w8a8_fixture.h"
#include "weights/code_values.h"

namespace halfbyte::test {
namespace {

TEST(Minifloats, RoundToTheNearestAndTiesToEven) {
  for (int code = 0; code < 0x7E; ++code) {
    const float low = from_e4m3(code);
    const float middle = (low + from_e4m3(code + 1)) / 2;
    EXPECT_EQ(low, code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10));
    EXPECT_EQ(to_e4m3(-low), code | 0x80);
    EXPECT_EQ(to_e4m3(std::nextafter(middle, 0.0F)), code);
    EXPECT_EQ(to_e4m3(middle), code + code % 2);
    EXPECT_EQ(to_e4m3(std::nextafter(middle, 999.0F)), code + 1);
  }
  EXPECT_EQ(from_e4m3(to_e4m3(1e9F)), 448);
  EXPECT_TRUE(std::isnan(from_e4m3(to_e4m3(std::nanf("")))));

  constexpr std::array kValues{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  for (int code = 0; code < 7; ++code) {
    const float middle = (kValues[code] + kValues[code + 1]) / 2;
    EXPECT_EQ(from_e2m1(code + 9), -kValues[code + 1]);
    EXPECT_EQ(to_e2m1(std::nextafter(middle, 0.0F)), code);
    EXPECT_EQ(to_e2m1(middle), code + code % 2);
    EXPECT_EQ(to_e2m1(-std::nextafter(middle, 9.0F)), code + 9);
  }
  EXPECT_EQ(to_e2m1(-0.1F), 0);
  EXPECT_EQ(to_e2m1(100), 7);
}

TEST(ScaledReference, WorksOutALayerOnPaper) {
  // u = (7, -3.5, 1.25) has scale 1 and codes (7, -4, 1). The weights are (2, -8, 3) / 4, and x * down = 6.
  const SvdqWeights weights{.residual = {1, 3, 4, 64, {10, 0, 11}, {0.25F}},
                            .smooth = {2, 1, 4},
                            .bias = {100},
                            .low_rank = {1, {0.5F, 1, 0.5F}, {3}},
                            .dtype = DType::float16};
  const std::array x{14.0F, -3.5F, 5.0F};
  const std::array rank_scales{0.5F};
  const GemmCall call{.x = {x.data(), DType::float32, {1, 3}}, .rank_scales = rank_scales};
  const auto z = [&](Activations compute) {
    return reference::svdq_accumulators(call, weights, compute).values.at(0);
  };
  EXPECT_EQ(z(Activations::int4), (14 + 32 + 3) / 4.0 + 100 + 6 * 0.5 * 3);
  EXPECT_EQ(z(Activations::floating), (14 + 28 + 3.75) / 4 + 100 + 6 * 0.5 * 3);
}

struct QuantizerCase {
  ActivationQuantizer options;
  std::int64_t rank = 0;
  bool smooth = false;
};

std::vector<QuantizerCase> quantizer_cases(DType dtype) {
  using enum CodeType;
  constexpr float kShift = SvdqWeights::kShift;
  return {{{int4, dtype}, 32, true},
          {{uint4, dtype, kShift}, 24, true},
          {{e2m1, dtype}, 16, true},
          {{e4m3, dtype, kShift}, 144, true},
          {{e4m3, dtype, kShift}, 24, true},
          {{uint4, dtype, 0.1F}, 0, true},
          {{e4m3, dtype}},
          {{int8, DType::float32}},
          {{int8, dtype}, 5, true},
          {{.type = int8, .dtype = DType::float32, .int8 = {.levels = 127.5F}}},
          {{.type = int8, .dtype = DType::float32, .int8 = {.scale = 0.01F, .zero = -20}}},
          {{.type = int4, .dtype = dtype, .by_reciprocal = true}},
          {{.type = int8, .dtype = dtype, .by_reciprocal = true}}};
}

reference::Codes quantize_on(const Backend& backend, Place place, const DeviceTensor& x,
                             const ActivationQuantizer& quantizer) {
  const std::int64_t rows = x.view().shape[0];
  const std::int64_t width = x.view().shape[1] / (quantizer.glu ? 2 : 1);
  const DeviceCodes out(place, quantizer.type, rows, width, quantizer.down.shape[0]);
  if (backend.isa && backend.isa != cpu::best_isa()) {
    HALFBYTE_ON_ISA(*backend.isa, quantize_rows(x.view(), quantizer, out.view(), {}, {}));
    return out.download();
  }
  const std::size_t bytes = quantize_workspace_bytes(quantizer, rows, width, place.device);
  const DeviceTensor workspace(place, DType::uint8, {static_cast<std::int64_t>(bytes)});
  quantize_activations(x.view(), quantizer, out.view(), place.stream, {workspace.view().data, bytes});
  workspace.check_guards();
  return out.download();
}

void check_quantizers(const Backend& backend, Place place, const DeviceTensor& x) {
  const std::int64_t width = x.view().shape[1];
  int index = 0;
  for (const auto& [options, rank, smooth] : quantizer_cases(backend.dtype)) {
    const DeviceQuantizer quantizer(place, options, width, rank, smooth, backend.dtype);
    EXPECT_TRUE(quantizer.made(quantize_on(backend, place, x, quantizer.view()), x.host()))
        << "case " << index << ", x " << shape_text(x.view());
    ++index;
  }
}

TEST_P(SvdqGemmTest, SmallQuantizers) {
  check_quantizers(GetParam(), place(), {place(), dtype(), {5, 150}, uneven_rows(5, 150, 1)});
  // A row that the blocks of a cluster divide.
  const DeviceQuantizer wide(place(), {CodeType::e4m3, dtype()}, 3112, 8, true, dtype());
  const DeviceTensor x(place(), dtype(), {11, 3112}, uneven_rows(11, 3112, 1));
  EXPECT_TRUE(wide.made(quantize_on(GetParam(), place(), x, wide.view()), x.host()));
}

TEST_P(SvdqGemmTest, QuantizesAnyShapeExactly) {
  for (const auto [rows, width, gap] : {std::array{0, 64, 0},
                                        {1, 1, 0},
                                        {on_gpu() ? 300 : 19, 256, 8},
                                        {9, 1091, 1},
                                        {on_gpu() ? 1100 : 2, 6400, 0},
                                        {3, on_gpu() ? 30000 : 3072, 0}}) {
    check_quantizers(GetParam(), place(),
                     {place(), dtype(), {rows, width}, uneven_rows(rows, width, 2), {gap, gap}});
  }
}

TEST_P(SvdqGemmTest, QuantizesTiesAndExtremeSizes) {
  // Rows of eighths and halves whose largest is each type's Q, then tiny rows and a huge one.
  std::vector<float> x;
  for (const float largest : {7.0F, 15.0F, 6.0F, 127.0F, 448.0F}) {
    for (int k = 0; k < 128; ++k)
      x.push_back(k % 16 == 0 ? largest : static_cast<float>(k - 64) / (largest > 99 ? 2.0F : 8.0F));
  }
  for (const float size : {1e-3F, 1e-6F, dtype() == DType::float16 ? 1e-7F : 1e-30F, 2e4F}) {
    for (const float value : random_floats(128, 3, size)) x.push_back(value);
  }
  check_quantizers(GetParam(), place(), {place(), dtype(), {9, 128}, x});
}

TEST_P(SvdqGemmTest, ZeroGroupsHaveZeroCodesAndBadOnesNoFiniteScale) {
  std::vector<float> values(3 * 64);
  values[64 + 3] = std::nanf("");
  values[128 + 3] = -std::numeric_limits<float>::infinity();
  const DeviceTensor x(place(), dtype(), {3, 64}, values);
  for (const CodeType type :
       {CodeType::int4, CodeType::uint4, CodeType::e2m1, CodeType::int8, CodeType::e4m3}) {
    const reference::Codes found = quantize_on(GetParam(), place(), x, {type, dtype()});
    const std::size_t groups = found.scales.size() / 3;
    EXPECT_EQ(std::count(found.codes.begin(), found.codes.begin() + 8 * bits_of(type), 0), 8 * bits_of(type));
    EXPECT_EQ(found.scales[0], 0) << name_of(type);
    EXPECT_FALSE(std::isfinite(found.scales[groups]) || std::isfinite(found.scales[2 * groups]))
        << name_of(type);
  }
}

TEST_P(SvdqGemmTest, SmallQuantizerWithGlu) {
  for (const std::int64_t width : {37, 3000}) {
    const DeviceTensor x(place(), dtype(), {3, 2 * width}, uneven_rows(3, 2 * width, 4),
                         {width % 2, width % 2});
    const ActivationQuantizer quantizer{
        .type = CodeType::int8, .dtype = dtype(), .by_reciprocal = width > 99, .glu = true};
    const reference::Codes found = quantize_on(GetParam(), place(), x, quantizer);
    const reference::Codes wanted = reference::quantize(x.host(), quantizer);
    // The GELU may be one unit in the last place off, which moves a value and the largest one.
    const double error = 6 * unit_roundoff(dtype()) + 0x1p-9;
    for (int m = 0; m < 3; ++m) EXPECT_NEAR(found.scales[m], wanted.scales[m], error * wanted.scales[m]);
    std::int64_t moved = 0;
    for (std::size_t i = 0; i < wanted.codes.size(); ++i) {
      const auto code = static_cast<std::int8_t>(wanted.codes[i]);
      const int difference = std::abs(static_cast<std::int8_t>(found.codes[i]) - code);
      ASSERT_LE(difference, 1 + 2 * error * std::abs(code)) << "code " << i;
      moved += difference;
    }
    EXPECT_LE(moved, width / 2);
  }
}

TEST_P(SvdqGemmTest, SmallQuantizersNeedLessWorkspaceThanTheirInput) {
  constexpr std::int64_t kRows = 4608;
  for (const std::int64_t width : {256, 3072}) {
    const DeviceTensor down(place(), dtype(), {32, width});
    for (const CodeType type : {CodeType::int4, CodeType::e4m3, CodeType::int8}) {
      const ActivationQuantizer quantizer{.type = type, .dtype = dtype(), .down = down.view()};
      EXPECT_LT(quantize_workspace_bytes(quantizer, kRows, width, place().device),
                kRows * width * size_of(dtype()));
    }
  }
}

TEST(QuantizeWeights, ComeBackWithinHalfAStep) {
  const std::vector<float> dense = uneven_rows(6, 150, 5);
  std::vector<float> found(dense.size());
  // The widest step of E2M1 is a third of the largest value, and E4M3 scales are off by up to a sixteenth.
  for (const auto& [type, share] : {std::pair{CodeType::int4, 1 / 13.0},
                                    {CodeType::e2m1, 1 / 6.0 + 1 / 16.0},
                                    {CodeType::int8, 1 / 253.0}}) {
    const SvdqLinear layer(quantize_weights({dense.data(), DType::float32, {6, 150}}, type, DType::float16));
    EXPECT_EQ(layer.weight_type(), type);
    layer.dequantize({found.data(), DType::float32, {6, 150}});
    const std::int64_t group = group_size_of(type, 150);
    for (std::int64_t i = 0; i < 900; ++i) {
      const std::int64_t first = i % 150 / group * group;
      float largest = 0;
      for (std::int64_t k = first; k < std::min<std::int64_t>(first + group, 150); ++k)
        largest = std::max(largest, std::abs(dense[i / 150 * 150 + k]));
      ASSERT_NEAR(found[i], dense[i], share * largest) << name_of(type) << " weight " << i;
    }
  }
}

}  // namespace
}  // namespace halfbyte::test
